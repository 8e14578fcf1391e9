from typing import Any

from torch import Tensor

from torchnn.backends import choose, reference
from torchnn.backends.loss_formula import LossFormula
from torchnn.ops.function import Function
from torchnn.options import DEFAULT_OPTIONS, LossOptions


class SoftmaxCrossEntropyFunction(Function):
    """loss = -Σ t log softmax(z), for logits z (N, C) or (N, C, D).

    dz = g (softmax(z) - t): what the model predicts, less what it should. The target is int64
    labels, or probabilities in z's shape. `LossFormula` has the same with every option. Half
    precision gives a float32 loss. With a `ClassShard`, the logits are one rank's classes.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        options: LossOptions = DEFAULT_OPTIONS,
        shard: Any = None,
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.choose = choose if shard is None else shard.choose
        backend = ctx.choose(logits, target, weight)
        loss, statistics = backend.loss(
            logits, target, weight, options, True in ctx.needs_input_grad
        )
        ctx.save_for_backward(logits, target, weight, statistics)
        ctx.options = options
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        logits, target, weight, statistics = ctx.saved_tensors
        needs = ctx.needs_input_grad
        grad_logits = grad_target = grad_weight = None
        if needs[0]:
            backend = reference
            if statistics is not None:
                backend = ctx.choose(logits, grad, target, weight)
                statistics = statistics.contiguous()  # saved-tensor hooks need not keep strides
            grad_logits = backend.loss_backward(
                grad, logits, target, weight, ctx.options, statistics
            )
        if True in needs[1:]:
            formula = LossFormula(logits, target, weight, ctx.options)
            grad_target = formula.grad_target(grad) if needs[1] else None
            grad_weight = formula.grad_weight(grad) if any(needs[2:]) else None
        return grad_logits, grad_target, grad_weight, None, None

    @staticmethod
    def jvp(ctx: Any, logits_dot: Tensor, target_dot: Any, weight_dot: Any = None, *_: Any) -> Any:
        logits, target, weight = ctx.saved_tensors[:3]
        formula = LossFormula(logits, target, weight, ctx.options)
        return formula.tangent(logits_dot, target_dot, weight_dot)
