"""What the activations share. Each declares two kernels, and gets its Function from here."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.function import Function
from torchnn.core.kernel import Kernel
from torchnn.core.run import run


class BoundKernel:
    """A kernel whose last argument is fixed."""

    def __init__(self, kernel: Kernel[..., Tensor], last: float) -> None:
        self.kernel, self.last = kernel, last

    def __call__(self, *tensors: Tensor) -> Tensor:
        return self.kernel(*tensors, self.last)

    def direct(self, *tensors: Tensor) -> Tensor:
        return self.kernel.direct(*tensors, self.last)

    def formula(self, *tensors: Tensor) -> Tensor:
        return self.kernel.formula(*tensors, self.last)


class BoundActivation:
    """An activation with its parameter, from a name such as "leaky_relu:0.01"."""

    def __init__(self, plain: type["Activation"], parameter: float) -> None:
        self.forward_kernel = BoundKernel(plain.forward_kernel, parameter)
        self.backward_kernel = BoundKernel(plain.backward_kernel, parameter)
        self.backward_needs_input = plain.backward_needs_input


class _Activations(dict[str, "type[Activation] | BoundActivation"]):
    def __missing__(self, name: str) -> BoundActivation:
        stem, _, parameter = name.partition(":")
        plain = self.get(stem)
        if not isinstance(plain, type):
            raise KeyError(name)
        return BoundActivation(plain, float(parameter))  # not kept, as a slope may change each step


# By the names under which Sequential and the C++ products know them.
ACTIVATIONS = _Activations()

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)

# These three also take the name "none", for the identity.


def activated(name: str, z: Tensor) -> Tensor:
    return z if name == "none" else ACTIVATIONS[name].forward_kernel(z)


def reads_input(name: str) -> bool:
    """Whether the activation's *gate*, which is what its backward reads, is its input."""
    return name != "none" and ACTIVATIONS[name].backward_needs_input


def times_slope(name: str, grad: MaybeTensor, gate: Tensor | None) -> MaybeTensor:
    if grad is None or name == "none":
        return grad
    return ACTIVATIONS[name].backward_kernel(grad, gate)  # type: ignore[arg-type]


class Activation(Function):
    """y = f(x) for each element, so dx = g f'(x). A subclass sets these four, and gets the rest."""

    name: ClassVar[str]
    forward_kernel: ClassVar[Kernel[..., Tensor]]
    # Takes g, and x if `backward_needs_input` or else y. Needing only y lets x be freed.
    backward_kernel: ClassVar[Kernel[..., Tensor]]
    backward_needs_input: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ACTIVATIONS[cls.name] = cls
            for method in _methods(
                cls.forward_kernel, cls.backward_kernel, cls.backward_needs_input
            ):
                if method.__name__ not in vars(cls):
                    setattr(cls, method.__name__, staticmethod(method))
        super().__init_subclass__()


def _methods(
    f: Callable[..., Tensor], f_backward: Callable[..., Tensor], needs_input: bool
) -> list[Callable[..., object]]:
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = f(x)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if needs_input else y)
        return y

    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return f_backward(grad, *ctx.saved_tensors)

    def jvp(ctx: Any, x_dot: Tensor, *_: None) -> Tensor:
        return f_backward(x_dot, *ctx.saved_tensors)

    return [forward, backward, jvp]


def activate(function: type[Activation], twin: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Checks a user's input. Integers become floats, and `twin` takes sparse or nested input."""
    if checks.are_alike(input):
        return function.apply_directly(input)
    if checks.is_irregular(input):
        return twin(input)
    checks.real("input", input)
    dtype = input.dtype if input.dtype in COMPUTE_DTYPE else torch.get_default_dtype()
    return run(function, input.to(dtype))
