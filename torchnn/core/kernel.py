"""A kernel is declared once, and its routes and its `torch.library` op follow from that.

    @kernel(cpu=_C.relu, device=torch.relu, shapes=like_last)
    def relu_forward(x: Tensor) -> Tensor:
        return torch.where(x <= 0, 0, x)

The decorated function is the *formula*: plain, differentiable torch ops that define the result.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Generic, ParamSpec, TypeVar
from warnings import warn

import torch
from torch import Tensor, is_grad_enabled

from torchnn.core.extension import _C
from torchnn.core.internals import (
    TRACING_TENSORS,
    is_recording_for_export,
    is_transformed,
    is_watched,
)
from torchnn.core.library import Route as Route
from torchnn.core.library import define_op

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
Grads = Sequence[Tensor | None]

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
KERNELS: list["Kernel[..., object]"] = []  # for the tests, which send them all down one route


def add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """The sum of two gradients, either of which may be missing."""
    return b if a is None else a if b is None else a + b


def when_compiling_for_cpu(first: Tensor, *_: object) -> bool:
    """The usual rule for showing a kernel as one opaque op.

    On a GPU the compiler does better with the formula, which it can fuse. Modes that watch real
    tensors count or cache products, and so must see torch's own.
    """
    return first.is_cpu and type(first) in TRACING_TENSORS


def decline(*_: object) -> object:
    return NotImplemented


def always(*_: object) -> bool:
    return True


def like_last(*tensors: Tensor) -> Tensor:
    """The result of an elementwise kernel."""
    return torch.empty_like(tensors[-1])


class Kernel(Generic[P, R]):
    """One step of an op. Calling it takes the fastest route that is right for the call."""

    def __init__(
        self,
        formula: Callable[P, R],
        cpu: Route,
        device: Route,
        has_triton: bool,
        shapes: Route | None,
        is_opaque: Callable[..., bool],
    ) -> None:
        self.formula, self.cpu, self.device = formula, cpu, device
        self.has_triton, self.is_opaque = has_triton, is_opaque
        self.op = None if shapes is None else define_op(formula, shapes, cpu, self._without_cpp)
        KERNELS.append(self)

    def __call__(self, *args: P.args, **_: P.kwargs) -> R:
        if is_watched():
            return self._for_watcher(args)(*args)
        if is_grad_enabled():  # the result will itself be differentiated
            check_storage(*_tensors(args))
            return self.formula(*args)  # type: ignore[call-arg]
        result = self.cpu(*args)
        return self._without_cpp(*args) if result is NotImplemented else result

    def direct(self, *args: P.args, **_: P.kwargs) -> R:
        """Computes on the spot, for a caller that is itself part of a kernel."""
        result = self.cpu(*args)
        return self._without_cpp(*args) if result is NotImplemented else result

    def native(self, *args: P.args, **_: P.kwargs) -> R:
        """As `direct`, but gives NotImplemented where that would take the formula."""
        result = self.cpu(*args)
        return self._on_device(args) if result is NotImplemented else result

    def triton(self) -> Route:
        """The function of the formula's name, in the file of the op's name."""
        op = self.formula.__module__.rpartition(".")[2]
        return getattr(import_module(f"torchnn.triton.{op}"), self.formula.__name__)

    def _without_cpp(self, *args: Any) -> R:
        result = self._on_device(args)
        return self.formula(*args) if result is NotImplemented else result  # type: ignore[call-arg]

    def _on_device(self, args: Sequence[Any]) -> R:
        if not all(map(holds_values, _tensors(args))):
            return NotImplemented
        use_triton = self.has_triton and args[0].is_cuda and triton_works()
        return self.triton()(*args) if use_triton else self.device(*args)

    def _for_watcher(self, args: Sequence[object]) -> Route:
        if self.op is None or is_grad_enabled() or is_transformed() or is_recording_for_export():
            return self.formula
        is_plain = all(type(t) in PLAIN_TENSORS + TRACING_TENSORS for t in _tensors(args))
        return self.op if is_plain and self.is_opaque(*args) else self.formula


def kernel(
    *,
    cpu: Route = decline,
    device: Route = decline,
    has_triton: bool = False,
    shapes: Route | None = None,
    is_opaque: Callable[..., bool] = when_compiling_for_cpu,
) -> Callable[[Callable[P, R]], Kernel[P, R]]:
    """Declares a kernel. Every function here takes the formula's arguments, by position.

    cpu         The C++ kernel.
    device      Torch's own kernels, for plain tensors that `cpu` does not take.
    has_triton  Whether `torchnn/triton/<op>.py` has a function of the formula's name.
    shapes      Allocates the results, empty. With it the kernel is a `torch.library` op.
    is_opaque   Whether a compiler or a dispatch mode is shown that op, rather than the formula.

    `cpu` and `device` may decline, by returning NotImplemented. The formula takes what is left,
    and tensor subclasses, `torch.func` and second derivatives.
    """
    return lambda formula: Kernel(formula, cpu, device, has_triton, shapes, is_opaque)


def _tensors(args: Sequence[object]) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, (list, tuple)):
            yield from _tensors(arg)


def check_storage(*tensors: Tensor) -> None:
    """Raises for a CPU tensor whose storage has been freed, on which torch's ops could crash."""
    for tensor in tensors:
        _C.are_readable(tensor)


def holds_values(tensor: Tensor) -> bool:
    """Whether this is a plain tensor whose values lie in its memory, on whatever device."""
    if type(tensor) not in PLAIN_TENSORS or tensor.is_meta:
        return False
    if tensor.is_cpu:
        return _C.are_readable(tensor)
    try:
        return tensor.numel() > 0 and tensor.data_ptr() != 0 and not tensor.is_neg()
    except RuntimeError:  # a wrapper with no memory of its own
        return False


@cache
def triton_works() -> bool:
    if find_spec("triton") is None:
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds Triton's launcher, which needs a C compiler
    except Exception as error:
        warn(f"torchnn cannot use Triton, so its CUDA losses will be slower: {error}", stacklevel=1)
        return False
    return True
