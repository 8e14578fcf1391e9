"""Each Function again, in the form that `torch.func` and forward-mode AD ask for.

They want a `forward` without `ctx` and a separate `setup_context`, which costs several microseconds
a call. So ops are written in the classic form, and this one is derived: `forward` runs on a Tape,
and `setup_context` plays the tape back at each level of the transform.

A transform can save only inputs and outputs. Any other tensor that `forward` keeps is therefore
returned as a further output, which the caller does not see.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeGuard, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torchnn.core.internals import forward_mode_enabled
from torchnn.core.kernel import Grads, Route, add

Op = type[torch.autograd.Function]
T = TypeVar("T")
Kind = TypeVar("Kind")


class Tape:
    """A `ctx` that only notes what it is told."""

    def __init__(self, inputs: int) -> None:
        self.needs_input_grad = (True,) * inputs
        self.notes: dict[str, Any] = {"materialize": True}

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.notes["backward"] = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        self.notes["forward"] = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.notes["dirty"] = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.notes["constant"] = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.notes["materialize"] = value


class Place(NamedTuple):
    """Stands on a tape for a tensor: its position among the inputs, outputs and intermediates."""

    position: int


class Recording:
    """What one call's `forward` did to its `ctx`, with Places for the tensors."""

    state: dict[str, object]  # the Tape's attributes
    kept: list[int]  # the positions of the tensors that the derivatives need
    output_count: int  # without the intermediates
    is_tuple: bool

    def replay(self, ctx: Any, saved: Sequence[Tensor], mode: str) -> Tape:
        """The `ctx` that an op's `backward` or `jvp` sees."""
        tensors, tape = dict(zip(self.kept, saved)), Tape(0)
        vars(tape).update(
            replace_nested(self.state, Place, lambda place: tensors.get(place.position))
        )
        tape.needs_input_grad = ctx.needs_input_grad[1:]
        tape.saved_tensors = tape.notes.get(mode, tape.notes.get("backward", ()))  # type: ignore[attr-defined]
        return tape


def replace_nested(value: object, kind: type[Kind], replacement: Callable[[Kind], object]) -> Any:
    """Replaces each `kind` in nested tuples, lists and dicts."""
    if isinstance(value, kind):
        return replacement(value)
    if type(value) is dict:
        return {key: replace_nested(item, kind, replacement) for key, item in value.items()}
    if type(value) is tuple or type(value) is list:
        return type(value)(replace_nested(item, kind, replacement) for item in value)
    return value


def _as_tuple(value: T | tuple[T, ...]) -> tuple[T, ...]:
    return value if type(value) is tuple else (cast(T, value),)


def _record(op: Op, recording: Recording, args: Sequence[object]) -> tuple[object, ...]:
    """Runs `forward`, and returns its outputs and then its intermediates."""
    # Aliases tell apart two inputs that are one tensor here and two at an outer level.
    aliases = [arg.view_as(arg) if isinstance(arg, Tensor) else arg for arg in args]
    tape = Tape(len(args))
    result = op.forward(tape, *aliases)
    values = [*aliases, *_as_tuple(result)]
    recording.is_tuple, recording.output_count = type(result) is tuple, len(values) - len(args)

    def place_of(tensor: Tensor) -> Place:
        if not any(value is tensor for value in values):
            values.append(tensor)
        kept.add(position := max(i for i, value in enumerate(values) if value is tensor))
        return Place(position)

    kept: set[int] = set()
    recording.state = replace_nested(vars(tape), Tensor, place_of)
    if len(values) > len(args) + recording.output_count:  # their derivatives need every input
        kept.update(i for i, arg in enumerate(args) if isinstance(arg, Tensor))
    recording.kept = sorted(kept)
    # An input that was changed in place must come back as itself, and not as its alias.
    dirty = {id(tensor) for tensor in tape.notes.get("dirty", ())}
    originals = {id(alias): arg for alias, arg in zip(aliases, args) if id(alias) in dirty}
    return tuple(originals.get(id(value), value) for value in values[len(args) :])


def _is_float(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point()


def _vjp_of_intermediates(
    op: Op, ctx: Any, saved: Sequence[Tensor]
) -> tuple[dict[int, Tensor], Route]:
    """The float intermediates and their vjp, both as dicts by position.

    Only second derivatives need this. The op's own `backward` knows nothing of its intermediates,
    so autograd differentiates `forward` instead.
    """
    args = ctx.constants | {i: t for i, t in zip(ctx.recording.kept, saved) if i in ctx.constants}

    def intermediates(floats: dict[int, Tensor]) -> dict[int, Tensor]:
        values = _record(op, Recording(), list((args | floats).values()))
        first = ctx.recording.output_count
        return {i: value for i, value in enumerate(values) if i >= first and _is_float(value)}

    return torch.func.vjp(intermediates, {i: arg for i, arg in args.items() if _is_float(arg)})[:2]


def is_library_op(op: Op) -> bool:
    """Whether `backward` is ours, and so equals autograd's derivative of `forward`.

    A user's need not: it may be a straight-through estimator.
    """
    return op.backward.__module__.startswith("torchnn.")


@cache
def _transformable(op: Op) -> Op:
    class Transformable(torch.autograd.Function):
        @staticmethod
        def forward(recording: Recording, *args: object) -> tuple[object, ...]:
            return _record(op, recording, args)

        @staticmethod
        def vmap(
            info: object, in_dims: tuple[int | None, ...], *args: object
        ) -> tuple[object, int]:
            # On batched tensors `forward` takes the formulas, whose ops batch by themselves.
            return torch.vmap(Transformable.forward, in_dims)(*args), 0  # type: ignore[arg-type]

        @staticmethod
        def setup_context(ctx: Any, inputs: Sequence[object], outputs: Sequence[object]) -> None:
            ctx.recording, *args = inputs
            values = [*args, *outputs]
            ctx.constants = dict(enumerate(replace_nested(args, Tensor, lambda _: None)))
            ctx.zeros = replace_nested(values, Tensor, _zeros_maker)
            ctx.set_materialize_grads(False)  # or each intermediate would get a gradient
            saved = [values[position] for position in ctx.recording.kept]
            ctx.save_for_backward(*saved)
            ctx.save_for_forward(*saved)
            notes = replace_nested(
                ctx.recording.state["notes"], Place, lambda p: values[p.position]
            )
            ctx.mark_non_differentiable(*notes.get("constant", ()))
            if "dirty" in notes:
                ctx.mark_dirty(*notes["dirty"])

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> Grads:
            saved, count, inputs = ctx.saved_tensors, ctx.recording.output_count, len(ctx.constants)
            tape, upstream = ctx.recording.replay(ctx, saved, "backward"), grads[:count]
            if tape.notes["materialize"]:
                upstream = _materialized(upstream, ctx.zeros[inputs:])
            results = list(_as_tuple(op.backward(tape, *upstream))[:inputs])
            if any(grad is not None for grad in grads[count:]):
                values, vjp = _vjp_of_intermediates(op, ctx, saved)
                grads = _materialized(grads, ctx.zeros[inputs:])
                for i, term in vjp({i: grads[i] for i in values})[0].items():
                    results[i] = add(results[i], term)
            return None, *results

        @staticmethod
        def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Grads:
            # PyTorch turns forward mode off in here, which would make jacfwd(jacfwd(f)) zero.
            with forward_mode_enabled():
                saved = [unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
                tangents = _materialized(tangents, ctx.zeros)
                tape = ctx.recording.replay(ctx, saved, "forward")
                results = _as_tuple(op.forward_rule(tape, *tangents))  # type: ignore[attr-defined]
                intermediates = ctx.zeros[len(tangents) + len(results) :]
                if not any(each.dtype.is_floating_point for each in intermediates):
                    return *results, *[None] * len(intermediates)
                # A vjp is linear, and its own vjp is the jvp.
                values, vjp = _vjp_of_intermediates(op, ctx, saved)
                [floats], transposed = torch.func.vjp(vjp, values)[:2]
                [others] = transposed(({i: tangents[i] for i in floats},))
                return *results, *map(
                    others.get, range(len(results), len(results) + len(intermediates))
                )

    if not is_library_op(op):
        del Transformable.vmap
        Transformable.generate_vmap_rule = True
    Transformable.__name__ = op.__name__
    return Transformable


class Zeros(NamedTuple):
    """Enough to make a tensor's zero gradient or tangent, without keeping the tensor."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def _zeros_maker(tensor: Tensor) -> Zeros:
    return Zeros(tensor.shape, tensor.dtype, tensor.device)


def _materialized(
    grads: Sequence[Tensor | None], zeros: Sequence[object]
) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.zeros(z.shape, dtype=z.dtype, device=z.device)
        if grad is None and isinstance(z, Zeros)
        else grad
        for grad, z in zip(grads, zeros)
    )


def apply_transformed(op: Op, args: Sequence[object]) -> Tensor | tuple[Tensor, ...]:
    recording = Recording()
    outputs = _transformable(op).apply(recording, *args)
    return outputs[: recording.output_count] if recording.is_tuple else outputs[0]
