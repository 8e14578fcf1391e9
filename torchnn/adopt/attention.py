"""Sends a model's attention to our kernel.

Attention is a function call in the middle of a `forward`, and no module. So while that `forward`
runs, a TorchFunctionMode listens for the call. MultiheadAttention makes it where no mode can hear,
and has a rule of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import unwrap
from operator import attrgetter
from types import FunctionType
from typing import cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torchnn import functional as F
from torchnn.adopt import rotary, rules
from torchnn.core import checks, product
from torchnn.core.autocast import autocast_dtype
from torchnn.core.internals import (
    is_compiled_function,
    is_inside_function,
    members,
    top_function_mode,
    weight_and_bias,
)
from torchnn.core.observers import is_observed
from torchnn.ops.attention import TWIN

# MultiheadAttention calls these by name, and tools that record attention maps replace them.
_get_callees = attrgetter("scaled_dot_product_attention", "multi_head_attention_forward")
_CALLEES = _get_callees(torch.nn.functional)
# A `forward` that uses one of these names may call attention, by itself or through Hugging Face.
_NAMES = {"scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"}
# Listening costs each operation a few microseconds. From this many multiply-adds in the scores'
# product, the kernel wins that back: in training, and without a backward pass.
FEWEST_IN_TRAINING, FEWEST_OTHERWISE = 1 << 24, 1 << 27


def may_attend(module: nn.Module) -> bool:
    if type(module).__module__.startswith("torch."):
        return type(module) is nn.MultiheadAttention
    code = getattr(unwrap(type(module).forward), "__code__", None)
    return code is not None and not _NAMES.isdisjoint(code.co_names)


def uses_other_attention(module: nn.Module) -> bool:
    """Whether a Hugging Face configuration asks for another implementation than PyTorch's."""
    return getattr(vars(module).get("config"), "_attn_implementation", None) not in (None, "sdpa")


def _is_large_enough(x: object, positions_at: int) -> bool:
    if not (isinstance(x, Tensor) and rules.pays(x) and x.ndim >= 3):
        return False
    fewest = FEWEST_IN_TRAINING if torch.is_grad_enabled() else FEWEST_OTHERWISE
    return rules.ALWAYS_PAYS or x.numel() * x.shape[positions_at] >= fewest


def _kernel_pays(query: Tensor, dropout_p: float) -> bool:
    if not torch.backends.cuda.flash_sdp_enabled():  # `sdpa_kernel` has chosen, for the CPU too
        return False
    if dropout_p:  # for which PyTorch has no kernel, and holds all the scores
        return not is_inside_function()
    dtype = autocast_dtype(query) or query.dtype
    # Its products are those of tiles, however large the call.
    return rules.ALWAYS_PAYS or product.limits[dtype] >= product.MEDIUM_PRODUCT


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Ours, or NotImplemented wherever the twin might differ, refuse or be as fast."""
    if not all(rules.pays(t) and t.ndim == 4 and t.numel() for t in (query, key, value)):
        return NotImplemented
    if attn_mask is not None and (is_causal or not _is_usual_mask(attn_mask, query)):
        return NotImplemented
    if type(is_causal) is not bool or is_observed() or not _kernel_pays(query, dropout_p):
        return NotImplemented
    try:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    except (TypeError, ValueError):
        return NotImplemented


def _is_usual_mask(mask: Tensor, query: Tensor) -> bool:
    is_plain = type(mask) is Tensor and mask.ndim >= 2 and not mask.requires_grad
    return is_plain and mask.dtype in (
        torch.bool,
        query.dtype,
        autocast_dtype(query) and torch.float32,
    )


class Listener(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is TWIN and not is_dynamo_compiling():
            result = _attention(*args, **kwargs or {})  # type: ignore[arg-type]
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs or {})


def is_listening() -> bool:
    return type(top_function_mode()) is Listener


@contextmanager
def not_listening() -> Iterator[None]:
    """For the converted layers inside an attention module, which any mode would make decline."""
    listener = cast(Listener, top_function_mode())
    listener.__exit__(None, None, None)
    try:
        yield
    finally:
        listener.__enter__()


def _rotate(function: FunctionType, /, *args: object, **kwargs: object) -> object:
    result: object = NotImplemented
    if is_listening() and not kwargs:
        with not_listening():
            result = rotary.rotated(function, args)
    return function(*args, **kwargs) if result is NotImplemented else result


def may_rotate(module: nn.Module) -> bool:
    return rotary.redirected(type(module).forward, module, _rotate) is not type(module).forward


def attending(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    hidden = args[0] if args else kwargs.get("hidden_states")
    if is_dynamo_compiling() or not _is_large_enough(hidden, -2) or uses_other_attention(module):
        return NotImplemented
    if is_compiled_function(type(module).forward):
        return NotImplemented
    forward = rotary.redirected(type(module).forward, module, _rotate)
    with Listener():
        return forward(module, *args, **kwargs)


def multihead(module: nn.MultiheadAttention, /, *args: object, **kwargs: object) -> object:
    try:
        return NotImplemented if is_dynamo_compiling() else _multihead(module, *args, **kwargs)  # type: ignore[arg-type]
    except (TypeError, ValueError):  # PyTorch gives its own answer, or its own error
        return NotImplemented


def _multihead(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> object:
    weight, bias, p = module.in_proj_weight, module.in_proj_bias, module.dropout * module.training
    # A parametrized weight is not among these. Reading one twice could draw or iterate twice.
    out_layer, inputs = members(module.out_proj)[0], (query, key, value)
    is_usual = (
        not (need_weights or module.add_zero_attn or (is_causal and attn_mask is None))
        and module.bias_k is None
        and _get_callees(torch.nn.functional) == _CALLEES
        and _is_large_enough(query, int(module.batch_first))
        and all(checks.is_ordinary(t) and t.ndim == 3 for t in inputs)
        and key.shape == value.shape
        and checks.is_ordinary(weight)
        and checks.is_ordinary(out_layer.get("weight"))
        and "bias" in out_layer
        # Otherwise PyTorch may take its fused path for inference.
        and (module.training or checks.is_tracked(query, weight))
        and _kernel_pays(query, p)
    )
    if not is_usual:
        return NotImplemented

    # Positions come first, as they do in the twin, whose output is laid out that way.
    rows = [t.transpose(0, 1) if module.batch_first else t for t in inputs]
    if query is key is value:
        projected: Sequence[Tensor] = F.dense(rows[0], weight, bias).chunk(3, -1)
    else:
        biases = [None] * 3 if bias is None else bias.chunk(3)
        projected = [*map(F.dense, rows, weight.chunk(3), biases)]
    q, k, v = (t.unflatten(2, (module.num_heads, -1)).permute(1, 2, 0, 3) for t in projected)
    if len(q) != len(k):
        return NotImplemented
    # `is_causal` promises that `attn_mask` is the causal one.
    is_causal = bool(is_causal) and key_padding_mask is None
    mask = (
        None if is_causal else _joint_mask(attn_mask, key_padding_mask, (*q.shape[:3], k.shape[2]))
    )
    out = NotImplemented if mask is NotImplemented else _attention(q, k, v, mask, p, is_causal)
    if out is NotImplemented:
        return NotImplemented
    out = F.dense(out.permute(2, 0, 1, 3).flatten(2), *weight_and_bias(module.out_proj))
    return out.transpose(0, 1) if module.batch_first else out, None


def _joint_mask(
    mask: Tensor | None, padding: Tensor | None, scores: Sequence[int]
) -> Tensor | None:
    """MultiheadAttention's two masks as one of attention's, in which True means the opposite."""
    batch, heads, queries, keys = scores
    if mask is not None:
        if mask.shape not in ((queries, keys), (batch * heads, queries, keys)):
            return NotImplemented
        mask = mask if mask.ndim == 2 else mask.unflatten(0, (batch, heads))
    if padding is not None:
        if padding.shape != (batch, keys) or (mask is not None and mask.dtype is not padding.dtype):
            return NotImplemented
        mask = padding[:, None, None] if mask is None else mask + padding[:, None, None]
    return ~mask if mask is not None and mask.dtype is torch.bool else mask
