"""Builds torchnn._C. It does not link libtorch, so torch need not be installed to build it."""

import os
import shutil
import sysconfig
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext


class BuildExt(build_ext):
    def run(self) -> None:
        compiler = (os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++").split()[0]
        if shutil.which(compiler) is None:
            raise SystemExit(
                f"torchnn needs a C++17 compiler, and {compiler!r} was not found. Install GCC or "
                "Clang (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`), "
                "or name one in CXX."
            )
        super().run()


ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "torchnn._C",
            sorted(glob("csrc/**/*.cpp", recursive=True)),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            cxx_std=17,
            # Contraction lets a * b + c be one instruction; Clang would do so only within a line.
            extra_compile_args=["-O3", "-ffp-contract=fast", "-Wall", "-Wextra"],
        )
    ],
    cmdclass={"build_ext": BuildExt},
)
