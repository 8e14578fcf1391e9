"""Says what `convert` does for a model, and what it leaves alone."""

from collections import Counter

import torch
from torch import nn

from torchnn.adopt import attention, blocks, head
from torchnn.adopt.convert import has_foreign_forward, is_head, modules_of
from torchnn.adopt.forward import conversion_of, kind_of
from torchnn.adopt.hub_kernels import hub_layer_conversion
from torchnn.adopt.layer_probe import DenseForm, NormForm
from torchnn.adopt.mlp_probe import MLPForm
from torchnn.adopt.rules import FEWEST, FEWEST_BYTES_OF_TABLE, LEFT_DTYPES, RULES, is_plain_lookup
from torchnn.core import checks, internals, product
from torchnn.sequential import FUSIBLE
from torchnn.train_step import TrainStep

_UNFUSABLE_HEAD = "left: a head that has an adapter, or is no Linear, computes its logits"
_ALL_BUT_LARGE = "all but large products, as PyTorch's are as fast on this processor"


def explain(model: nn.Module | TrainStep) -> str:
    """A table with a row for each kind of module and outcome. Plain containers have no row.

    For a TrainStep, a line that says how it runs, and why.
    """
    if isinstance(model, TrainStep):
        reason = model._reason_for_autograd()
        return f"through autograd: {reason}" if reason else "one C++ call, without autograd"
    modules = list(modules_of(model))
    unfusable = [each for each in head.declared_heads(model) if not head.layers_of_head(each)]
    rows = Counter(
        (type(module).__name__, outcome)
        for module in modules
        if (outcome := _UNFUSABLE_HEAD if module in unfusable else _outcome(module))
    )
    lines = [("module", "count", "outcome")]
    # What is sped up comes first.
    for (name, outcome), count in sorted(rows.items(), key=lambda row: row[0][1][:4] == "left"):
        lines.append((name, str(count), outcome))
    width = max(len(name) for name, _, _ in lines)
    return "\n".join(f"{name:<{width}}  {count:>5}  {outcome}" for name, count, outcome in lines)


def _outcome(module: nn.Module) -> str:
    kind = kind_of(module)
    if is_head(module):
        return _outcome_for_head(module)
    if kind.__module__.startswith("torchnn."):
        return "sped up: it is torchnn's own"
    if attention.may_attend(module):
        return _outcome_for_attention(module)
    if kind not in RULES:
        return _outcome_for_block(module)
    if reason := _reason_to_leave(module):
        return f"left: {reason}"
    if kind is nn.Linear and _leaves_large_products(module):
        return f"sped up: {_ALL_BUT_LARGE}"
    if kind is nn.Sequential:
        return "sped up: fuses each run of Linear, norm, activation and dropout"
    if kind is nn.Embedding:
        return f"sped up: a dense gradient, for a table from {FEWEST_BYTES_OF_TABLE >> 20} MB"
    if kind not in FEWEST:
        return "sped up"
    where = "in a Sequential, or " * (kind in FUSIBLE) + "along the last dimension, " * (
        kind is nn.Softmax
    )
    left = " or ".join(str(dtype).removeprefix("torch.") for dtype in LEFT_DTYPES.get(kind, ()))
    return f"sped up: {where}from {FEWEST[kind]:,} elements" + f" unless in {left}" * bool(left)


def _leaves_large_products(layer: nn.Module) -> bool:
    return any(product.limits[each.dtype] < product.ANY_PRODUCT for each in layer.parameters())


def _outcome_for_head(layer: nn.Module) -> str:
    if reason := _reason_to_leave(layer, "cuda"):
        return f"left: {reason}"
    if internals.has_forward_hooks(layer):
        return "left: a head that has a forward hook computes its logits"
    return f"sped up: the head, fused with its cross-entropy from {head.FEWEST_LOGITS:,} logits"


def _outcome_for_attention(module: nn.Module) -> str:
    if reason := _reason_to_leave(module):
        return f"left: {reason}"
    if attention.uses_other_attention(module):
        return 'left: its attn_implementation is not "sdpa"'
    when = ", with need_weights=False" * (type(module) is nn.MultiheadAttention)
    what = "its attention" + " and a rotary embedding like Llama's" * attention.may_rotate(module)
    return f"sped up: {what}, for large batches or long sequences{when}"


def _outcome_for_block(module: nn.Module) -> str:
    form = blocks.form_of(module)
    if form is None:
        if twin := next((twin for twin in RULES if isinstance(module, twin)), None):
            return f"left: a subclass of {twin.__name__} may compute something else"
        if blocks.may_be_mlp(module):
            return "left: not recognised as an MLP, so its layers run one by one"
        is_container = any(True for _ in module.children()) and not list(module.parameters(False))
        return "" if is_container else "left: torchnn has no such layer"
    if reason := _reason_to_leave(module):
        return f"left: {reason}"
    if isinstance(form, MLPForm):
        if blocks.has_customized_child(module, form):
            return "left: a layer in it has a hook or a wrapped forward, so they run one by one"
        is_gated = len(form.layers) == 3 or form.halves
        name = f"{'a gated' if is_gated else 'an'} MLP with {form.activation}, one node"
    elif isinstance(form, DenseForm):
        name = "Dense" + f"; {_ALL_BUT_LARGE}" * _leaves_large_products(module)
    elif isinstance(form, NormForm):
        name = ("RMSNorm" if form.kind == "rms" else "LayerNorm") + " by 1 + weight" * form.adds_one
    else:
        name = form.name
    fewest = blocks.fewest_elements(form)
    return f"sped up: as {name}" + f", from {fewest:,} elements" * bool(fewest)


def _reason_to_leave(module: nn.Module, other_device: str = "") -> str:
    conversion = conversion_of(vars(module).get("forward")) or hub_layer_conversion(module)
    if has_foreign_forward(module):
        return "another tool has replaced or wrapped its forward"
    if conversion is None:
        return "not converted yet; call torchnn.convert(model)"
    if any(conversion.backward_hooks):
        return "it has a backward hook, or lies inside a module with one"
    if isinstance(module, nn.Softmax) and module.dim is None:
        return "it has no dim"
    if isinstance(module, nn.Embedding) and not is_plain_lookup(module):
        return "it has sparse, max_norm or scale_grad_by_freq"
    for tensor in module.parameters() if not isinstance(module, nn.Sequential) else ():
        if not checks.is_ordinary(tensor) and not nn.parameter.is_lazy(tensor):
            is_plain = type(tensor) is nn.Parameter and tensor.layout is torch.strided
            return f"its weight is {tensor.dtype if is_plain else 'quantized, sparse or sharded'}"
        if tensor.device.type not in ("cpu", other_device):
            return f"it is on {tensor.device.type}, where PyTorch's kernels serve"
    return ""
