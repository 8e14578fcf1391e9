"""A Sequential that runs each stretch of Dense layers and their activations as one op."""

from typing import Any

from torch import Tensor, nn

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


def _run_stretch(x: Tensor, parameters: list[Any], activations: list[str]) -> Tensor:
    if not checks.are_layers(x, *parameters):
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
        parameters: list[Any] = []
        activations: list[str] = []
        for child in self:
            kind = type(child)
            role, forward = _FUSIBLE.get(kind, ("", None))
            if kind.forward is not forward or is_customized(child):
                pass
            elif role == "dense":
                weight, bias = weight_and_bias(child)
                if (
                    type(weight) in PLAIN_TENSORS
                    and (bias is None or type(bias) in PLAIN_TENSORS)
                    and (activations or (type(input) is Tensor and not checks.is_irregular(input)))
                ):
                    parameters += weight, bias
                    activations.append("none")
                    continue
            elif activations and activations[-1] == "none":
                activations[-1] = role
                continue
            if activations:
                input = _run_stretch(input, parameters, activations)
                parameters, activations = [], []
            input = child(input)
        return _run_stretch(input, parameters, activations) if activations else input
