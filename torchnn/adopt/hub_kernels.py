"""Keeps a conversion through `train()` and `eval()` of a model that uses Hugging Face's `kernels`.

A pretrained model chooses its kernels anew whenever its mode changes. For a layer that gets none,
that deletes the `forward` on the instance. So a hook puts ours back before the model next runs.
Pickled models name this file and that hook.
"""

from torch import nn
from torch.compiler import is_dynamo_compiling

from torchnn.adopt.forward import Binding, conversion_of
from torchnn.core import internals


def hub_layer_conversion(module: nn.Module) -> Binding | None:
    """The conversion of a layer that `kernels` looks after, whether or not it is in place."""
    is_hub_layer = hasattr(type(module), "kernel_layer_name")
    return conversion_of(vars(module).get(internals.REPLICATE)) if is_hub_layer else None


def restore_conversions(model: nn.Module, _: object) -> None:
    if is_dynamo_compiling():
        return
    for module in model.modules():
        if conversion := hub_layer_conversion(module):
            if "forward" in vars(module):
                return  # they are all deleted together, so the rest are in place too
            vars(module)["forward"] = conversion.forward


def guard(model: nn.Module) -> None:
    """Hooks the model and its backbone, which PEFT and TRL call without calling the model."""
    if hasattr(type(model), "use_kernels") and model.use_kernels:
        for module in model.modules():
            is_model = hasattr(type(module), "use_kernels")
            if is_model and any(map(hub_layer_conversion, module.modules())):
                unguard(module)
                module.register_forward_pre_hook(restore_conversions)


def unguard(module: nn.Module) -> None:
    internals.remove_forward_pre_hook(module, restore_conversions)
