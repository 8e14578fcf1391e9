"""The C++ kernels, and the rule for when a matrix product goes to torch's libraries instead."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from torchnn.backends.eager import Eager
from torchnn.backends.reference import Grads, Head
from torchnn.dtypes import COMPUTE_DTYPE
from torchnn.extension import _C, model_tensor
from torchnn.options import LossOptions

# Up to this many multiply-adds a call into a library costs about as much as the arithmetic.
SMALL_PRODUCT = 1 << 21
ANY_PRODUCT = 1 << 62
# Up to this many hidden values a chain holds them all at once, and takes one call each way.
SMALL_CHAIN = 1 << 18


def product_limits(instruction_set: str, is_amd: bool, has_bfloat16: bool) -> dict[Any, int]:
    """For each dtype, the largest product that our kernel takes. Torch's libraries take the rest.

    MKL is tuned for Intel and leaves AMD's cores partly idle. Half precision is fast in torch only
    where the processor multiplies it natively. Our blocking is tuned for AVX2 and up.
    """
    library_is_faster = {
        torch.float32: not is_amd,
        torch.float64: not is_amd,
        torch.bfloat16: has_bfloat16 and not is_amd,
        torch.float16: has_bfloat16 and not is_amd,
    }
    return {
        dtype: SMALL_PRODUCT if is_faster or instruction_set == "default" else ANY_PRODUCT
        for dtype, is_faster in library_is_faster.items()
    }


def _mergeable(tensor: Tensor) -> Tensor:
    """A tensor whose dimensions the kernels can merge into two or three."""
    return tensor if tensor.ndim <= 2 else tensor.contiguous()


def _is_finite(tensor: Tensor) -> bool:
    if isfinite(tensor.sum()):  # the quickest pass, but it overflows easily in float16
        return True
    return isfinite(tensor.amax()) and isfinite(tensor.amin())


def _is_best_whole(head: Head, ignore_index: int, tolerated: int = 0) -> bool:
    """Whether to compute the ignored rows too. Leaving them out saves products but costs copies."""
    x, linear_weight = head[:2]
    ignored = _C.check_labels(head.target, linear_weight.shape[0], ignore_index)
    if not ignored:
        return True
    saved = ignored * linear_weight.numel()
    is_little = saved < 4 * SMALL_PRODUCT + 64 * x.numel() or ignored <= tolerated
    # The zeros of their gradient must not meet a NaN.
    return is_little and _is_finite(x.detach()) and _is_finite(linear_weight.detach())


class Cpu(Eager):
    limits = product_limits(_C.instruction_set(), _C.is_amd, _C.has_bfloat16)

    # ---- Activations.

    def relu(self, x: Tensor) -> Tensor:
        return _C.map("relu", (x,), 1.0, False)

    def relu_backward(self, grad: Tensor, y: Tensor) -> Tensor:
        return _C.map("relu_backward", (grad, y), 1.0, False)

    def sigmoid(self, x: Tensor) -> Tensor:
        return _C.map("sigmoid", (x,), 1.0, False)

    def sigmoid_backward(self, grad: Tensor, y: Tensor) -> Tensor:
        return _C.map("sigmoid_backward", (grad, y), 1.0, False)

    def step(self, x: Tensor) -> Tensor:
        return _C.map("step", (x,), 1.0, False)

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        return _C.softmax(_mergeable(x), None, dim)

    def softmax_backward(self, grad: Tensor, y: Tensor, dim: int) -> Tensor:
        return _C.softmax(_mergeable(y), _mergeable(grad), dim)

    # ---- Products. `_C.chain` and its backward give None for what is beyond their limits.

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> None:
        limit = self.limits[right.dtype]
        if left.dtype is right.dtype and left.numel() * out.shape[1] > limit:
            super().multiply(out, left, right, addend)
        else:
            _C.multiply(out, left, right, addend)

    def dense(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none"
    ) -> Tensor:
        limits = self.limits[x.dtype], 0
        outputs = _C.chain(_mergeable(x), (weight, bias), (activation,), False, limits)
        return outputs[0] if outputs else super().dense(x, weight, bias, activation)

    def dense_backward(
        self, grad: Tensor, x: Any, weight: Any, needs: Sequence[bool], x_activation: str = "none"
    ) -> Grads:
        if x is None and weight is None:
            return super().dense_backward(grad, x, weight, needs)
        # An operand that no gradient needs is not read, so any tensor of its shape stands in.
        dtype = (weight if x is None else x).dtype
        inputs = [
            model_tensor(dtype, *grad.shape[:-1], weight.shape[1]) if x is None else _mergeable(x)
        ]
        matrix = model_tensor(dtype, grad.shape[-1], x.shape[-1]) if weight is None else weight
        limits = self.limits[dtype], 0
        return _C.chain_backward(
            _mergeable(grad), inputs, (matrix, None), ("none",), x_activation, needs, limits
        ) or super().dense_backward(grad, x, weight, needs, x_activation)

    def chain(
        self, x: Tensor, parameters: Sequence[Any], activations: Sequence[str], keep: bool
    ) -> list[Any]:
        limits = self.limits[x.dtype], SMALL_CHAIN
        return _C.chain(_mergeable(x), parameters, activations, keep, limits) or super().chain(
            x, parameters, activations, keep
        )

    def chain_backward(
        self,
        grad: Tensor,
        inputs: list[Tensor],
        parameters: Sequence[Any],
        activations: Sequence[str],
        needs: Sequence[bool],
    ) -> Grads:
        if grad.ndim > 2:
            grad, inputs[:] = grad.contiguous(), map(_mergeable, inputs)
        limits = self.limits[grad.dtype], SMALL_CHAIN
        return _C.chain_backward(
            grad, inputs, parameters, activations, "none", needs, limits
        ) or super().chain_backward(grad, inputs, parameters, activations, needs)

    # ---- Losses.

    def squared_error(self, x: Tensor, target: Tensor, reduction: str) -> Tensor:
        scale = 1 / x.numel() if reduction == "mean" else 1.0
        return _C.map("squared_error", (target, x), scale, reduction != "none")

    def squared_error_backward(
        self, grad: Tensor, x: Tensor, target: Tensor, reduction: str
    ) -> Tensor:
        scale = 1 / x.numel() if reduction == "mean" else 1.0
        return _C.map("squared_error_backward", (grad, target, x), scale, False)

    def categorical_cross_entropy(
        self, p: Tensor, target: Tensor, reduction: str, eps: float
    ) -> Tensor:
        return _C.categorical(p, target, reduction, eps)

    def categorical_cross_entropy_backward(
        self, grad: Tensor, p: Tensor, target: Tensor, reduction: str, eps: float
    ) -> Tensor:
        return _C.categorical_backward(grad, p, target, reduction, eps)

    def loss(
        self,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        keep: bool,
        shard: tuple[int, int] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        return _C.loss(logits, target, weight, options, keep, shard)

    def loss_backward(
        self,
        grad: Tensor,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        statistics: Any,
        in_place: bool = False,
        shard: tuple[int, int] | None = None,
    ) -> Tensor:
        return _C.loss_backward(grad, logits, target, weight, options, statistics, in_place, shard)

    # ---- The chunked head.

    def is_faster_unfused(self, head: Head, options: LossOptions) -> bool:
        """Whether Dense and then the loss give the same sooner, and within the memory budget."""
        x, linear_weight, _, target, _ = head
        classes, itemsize = linear_weight.shape[0], max(x.itemsize, 4)
        if 2 * x.shape[0] * classes * itemsize > self.chunk_bytes:  # the logits and their gradient
            return False
        if x.itemsize == 2 and x.numel() * classes > self.limits[x.dtype]:
            return False  # only our kernel gives float32 logits
        return target.ndim != 1 or _is_best_whole(head, options.ignore_index, x.shape[0] // 8)

    def logits_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return COMPUTE_DTYPE[dtype] if self.limits[dtype] == ANY_PRODUCT else dtype

    def kept_rows(self, head: Head, ignore_index: int) -> Tensor | None:
        return None if _is_best_whole(head, ignore_index) else super().kept_rows(head, ignore_index)

    def add_rows(self, total: Tensor, rows: Tensor) -> None:
        # Tensor.sum would first widen all of a half-precision chunk.
        _C.multiply(total, total.new_ones(rows.shape[0]), rows, total)


cpu = Cpu()
