"""Who does the arithmetic. Each back end overrides what it does better than the one it extends.

Reference     the formulas in differentiable torch ops; right for every tensor
  Registered  the kernels as torch.library ops, for torch.compile and whatever else watches ops
  Eager       plain tensors on any device: writes in place, and takes the logits in chunks
    Cpu       the C++ kernels
    Cuda      the Triton kernels
    ClassSharded  either of those on each rank's share of the classes
"""

from functools import cache
from importlib.util import find_spec
from warnings import warn

import torch
from torch import Tensor, is_grad_enabled

from torchnn.backends.cpu import cpu
from torchnn.backends.eager import eager
from torchnn.backends.reference import Head, Reference, reference
from torchnn.extension import _C
from torchnn.internals import TRACING_TENSORS, is_intercepted, is_transformed
from torchnn.options import LossOptions

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def choose(*tensors: Tensor | None) -> Reference:
    """The back end for a forward or backward pass over these tensors, the first not being None."""
    if is_grad_enabled():  # this pass will itself be differentiated
        return reference
    if not is_intercepted():
        return cpu if _C.are_readable(*tensors) else choose_by_device(*tensors)
    if is_transformed() or is_recording_for_export():
        return reference
    if not _are(PLAIN_TENSORS + TRACING_TENSORS, tensors):
        return reference
    from torchnn.backends.registered import registered

    return registered


def choose_by_device(*tensors: Tensor | None) -> Reference:
    """The back end that computes on the spot, for a caller that knows nothing is watching."""
    if _C.are_readable(*tensors):
        return cpu
    first = tensors[0]
    assert first is not None
    if first.is_cpu or first.is_meta or not _are(PLAIN_TENSORS, tensors):
        return reference
    if not all(tensor is None or _holds_its_values(tensor) for tensor in tensors):
        return reference
    return _cuda() if first.is_cuda else eager


def is_faster_unfused(head: Head, options: LossOptions) -> bool:
    """Whether a head is so small that Dense and the loss are best run one after the other."""
    return not is_intercepted() and _C.are_readable(*head) and cpu.is_faster_unfused(head, options)


def has_loss_kernel(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and _cuda() is not eager)


def is_recording_for_export() -> bool:
    """Whether a program is being recorded that should run without torchnn."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def check_labels(labels: Tensor, classes: int, ignore_index: int) -> None:
    """Raises for a label out of range, wherever looking costs no wait for a device."""
    if not is_intercepted() and _C.are_readable(labels):
        _C.check_labels(labels.reshape(-1), classes, ignore_index)


def _are(types: tuple[type, ...], tensors: tuple[Tensor | None, ...]) -> bool:
    return all(tensor is None or type(tensor) in types for tensor in tensors)


def _holds_its_values(tensor: Tensor) -> bool:
    try:
        return tensor.numel() > 0 and tensor.data_ptr() != 0 and not tensor.is_neg()
    except RuntimeError:  # a wrapper with no memory of its own
        return False


@cache
def _cuda() -> Reference:
    if find_spec("triton") is None:
        return eager
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds Triton's launcher, which needs a C compiler
    except Exception as error:
        warn(f"torchnn cannot use Triton, so its CUDA losses will be slower: {error}", stacklevel=1)
        return eager
    from torchnn.backends.cuda import cuda

    return cuda
