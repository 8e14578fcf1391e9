"""The oracles, which are PyTorch's built-ins in float64, and the comparison with them."""

import math
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as T
from routes import is_interpreting
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

ROOT = Path(__file__).parent.parent
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
REDUCTIONS = ["mean", "sum", "none"]
INF, NAN = float("inf"), float("nan")

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="gone from this torch")
needs_linear_loss = pytest.mark.skipif(
    not hasattr(torch.nn, "LinearCrossEntropyLoss"), reason="came with torch 2.13"
)


def cross_entropy(
    logits, target, weight=None, *, logit_scale=1.0, softcap=None, z_loss=0.0, **options
):
    """`F.cross_entropy`, with the options that it lacks."""
    z = logits * logit_scale
    z = softcap * torch.tanh(z / softcap) if softcap else z
    has_labels = target.dim() < z.dim()
    target = target.long() if has_labels else target.to(z.dtype)
    loss = T.cross_entropy(z, target, weight, **options)
    if not z_loss:
        return loss
    extra = z_loss * z.logsumexp(min(1, z.dim() - 1)).square()
    shares = torch.ones_like(extra)
    if has_labels:
        kept = target != options.get("ignore_index", -100)
        extra = torch.where(kept, extra, 0)
        shares = shares * kept if weight is None else weight[target * kept] * kept
    reduction = options.get("reduction", "mean")
    if reduction == "none":
        return loss + extra
    return loss + extra.sum() / (shares.sum() if reduction == "mean" else 1)


def dense_cross_entropy(x, linear_weight, target, linear_bias=None, weight=None, **options):
    logits = T.linear(x, linear_weight, linear_bias)
    classes = min(1, logits.dim() - 1)
    target = target.movedim(-1, classes) if target.dim() == logits.dim() else target
    return cross_entropy(logits.movedim(-1, classes), target, weight, **options)


def logits_for_a_loss(x, weight, bias):
    """Autocast computes its losses in float32."""
    logits = T.linear(x, weight, bias)
    return logits.float() if torch.is_autocast_enabled(x.device.type) else logits


def dense_log_probs(
    x, linear_weight, target, linear_bias=None, *, ignore_index=-100, logit_scale=1.0, softcap=None
):
    """The log-probabilities and the entropies, stacked on a last dimension."""
    z = logits_for_a_loss(x, linear_weight, linear_bias) * logit_scale
    log_p = (softcap * torch.tanh(z / softcap) if softcap else z).log_softmax(-1)
    kept = (target != ignore_index).unsqueeze(-1)
    picked = log_p.gather(-1, target.long().unsqueeze(-1) * kept)
    entropy = -(log_p.exp() * log_p).sum(-1, keepdim=True)
    return torch.where(kept, torch.cat([picked, entropy], -1), 0)


def dense_kl_divergence(
    x,
    linear_weight,
    teacher_x,
    teacher_weight,
    linear_bias=None,
    teacher_bias=None,
    mask=None,
    *,
    temperature=1.0,
    beta=0.0,
    reduction="mean",
):
    def kl(log_p, log_q):
        return (log_p.exp() * (log_p - log_q)).sum(-1)

    s = logits_for_a_loss(x, linear_weight, linear_bias)
    t = logits_for_a_loss(teacher_x, teacher_weight, teacher_bias).detach()
    s, t = (s / temperature).log_softmax(-1), (t / temperature).log_softmax(-1)
    if beta in (0, 1):
        losses = kl(s, t) if beta else kl(t, s)
    else:
        m = torch.stack([t + math.log(beta), s + math.log1p(-beta)]).logsumexp(0)
        losses = beta * kl(t, m) + (1 - beta) * kl(s, m)
    mask = torch.ones_like(losses, dtype=torch.bool) if mask is None else mask.bool()
    losses = torch.where(mask, losses, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / mask.sum()}[reduction]


def categorical_cross_entropy(p, target, reduction="mean", eps=1e-7):
    log = p.contiguous().clamp(eps, 1 - eps).log()
    if target.dim() < p.dim():
        return T.nll_loss(log, target.long(), reduction=reduction)
    losses = -(target * log).sum(min(1, p.dim() - 1))
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


def layer_norm(x, shape, weight, bias, eps=1e-5):
    d = x - x.mean(-1, keepdim=True)
    return d / (d.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias


def batch_norm(x, mean, variance, weight, bias, training, momentum, eps):
    x = x.movedim(1, -1)
    if training:
        variance, mean = torch.var_mean(x.flatten(0, -2), 0, correction=0)
    return ((x - mean) / (variance + eps).sqrt() * weight + bias).movedim(-1, 1)


def step(x):
    return (x > 0) + 0 * x.nan_to_num(0, 0, 0)


def largest(tensor):
    return tensor.detach().abs().nan_to_num(0, 0, 0).max().item() if tensor.numel() else 0.0


def assert_near(got, expected, roundings=1, terms=0.0):
    """`got` is `expected` rounded to its dtype, but for the errors of float32 (or float64) sums.

    Those are relative to the largest value. Each rounding to half precision beyond the last adds an
    error of that kind too. Where terms cancel, the error is relative to their size, `terms`.

    The comparison must be able to fail: it has to reject a zeroed, a negated and a 10% larger or
    smaller answer, unless underflow or cancellation leaves a twentieth of `expected` in doubt.
    """
    assert got.shape == expected.shape
    info, scale = torch.finfo(got.dtype), largest(expected)
    wide = torch.finfo(torch.promote_types(got.dtype, torch.float32))
    # Triton's interpreter truncates to bfloat16, where a GPU rounds.
    rtol = info.eps if is_interpreting() else 0.51 * info.eps
    # Float32 denormals may be flushed to zero; float16's are kept, but have few digits.
    smallest = 4 * torch.finfo(torch.float32).smallest_normal + info.smallest_normal * info.eps
    oracle = 100 * torch.finfo(torch.float64).eps  # its own long sums are not exact either
    cancellation = terms * (oracle + 10 * wide.eps + (roundings > 1) * info.eps)
    rounding = scale * (30 * wide.eps + (roundings - 1) * info.eps)
    atol = max(rounding, cancellation) + roundings * smallest

    # Of the wrong answers, the scaled ones are nearest, and they differ most at the largest value.
    is_noise = cancellation + roundings * smallest > scale / 20
    assert is_noise or atol + rtol * scale < scale / 10, "a wrong answer would pass"

    overflowed = torch.where(expected.abs() > info.max, expected.to(got.dtype).double(), expected)
    torch.testing.assert_close(
        got.detach().double().cpu(), overflowed.cpu(), rtol=rtol, atol=atol, equal_nan=True
    )


class Jitter(TorchDispatchMode):
    """Moves every operand of every op by a random relative amount, as rounding would."""

    # These subtract inside, where no jitter would reach.
    STEPS = get_decompositions(
        [torch.ops.aten._log_softmax, torch.ops.aten._log_softmax_backward_data]
    )

    def __init__(self, seed, size):
        super().__init__()
        self.generator, self.size = torch.Generator().manual_seed(seed), size

    def moved(self, tensor):
        if not tensor.is_floating_point():
            return tensor
        shares = torch.empty(tensor.shape).uniform_(-1, 1, generator=self.generator)
        return tensor.addcmul(tensor.nan_to_num(0, 0, 0), shares, value=self.size).to(tensor.dtype)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in self.STEPS:
            with self:
                return self.STEPS[function](*args, **kwargs or {})
        if not (function.is_view or function._schema.is_mutable):
            args = tree_map_only(torch.Tensor, self.moved, args)
        return function(*args, **kwargs or {})


def sizes_of_terms(compute, results):
    """For each of the `results` of `compute()`, the size of the terms that add up to it.

    A sum moves by as much as its terms do, however small it is itself, so jitter measures them.
    """
    moves, size = [], 2.0**-30
    for seed in range(6):
        with Jitter(seed, size):
            moved = compute()
        moves.append([largest(a - b) / size for a, b in zip(moved, results)])
    return [max(each) for each in zip(*moves)]


def run_with_grads(function, args, upstream=None):
    """The output, the gradient of each argument that requires one, and the upstream used."""
    output = function(*args)
    if upstream is None:
        upstream = torch.randn_like(output) if output.dim() else torch.full_like(output, 1.5)
    leaves = [arg for arg in args if getattr(arg, "requires_grad", False)]
    grads = torch.autograd.grad(output, leaves, upstream.to(output)) if leaves else ()
    return output, grads, upstream


def in_float64(arg):
    if not isinstance(arg, torch.Tensor):
        return arg
    copy = arg.detach().cpu()
    return copy.double().requires_grad_(arg.requires_grad) if arg.is_floating_point() else copy


def check(ours, oracle, *args, upstream=None, roundings=1, cancels=False, copies=1):
    """Values and gradients equal the oracle's, in the first argument's dtype; inputs are kept.

    With `cancels`, a result may be far smaller than its terms, and then has their error.
    The errors of `copies` equal terms add up, where those of unrelated terms partly cancel.
    """
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    before = [tensor.detach().clone() for tensor in tensors]
    output, grads, upstream = run_with_grads(ours, args, upstream)

    def exact():
        output, grads, _ = run_with_grads(oracle, list(map(in_float64, args)), upstream)
        return output.detach(), *grads

    def compare(sizes):
        for got, wanted, terms in zip((output, *grads), expected, sizes, strict=True):
            assert_near(got, wanted, roundings, terms)

    assert output.dtype == args[0].dtype
    assert output.device == args[0].device
    expected = exact()
    try:
        compare([0.0] * len(expected))
    except AssertionError:  # measuring the terms is slow, and most results pass without
        if not cancels:
            raise
        compare([size * copies**0.5 for size in sizes_of_terms(exact, expected)])
    for tensor, copy in zip(tensors, before):
        torch.testing.assert_close(tensor.detach(), copy, rtol=0, atol=0, equal_nan=True)


def leaf(*shape, dtype=torch.float32, device="cpu", scale=1.0):
    return (scale * torch.randn(shape)).to(device, dtype).requires_grad_()


def every_value(half_dtype):
    return torch.arange(-(2**15), 2**15).short().view(half_dtype)


def denormal_logarithms(dtype):
    """Numbers whose exponentials run from the least normal number nearly to the least of all."""
    info = torch.finfo(dtype)
    top = math.log(info.smallest_normal)
    return torch.linspace(top + math.log(8 * info.eps), top, 70, dtype=torch.float64).to(dtype)


def assert_keeps_denormals(got, expected):
    info = torch.finfo(got.dtype)
    spacing = info.smallest_normal * info.eps
    torch.testing.assert_close(got.detach().double(), expected, rtol=6 * info.eps, atol=2 * spacing)


def labels_for(scores):
    shape = (scores.shape[0], *scores.shape[2:]) if scores.dim() > 1 else ()
    return torch.randint(scores.shape[min(1, scores.dim() - 1)], shape).to(scores.device)


def restrided(tensor, how):
    """The same values (or, expanded, the first row's) in another layout."""
    plain = tensor.detach()
    if how == "contiguous" or plain.dim() == 0 or plain.numel() == 0:
        return tensor
    if how == "reversed":
        order = list(range(plain.dim()))[::-1]
        plain = plain.permute(order).contiguous().permute(order)
    elif how == "classes last":
        plain = (
            plain.movedim(min(1, plain.dim() - 1), -1)
            .contiguous()
            .movedim(-1, min(1, plain.dim() - 1))
        )
    elif how == "stepped":
        plain = plain.repeat_interleave(2, -1)[..., 1::2]
    elif how == "misaligned" and plain.is_cpu:
        memory = torch.frombuffer(bytearray(plain.nbytes + 1), dtype=plain.dtype, offset=1)
        plain = memory.view(plain.shape).copy_(plain)
    elif how in ("cropped", "misaligned"):
        plain = torch.cat([plain, plain], -1)[..., plain.shape[-1] :]
    else:
        plain = plain[:1].expand(plain.shape)
    return plain.requires_grad_(tensor.requires_grad)


LAYOUTS = ["contiguous", "reversed", "classes last", "stepped", "cropped", "misaligned", "expanded"]


def python(*args, code=None, env=None, cwd=None, fails=False):
    """Runs a fresh interpreter, and returns what it printed."""
    args = ["-c", textwrap.dedent(code)] if code else args
    done = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, env=env, cwd=cwd
    )
    assert (done.returncode != 0) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout
