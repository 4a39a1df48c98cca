"""Builds libunipool.so and the Python extensions with a C compiler alone."""

import shutil
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

LIBRARY_FOLDERS = ["lib/core/*", "lib/features/*", "lib/intercept", "lib/frameworks/hooks"]
HEADERS = sorted(
    path for folder in ["include/*", "lib/core", *LIBRARY_FOLDERS] for path in glob(f"{folder}/*.h")
)
TORCH_SOURCES = [
    *glob("lib/frameworks/torch/*.*"),
    *glob("lib/frameworks/torch/crt/*.h"),
    "lib/core/adapter.h",
]
# auditwheel tells which C library a module is for by its link to one.
LINK_LIBC = ["-Wl,--no-as-needed", "-lc"]

core = Extension(
    "unipool.libunipool",
    sorted(path for folder in LIBRARY_FOLDERS for path in glob(f"{folder}/*.c")),
    depends=[*HEADERS, "lib/exports.map"],
    include_dirs=[".", "include"],
    define_macros=[("_GNU_SOURCE", None)],
    extra_compile_args=["-std=c11", "-O2", "-fexceptions", "-fvisibility=hidden"],
    extra_link_args=[
        "-pthread",
        "-ldl",
        "-Wl,-soname,libunipool.so,-z,nodelete,--version-script=lib/exports.map",
    ],
)

tensorflow_plugin = Extension(
    "unipool.libunipool_tensorflow",
    ["lib/frameworks/tensorflow/plugin.c"],
    define_macros=[("_GNU_SOURCE", None)],
    extra_link_args=["-ldl", "-Wl,-rpath,$ORIGIN"],
)


def python_extension(name: str, sources: str) -> Extension:
    return Extension(
        f"unipool.{name}",
        sorted(glob(sources)),
        depends=[*HEADERS, *glob(str(Path(sources).with_suffix(".h")))],
        include_dirs=[".", "include"],
        libraries=["unipool"],
        extra_compile_args=["-O2"],
        extra_link_args=["-Wl,-rpath,$ORIGIN", *LINK_LIBC],
        py_limited_api=True,
    )


python_extensions = [
    python_extension("_cupy_allocator", "lib/frameworks/cupy/allocator.c"),
    python_extension("_cupy_copies", "lib/frameworks/cupy/copies.c"),
    python_extension("_cupy_pinned", "lib/frameworks/cupy/pinned.c"),
    python_extension("_frames", "lib/python/native/*.c"),
]


class Build(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if "libunipool" in fullname:
            return fullname.replace(".", "/") + ".so"
        return str(super().get_ext_filename(fullname))

    def build_extensions(self) -> None:
        package = Path(self.get_ext_fullpath(core.name)).parent
        for extension in python_extensions:
            extension.library_dirs = [str(package)]
        # A Python's own library folder is often among the flags, and has no place in a wheel.
        self.compiler.linker_so = [f for f in self.compiler.linker_so if "-rpath" not in f]
        self.parallel = None
        super().build_extensions()
        shutil.copytree("include", package / "include", dirs_exist_ok=True)
        shutil.copy("lib/frameworks/tensorflow/unipool-tensorflow.pth", package.parent)
        shutil.copy("lib/python/unipool-ipc.pth", package.parent)
        for source in TORCH_SOURCES:
            copy = package / "source" / source
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)


setup(
    ext_modules=[core, tensorflow_plugin, *python_extensions],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
