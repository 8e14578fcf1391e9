"""Loads the C++ extension, lends it PyTorch's threads and chooses its instruction set."""

import ctypes
import os
import sys
from functools import lru_cache, partial
from math import prod
from typing import Any

import torch

try:
    import torchnn._C as _C
except ModuleNotFoundError as error:
    raise ImportError(
        "torchnn's C++ extension is not built for this Python. Run `pip install -e .` in the "
        "torchnn checkout, or leave that folder if torchnn is installed elsewhere."
    ) from error

_INSTRUCTION_SETS = ("avx512", "avx2", "default")

# A search for a symbol goes on through the libraries that a library links to, wherever they lie.
# On Windows it does not, but there a library that is loaded can be found by its name.
_LIBRARIES = (
    ["torch_cpu.dll", "torch_python.dll"] if sys.platform == "win32" else [torch._C.__file__]
)
_libraries = [ctypes.CDLL(name) for name in _LIBRARIES]


def _find(symbol: str) -> Any:
    return next((getattr(each, symbol) for each in _libraries if hasattr(each, symbol)), None)


def _address_of(symbol: str) -> int:
    return ctypes.cast(_find(symbol), ctypes.c_void_p).value or 0


def _choose_instruction_set() -> str:
    limit = os.environ.get("TORCHNN_CPU_CAPABILITY", "").lower() or _INSTRUCTION_SETS[0]
    if limit not in _INSTRUCTION_SETS:
        raise ValueError(
            f"TORCHNN_CPU_CAPABILITY must be one of {', '.join(_INSTRUCTION_SETS)}, got {limit!r}"
        )
    allowed = _INSTRUCTION_SETS[_INSTRUCTION_SETS.index(limit) :]
    return next(name for name in _C.supported_instruction_sets() if name in allowed)


@lru_cache(1024)
def _template(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """A tensor with this shape and one element of memory, from which `empty_like` makes results."""
    stride = int(prod(shape) == 1)  # empty_like would keep the zero strides of one element
    return torch.empty_strided(shape, [stride] * len(shape), dtype=dtype, device="cpu")


def _survive_forks() -> None:
    """A forked child has none of its parent's OpenMP threads, and would wait for them forever.

    Our kernels start those threads in programs where torch alone would not. So the threads are
    stopped before a fork, and each process starts its own when it next needs them.
    """
    if pause := _find("omp_pause_resource_all"):
        omp_pause_soft = 1
        os.register_at_fork(before=partial(pause, omp_pause_soft))
    else:  # OpenMP before 5.0. DataLoader does the same in its workers.
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def build_info() -> dict[str, str | int]:
    """The instruction set and the number of threads in use, and what built the kernels."""
    return {
        "instruction_set": _C.instruction_set(),
        "threads": torch.get_num_threads(),
        "compiler": _C.compiler,
        "torch": str(torch.__version__),
    }


if torch.__version__ < "2.10.0.dev":
    raise ImportError(f"torchnn needs torch 2.10 or later, and found {torch.__version__}")
_C.connect(torch, _template, _address_of)
_C.use_instruction_set(_choose_instruction_set())
if hasattr(os, "register_at_fork"):
    _survive_forks()
