from typing import Any

from torch import Tensor

from torchnn.backends import choose, reference
from torchnn.dtypes import no_autocast
from torchnn.internals import release_saved_tensors
from torchnn.ops.dense import needs_of_layers
from torchnn.ops.function import Function


class SequentialFunction(Function):
    """Dense layers, each with an activation ("none", "relu" or "sigmoid"), as one node.

    `parameters` holds each layer's weight and bias in turn. Backward is the chain rule: each
    layer's dx, times the slope of the activation below, is the next layer's g.
    """

    @staticmethod
    def forward(ctx: Any, activations: tuple[str, ...], x: Tensor, *parameters: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        backend = choose(x, *parameters)
        needs = ctx.needs_input_grad
        if True not in needs:
            return backend.chain(x, parameters, activations, False)[-1]

        # Frozen layers at the start have no backward pass, so nothing of theirs is kept.
        ctx.frozen = frozen = max(needs.index(True) - 2, 0) // 2
        if frozen:
            x = backend.chain(x, parameters[: 2 * frozen], activations[:frozen], False)[-1]
            parameters, activations = parameters[2 * frozen :], activations[frozen:]
        *hidden, y = backend.chain(x, parameters, activations, True)
        ctx.save_for_backward(None if activations[-1] == "none" else y, *parameters, x, *hidden)
        ctx.activations = activations
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        activations = ctx.activations
        y, *inputs = ctx.saved_tensors
        backend = choose(grad, y, *inputs)
        parameters = inputs[: 2 * len(activations)]
        del inputs[: len(parameters)]
        if backend is reference or inputs[-1] is None:
            # The saved hidden outputs are not in the graph, which a second derivative needs.
            with no_autocast(grad):
                inputs[1:] = backend.chain(inputs[0], parameters[:-2], activations[:-1], True)
        release_saved_tensors(ctx)

        grad = backend.activate_backward(activations[-1], grad, y)
        del y
        skipped = 2 * ctx.frozen
        needs = ctx.needs_input_grad
        if needs[1]:  # the input's gradient may be all that is asked for
            needs = needs_of_layers(ctx, inputs[0], parameters[0].shape[0])
        needs = needs[1 + skipped :]
        grads = backend.chain_backward(grad, inputs, parameters, activations, needs)
        return (None,) * (1 + skipped) + tuple(grads)

    @staticmethod
    def jvp(ctx: Any, _: None, x_dot: Tensor, *parameter_dots: Any) -> Tensor:
        parameters = ctx.saved_tensors[1:]
        x = parameters[len(parameter_dots)]
        for i, activation in enumerate(ctx.activations):
            weight, bias = parameters[2 * i : 2 * i + 2]
            weight_dot, bias_dot = parameter_dots[2 * i : 2 * i + 2]
            x_dot = reference.dense(x_dot, weight, None) + reference.dense(x, weight_dot, bias_dot)
            x = reference.dense(x, weight, bias, activation)
            x_dot = reference.activate_backward(activation, x_dot, x)
        return x_dot
