"""The C++ kernels, and the rule for when a matrix product goes to torch's libraries instead."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from torchnn.backends.eager import Eager
from torchnn.backends.reference import Grads, Head
from torchnn.dtypes import COMPUTE_DTYPE
from torchnn.extension import _C
from torchnn.options import LossOptions

# Up to this many multiply-adds a call into a library costs about as much as the arithmetic.
SMALL_PRODUCT = 1 << 21
ANY_PRODUCT = 1 << 62
# Up to this many hidden values a chain holds them all at once, and takes one call each way.
SMALL_CHAIN = _C.most_hidden_values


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

    relu, relu_backward = _C.relu, _C.relu_backward
    sigmoid, sigmoid_backward = _C.sigmoid, _C.sigmoid_backward
    step = _C.step
    softmax, softmax_backward = _C.softmax, _C.softmax_backward
    squared_error, squared_error_backward = _C.squared_error, _C.squared_error_backward
    categorical_cross_entropy = _C.categorical_cross_entropy
    categorical_cross_entropy_backward = _C.categorical_cross_entropy_backward

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> None:
        _C.set_product_limits(*self.limits.values())
        if _C.multiply(out, left, right, addend) is NotImplemented:
            super().multiply(out, left, right, addend)

    def dense(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none"
    ) -> Tensor:
        _C.set_product_limits(*self.limits.values())
        if activation == "none":
            y = _C.dense(x, weight, bias)
        elif (y := _C.sequential(x, (weight, bias), (activation,), False)) is not NotImplemented:
            [y] = y
        return super().dense(x, weight, bias, activation) if y is NotImplemented else y

    def dense_backward(
        self, grad: Tensor, x: Any, weight: Any, needs: Sequence[bool], x_activation: str = "none"
    ) -> Grads:
        _C.set_product_limits(*self.limits.values())
        if x_activation == "none":
            grads = _C.dense_backward(grad, x, weight, needs)
        else:
            below = x_activation, x
            grads = _C.sequential_backward(grad, [x], [weight], [None], ["none"], needs, below)
        if grads is NotImplemented:
            return super().dense_backward(grad, x, weight, needs, x_activation)
        return list(grads)

    def chain(
        self, x: Tensor, parameters: Sequence[Any], activations: Sequence[str], keep: bool
    ) -> list[Any]:
        _C.set_product_limits(*self.limits.values())
        outputs = _C.sequential(x, parameters, activations, keep)
        if outputs is NotImplemented:
            return super().chain(x, parameters, activations, keep)
        return [*outputs[1:], outputs[0]]

    def chain_backward(
        self,
        grad: Tensor,
        inputs: list[Tensor],
        parameters: Sequence[Any],
        activations: Sequence[str],
        needs: Sequence[bool],
    ) -> Grads:
        _C.set_product_limits(*self.limits.values())
        grads = _C.sequential_backward(
            grad, inputs, parameters[::2], [*inputs[1:], None], [*activations[:-1], "none"], needs
        )
        if grads is NotImplemented:
            return super().chain_backward(grad, inputs, parameters, activations, needs)
        return grads

    def loss(
        self,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        keep: bool,
        shard: tuple[int, int] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        return _C.softmax_cross_entropy(logits, target, weight, options, keep, shard)[:2]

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
        return _C.softmax_cross_entropy_backward(
            grad, logits, target, weight, options, statistics, in_place, shard
        )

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
