"""A Sequential that computes each run of layers that we can fuse as one autograd node.

A run is cut into *stages*, each of which is one Function: Dense layers with their activations, a
norm with its activation and dropout, or one of those two by itself.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from torch import Tensor, is_grad_enabled, nn

from torchnn import modules, norms
from torchnn.core import checks
from torchnn.core.chain import Call, Chain
from torchnn.core.extension import _C
from torchnn.core.internals import (
    has_global_hooks,
    is_checkpointing,
    is_customized,
    is_inside_function,
    is_recording_for_export,
    weight_and_bias,
)
from torchnn.core.kernel import PLAIN_TENSORS
from torchnn.core.run import run
from torchnn.ops.dense import foldable
from torchnn.ops.dropout import DropoutFunction, draw_key
from torchnn.ops.sequential import NamedActivationFunction, SequentialFunction

# Whether to fuse a stage that has this input and, if it is Dense, these weights and biases.
Policy = Callable[[Tensor, Sequence[Tensor | None]], bool]

# An activation's name, or a function that reads it from the layer and gives "" if it has none.
FusesAs = str | Callable[[nn.Module], str]

# The kind, the layers, the name of each Dense layer's or norm's activation, and the Dense layers'
# weights and biases. A plain tuple, as making a NamedTuple takes a microsecond.
Stage = tuple[str, list[Any], list[str], list[Tensor | None]]


def _ends_in_dropout(stage: Stage) -> bool:
    return isinstance(stage[1][-1], nn.Dropout)


def _can_fuse_dropout(layer: nn.Dropout) -> bool:
    if not (type(layer.p) in (float, int) and 0 <= layer.p <= 1):
        return False
    # Reentrant checkpointing runs a layer twice, and one pass might not be fused. An `nn.Dropout`
    # would then draw our mask in one and PyTorch's in the other, so there it is never fused.
    return not (layer.training and type(layer) is nn.Dropout and is_inside_function())


def _call_for(stage: Stage, x: Tensor, is_chained: bool) -> tuple[Call | None, bool]:
    """The Function that computes a stage, or None if anything about it is unusual. Also whether
    its arguments are plain CPU tensors that nothing is watching, as a chained `x` is known to be.
    """
    kind, layers, activations, parameters = stage
    if kind == "dense":
        if checks.are_layers(x, *parameters):
            return (SequentialFunction, (tuple(activations), foldable(x), *parameters), 1), True
        if is_recording_for_export() or not (fitting := checks.fitting_layers(x, *parameters)):
            return None, False
        args = tuple(activations), foldable(fitting[0]), *fitting[1:]
        return (SequentialFunction, args, 1), checks.are_plain(*fitting)

    is_plain = is_chained or checks.are_alike(x)
    is_usual = is_plain or (
        kind == "norm" and checks.is_ordinary(x) and not is_recording_for_export()
    )
    if not (is_usual and x.is_contiguous()):
        return None, False
    if kind == "dropout":
        return (DropoutFunction, (x, draw_key(), layers[0].p), 0), True
    if kind == "activation":
        return (NamedActivationFunction, (x, activations[0]), 0), True
    norm, has_dropout = norms.describe(layers[0], x), _ends_in_dropout(stage)
    is_plain = is_plain and norm is not None and _C.are_readable(norm.weight, norm.bias)
    if norm is None or (has_dropout and not is_plain):
        return None, False
    dropout = (draw_key(), layers[-1].p) if has_dropout else None
    return norm.call(x, activations[0], is_chained, dropout), is_plain


def _compute(x: Tensor, stages: list[Stage], policy: Policy | None) -> Tensor:
    chain = None
    for stage in stages:
        # A chain goes on wherever it can, as a stage costs less in it than by itself.
        is_chosen = policy is None or (chain and stage[0] != "dense") or policy(x, stage[3])
        call, is_plain = _call_for(stage, x, bool(chain)) if is_chosen else (None, False)
        if chain and not (call and is_plain and call[1][call[2]] is x):
            # Whatever is done to x next must be done to the tensor that has its history.
            x, chain = chain.finish(), None
            call, is_plain = _call_for(stage, x, False) if call else (None, False)

        if call is None:
            for layer in stage[1]:  # which know best what to make of anything unusual
                x = layer(x)
        elif chain or (is_plain and stage is not stages[-1] and checks.is_tracked(*call[1])):
            chain = chain or Chain()
            x = chain.apply(*call)
        else:
            x = call[0].apply_directly(*call[1]) if is_plain else run(call[0], *call[1])
    return chain.finish() if chain else x


def add_stages(stages: list[Stage], pending: list[nn.Module], has_tensor: bool) -> nn.Module | None:
    """Pops layers off the end of `pending` into `stages`. Returns the first that cannot be fused.

    `has_tensor` says that their input is a tensor, and not a symbolic tracer's stand-in.
    """
    is_training = False
    while pending:
        layer: Any = pending.pop()
        kind, forward, fuses_as = FUSIBLE.get(type(layer), ("", None, ""))
        if not kind or type(layer).forward is not forward or is_customized(layer):
            return layer
        if kind == "dense":
            weight, bias = weight_and_bias(layer)
            if type(weight) not in PLAIN_TENSORS:
                return layer
            # Frozen layers before the first trainable one are a stage that keeps nothing.
            starts_training = not is_training and weight.requires_grad and is_grad_enabled()
            is_training |= starts_training
            if starts_training or not stages or stages[-1][0] != "dense":
                stages.append((kind, [], [], []))
            _, members, activations, parameters = stages[-1]
            members.append(layer)
            activations.append("none")
            parameters += weight, bias
        elif kind == "activation":
            name = fuses_as if isinstance(fuses_as, str) else fuses_as(layer)
            if not (name and stages):  # at the start, it may work in place on the user's tensor
                return layer
            if stages[-1][2][-1:] == ["none"] and not _ends_in_dropout(stages[-1]):
                stages[-1][1].append(layer)
                stages[-1][2][-1] = name
            else:
                stages.append((kind, [layer], [name], []))
        elif kind == "norm":
            stages.append((kind, [layer], ["none"], []))
        elif kind == "sequential":
            pending += [*layer][::-1]
        # A symbolic tracer must record a dropout that is off, as its result may be trained later.
        elif not (has_tensor and _can_fuse_dropout(layer)) or (layer.inplace and not stages):
            return layer
        elif layer.training and layer.p:
            if stages and stages[-1][0] == "norm" and not _ends_in_dropout(stages[-1]):
                stages[-1][1].append(layer)
            else:
                stages.append((kind, [layer], [], []))
    return None


def call_fused(layers: Iterable[nn.Module], x: Tensor, policy: Policy | None = None) -> Tensor:
    """Calls the layers in turn, with each run of them that can be fused as one node."""
    pending, may_fuse = [*layers][::-1], not (has_global_hooks() or is_checkpointing())
    while pending:
        stages: list[Stage] = []
        layer = add_stages(stages, pending, isinstance(x, Tensor)) if may_fuse else pending.pop()
        x = _compute(x, stages, policy)
        x = x if layer is None else layer(x)
    return x


class Sequential(nn.Sequential):
    """An `nn.Sequential` that fuses each run of Dense layers, norms, activations and dropouts.

    Other children are called as usual between the runs, and so is one with a hook, a
    parametrization, its own `forward` or sharded weights. That is decided anew on every call.
    """

    def forward(self, input: Tensor) -> Tensor:
        return call_fused(self, input)


ACTIVATION_LAYERS = [layer for layer in vars(modules).values() if hasattr(layer, "fuses_as")]
_KINDS: dict[type[nn.Module], str] = {
    modules.Dense: "dense",
    modules.Dropout: "dropout",
    Sequential: "sequential",
    **dict.fromkeys([modules.LayerNorm, modules.RMSNorm, modules.BatchNorm1d], "norm"),
    **dict.fromkeys(ACTIVATION_LAYERS, "activation"),
}
# For our layers and their twins: the kind, the `forward` that it must still have, and `fuses_as`.
FUSIBLE: dict[type, tuple[str, object, FusesAs]] = {
    layer: (kind, layer.forward, getattr(ours, "fuses_as", ""))
    for ours, kind in _KINDS.items()
    for layer in (ours, cast(type[nn.Module], ours.__base__))
}
