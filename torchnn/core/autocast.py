"""Following `torch.autocast`, which does not reach into a Function by itself."""

import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.internals import is_view, is_watched

T = TypeVar("T")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of matrix products on this tensor's device, if autocast is on there."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    is_available = device == "cpu" or torch.amp.is_autocast_available(device)
    if is_available and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def no_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """For arithmetic whose dtypes have been settled."""
    if autocast_dtype(tensor) is None:
        return nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def is_castable(tensor: Tensor) -> bool:
    """Autocast leaves float64 alone, and all but floats."""
    return COMPUTE_DTYPE.get(tensor.dtype) is torch.float32


def cast(argument: T, dtype: torch.dtype) -> T | Tensor:
    """What autocast does to an argument."""
    if not isinstance(argument, Tensor) or not is_castable(argument):
        return argument
    if argument.dtype is dtype or not _is_cached_by_pytorch(argument):
        return argument.to(dtype)
    # A layer that is called many times in one autocast region casts its weight once.
    casts, key = _region_cache(argument), (id(argument), dtype, torch.is_grad_enabled())
    if key not in casts:
        casts[key] = argument.to(dtype), argument  # holding the weight keeps its id its own
    return casts[key][0]


def _is_cached_by_pytorch(tensor: Tensor) -> bool:
    is_weight = tensor.dtype is torch.float32 and tensor.requires_grad and tensor.is_leaf
    if not is_weight or is_watched() or is_view(tensor):
        return False
    return torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()


class _Casts(dict[object, tuple[Tensor, Tensor]]):
    """A dict that can be referred to weakly."""


_this_thread = threading.local()


def _region_cache(weight: Tensor) -> _Casts:
    """A dict that is dropped when PyTorch clears its own cache of casts, as the region ends.

    Python cannot reach that cache. So autocast is given a tiny weight to cache, and the dict is
    attached to the autograd node of that weight's cast, which only PyTorch's cache keeps alive.
    """
    casts = getattr(_this_thread, "casts", lambda: None)()
    if casts is None:
        # These hooks hide the product from any outer ones, such as those of checkpointing.
        save_nothing = saved_tensors_hooks(lambda tensor: None, lambda _: weight)
        with torch.enable_grad(), save_nothing:
            tiny = torch.ones(1, 1, dtype=torch.float32, device=weight.device, requires_grad=True)
            node = torch.mm(tiny, tiny).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
        node.metadata["torchnn"] = casts = _Casts()  # type: ignore[index, union-attr]
        _this_thread.casts = weakref.ref(casts)
    return casts
