"""A Sequential that computes each run of Dense layers and their activations as one op."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, is_grad_enabled, nn

from torchnn import modules
from torchnn.core import checks
from torchnn.core.internals import (
    has_global_hooks,
    is_checkpointing,
    is_customized,
    is_recording_for_export,
    weight_and_bias,
)
from torchnn.core.kernel import PLAIN_TENSORS
from torchnn.core.run import run
from torchnn.ops.dense import foldable
from torchnn.ops.sequential import SequentialFunction

# Whether to fuse the run that has this input and these weights and biases.
Policy = Callable[[Tensor, Sequence[Tensor | None]], bool]

ACTIVATION_LAYERS = [layer for layer in vars(modules).values() if hasattr(layer, "fuses_as")]
_ROLES = {modules.Dense: "dense"} | {layer: layer.fuses_as for layer in ACTIVATION_LAYERS}
# For our layers and their twins: what each is fused as, and the `forward` that it must still have.
_FUSIBLE: dict[type, tuple[str | Callable[[nn.Module], str], object]] = {
    kind: (role, vars(kind)["forward"])
    for ours, role in _ROLES.items()
    for kind in ours.__mro__[:2]
}


def _compute_run(
    x: Tensor,
    children: list[nn.Module],
    parameters: list[Tensor | None],
    activations: list[str],
    policy: Policy | None,
) -> Tensor:
    if policy is None or policy(x, parameters):
        if checks.are_layers(x, *parameters):
            return SequentialFunction.apply_directly(tuple(activations), foldable(x), *parameters)
        if not is_recording_for_export() and (fitting := checks.fitting_layers(x, *parameters)):
            return run(SequentialFunction, tuple(activations), foldable(fitting[0]), *fitting[1:])
    for child in children:  # which know best what to make of anything unusual
        x = child(x)
    return x


def call_fused(layers: Iterable[nn.Module], x: Tensor, policy: Policy | None = None) -> Tensor:
    """Calls the layers in turn, with each run of them that can be fused as one op."""
    children: list[nn.Module] = []
    parameters: list[Tensor | None] = []
    activations: list[str] = []
    may_fuse, is_tracked = not (has_global_hooks() or is_checkpointing()), False
    for child in layers:
        role, forward = _FUSIBLE.get(type(child), ("", None))
        role = role if isinstance(role, str) else role(child)
        if not (role and may_fuse) or type(child).forward is not forward or is_customized(child):
            role = ""
        elif role == "dense":
            weight, bias = weight_and_bias(child)
            role = role if type(weight) in PLAIN_TENSORS else ""
        elif activations and activations[-1] == "none":
            children.append(child)
            activations[-1] = role
            continue

        is_dense = role == "dense"
        # Frozen layers before the first trainable one are a run of their own, which keeps nothing.
        starts_training = is_dense and not is_tracked and weight.requires_grad and is_grad_enabled()
        if children and (starts_training or not is_dense):
            x = _compute_run(x, children, parameters, activations, policy)
            children, parameters, activations = [], [], []
        if is_dense:
            is_tracked = is_tracked or starts_training
            children.append(child)
            parameters += weight, bias
            activations.append("none")
        else:
            x, is_tracked = child(x), False
    return _compute_run(x, children, parameters, activations, policy) if children else x


class Sequential(nn.Sequential):
    """An `nn.Sequential` that fuses each run of Dense layers with the activations after them.

    Other children are called as usual between the runs, and so is one with a hook, a
    parametrization, its own `forward` or sharded weights. That is decided anew on every call.
    """

    def forward(self, input: Tensor) -> Tensor:
        return call_fused(self, input)
