"""The C++ kernels. Torch allocates every result, and the extension fills it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, empty_like

from torchnn.backends.eager import Eager, allocate_loss
from torchnn.backends.reference import Grads
from torchnn.dtypes import COMPUTE_DTYPE
from torchnn.extension import _C
from torchnn.options import LossOptions

# Below this many multiply-adds a call into a library costs about as much as the arithmetic.
SMALL_PRODUCT = 1 << 21
# A chain with fewer activations than this holds them all at once, and takes one call each way.
SMALL_CHAIN = 1 << 18


def _dtypes_for_library() -> frozenset[torch.dtype]:
    """The dtypes whose large products torch's libraries compute faster than our kernel does.

    MKL is tuned for Intel and leaves AMD's cores partly idle. Half precision is fast in torch only
    where the processor multiplies it natively. Our blocking is tuned for AVX2 and up.
    """
    if _C.instruction_set() == "default":
        return frozenset(COMPUTE_DTYPE)
    dtypes = set() if _C.is_amd else {torch.float32, torch.float64}
    if _C.has_bfloat16:
        dtypes |= {torch.bfloat16} if _C.is_amd else {torch.bfloat16, torch.float16}
    return frozenset(dtypes)


def _mergeable(tensor: Tensor) -> Tensor:
    """A tensor whose dimensions the kernels can merge into two or three."""
    return tensor if tensor.dim() <= 2 else tensor.contiguous()


def _map(formula: str, *inputs: Tensor, scale: float = 1.0) -> Tensor:
    output = empty_like(inputs[-1])
    _C.map(formula, output, inputs, scale)
    return output


class Cpu(Eager):
    library_dtypes = _dtypes_for_library()

    # ---- Activations.

    def relu(self, x: Tensor) -> Tensor:
        return _map("relu", x)

    def relu_backward(self, grad: Tensor, y: Tensor) -> Tensor:
        return _map("relu_backward", grad, y)

    def sigmoid(self, x: Tensor) -> Tensor:
        return _map("sigmoid", x)

    def sigmoid_backward(self, grad: Tensor, y: Tensor) -> Tensor:
        return _map("sigmoid_backward", grad, y)

    def step(self, x: Tensor) -> Tensor:
        return _map("step", x)

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        y = x.new_empty(*x.shape)
        _C.softmax_forward(y, _mergeable(x), dim)
        return y

    def softmax_backward(self, grad: Tensor, y: Tensor, dim: int) -> Tensor:
        grad_x = y.new_empty(*y.shape)
        _C.softmax_backward(grad_x, _mergeable(grad), _mergeable(y), dim)
        return grad_x

    # ---- Products.

    def prefers_library(self, left: Tensor, outputs: int) -> bool:
        """The one rule for who multiplies `left` by a matrix of `outputs` columns."""
        return left.dtype in self.library_dtypes and left.numel() * outputs >= SMALL_PRODUCT

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> None:
        if left.dtype is right.dtype and self.prefers_library(left, out.shape[1]):
            super().multiply(out, left, right, addend)
        else:
            _C.multiply(out, left, right, addend)

    def dense(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none"
    ) -> Tensor:
        outputs = weight.shape[0]
        if self.prefers_library(x, outputs):
            return super().dense(x, weight, bias, activation)
        y = x.new_empty(*x.shape[:-1], outputs)
        _C.dense_forward((y,), _mergeable(x), (weight, bias), (activation,))
        return y

    def dense_backward(
        self, grad: Tensor, x: Any, weight: Any, needs: Sequence[bool], x_activation: str = "none"
    ) -> Grads:
        known = weight if x is None else x
        if known is None or self.prefers_library(grad, known.shape[-1]):
            return super().dense_backward(grad, x, weight, needs, x_activation)
        *batch, outputs = grad.shape
        features = known.shape[-1]
        grads = (
            grad.new_empty(*batch, features) if needs[0] else None,
            grad.new_empty(outputs, features) if needs[1] else None,
            grad.new_empty(outputs) if needs[2] else None,
        )
        # An operand that no gradient needs is not read, and its own gradient gives its shape.
        x = grads[0] if x is None else _mergeable(x)
        parameters = (grads[1] if weight is None else weight, None)
        _C.dense_backward(grads, _mergeable(grad), x, x_activation, parameters, ("none",), (None,))
        return grads

    def is_small_chain(self, x: Tensor, parameters: Sequence[Any]) -> bool:
        weights = parameters[::2]
        rows = x.numel() // x.shape[-1]
        if rows * sum([weight.shape[0] for weight in weights]) >= SMALL_CHAIN:
            return False
        return x.dtype not in self.library_dtypes or all(
            rows * weight.numel() < SMALL_PRODUCT for weight in weights
        )

    def chain(
        self, x: Tensor, parameters: Sequence[Any], activations: Sequence[str], keep: bool
    ) -> list[Any]:
        if not self.is_small_chain(x, parameters):
            return super().chain(x, parameters, activations, keep)
        batch = x.shape[:-1]
        if keep:
            outputs: list[Any] = [x.new_empty(*batch, w.shape[0]) for w in parameters[::2]]
        else:
            outputs = [None] * len(activations)
            outputs[-1] = x.new_empty(*batch, parameters[-2].shape[0])
        _C.dense_forward(outputs, _mergeable(x), parameters, activations)
        return outputs

    def chain_backward(
        self,
        grad: Tensor,
        inputs: list[Tensor],
        parameters: Sequence[Any],
        activations: Sequence[str],
        needs: Sequence[bool],
    ) -> Grads:
        if not self.is_small_chain(inputs[0], parameters):
            return super().chain_backward(grad, inputs, parameters, activations, needs)
        x = _mergeable(inputs[0])
        grads = [empty_like(t) if need else None for t, need in zip((x, *parameters), needs)]
        outputs = (*inputs[1:], None)
        _C.dense_backward(grads, _mergeable(grad), x, "none", parameters, activations, outputs)
        return grads

    # ---- Losses.

    def squared_error(self, x: Tensor, target: Tensor, reduction: str) -> Tensor:
        loss = empty_like(x) if reduction == "none" else x.new_empty(())
        _C.map("squared_error", loss, (target, x), 1 / x.numel() if reduction == "mean" else 1.0)
        return loss

    def squared_error_backward(
        self, grad: Tensor, x: Tensor, target: Tensor, reduction: str
    ) -> Tensor:
        scale = 1 / x.numel() if reduction == "mean" else 1.0
        return _map("squared_error_backward", grad, target, x, scale=-scale)

    def categorical_cross_entropy(
        self, p: Tensor, target: Tensor, reduction: str, eps: float
    ) -> Tensor:
        low, high = (bound.item() for bound in p.aminmax())
        if low < -0.01 or high > 1.01:
            raise ValueError(
                f"input must hold probabilities, but ranges from {low:.3g} to {high:.3g}. "
                "For logits, use softmax_cross_entropy."
            )
        if target.dim() < p.dim():
            _C.check_labels(target, p.shape[1], 0)  # 0 is a class anyway: nothing else is let by
        return super().categorical_cross_entropy(p, target, reduction, eps)

    def loss(
        self,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        keep: bool,
        shard: tuple[int, int] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        loss, statistics = allocate_loss(logits, options, keep)
        _C.loss_forward(loss, statistics, logits, target, weight, options, shard)
        return loss, statistics

    def loss_backward(
        self,
        grad: Tensor,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        statistics: Any,
        out: Tensor | None = None,
        shard: tuple[int, int] | None = None,
    ) -> Tensor:
        out = empty_like(logits) if out is None else out
        _C.loss_backward(out, grad, statistics, logits, target, weight, options, shard)
        return out

    # ---- The chunked head.

    def logits_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in self.library_dtypes else COMPUTE_DTYPE[dtype]

    def kept_rows(self, labels: Tensor, classes: int, ignore_index: int) -> Tensor | None:
        if _C.check_labels(labels, classes, ignore_index) == 0:
            return None
        return super().kept_rows(labels, classes, ignore_index)

    def add_rows(self, total: Tensor, rows: Tensor) -> None:
        # Tensor.sum would first widen all of a half-precision chunk.
        _C.multiply(total, total.new_ones(rows.shape[0]), rows, total)


cpu = Cpu()
