"""Builds what each PyTorch wheel under .cache/torch needs to start on the fake driver.

The libraries go in .cache/fake_libraries/torch-VERSION, and need the driver in the folder above.
"""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = ROOT / ".cache/fake_libraries"
NVIDIA = r"_*(?:cu[A-Z]|cu(?:da|blas|dnn|fft|pti|rand|solver|sparse)|nccl|nvrtc|nvshmem)"
# CUPTI's stubs fail instead of aborting, since the profiler then goes on without it.
STUB = """#include <cstdio>
#include <cstdlib>
#include <cstring>
#define STUB(name) extern "C" __attribute__((weak)) int name() { \\
  if (strstr(#name, "cupti")) return 1; \\
  fputs("fake runtime: " #name " is not modelled\\n", stderr); abort(); }
"""


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def link(library, imports, *arguments):
    """Gives the library a stub for each (name, version) that `arguments` do not define."""
    stubs, script = library.with_suffix(".cc"), library.with_suffix(".map")
    stubs.write_text(STUB + "".join(f"STUB({name})\n" for name in dict(imports)))
    script.write_text(
        "".join(
            f"{node} {{ {' '.join(f'{name};' for name, version in imports if version == node)} }};"
            for node in {version for _, version in imports if version}
        )
    )
    flags = f"-Wl,-Bsymbolic,--version-script={script},-soname,{library.name}"
    run("c++", "-std=c++17", "-shared", "-fPIC", flags, "-o", library, stubs, *arguments)


def build(site):
    libraries = list(site.glob("torch/lib/*.so"))
    folder = LIBRARIES / f"torch-{site.name}"
    folder.mkdir(exist_ok=True)
    needed = set(re.findall(r"\[(lib(?:cu|nccl|nv).*)\]", run("readelf", "-d", *libraries)))
    symbols = run("nm", "--dynamic", "--undefined-only", *libraries)
    imports = set(re.findall(rf" ({NVIDIA}\w*)@?(\S*)", symbols))
    (runtime,) = (name for name in needed if name.startswith("libcudart"))
    of_runtime = {symbol for symbol in imports if symbol[1] == runtime}
    link(
        folder / runtime,
        of_runtime,
        ROOT / "tests/fake_runtime/runtime.cc",
        LIBRARIES / "libcuda.so.1",
        *(
            f"-isystem{path}"
            for path in [*site.glob("nvidia/*/include"), ROOT / "lib/frameworks/torch"]
        ),
    )
    # The driver is loaded before this library, so its functions come before these stubs.
    link(folder / "libstubs.so", imports - of_runtime)
    aliases = dict.fromkeys(needed - {runtime, "libcuda.so.1"}, "libstubs.so")
    for name, target in (aliases | {"libnvidia-ml.so.1": runtime}).items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(target)


if __name__ == "__main__":
    for libraries in ROOT.glob(".cache/torch/*/torch/lib"):
        build(libraries.parents[1])
