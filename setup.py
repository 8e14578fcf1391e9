"""Builds torchnn._C. It does not link libtorch, so torch need not be installed to build it."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path
from typing import NamedTuple

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

# Contraction lets a * b + c be one instruction; Clang would do so only within a line.
FLAGS = ["-ffp-contract=fast", "-Wall", "-Wextra"]
# The kernels need the vector extensions of GCC or Clang, which Visual Studio lacks. So on Windows
# pip fetches Zig's build of Clang. With a target named, Zig does not tune for this processor.
USES_ZIG = sys.platform == "win32"
ZIG = [sys.executable, "-m", "ziglang", "c++", "--target=x86_64-windows-gnu", "-s"]


class Unit(NamedTuple):
    name: str
    text: str
    optimization: str


def translation_units() -> list[Unit]:
    """The files that are compiled. The slowest come first, to keep all cores busy.

    All the ops share one unit for each variant (see csrc/simd/variant.h), so that their common
    code is compiled once. The runtime shares another, so that pybind11 is parsed once.
    """

    def includes(pattern: str) -> str:
        return "".join(f'#include "{Path(name).as_posix()}"\n' for name in sorted(glob(pattern)))

    def variant(real: str, vector_bytes: int, optimization: str) -> Unit:
        text = (
            f"#define TORCHNN_REAL {real}\n"
            f"#define TORCHNN_VECTOR_BYTES {vector_bytes}\n"
            "#if TORCHNN_VECTOR_BYTES == 16 || defined(__x86_64__)\n"
            f"{includes('csrc/ops/*.cpp')}"
            "#endif\n"
        )
        return Unit(f"{real}_in_{vector_bytes}_bytes", text, optimization)

    # Optimization is most of the build's time, so it goes where training spends its own. On x86,
    # 16-byte vectors serve only processors without AVX2.
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return [
        variant("float", 64, "-O3"),
        variant("float", 32, "-O3"),
        variant("float", 16, "-O1" if is_x86 else "-O3"),
        variant("double", 64, "-O2"),
        variant("double", 32, "-O2"),
        variant("double", 16, "-O1" if is_x86 else "-O2"),
        Unit("module", includes("csrc/runtime/*.cpp"), "-O2"),
    ]


class BuildExt(build_ext):
    def run(self) -> None:
        compiler = (os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++").split()[0]
        if not USES_ZIG and shutil.which(compiler) is None:
            raise SystemExit(
                f"torchnn needs a C++17 compiler, and {compiler!r} was not found. Install GCC or "
                "Clang (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`), "
                "or name one in CXX."
            )
        super().run()

    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        if not (self.force or newer_group([*ext.sources, *ext.depends], output)):
            return
        for folder in Path(self.build_temp), output.parent:
            folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda unit: self.compile(ext, unit), translation_units()))
        self.link(ext, objects, output)

    def compile(self, ext: Extension, unit: Unit) -> str:
        source = Path(self.build_temp, f"{unit.name}.cpp")
        source.write_text(unit.text)
        flags = [unit.optimization, *FLAGS, *[f"-I{folder}" for folder in ext.include_dirs]]
        if not USES_ZIG:
            flags += ext.extra_compile_args
            return self.compiler.compile([str(source)], self.build_temp, extra_postargs=flags)[0]
        flags += ["-std=c++17", "-DNDEBUG", *os.environ.get("CPPFLAGS", "").split()]
        flags += [f"-I{folder}" for folder in self.include_dirs]
        subprocess.run([*ZIG, *flags, "-c", source, "-o", source.with_suffix(".obj")], check=True)
        return str(source.with_suffix(".obj"))

    def link(self, ext: Extension, objects: list[str], output: Path) -> None:
        if not USES_ZIG:
            return self.compiler.link_shared_object(
                objects, str(output), extra_postargs=ext.extra_link_args, target_lang="c++"
            )
        python = [f"-L{folder}" for folder in self.library_dirs if Path(folder).is_dir()]
        python.append(f"-lpython{sysconfig.get_config_var('py_version_nodot')}")
        linked = Path(self.build_temp, output.name)  # Zig leaves an import library beside it
        subprocess.run([*ZIG, "-shared", *objects, *python, "-o", linked], check=True)
        shutil.copyfile(linked, output)


setup(
    ext_modules=[
        Pybind11Extension(
            "torchnn._C",
            sorted(glob("csrc/**/*.cpp", recursive=True)),
            depends=["setup.py", *sorted(glob("csrc/**/*.h", recursive=True))],
            include_dirs=["."],
            cxx_std=17,
        )
    ],
    cmdclass={"build_ext": BuildExt},
)
