"""`F.cross_entropy` of deferred logits, computed from the output layer's input and weight."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from torchnn.adopt.recipe import Buffer, Geometry, Product, Step
from torchnn.core import checks
from torchnn.core.autocast import autocast_dtype, no_autocast
from torchnn.core.dtypes import COMPUTE_DTYPE, widen
from torchnn.core.function import Function
from torchnn.core.internals import records_graph, retains_graph
from torchnn.core.kernel import PLAIN_TENSORS, Grads
from torchnn.core.observers import is_observed
from torchnn.core.options import loss_options
from torchnn.ops.dense_cross_entropy import checked_head

aten = torch.ops.aten


def fused_cross_entropy(
    buffer: Buffer,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of `input`, a view of `buffer`, or NotImplemented if it takes the real logits."""
    product = buffer.product
    if product.operands is None or product.is_gradient_observed or is_observed():
        return NotImplemented
    dtype = COMPUTE_DTYPE[input.dtype] if autocast_dtype(input) else input.dtype
    is_usual = (
        (size_average, reduce) == (None, None)
        and type(target) in PLAIN_TENSORS
        and target.dtype is torch.int64
        and input.ndim >= 2
        and target.shape == input.shape[:1] + input.shape[2:]
        and (weight is None or (checks.is_ordinary(weight) and weight.dtype is dtype))
    )
    if not is_usual or (records_graph() and not _descends_from(input.grad_fn, product.node)):
        return NotImplemented
    logits = input.movedim(1, -1)
    if not Geometry.of(logits).has_whole_rows(product.classes):
        return NotImplemented

    x, matrix, bias = product.operands
    sources = [*(step.source for step in buffer.steps), Geometry.of(logits)]
    x = _select_rows(checks.as_rows(x), sources, product.classes)
    try:
        bias, scale, softcap = _fold(buffer.steps, bias)
        options = loss_options(ignore_index, reduction, label_smoothing, scale, softcap, 0)
        bias = None if bias is None else bias.to(x.dtype)
        # Under autocast to their own dtype, half-precision operands give an unrounded loss.
        with torch.autocast(x.device.type, x.dtype) if x.itemsize == 2 else no_autocast(x):
            result = checked_head(x, matrix, bias, target.flatten(), weight, options, False)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        return NotImplemented  # PyTorch's loss gives its own answer, or its own error
    loss = cast(Tensor, result)  # no predictions were asked for
    loss = (loss.view(target.shape) if reduction == "none" else loss).to(dtype)
    if not records_graph():
        return loss

    unfused = partial(
        F.cross_entropy,
        target=target.flatten(),
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    copy = logits.clone(memory_format=torch.contiguous_format)  # deferred too, and so free
    return ForkFunction.apply_directly(loss, copy, product, unfused)


def _descends_from(node: Node | None, ancestor: Node | None) -> bool:
    """Whether only PyTorch's own derivatives lie between the two, and so ours may replace them.

    A user's Function can return the same values and give them another gradient.
    """
    while node is not None and re.fullmatch(r"\w+Backward\d", node.name()):
        node = node.next_functions[0][0]
    return node is ancestor


def _select_rows(x: Tensor, views: Sequence[Geometry], classes: int) -> Tensor:
    """The rows of x whose logits are left after each of these views in turn."""
    rows = every_row = torch.arange(len(x), device="cpu")
    for view in views:
        rows = view.select_rows(rows, classes)
    return x if torch.equal(rows, every_row) else x.index_select(0, rows.to(x.device))


def _fold(steps: Sequence[Step], bias: Tensor | None) -> tuple[Tensor | None, float, float | None]:
    """The steps as the bias, scale s and cap c of `c tanh(s (x Wᵀ + bias) / c)`."""
    scale, scale_in_tanh = 1.0, None
    for _, operation, operands in steps:
        if operation is aten.mul.Tensor:
            scale *= cast(float, operands[0])
        elif operation is aten.div.Tensor:
            scale /= cast(float, operands[0])
        elif operation in (aten.add.Tensor, aten.tanh.default) and scale_in_tanh is not None:
            raise ValueError("only a scale can follow the cap")
        elif operation is aten.add.Tensor:
            unscaled = widen(cast(Tensor, operands[0])).flatten() * (1 / scale)
            bias = unscaled if bias is None else bias + unscaled
        elif operation is aten.tanh.default:
            scale, scale_in_tanh = 1.0, scale
    if scale_in_tanh is None:
        return bias, scale, None
    return bias, scale * scale_in_tanh, abs(scale)  # tanh is odd, so the sign can go inside


class ForkFunction(Function):
    """Passes a fused loss on, and in backward chooses which way its gradient goes.

    That is the fused head, unless someone has asked for the logits' gradient in the meantime, as
    with `retain_grad`. Then the gradient goes through the real logits.
    """

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, logits: Tensor, product: Product, unfused: Callable[..., Tensor]
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.detour = logits, product, unfused  # a saved-tensor hook would read saved logits
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        detour = ctx.detour
        if not retains_graph():
            ctx.detour = None  # a loss that is kept for a log must not keep the weight's copy
        if detour is None or not detour[1].is_gradient_observed:
            return grad, None, None, None
        logits, product, unfused = detour
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad(), no_autocast(grad):
            product.compute()
            rows = checks.as_rows(logits.view(logits.shape))
            loss = unfused(rows.to(grad.dtype)).view(grad.shape)
            [grad] = torch.autograd.grad(loss, rows, grad, create_graph=is_differentiated)
        return None, grad.view(logits.shape), None, None
