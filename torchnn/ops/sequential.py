"""A run of Dense layers, each with an activation or "none", as one autograd node.

    z[i] = x[i] W[i]ᵀ + b[i]        x[i + 1] = f[i](z[i])

Backward is the chain rule: each layer's dx, times the slope of the activation below, is the g of
the layer below. The kernels apply each activation, and each slope, as they write a product.

`parameters` holds each layer's weight and bias in turn. A layer's *gate* is what its activation's
backward reads: z[i] or x[i + 1].
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from torchnn.core.activation import activated, reads_input, times_slope
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.internals import release_saved_tensors
from torchnn.core.kernel import Grads, add, kernel, when_compiling_for_cpu
from torchnn.core.zero_rows import has_zero_rows, without_zero_rows
from torchnn.ops.dense import (
    dense_backward,
    dense_forward,
    dense_jvp,
    empty_grads,
    empty_output,
    needed_grads,
)


def _needs_of_layer(needs: Sequence[bool], i: int) -> tuple[bool, bool, bool]:
    return any(needs[: 2 * i + 1]), needs[2 * i + 1], needs[2 * i + 2]


# ---- One layer.


@kernel(
    cpu=lambda x, weight, bias, f, keep: _C.sequential(x, (weight, bias), (f,), keep),
    shapes=lambda x, weight, bias, f, keep: _empty_outputs(x, (weight, bias), (f,), keep),
)
def layer_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, keep: bool
) -> list[Tensor]:
    """The layer's output and, if `keep` and backward needs it, z."""
    z = dense_forward(x, weight, bias)
    y = activated(activation, z)
    return [y, z] if keep and reads_input(activation) else [y]


@kernel(
    cpu=lambda grad, x, weight, needs, below, gate: _C.sequential_backward(
        grad, (x,), (weight,), (None,), ("none",), needs, (below, gate)
    ),
    shapes=empty_grads,
)
def layer_backward(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    needs: Sequence[bool],
    activation_below: str,
    gate_below: Tensor | None,
) -> Grads:
    """From the gradient of this layer's z to that of the z below, and to its parameters'."""
    grad_x, *others = dense_backward(grad, x, weight, needs)
    return times_slope(activation_below, grad_x, gate_below), *others


# ---- The whole run. A small one takes one C++ call each way. A large one goes a layer at a time,
# so that each layer's memory is freed as soon as it has served.


def _is_small(x: Tensor, weights: Sequence[Tensor | None]) -> bool:
    values = prod(x.shape[:-1]) * sum(w.shape[0] for w in weights if w is not None)
    return when_compiling_for_cpu(x) and type(values) is int and 0 < values <= _C.most_hidden_values


def _empty_outputs(
    x: Tensor, parameters: Sequence[Tensor], activations: Sequence[str], keep: bool
) -> list[Tensor]:
    *hidden, last = weights = parameters[::2]
    kept = [*hidden, *(w for w, f in zip(weights, activations) if reads_input(f))] if keep else []
    return [empty_output(x, weight) for weight in (last, *kept)]


@kernel(
    cpu=_C.sequential,
    shapes=_empty_outputs,
    is_opaque=lambda x, parameters, *_: _is_small(x, parameters[::2]),
)
def sequential_forward(
    x: Tensor, parameters: Sequence[Tensor | None], activations: Sequence[str], keep: bool
) -> list[Tensor]:
    """The last output and, if `keep`, the hidden layers' outputs and each z that backward needs."""
    outputs, zs = [], []
    for weight, bias, activation in zip(parameters[::2], parameters[1::2], activations):
        x, *z = layer_forward(x, weight, bias, activation, keep)  # type: ignore[arg-type]
        if keep:
            outputs.append(x)
            zs += z
    return [x, *outputs[:-1], *zs]


def _empty_run_grads(
    grad: Tensor,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    gates: object,
    activations: object,
    needs: Sequence[bool],
) -> Grads:
    outputs = [*inputs[1:], grad]
    layers = [
        empty_grads(output, x, weight, (needs[0] and not i, needs[2 * i + 1], needs[2 * i + 2]))
        for i, (output, x, weight) in enumerate(zip(outputs, inputs, weights))
    ]
    return [layers[0][0], *[each for layer in layers for each in layer[1:]]]


@kernel(
    cpu=_C.sequential_backward,
    shapes=_empty_run_grads,
    is_opaque=lambda grad, inputs, weights, *_: _is_small(grad, weights),
)
def sequential_backward(
    grad: Tensor,
    inputs: list[Tensor | None],
    weights: Sequence[Tensor | None],
    gates: list[Tensor | None],
    activations: Sequence[str],
    needs: Sequence[bool],
) -> Grads:
    """The gradients of x and the parameters. It empties `inputs` and `gates` on the way."""
    grads: list[Tensor | None] = [None] * len(needs)
    grad = times_slope(activations[-1], grad, gates.pop())
    for i in reversed(range(len(activations))):
        wanted = _needs_of_layer(needs, i)
        if not any(wanted):
            break
        below = (activations[i - 1], gates.pop()) if i else ("none", None)
        grad, grads[2 * i + 1], grads[2 * i + 2] = layer_backward(  # type: ignore[assignment]
            grad, inputs.pop(), weights[i], wanted, *below
        )
    grads[0] = grad if needs[0] else None
    return grads


def _unpack(ctx: Any) -> tuple[list[Tensor | None], Sequence[Tensor], list[Tensor | None]]:
    """Each layer's input, weight and gate."""
    activations, saved = ctx.activations, ctx.saved_tensors
    depth = len(activations)
    weights, inputs, zs = saved[:depth], [*saved[depth : 2 * depth]], saved[2 * depth : -1]
    gates = [*inputs[1:], saved[-1]]
    if zs:
        remaining = iter(zs)
        gates = [next(remaining) if reads_input(f) else y for f, y in zip(activations, gates)]
    return inputs, weights, gates


class NamedActivationFunction(Function):
    """An activation in a run that has no product or norm right before it to be fused into."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str) -> Tensor:
        y = activated(activation, x)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if reads_input(activation) else y)
        ctx.activation = activation
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return times_slope(ctx.activation, grad, *ctx.saved_tensors), None


class SequentialFunction(Function):
    returns_intermediates = True

    @staticmethod
    def forward(
        ctx: Any, activations: tuple[str, ...], x: Tensor, *parameters: Tensor | None
    ) -> tuple[Tensor, ...]:
        needs = ctx.needs_input_grad
        if True not in needs:
            return tuple(sequential_forward(x, parameters, activations, False))
        y, *intermediates = sequential_forward(x, parameters, activations, True)
        # Of what a user can reach, only that is saved which separate layers would save: a weight
        # if a gradient passes through it, x for the first weight's gradient, and y as a gate.
        unused, last = needs.index(True) // 2, activations[-1]
        ctx.save_for_backward(
            *[None] * unused,
            *parameters[2 * unused :: 2],
            x if needs[2] else None,
            *intermediates,
            None if last == "none" or reads_input(last) else y,
        )
        ctx.set_materialize_grads(False)
        ctx.activations = activations
        # The first layer's and the last one's: a quick estimate of what backward will cost.
        ctx.multiply_adds = x.numel() * parameters[0].shape[0] + y.numel() * parameters[-2].shape[1]  # type: ignore[union-attr]
        return y, *intermediates

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *intermediate_grads: Tensor | None) -> Grads:
        inputs, weights, gates = _unpack(ctx)
        release_saved_tensors(ctx)
        needs = needed_grads(ctx, ctx.multiply_adds * ctx.needs_input_grad[1])
        rest = ctx.activations, needs[1:]
        if intermediate_grads:
            return None, *_second_backward(grad, intermediate_grads, inputs, weights, gates, *rest)
        if not has_zero_rows(grad):
            return None, *sequential_backward(grad, inputs, weights, gates, *rest)

        def backward(grad: Tensor, rowwise: list[Tensor | None]) -> Grads:
            inputs, gates = rowwise[: len(weights)], rowwise[len(weights) :]
            rowwise.clear()
            return sequential_backward(grad, inputs, weights, gates, *rest)

        inputs += gates
        del gates
        return None, *without_zero_rows(backward, grad, inputs, ctx.multiply_adds)

    @staticmethod
    def jvp(ctx: Any, _: None, x_dot: Tensor, *parameter_dots: Tensor) -> tuple[Tensor, ...]:
        outputs, zs = [], []
        for i, (x, weight, gate) in enumerate(zip(*_unpack(ctx))):
            z_dot = dense_jvp(x, weight, x_dot, *parameter_dots[2 * i : 2 * i + 2])  # type: ignore[arg-type]
            outputs.append(x_dot := times_slope(ctx.activations[i], z_dot, gate))
            zs += [z_dot] * reads_input(ctx.activations[i])
        return x_dot, *outputs[:-1], *zs


def _second_backward(
    grad: Tensor | None,
    intermediate_grads: Sequence[Tensor | None],
    inputs: Sequence[Tensor | None],
    weights: Sequence[Tensor | None],
    gates: Sequence[Tensor | None],
    activations: Sequence[str],
    needs: Sequence[bool],
) -> Grads:
    """A second derivative sends gradients to the intermediates too. Each joins at its own layer."""
    depth = len(activations)
    grads: list[Tensor | None] = [None] * len(needs)
    output_grads, z_grads = [*intermediate_grads[: depth - 1], None], [*intermediate_grads]
    for i in reversed(range(depth)):
        grad = times_slope(activations[i], add(grad, output_grads[i]), gates[i])
        grad = add(grad, z_grads.pop()) if reads_input(activations[i]) else grad
        if grad is not None:
            wanted = _needs_of_layer(needs, i)
            grad, grads[2 * i + 1], grads[2 * i + 2] = dense_backward(
                grad, inputs[i], weights[i], wanted
            )
    grads[0] = grad
    return grads
