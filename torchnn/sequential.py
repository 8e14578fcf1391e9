"""A Sequential that runs each stretch of Dense layers and their activations as one op."""

from typing import Any

from torch import nn

from torchnn import checks, ops
from torchnn.backends import PLAIN_TENSORS
from torchnn.internals import has_global_hooks, is_customized, weight_and_bias
from torchnn.modules import Dense, ReLU, Sigmoid
from torchnn.ops.function import run

# What a child may be fused as, and the `forward` that its class must still have.
_FUSIBLE: dict[type, tuple[str, Any]] = {
    Dense: ("dense", Dense.forward),
    ReLU: ("relu", ReLU.forward),
    Sigmoid: ("sigmoid", Sigmoid.forward),
    nn.Linear: ("dense", nn.Linear.forward),
    nn.ReLU: ("relu", nn.ReLU.forward),
    nn.Sigmoid: ("sigmoid", nn.Sigmoid.forward),
}


def _run_stretch(
    x: Any, children: list[nn.Module], parameters: list[Any], activations: list[str]
) -> Any:
    if not checks.are_layers(x, *parameters):
        if not all(tensor is None or checks.is_ordinary(tensor) for tensor in (x, *parameters)):
            for child in children:
                x = child(x)
            return x
        x, *parameters = checks.layers(x, *parameters)
    return run(ops.SequentialFunction, tuple(activations), x, *parameters)


class Sequential(nn.Sequential):
    """An `nn.Sequential` that fuses each stretch of Dense layers with their ReLU or Sigmoid.

    Other children run as usual between the stretches, and so does one with a hook, a
    parametrization, its own `forward` or sharded weights. That is decided anew on every call.
    """

    def forward(self, input: Any) -> Any:
        if has_global_hooks():
            return super().forward(input)
        children: list[nn.Module] = []
        parameters: list[Any] = []
        activations: list[str] = []
        for child in self:
            kind = type(child)
            role, forward = _FUSIBLE.get(kind, ("", None))
            if kind.forward is not forward or is_customized(child):
                pass
            elif role == "dense":
                weight, bias = weight_and_bias(child)
                # By itself, a frozen layer that gradients pass through need not keep its input.
                if type(weight) in PLAIN_TENSORS and (
                    weight.requires_grad or not checks.is_tracked(input, bias, *parameters)
                ):
                    children.append(child)
                    parameters += weight, bias
                    activations.append("none")
                    continue
            elif activations and activations[-1] == "none":
                children.append(child)
                activations[-1] = role
                continue
            if children:
                input = _run_stretch(input, children, parameters, activations)
                children, parameters, activations = [], [], []
            input = child(input)
        return _run_stretch(input, children, parameters, activations) if children else input
