"""Compiles the CUDAAllocator subclass for the installed PyTorch, once, and finds it again."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import _core, _options

PACKAGE = Path(_core.PACKAGE)
SOURCE = PACKAGE / "source"
PREBUILT = PACKAGE / "built"
OLDEST_MINOR = 6


class BuildError(_core.Error):
    pass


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
        digest = hashlib.sha256(f"{self.commit} {self.cxx11_abi} {os.uname().machine}".encode())
        for source in sorted([*SOURCE.rglob("*.*"), *PACKAGE.glob("include/*/*.h")]):
            digest.update(source.read_bytes())
        return f"torch-{self.version}-{digest.hexdigest()[:16]}.so"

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
            # Without it, an inline function says that expandable segments are off.
            "-DPYTORCH_C10_DRIVER_API_SUPPORTED",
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


def _compile(torch: Torch, target: Path) -> None:
    command = [*_compiler(), *torch.compile_flags()]
    # One process builds while the others wait, and the lock goes when a killed one does.
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            return
        print(
            f"unipool: compiling once for torch {torch.version}, into {target.parent}",
            file=sys.stderr,
        )
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            output = Path(scratch, target.name)
            command += [
                *("-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-o", str(output)),
                *source_arguments(),
                *(f"-L{torch.folder / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"),
                *(f"-L{PACKAGE}", "-lunipool"),
            ]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if result.returncode:
                log = target.with_suffix(".log")
                log.write_text(f"{shlex.join(command)}\n{result.stderr}")
                raise BuildError(
                    f"the allocator does not compile for torch {torch.version}; "
                    f"see {log}, and try a newer unipool"
                )
            with output.open() as built:
                os.fsync(built.fileno())
            output.replace(target)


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
    name = torch.file_name()
    if chosen := _options.get("build_dir"):
        folders = [Path(chosen).expanduser().absolute()]
    else:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        folders = [PREBUILT] * for_every_user + [cache / "unipool"] * cache.is_absolute()
        folders += _private_temporary_folder()
    if not for_every_user:
        for folder in [PREBUILT, *folders]:
            if os.path.exists(folder / name):
                return folder / name
    for folder in folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _compile(torch, folder / name)
            return folder / name
        except OSError:
            continue
    tried = ", ".join(map(str, folders))
    raise BuildError(f"cannot write to any of: {tried}; name a folder in UNIPOOL_BUILD_DIR")
