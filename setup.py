"""Builds torchnn._C. It does not link libtorch, so torch need not be installed to build it."""

import os
import shutil
import sysconfig
from copy import copy
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def translation_units() -> dict[str, str]:
    """The text of each file that is compiled. The slowest sort first, to keep all cores busy.

    All the ops share one unit for each variant (see csrc/simd/variant.h), so that their common
    code is compiled once. The runtime shares another, so that pybind11 is parsed once.
    """

    def includes(pattern: str) -> str:
        return "".join(f'#include "{Path(name).as_posix()}"\n' for name in sorted(glob(pattern)))

    units = {"module": includes("csrc/runtime/*.cpp")}
    for real, bits in ("float", 32), ("double", 64):
        for vector_bytes in 16, 32, 64:
            units[f"float{bits}_in_{vector_bytes}_bytes"] = (
                f"#define TORCHNN_REAL {real}\n"
                f"#define TORCHNN_VECTOR_BYTES {vector_bytes}\n"
                "#if TORCHNN_VECTOR_BYTES == 16 || defined(__x86_64__)\n"
                f"{includes('csrc/ops/*.cpp')}"
                "#endif\n"
            )
    return units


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

    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp, "units")
        folder.mkdir(parents=True, exist_ok=True)
        sources = []
        for name, text in translation_units().items():
            source = folder / f"{name}.cpp"
            if not source.exists() or source.read_text() != text:
                source.write_text(text)
            sources.append(str(source))
        units = copy(ext)
        units.sources, units.depends = sources, ext.sources + ext.depends
        super().build_extension(units)


ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "torchnn._C",
            sorted(glob("csrc/**/*.cpp", recursive=True)),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            include_dirs=["."],
            cxx_std=17,
            # Contraction lets a * b + c be one instruction; Clang would do so only within a line.
            extra_compile_args=["-O3", "-ffp-contract=fast", "-Wall", "-Wextra"],
        )
    ],
    cmdclass={"build_ext": BuildExt},
)
