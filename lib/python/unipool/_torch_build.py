"""Compiles the CUDAAllocator subclass for the installed PyTorch, once, and finds it again."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from . import _core, _options

PACKAGE = Path(_core.PACKAGE)
SOURCE = PACKAGE / "source"
PREBUILT = PACKAGE / "built"
OLDEST_MINOR = 6
SECONDS_A_FAILURE_COUNTS = 300  # long enough for every rank of a job to start

_ELF_HEADER = struct.Struct("=40xQ10xHH2x")  # the section table's offset, entry size and count


class BuildError(_core.Error):
    pass


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _runtimes() -> str:
    """The C and C++ runtimes of this process, which differ among machines that share a home."""
    found = set()
    with contextlib.suppress(OSError, ValueError):  # not glibc
        found.add(str(os.confstr("CS_GNU_LIBC_VERSION")))
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        # PyTorch has loaded it, and the file's real name has the full version.
        found.update(re.findall(r"/(libstdc\+\+\.so[.\d]*)", maps.read()))
    return " ".join(sorted(found))


@dataclass(frozen=True)
class Torch:
    """What the binary depends on."""

    folder: Path
    version: str
    commit: str
    cxx11_abi: bool

    @classmethod
    def installed(cls) -> Torch:
        import torch

        if not torch.version.cuda:
            raise BuildError(f"torch {torch.__version__} was built without CUDA")
        folder = Path(torch.__file__).parent
        return cls(
            folder,
            str(torch.__version__),
            torch.version.git_version,
            torch.compiled_with_cxx11_abi(),
        )

    def file_name(self) -> str:
        """Its last part stands for the runtimes."""
        sources = sorted([*SOURCE.rglob("*.*"), *PACKAGE.glob("include/*/*.h")])
        build = f"{self.commit} {self.cxx11_abi} {os.uname().machine}".encode()
        content = b"".join([build, *map(Path.read_bytes, sources)])
        return f"torch-{self.version}-{_digest(content)}-{_digest(_runtimes().encode())}.so"

    def cuda_headers(self) -> Path:
        """Those of the wheels that came with torch, or else a toolkit's."""
        folders = [
            *(
                found
                for root in (self.folder.parent, *map(Path, sys.path))
                for found in sorted(root.glob("nvidia/*/include"))
            ),
            *(
                Path(os.environ[name], "include")
                for name in ("CUDA_HOME", "CUDA_PATH")
                if name in os.environ
            ),
            *Path(sys.prefix).glob("targets/*/include"),
            Path("/usr/local/cuda/include"),
            Path("/usr/include"),
        ]
        for folder in folders:
            if (folder / "cuda_runtime_api.h").exists():
                return folder
        raise BuildError("cuda_runtime_api.h was not found; set CUDA_HOME to a CUDA toolkit")

    def compile_flags(self) -> list[str]:
        major, minor = map(int, self.version.split(".")[:2])
        if (major, minor) < (2, OLDEST_MINOR) or major > 2:
            raise BuildError(
                f"torch {self.version} is not supported; use 2.{OLDEST_MINOR} or a later 2.x"
            )
        cuda = self.cuda_headers()
        return [
            f"-std=c++{17 if minor < 12 else 20}",
            f"-DTORCH_MINOR={minor}",
            f"-D_GLIBCXX_USE_CXX11_ABI={int(self.cxx11_abi)}",
            "-DNDEBUG",
            f"-I{SOURCE}",
            f"-I{PACKAGE / 'include'}",
            f"-isystem{self.folder / 'include'}",
            # Naming the system's own folder would break the C++ library's #include_next.
            *[f"-isystem{cuda}"] * (cuda != Path("/usr/include")),
            f"-isystem{SOURCE / 'lib/frameworks/torch'}",
        ]


def source_arguments() -> list[str]:
    """Names every .cc file as one translation unit, so that PyTorch's headers are parsed once."""
    main = SOURCE / "lib/frameworks/torch/allocator.cc"
    others = sorted(set(main.parent.glob("*.cc")) - {main})
    return [*(word for other in others for word in ("-include", str(other))), str(main)]


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError("no C++ compiler was found; install g++, or name one in CXX")


def _load(path: Path) -> None:
    """Raises OSError if this process cannot use the file."""
    with path.open("rb") as file:
        header = file.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size)
        sections, size, count = _ELF_HEADER.unpack(header)
        # The loader crashes on a copy that was cut short. The table of sections comes last.
        if os.fstat(file.fileno()).st_size < sections + size * count:
            raise OSError(f"{path} is not a whole library")
    ctypes.CDLL(str(path))


def _loads(path: Path) -> bool:
    try:
        _load(path)
    except OSError:
        return False
    return True


def _recent_failure(log: Path) -> str:
    with contextlib.suppress(OSError), log.open(errors="replace") as lines:
        # A file server's clock may be ahead of ours.
        if abs(time.time() - os.fstat(lines.fileno()).st_mtime) < SECONDS_A_FAILURE_COUNTS:
            return lines.readline().strip()
    return ""


def _compile(torch: Torch, command: list[str], target: Path, log: Path) -> None:
    """Leaves a `target` that loads, or else a `log` whose first line says why there is none."""
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        output, draft = Path(scratch, target.name), Path(scratch, log.name)
        command = [
            *command,
            *("-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-o", str(output)),
            *source_arguments(),
            *(f"-L{torch.folder / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"),
            *(f"-L{PACKAGE}", "-lunipool"),
        ]
        # A folder with no room to record a failure is given up before the compiler runs.
        draft.write_text(shlex.join(command))
        print(
            f"unipool: compiling once for torch {torch.version}, into {target.parent}",
            file=sys.stderr,
        )
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            failure = (
                f"the allocator does not compile for torch {torch.version}; "
                f"see {log}, and try a newer unipool"
            )
        else:
            with output.open() as built:
                os.fsync(built.fileno())
            output.replace(target)
            try:
                _load(target)
                return log.unlink(missing_ok=True)
            except OSError as error:
                target.unlink()
                failure = (
                    f"the allocator compiles for torch {torch.version} but does not load "
                    f"({error}); set CXX to a compiler that fits this Python's C++ runtime"
                )
        draft.write_text(f"{failure}\n{shlex.join(command)}\n{result.stderr}")
        draft.replace(log)
        raise BuildError(failure)


def _build_once(torch: Torch, target: Path, *, despite_failure: bool) -> None:
    command = [*_compiler(), *torch.compile_flags()]
    # A failure counts only against the compiler and headers that gave it.
    log = target.with_suffix(f".{_digest(os.fsencode(shlex.join(command)))}.log")
    # One process builds while the others wait, and the lock goes when a killed one does.
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _loads(target):
            return
        if not despite_failure and (failure := _recent_failure(log)):
            raise BuildError(f"{failure} (as a build found in the last few minutes)")
        _compile(torch, command, target, log)


def _private_temporary_folder() -> list[Path]:
    """Code is loaded from it, so it counts only if nobody else can write there."""
    try:
        folder = Path(tempfile.gettempdir(), f"unipool-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return []
    return [folder] if status.st_uid == os.getuid() and not status.st_mode & 0o022 else []


def find_or_build(torch: Torch, *, for_every_user: bool = False) -> Path:
    """A library that has loaded. `for_every_user` is `unipool build`, which always tries again."""
    name = torch.file_name()
    if chosen := _options.get("build_dir"):
        folders = [Path(chosen).expanduser().absolute()]
    else:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        folders = [PREBUILT] * for_every_user + [cache / "unipool"] * cache.is_absolute()
        folders += _private_temporary_folder()
    if not for_every_user:
        # An image may have been built on other runtimes than it runs on, and have no compiler.
        prebuilt = sorted(PREBUILT.glob(f"{name.rpartition('-')[0]}-*.so"))
        for path in [PREBUILT / name, *(folder / name for folder in folders), *prebuilt]:
            if _loads(path):
                return path
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if os.statvfs(folder).f_flag & os.ST_NOEXEC:
                continue
            _build_once(torch, folder / name, despite_failure=for_every_user)
            return folder / name
        except OSError:
            continue
    tried = ", ".join(map(str, folders))
    raise BuildError(
        f"cannot write and load a library in any of: {tried}; name a folder in UNIPOOL_BUILD_DIR"
    )
