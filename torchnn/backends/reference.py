"""The hand-derived formulas in plain, differentiable torch ops.

This is the text to read first. It never calls the built-in twin of an op, nor autograd. It serves
tensor subclasses, `torch.func` and second derivatives, and defines what the kernels must compute.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnn.backends.loss_formula import (
    LossFormula,
    count_positions,
    reduce,
    spread,
    spread_over_classes,
    subtract_max,
)
from torchnn.dtypes import no_autocast, widen
from torchnn.options import LossOptions

Grads = Sequence[Tensor | None]


class Head(NamedTuple):
    """A Dense layer on (N, features) input, and the softmax loss of its logits."""

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None


class HeadResult(NamedTuple):
    loss: Tensor
    predictions: Tensor | None
    grads: Grads  # of input, linear_weight and linear_bias; possibly in a wider dtype than theirs


def as_rows(tensor: Tensor) -> Tensor:
    """(..., features) as (rows, features)."""
    return tensor if tensor.ndim == 2 else tensor.reshape(prod(tensor.shape[:-1]), tensor.shape[-1])


def clip(p: Tensor, eps: float) -> Tensor:
    return widen(p).clamp(eps, 1 - eps)


def log_clip_slope(p: Tensor, eps: float) -> Tensor:
    """The derivative of log(clip(p)), which is zero where the clip holds p still."""
    clipped = clip(p, eps)
    return torch.where((clipped == p) | p.isnan(), 1 / clipped, 0)


def without_ignored_rows(x: Tensor, target: Tensor, options: LossOptions) -> Tensor:
    """Zeroes them, so that a NaN in one does not reach the weight's gradient."""
    if target.ndim == x.ndim:
        return x
    return torch.where((target != options.ignore_index).unsqueeze(-1), x, 0)


class Reference:
    # ---- Activations. Each backward pass reads its slope off the output y.

    def relu(self, x: Tensor) -> Tensor:
        return torch.where(x <= 0, 0, x)

    def relu_backward(self, grad: Tensor, y: Tensor) -> Tensor:
        return torch.where(y <= 0, 0, grad)

    def sigmoid(self, x: Tensor) -> Tensor:
        # 1 / (1 + e^-x), in terms of e^-|x|, which cannot overflow.
        wide, is_positive = widen(x), x >= 0
        e = torch.where(is_positive, -wide, wide).exp()
        return (torch.where(is_positive, 1, e) / (1 + e)).to(x.dtype)

    def sigmoid_backward(self, grad: Tensor, y: Tensor) -> Tensor:
        wide = widen(y)
        return (grad * ((1 - wide) * wide)).to(y.dtype)

    def step(self, x: Tensor) -> Tensor:
        return x.sign().clamp_min(0)  # the sign of NaN is 0

    def activate(self, activation: str, x: Tensor) -> Tensor:
        return x if activation == "none" else getattr(self, activation)(x)

    def activate_backward(self, activation: str, grad: Tensor, y: Any) -> Tensor:
        return grad if activation == "none" else getattr(self, activation + "_backward")(grad, y)

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        e = subtract_max(widen(x), dim)[0].exp()
        return (e / e.sum(dim, keepdim=True)).to(x.dtype)

    def softmax_backward(self, grad: Tensor, y: Tensor, dim: int) -> Tensor:
        p = widen(y)
        return (p * (grad - (grad * p).sum(dim, keepdim=True))).to(y.dtype)

    # ---- Dense: y = f(x W^T + b).

    def dense(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none"
    ) -> Tensor:
        if bias is None:
            y = x @ weight.t()
        else:  # in one step, so that half precision is rounded once
            y = torch.addmm(bias, as_rows(x), weight.t())
            # A Function's output could not be changed in place if it were a view.
            y = y if x.ndim == 2 else y.reshape(*x.shape[:-1], weight.shape[0]).clone()
        return self.activate(activation, y)

    def dense_backward(
        self, grad: Tensor, x: Any, weight: Any, needs: Sequence[bool], x_activation: str = "none"
    ) -> Grads:
        """The gradients that `needs` asks for. `x` and `weight` may be None where none needs them.

        `grad` is taken before this layer's activation, and x's before `x_activation`, which made x.
        """
        return (
            self.activate_backward(x_activation, grad @ weight, x) if needs[0] else None,
            as_rows(grad).t() @ as_rows(x) if needs[1] else None,
            as_rows(grad).sum(0) if needs[2] else None,
        )

    # ---- A chain of Dense layers. `parameters` holds a weight and a bias for each.

    def chain(
        self, x: Tensor, parameters: Sequence[Any], activations: Sequence[str], keep: bool
    ) -> list[Any]:
        """The output of each layer; unless `keep`, None for all but the last."""
        outputs: list[Any] = []
        for i, activation in enumerate(activations):
            x = self.dense(x, parameters[2 * i], parameters[2 * i + 1], activation)
            outputs.append(x if keep or i == len(activations) - 1 else None)
        return outputs

    def chain_backward(
        self,
        grad: Any,
        inputs: list[Tensor],
        parameters: Sequence[Any],
        activations: Sequence[str],
        needs: Sequence[bool],
    ) -> Grads:
        """The gradients of the input and the parameters, from that before the last activation.

        `inputs` holds each layer's input, and is emptied on the way so that memory is freed early.
        """
        grads: list[Tensor | None] = [None] * len(needs)
        for i in reversed(range(len(activations))):
            wanted = (any(needs[: 2 * i + 1]), needs[2 * i + 1], needs[2 * i + 2])
            if not any(wanted):
                break
            grad, grads[2 * i + 1], grads[2 * i + 2] = self.dense_backward(
                grad, inputs.pop(), parameters[2 * i], wanted, activations[i - 1] if i else "none"
            )
        grads[0] = grad if needs[0] else None
        return grads

    # ---- Losses. Those on classes give their result in the dtype they compute in.

    def squared_error(self, x: Tensor, target: Tensor, reduction: str) -> Tensor:
        return reduce((widen(x) - target).square(), reduction, x.numel()).to(x.dtype)

    def squared_error_backward(
        self, grad: Tensor, x: Tensor, target: Tensor, reduction: str
    ) -> Tensor:
        return (2 * (widen(x) - target) * spread(widen(grad), reduction, x.numel())).to(x.dtype)

    def categorical_cross_entropy(
        self, p: Tensor, target: Tensor, reduction: str, eps: float
    ) -> Tensor:
        if target.dim() == p.dim():
            losses = -(target * clip(p, eps).log()).sum(1)
        else:
            losses = -clip(p.gather(1, target.unsqueeze(1)).squeeze(1), eps).log()
        return reduce(losses, reduction, losses.numel())

    def categorical_cross_entropy_backward(
        self, grad: Tensor, p: Tensor, target: Tensor, reduction: str, eps: float
    ) -> Tensor:
        grad = -spread_over_classes(grad, reduction, count_positions(p))
        if target.dim() == p.dim():
            return (grad * (target * log_clip_slope(p, eps))).to(p.dtype)
        labels = target.unsqueeze(1)
        at_labels = grad * log_clip_slope(p.gather(1, labels), eps)
        return torch.zeros_like(p).scatter(1, labels, at_labels.to(p.dtype))

    def loss(
        self,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        keep: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The softmax loss and, if `keep`, any statistics that this back end's backward wants."""
        return LossFormula(logits, target, weight, options).loss(), None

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
        """The gradient of the logits. With `in_place` it overwrites them."""
        grad_logits = LossFormula(logits, target, weight, options).grad_logits(grad)
        return logits.copy_(grad_logits) if in_place else grad_logits.to(logits.dtype)

    # ---- Dense and the softmax loss together.

    def predict(self, logits: Tensor, options: LossOptions) -> Tensor:
        """The likeliest class of each row."""
        return logits.argmin(-1) if options.logit_scale < 0 else logits.argmax(-1)

    def predict_kept(self, logits: Tensor, target: Tensor, options: LossOptions) -> Tensor:
        best = self.predict(logits, options)
        if target.ndim == logits.ndim:
            return best
        return best.masked_fill(target == options.ignore_index, options.ignore_index)

    def head_formula(self, head: Head, options: LossOptions) -> tuple[Head, Tensor, LossFormula]:
        """The head in full precision with ignored rows zeroed, its logits, and their loss."""
        x, linear_weight, linear_bias, target, weight = head
        x, linear_weight = widen(without_ignored_rows(x, target, options)), widen(linear_weight)
        linear_bias = None if linear_bias is None else widen(linear_bias)
        with no_autocast(x):
            logits = self.dense(x, linear_weight, linear_bias)
        head = Head(x, linear_weight, linear_bias, target, weight)
        return head, logits, LossFormula(logits, target, weight, options)

    def head(
        self,
        head: Head,
        options: LossOptions,
        predicts: bool,
        needs: Sequence[bool],
        grad: Tensor | None,
    ) -> HeadResult:
        """The loss, and the gradients that `needs` asks for. `grad` is upstream; None is 1."""
        head, logits, formula = self.head_formula(head, options)
        loss = formula.loss()
        grads: Grads = (None, None, None)
        if any(needs):
            grad_logits = formula.grad_logits(torch.ones_like(loss) if grad is None else grad)
            grads = self.dense_backward(grad_logits, head.input, head.linear_weight, needs)
        predictions = self.predict_kept(logits, head.target, options) if predicts else None
        return HeadResult(loss, predictions, grads)


reference = Reference()
