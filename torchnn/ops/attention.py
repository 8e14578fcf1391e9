"""Scaled dot-product attention, for q (B, H, L, E), k (B, G, S, E) and v (B, G, S, F).

    s  = scale q kᵀ + mask          p  = softmax(s)             o  = drop(p) v
    dv = drop(p)ᵀ g                 dp = drop(g vᵀ)             ds = p (dp - Σ p dp)
    dq = scale ds k                 dk = scale dsᵀ q            dmask = ds

Each of the G heads of keys serves H / G heads of queries, and sums their gradients. `drop` is one
dropout mask throughout. A query that may see no key has p = 0.

The kernels never hold p. The `statistics`, (B, H, 2, L), are each query's largest score and the
reciprocal of its sum of exponentials, from which backward computes p again a tile at a time.
"""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchnn.core import checks
from torchnn.core.autocast import autocast_dtype, cast, no_autocast
from torchnn.core.dtypes import COMPUTE_DTYPE, computable_with, widen
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.internals import is_recording_for_export, is_watched
from torchnn.core.kernel import Grads, kernel
from torchnn.core.options import check_finite, check_probability
from torchnn.core.run import run
from torchnn.ops.dropout import apply_dropout, draw_key
from torchnn.ops.softmax import peak_of, softmax_backward

# Programs swap attention by assigning to this name, and may well assign ours.
TWIN = torch.nn.functional.scaled_dot_product_attention

# ---- The formulas, which hold all the scores.


def _for_each_head(shared: Tensor, q: Tensor) -> Tensor:
    return widen(shared).repeat_interleave(q.shape[1] // max(shared.shape[1], 1), 1)


def _summed_over_groups(grad: Tensor, shared: Tensor) -> Tensor:
    groups = shared.shape[1], grad.shape[1] // max(shared.shape[1], 1)
    return grad.reshape(grad.shape[0], *groups, *grad.shape[2:]).sum(2).to(shared.dtype)


def _probabilities(
    q: Tensor, k: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """p, and the statistics."""
    s = widen(q) @ _for_each_head(k, q).mT * scale
    if mask is not None:
        s = s.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else s + mask
    if is_causal:
        is_later = torch.ones(s.shape[-2:], dtype=torch.bool, device=s.device).triu(1)
        s = s.masked_fill(is_later, -torch.inf)
    peak = peak_of(s, -1).detach().clamp_min(torch.finfo(s.dtype).min)
    e = (s - peak).exp()
    total = e.sum(-1, keepdim=True)
    inverse = (total != 0) / torch.where(total == 0, 1, total)
    return e * inverse, torch.cat([peak.mT, inverse.detach().mT], 2)


def _dropped(values: Tensor, key: Tensor | None, p: float) -> Tensor:
    return values if key is None else apply_dropout.formula(values, key, p)


# ---- The kernels. `mask` has four dimensions, which broadcast. `key` is dropout's, or None.


def _expanded(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    return mask if mask is None else mask.expand(*q.shape[:3], k.shape[2])


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: object) -> list[Tensor]:
    width, wide = v.shape[3], COMPUTE_DTYPE[q.dtype]
    out = torch.empty_like(q) if width == q.shape[3] else q.new_empty(*q.shape[:3], width)
    return [out, q.new_empty(*q.shape[:2], 2, q.shape[2], dtype=wide)]


@kernel(
    cpu=lambda q, k, v, mask, *rest: _C.attention(q, k, v, _expanded(mask, q, k), *rest),
    shapes=_empty_results,
)
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float,
) -> list[Tensor]:
    with no_autocast(q):
        probabilities, statistics = _probabilities(q, k, mask, is_causal, scale)
        out = _dropped(probabilities, key, p) @ _for_each_head(v, q)
    return [out.to(q.dtype, copy=True), statistics]


@kernel(
    cpu=lambda grad, q, k, v, mask, *rest: _C.attention_backward(
        grad, q, k, v, _expanded(mask, q, k), *rest
    ),
    shapes=lambda grad, *args: [
        torch.empty_like(t) if needs else None for t, needs in zip(args, args[-1])
    ],
)
def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float,
    out: Tensor,
    statistics: Tensor,
    needs: Sequence[bool],
) -> Grads:
    """The gradients of q, k, v and the mask. The formula has no use for `out` and `statistics`."""
    with no_autocast(q):
        g, (probabilities, _) = widen(grad), _probabilities(q, k, mask, is_causal, scale)
        dp = _dropped(g @ _for_each_head(v, q).mT, key, p)
        ds = softmax_backward.formula(dp, probabilities, -1)
        return (
            (ds @ _for_each_head(k, q) * scale).to(q.dtype) if needs[0] else None,
            _summed_over_groups(ds.mT @ widen(q) * scale, k) if needs[1] else None,
            _summed_over_groups(_dropped(probabilities, key, p).mT @ g, v) if needs[2] else None,
            ds.sum_to_size(mask.shape).to(mask.dtype) if mask is not None and needs[3] else None,
        )


class AttentionFunction(Function):
    returns_intermediates = True

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        key: Tensor | None,
        p: float,
        is_causal: bool,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        out, statistics = attention_forward(q, k, v, mask, key, p, is_causal, scale)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(statistics)
        ctx.save_for_backward(q, k, v, mask, key, out, statistics)
        ctx.options = p, is_causal, scale
        return out, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None = None) -> Grads:
        *operands, out, statistics = ctx.saved_tensors
        needs = ctx.needs_input_grad[:4]
        grads = attention_backward(grad, *operands, *ctx.options, out, statistics, needs)  # type: ignore[call-arg]
        return *grads, None, None, None, None

    @staticmethod
    def jvp(
        ctx: Any, q_dot: Tensor, k_dot: Tensor, v_dot: Tensor, mask_dot: Tensor | None, *_: None
    ) -> tuple[Tensor, None]:
        (q, k, v, mask, key), (p, is_causal, scale) = ctx.saved_tensors[:5], ctx.options
        with no_autocast(q):
            probabilities, _statistics = _probabilities(q, k, mask, is_causal, scale)
            s_dot = widen(q_dot) @ _for_each_head(k, q).mT + widen(q) @ _for_each_head(k_dot, q).mT
            has_bias = mask_dot is not None and mask.is_floating_point()
            s_dot = s_dot * scale + (mask_dot if has_bias else 0)  # type: ignore[operator]
            p_dot = softmax_backward.formula(s_dot, probabilities, -1)  # its Jacobian is symmetric
            out_dot = _dropped(p_dot, key, p) @ _for_each_head(v, q)
            out_dot = out_dot + _dropped(probabilities, key, p) @ _for_each_head(v_dot, q)
        return out_dot.to(q.dtype), None


# ---- The function.


def _check_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in ("query", query), ("key", key), ("value", value):
        if tensor.dtype is not query.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but query is {query.dtype}")
        if tensor.dim() < 2:
            raise ValueError(
                f"{name} must have shape (..., positions, features), got {tuple(tensor.shape)}"
            )
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key must have query's {query.shape[-1]} features, got {key.shape[-1]}")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value must have key's {key.shape[-2]} positions, got {value.shape[-2]}")


def _leading_shapes(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Sequence[int], int]:
    """The output's dimensions before its positions, and the number of heads of keys."""
    shapes = [tensor.shape[:-2] for tensor in (query, key, value)]
    heads, *shared = [shape[-1] if shape else 1 for shape in shapes]
    if enable_gqa:
        if not all(shapes) or not all(size and heads % size == 0 for size in shared):
            raise ValueError(
                f"with enable_gqa, the heads of key and value must divide query's on dimension -3, "
                f"got {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
            )
        shapes = [torch.Size((*shape[:-1], heads)) for shape in shapes]
    try:
        leading = (
            shapes[0] if shapes[0] == shapes[1] == shapes[2] else torch.broadcast_shapes(*shapes)
        )
    except RuntimeError:
        raise ValueError(
            f"query, key and value must broadcast before their last two dimensions, got "
            f"{tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}. For grouped "
            "heads, pass enable_gqa=True"
        ) from None
    return leading, shared[0] if shared[0] == shared[1] else leading[-1]


def _with_heads(tensor: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """As (B, heads, positions, features)."""
    if tensor.dim() > 2 and tensor.shape[-3] not in (1, heads):
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    last = heads, *tensor.shape[-2:]
    if tensor.shape == (*batch, *last) and len(batch) == 1:
        return tensor
    return tensor.expand(*batch, *last).reshape(prod(batch), *last)


def _checked_mask(mask: Tensor, query: Tensor, scores: Sequence[int]) -> Tensor:
    if mask.dtype is not torch.bool:
        if not mask.is_floating_point():
            raise TypeError(f"attn_mask must be bool or floating point, got {mask.dtype}")
        mask = computable_with(mask, query.dtype)
    if not checks.broadcasts(mask.shape, scores):
        raise ValueError(f"attn_mask must broadcast to {tuple(scores)}, got {tuple(mask.shape)}")
    mask = mask[(None,) * (max(4, len(scores)) - mask.dim())]
    return mask if len(scores) <= 4 else _with_heads(mask, scores[:-3], mask.shape[-3])


def _without_repeats(mask: Tensor) -> Tensor:
    """Undoes `expand`, as a copy of an expanded mask could be as large as the scores."""
    if mask.requires_grad:
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def _twin_has_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, enable_gqa: bool
) -> bool:
    """Whether PyTorch would run its fused CPU kernel on these arguments, and not its formula.

    A caller can tell: the formula's result is contiguous, and both it and the arguments may be
    changed before backward.
    """
    return (
        torch.backends.cuda.flash_sdp_enabled()  # which `sdpa_kernel` sets, for the CPU too
        and not p
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
        and all(t.dim() == 4 and t.stride(3) == 1 for t in (query, key, value))
        and key.shape == value.shape
        and key.shape[0] == query.shape[0]
        and (
            enable_gqa
            or key.shape[1] == query.shape[1]
            or (key.shape[1] == 1 and _twins_kernel_shares_one_head())
        )
    )


@cache
def _twins_kernel_shares_one_head() -> bool:
    """Whether PyTorch's kernel broadcasts a single head of keys: torch 2.16's does, 2.13's not.

    Only that kernel lays its result out like the query, so a tiny call tells.
    """
    query = torch.zeros(1, 2, 2, 2, dtype=torch.float32, device="cpu").transpose(1, 2)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return not TWIN(query, query[:, :1], query[:, :1]).is_contiguous()


def scaled_dot_product_attention(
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
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, in memory that grows with the length.

    `query` is (..., L, E), `key` (..., S, E) and `value` (..., S, F). `attn_mask` broadcasts to
    (..., L, S), and is added or, if boolean, is True where a query may look. With `is_causal`,
    query i sees the keys up to i. With `enable_gqa`, groups of query heads share a head of keys.
    """
    tensors = query, key, value, attn_mask
    is_off_cpu = isinstance(query, Tensor) and not query.is_cpu
    is_nested = getattr(query, "is_nested", False)
    is_subclass = any(map(checks.has_torch_function, tensors))
    if is_off_cpu or is_nested or is_subclass or is_recording_for_export():
        return TWIN(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    checks.floating("query", query)
    for name, tensor in zip(("key", "value", "attn_mask"), tensors[1:]):
        if tensor is not None or name != "attn_mask":
            checks.beside(name, tensor, query)  # type: ignore[arg-type]
    if dtype := autocast_dtype(query):
        query, key, value = cast(query, dtype), cast(key, dtype), cast(value, dtype)
        attn_mask = cast(attn_mask, dtype)
    _check_operands(query, key, value)
    p = check_probability("dropout_p", dropout_p)
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else check_finite("scale", scale)

    leading, key_heads = _leading_shapes(query, key, value, enable_gqa)
    is_eager = not is_watched()
    is_formula = is_eager and not _twin_has_kernel(query, key, value, attn_mask, p, enable_gqa)
    if attn_mask is not None:
        attn_mask = _checked_mask(attn_mask, query, (*leading, query.shape[-2], key.shape[-2]))
    batch, heads = leading[:-1], leading[-1] if leading else 1
    q, k, v = map(_with_heads, (query, key, value), [batch] * 3, (heads, key_heads, key_heads))
    # Copy whatever PyTorch lets a caller change before backward: every argument of its formula,
    # and any boolean mask, of which it saves only a float version.
    if is_eager and checks.is_tracked(q, k, v, attn_mask):
        if attn_mask is not None and (is_formula or attn_mask.dtype is torch.bool):
            attn_mask = _without_repeats(attn_mask).clone()
        q, k, v = (t.clone() if is_formula else t for t in (q, k, v))
    options = draw_key() if p else None, p, bool(is_causal), scale
    out = run(AttentionFunction, q, k, v, attn_mask, *options)
    out = out.clone(memory_format=torch.contiguous_format) if is_formula else out
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])
