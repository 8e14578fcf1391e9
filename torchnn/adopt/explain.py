"""Says what `convert` does for a model, and what it leaves alone."""

from collections import Counter

import torch
from torch import nn

from torchnn.adopt.convert import has_foreign_forward, modules_of
from torchnn.adopt.forward import conversion_of, kind_of
from torchnn.adopt.rules import FEWEST, RULES
from torchnn.core import checks, product
from torchnn.sequential import FUSIBLE
from torchnn.train_step import TrainStep


def explain(model: nn.Module | TrainStep) -> str:
    """A table with a row for each kind of module and outcome. Plain containers have no row.

    For a TrainStep, a line that says how it runs, and why.
    """
    if isinstance(model, TrainStep):
        reason = model._reason_for_autograd()
        return f"through autograd: {reason}" if reason else "one C++ call, without autograd"
    rows = Counter(
        (type(module).__name__, outcome)
        for module in modules_of(model)
        if (outcome := _outcome(module))
    )
    lines = [("module", "count", "outcome")]
    # What is sped up comes first.
    for (name, outcome), count in sorted(rows.items(), key=lambda row: row[0][1][:4] == "left"):
        lines.append((name, str(count), outcome))
    width = max(len(name) for name, _, _ in lines)
    return "\n".join(f"{name:<{width}}  {count:>5}  {outcome}" for name, count, outcome in lines)


def _outcome(module: nn.Module) -> str:
    kind = kind_of(module)
    if kind.__module__.startswith("torchnn."):
        return "sped up: it is torchnn's own"
    if kind not in RULES:
        if twin := next((twin for twin in RULES if isinstance(module, twin)), None):
            return f"left: a subclass of {twin.__name__} may compute something else"
        is_container = any(True for _ in module.children()) and not list(module.parameters(False))
        return "" if is_container else "left: torchnn has no such layer"
    if reason := _reason_to_leave(module):
        return f"left: {reason}"
    if kind is nn.Linear and product.limits[module.weight.dtype] < product.ANY_PRODUCT:  # type: ignore[index]
        return "sped up: small products only, as PyTorch's large ones are as fast on this processor"
    if kind is nn.Sequential:
        return "sped up: fuses each run of Linear, norm, activation and dropout"
    if kind not in FEWEST:
        return "sped up"
    where = "in a Sequential, or " * (kind in FUSIBLE) + "along the last dimension, " * (
        kind is nn.Softmax
    )
    return f"sped up: {where}from {FEWEST[kind]:,} elements"


def _reason_to_leave(module: nn.Module) -> str:
    conversion = conversion_of(vars(module).get("forward"))
    if has_foreign_forward(module):
        return "another tool has replaced or wrapped its forward"
    if conversion is None:
        return "not converted yet; call torchnn.convert(model)"
    if any(conversion.backward_hooks):
        return "it has a backward hook, or lies inside a module with one"
    if isinstance(module, nn.Softmax) and module.dim is None:
        return "it has no dim"
    for tensor in module.parameters() if not isinstance(module, nn.Sequential) else ():
        if not checks.is_ordinary(tensor) and not nn.parameter.is_lazy(tensor):
            is_plain = type(tensor) is nn.Parameter and tensor.layout is torch.strided
            return f"its weight is {tensor.dtype if is_plain else 'quantized, sparse or sharded'}"
        if not tensor.is_cpu:
            return f"it is on {tensor.device.type}, where PyTorch's kernels serve"
    return ""
