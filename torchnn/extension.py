"""Loads the C++ extension, lends it PyTorch's threads and chooses its instruction set."""

import ctypes
import os
from functools import lru_cache
from math import prod

import torch

try:
    import torchnn._C as _C
except ModuleNotFoundError as error:
    raise ImportError(
        "torchnn's C++ extension is not built for this Python. Run `pip install -e .` in the "
        "torchnn checkout, or leave that folder if torchnn is installed elsewhere."
    ) from error

_INSTRUCTION_SETS = ("avx512", "avx2", "default")


def _find(name: str) -> int:
    """The address of a symbol in torch's libraries, or 0."""
    symbol = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    return ctypes.cast(symbol, ctypes.c_void_p).value or 0


def _choose_instruction_set() -> str:
    limit = os.environ.get("TORCHNN_CPU_CAPABILITY", "").lower() or _INSTRUCTION_SETS[0]
    if limit not in _INSTRUCTION_SETS:
        raise ValueError(
            f"TORCHNN_CPU_CAPABILITY must be one of {', '.join(_INSTRUCTION_SETS)}, got {limit!r}"
        )
    allowed = _INSTRUCTION_SETS[_INSTRUCTION_SETS.index(limit) :]
    return next(name for name in _C.supported_instruction_sets() if name in allowed)


@lru_cache(1024)
def model_tensor(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """A tensor with this shape and one element of memory."""
    stride = int(prod(shape) == 1)  # empty_like would keep the zero strides of one element
    return torch.empty_strided(shape, [stride] * len(shape), dtype=dtype, device="cpu")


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
_C.connect(torch, model_tensor, _find)
_C.use_instruction_set(_choose_instruction_set())
