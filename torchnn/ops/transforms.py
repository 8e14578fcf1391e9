"""Each op again, in the form that `torch.func` and forward-mode AD ask for.

They want a `forward` without `ctx` and a separate `setup_context`, which costs several microseconds
a call. So ops are written in the classic form, and this one is derived: `forward` runs on a Tape,
and `setup_context` plays the tape back at each level of the transform.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torchnn.internals import forward_mode


class Tape:
    """A `ctx` that notes which inputs and outputs are saved, and what else is set on it."""

    def __init__(self, inputs: int) -> None:
        self.needs_input_grad = (True,) * inputs
        self.is_transformed = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Under a transform they always are, as `jvp` needs every tangent."""


class Replay:
    """The `ctx` that an op's `backward` and `jvp` see."""

    def __init__(self, ctx: Any, saved_tensors: Any) -> None:
        vars(self).update(vars(ctx.tape))
        self.needs_input_grad = ctx.needs_input_grad[1:]
        self.saved_tensors = saved_tensors


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


@cache
def transformable(op: Any) -> Any:
    class Transformable(torch.autograd.Function):
        @staticmethod
        def forward(tape: Any, *args: Any) -> Any:
            # Aliases tell apart two inputs that are one tensor here and two at an outer level.
            args = tuple(arg.view_as(arg) if isinstance(arg, Tensor) else arg for arg in args)
            tape.saved = ()
            output = op.forward(tape, *args)
            places = {id(value): i for i, value in enumerate((*args, *_as_tuple(output)))}
            tape.saved = [places.get(id(tensor)) for tensor in tape.saved]
            return output

        @staticmethod
        def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
            # On batched tensors `forward` takes the reference, whose ops batch by themselves.
            return torch.vmap(Transformable.forward, in_dims)(*args), 0

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            ctx.tape, values = inputs[0], inputs[1:] + _as_tuple(output)
            saved = [None if place is None else values[place] for place in ctx.tape.saved]
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*saved)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            replay = Replay(ctx, ctx.saved_tensors)
            results = _as_tuple(op.backward(replay, *grads))
            return None, *results[: len(replay.needs_input_grad)]

        @staticmethod
        def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
            # PyTorch turns forward mode off in here, which would make jacfwd(jacfwd(f)) zero.
            with forward_mode(True):
                primals = [t if t is None else unpack_dual(t).primal for t in ctx.saved_tensors]
                return op.forward_rule(Replay(ctx, primals), *tangents)

    # Autograd's derivative of `forward` is ours too, but need not be that of a user's `backward`.
    if not op.backward.__module__.startswith(f"{__package__}."):
        del Transformable.vmap
        Transformable.generate_vmap_rule = True
    Transformable.__name__ = op.__name__
    return Transformable
