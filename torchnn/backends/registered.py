"""The back end for torch.compile and dispatch modes, which see a kernel only as a registered op."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from torchnn.backends import library
from torchnn.backends.cpu import SMALL_CHAIN
from torchnn.backends.reference import Grads, Head, HeadResult, Reference, reference
from torchnn.internals import TRACING_TENSORS
from torchnn.options import LossOptions


def _with_gaps(results: Sequence[Tensor], present: Sequence[bool]) -> list[Any]:
    remaining = list(results)
    return [remaining.pop(0) if is_present else None for is_present in present]


def _is_compiling_for_cpu(tensor: Tensor) -> bool:
    """Modes that watch real tensors count or cache products, and are best shown torch's own."""
    return tensor.is_cpu and type(tensor) in TRACING_TENSORS


def _is_small_chain(x: Tensor, parameters: Sequence[Any]) -> bool:
    """One op a layer lets the compiler free each layer's memory, but costs more calls."""
    hidden = prod(x.shape[:-1]) * sum(weight.shape[0] for weight in parameters[::2])
    return _is_compiling_for_cpu(x) and type(hidden) is int and 0 < hidden <= SMALL_CHAIN


class Registered(Reference):
    """Off the CPU only the softmax losses have kernels, and the compiler is left the rest."""

    def _map(self, method: str, *inputs: Tensor) -> Tensor:
        if not _is_compiling_for_cpu(inputs[-1]):
            return getattr(reference, method)(*inputs)
        return library.elementwise(inputs, method)[0]

    def relu(self, x: Tensor) -> Tensor:
        return self._map("relu", x)

    def relu_backward(self, grad: Tensor, y: Tensor) -> Tensor:
        return self._map("relu_backward", grad, y)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self._map("sigmoid", x)

    def sigmoid_backward(self, grad: Tensor, y: Tensor) -> Tensor:
        return self._map("sigmoid_backward", grad, y)

    def step(self, x: Tensor) -> Tensor:
        return self._map("step", x)

    def squared_error(self, x: Tensor, target: Tensor, reduction: str) -> Tensor:
        if not _is_compiling_for_cpu(x):
            return super().squared_error(x, target, reduction)
        return library.squared_error(x, target, reduction)[0]

    def squared_error_backward(
        self, grad: Tensor, x: Tensor, target: Tensor, reduction: str
    ) -> Tensor:
        if not _is_compiling_for_cpu(x):
            return super().squared_error_backward(grad, x, target, reduction)
        return library.squared_error_backward(grad, x, target, reduction)[0]

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        return library.softmax(x, dim)[0] if x.is_cpu else super().softmax(x, dim)

    def softmax_backward(self, grad: Tensor, y: Tensor, dim: int) -> Tensor:
        if not y.is_cpu:
            return super().softmax_backward(grad, y, dim)
        return library.softmax_backward(grad, y, dim)[0]

    def dense(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none"
    ) -> Tensor:
        if not _is_compiling_for_cpu(x):
            return super().dense(x, weight, bias, activation)
        return library.dense(x, weight, bias, activation)[0]

    def dense_backward(
        self, grad: Tensor, x: Any, weight: Any, needs: Sequence[bool], x_activation: str = "none"
    ) -> Grads:
        if not _is_compiling_for_cpu(grad):
            return super().dense_backward(grad, x, weight, needs, x_activation)
        return _with_gaps(library.dense_backward(grad, x, weight, needs, x_activation), needs)

    def chain(
        self, x: Tensor, parameters: Sequence[Any], activations: Sequence[str], keep: bool
    ) -> list[Any]:
        if not _is_small_chain(x, parameters):
            return super().chain(x, parameters, activations, keep)
        present = [keep] * (len(activations) - 1) + [True]
        return _with_gaps(library.chain(x, parameters, activations, keep), present)

    def chain_backward(
        self,
        grad: Tensor,
        inputs: list[Tensor],
        parameters: Sequence[Any],
        activations: Sequence[str],
        needs: Sequence[bool],
    ) -> Grads:
        if not _is_small_chain(inputs[0], parameters):
            return super().chain_backward(grad, inputs, parameters, activations, needs)
        return _with_gaps(
            library.chain_backward(grad, inputs, parameters, activations, needs), needs
        )

    def categorical_cross_entropy(
        self, p: Tensor, target: Tensor, reduction: str, eps: float
    ) -> Tensor:
        return library.categorical_cross_entropy(p, target, reduction, eps)[0]

    def categorical_cross_entropy_backward(
        self, grad: Tensor, p: Tensor, target: Tensor, reduction: str, eps: float
    ) -> Tensor:
        if not _is_compiling_for_cpu(p):
            return super().categorical_cross_entropy_backward(grad, p, target, reduction, eps)
        return library.categorical_cross_entropy_backward(grad, p, target, reduction, eps)[0]

    def loss(
        self,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        keep: bool,
    ) -> tuple[Tensor, Tensor | None]:
        results = library.loss(logits, target, weight, keep, *options)
        return results[0], results[1] if keep else None

    def loss_backward(
        self,
        grad: Tensor,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        statistics: Any,
        in_place: bool = False,
    ) -> Tensor:
        assert not in_place, "a registered op changes none of its arguments"
        return library.loss_backward(grad, logits, target, weight, statistics, *options)[0]

    def head(
        self,
        head: Head,
        options: LossOptions,
        predicts: bool,
        needs: Sequence[bool],
        grad: Tensor | None,
    ) -> HeadResult:
        results = library.head(*head, grad, predicts, needs, *options)
        loss, predictions, *grads = _with_gaps(results, (True, predicts, *needs))
        return HeadResult(loss, predictions, grads)


registered = Registered()
