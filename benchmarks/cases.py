"""What is measured: each op beside its peers, and the suites of shapes."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from itertools import pairwise
from math import log, prod
from typing import Any

import steps
import torch
import torch.nn.functional as T
import transformer_steps
from harness import Case, Step, inference_step, training_step
from torch import Tensor, bfloat16, float16, float32, float64, nn
from torch.utils.checkpoint import checkpoint

import torchnn
import torchnn.functional as F

Peers = dict[str, Callable[[], Step]]

ELEMENTWISE_LOSSES = {
    "squared_error": torchnn.SquaredError,
    "absolute_error": torchnn.AbsoluteError,
    "huber_error": torchnn.HuberError,
    "sigmoid_cross_entropy": torchnn.SigmoidCrossEntropy,
}
ACTIVATIONS = ["relu", "leaky_relu", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh"]
ELEMENTWISE = [*ACTIVATIONS, "dropout", *ELEMENTWISE_LOSSES]


def _name(shape: Sequence[int], dtype: torch.dtype, *notes: str) -> str:
    kind = "" if dtype is float32 else str(dtype).removeprefix("torch.")
    return ", ".join(filter(None, [" × ".join(f"{size:,}" for size in shape), kind, *notes]))


def _random(shape: Sequence[int], dtype: torch.dtype, device: str, layout: str = "") -> Tensor:
    """A layout of "transposed" exchanges two dimensions in memory; "sliced" skips every other."""
    if layout == "transposed":
        return _random((shape[1], shape[0], *shape[2:]), dtype, device).transpose(0, 1)
    if layout == "sliced":
        return _random((shape[0], 2 * shape[1], *shape[2:]), dtype, device)[:, ::2]
    return torch.randn(*shape, device=device).to(dtype)


def _peers(
    ours: Callable[..., Tensor],
    function: Callable[..., Tensor] | None,
    twin: Callable[..., Tensor],
    args: Sequence[Tensor],
    leaves: Sequence[Tensor],
) -> Peers:
    """With no `leaves`, the forward pass alone."""

    def build(forward: Callable[..., Tensor], compiles: bool = False) -> Step:
        if compiles:
            plain = forward
            forward = torch.compile(lambda *args: plain(*args), fullgraph=True, dynamic=False)
        bound = partial(forward, *args)
        return training_step(bound, leaves) if leaves else inference_step(bound)

    for leaf in leaves:
        leaf.requires_grad_()
    peers = {"module": partial(build, ours), "ours compiled": partial(build, ours, True)}
    peers |= {"function": partial(build, function)} if function else {}
    if isinstance(twin, nn.Module):
        shared = {id(parameter): parameter for parameter in twin.parameters()}
        peers["converted"] = lambda: build(torchnn.convert(deepcopy(twin, shared)))
    return peers | {"eager": partial(build, twin), "compiled": partial(build, twin, True)}


def _jax(function: Callable[..., Any], tensors: Sequence[Tensor], leaves: int) -> Step:
    """`function(jax, *arrays)` under jit, with the gradients of the first `leaves` arrays."""
    import jax

    arrays = [jax.numpy.array(jax.dlpack.from_dlpack(t.detach().contiguous())) for t in tensors]
    forward = partial(function, jax)
    if not leaves:
        jitted = jax.jit(forward)
        return lambda: [jitted(*arrays).block_until_ready()]
    jitted = jax.jit(jax.value_and_grad(forward, tuple(range(leaves))))

    def step() -> list[Any]:
        value, grads = jax.block_until_ready(jitted(*arrays))
        return [value, grads[0]]

    return step


def _jax_loss(jax: Any, logits: Any, labels: Any) -> Any:
    logits = logits.astype("float32")
    picked = jax.numpy.take_along_axis(logits, labels[:, None], 1)[:, 0]
    return (jax.nn.logsumexp(logits, 1) - picked).mean()


def loss(
    shape: Sequence[int],
    dtype: torch.dtype = float32,
    kind: str = "",
    *,
    device: str,
    backward: bool = True,
    layout: str = "",
) -> Case:
    def peers() -> Peers:
        logits = _random(shape, dtype, device, layout)
        target = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
        options: dict[str, Any] = {}
        if kind == "all options":
            target.view(-1)[1::10] = -100
            options = {"weight": torch.rand(shape[1]).to(logits) + 0.5, "label_smoothing": 0.1}
        elif kind == "probabilities":
            target = _random(shape, dtype, device).softmax(1)
        elif kind == "denormal gaps":
            logits.uniform_(-103, -88)[:, 0] = 0
        result = _peers(
            torchnn.SoftmaxCrossEntropy(**options),
            partial(F.softmax_cross_entropy, **options),
            nn.CrossEntropyLoss(**options),
            (logits, target),
            [logits] * backward,
        )
        if kind in ("", "denormal gaps") and device == "cpu":
            result["jax"] = partial(_jax, _jax_loss, (logits, target.int()), backward)
        return result

    passes = (3 if backward else 1) + (kind == "probabilities") * (1 + backward)
    name = _name(shape, dtype, kind, layout)
    return Case(name, peers, dtype, traffic=passes * prod(shape) * dtype.itemsize)


def categorical(
    shape: Sequence[int], dtype: torch.dtype, kind: str, *, device: str, layout: str
) -> Case:
    """The loss of probabilities has no twin, so its peer is the usual line of torch ops."""

    def in_torch(p: Tensor, target: Tensor) -> Tensor:
        log = p.clamp(1e-7, 1 - 1e-7).log()
        return -(target * log).sum(1).mean() if kind else T.nll_loss(log, target)

    def peers() -> Peers:
        p = _random(shape, dtype, device, layout).uniform_(0.1, 0.9)
        target = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
        if kind == "probabilities":
            target = _random(shape, dtype, device).softmax(1)
        ours = torchnn.CategoricalCrossEntropy()
        return _peers(ours, F.categorical_cross_entropy, in_torch, (p, target), [p])

    return Case(_name(shape, dtype, kind, layout), peers, dtype)


def unary(
    op: str,
    shape: Sequence[int],
    dtype: torch.dtype = float32,
    dim: int = -1,
    *,
    device: str,
    layout: str = "",
) -> Case:
    def peers() -> Peers:
        x = _random(shape, dtype, device, layout)
        if loss := ELEMENTWISE_LOSSES.get(op):
            args = (x, _random(shape, dtype, device).sigmoid())
            return _peers(loss(), getattr(F, op), loss.__mro__[1](), args, [x])
        if op == "step":  # its gradient is zero, and the comparison has none
            return _peers(torchnn.Step(), F.step, lambda x: (x > 0).to(dtype), (x,), [])
        ours, function, twin = {
            "relu": (torchnn.ReLU(), F.relu, nn.ReLU()),
            "leaky_relu": (torchnn.LeakyReLU(), F.leaky_relu, nn.LeakyReLU()),
            "sigmoid": (torchnn.Sigmoid(), F.sigmoid, nn.Sigmoid()),
            "tanh": (torchnn.Tanh(), F.tanh, nn.Tanh()),
            "silu": (torchnn.SiLU(), F.silu, nn.SiLU()),
            "dropout": (torchnn.Dropout(), F.dropout, nn.Dropout()),
            "gelu": (torchnn.GELU(), F.gelu, nn.GELU()),
            "gelu_tanh": (
                torchnn.GELU("tanh"),
                partial(F.gelu, approximate="tanh"),
                nn.GELU("tanh"),
            ),
            "softmax": (torchnn.Softmax(dim), partial(F.softmax, dim=dim), nn.Softmax(dim)),
        }[op]
        return _peers(ours, function, twin, (x,), [x])

    name = _name(shape, dtype, f"dim {dim}" * (dim != -1), layout)
    traffic = 5 * prod(shape) * dtype.itemsize
    return Case(f"{op} {name}", peers, dtype, traffic=traffic, is_compared=op != "dropout")


def norm(layer: str, shape: Sequence[int], dtype: torch.dtype = float32, *, device: str) -> Case:
    def peers() -> Peers:
        x = _random(shape, dtype, device)
        ours, twin = (
            getattr(each, layer)(shape[1], device=device, dtype=dtype) for each in (torchnn, nn)
        )
        for name, parameter in twin.named_parameters():
            setattr(ours, name, parameter)
        return _peers(ours, None, twin, (x,), [x, *twin.parameters()])

    traffic = 5 * prod(shape) * dtype.itemsize
    return Case(f"{layer} {_name(shape, dtype)}", peers, dtype, traffic=traffic)


def dense(
    shape: Sequence[int],
    dtype: torch.dtype = float32,
    *,
    device: str,
    backward: bool = True,
    layout: str = "",
) -> Case:
    def peers() -> Peers:
        x = _random(shape[:2], dtype, device, layout)
        twin = nn.Linear(*shape[1:], device=device, dtype=dtype)
        ours = torchnn.Dense(*shape[1:], device="meta")
        ours.weight, ours.bias = twin.weight, twin.bias
        function = partial(F.dense, weight=twin.weight, bias=twin.bias)
        return _peers(ours, function, twin, (x,), [x, *twin.parameters()] * backward)

    name = _name(shape, dtype, "forward" * (not backward), layout)
    return Case(name, peers, dtype, flops=(6 if backward else 2) * prod(shape))


def network(
    batch: int,
    widths: Sequence[int],
    dtype: torch.dtype = float32,
    *,
    device: str,
    backward: bool = True,
) -> Case:
    def in_jax(jax: Any, *arrays: Any) -> Any:
        *parameters, x, labels = arrays
        for i in range(0, len(parameters), 2):
            x = (jax.nn.relu(x) if i else x) @ parameters[i].T + parameters[i + 1]
        return _jax_loss(jax, x, labels) if backward else x

    def peers() -> Peers:
        x = _random((batch, widths[0]), dtype, device)
        labels = torch.randint(widths[-1], (batch,), device=device)
        pairs = [(nn.Linear(*sizes), nn.ReLU()) for sizes in pairwise(widths)]
        twin = nn.Sequential(*[layer for pair in pairs for layer in pair][:-1]).to(x)
        ours = torchnn.Sequential(*twin)
        leaves = list(twin.parameters())
        if backward:
            our_loss, twin_loss = torchnn.SoftmaxCrossEntropy(), nn.CrossEntropyLoss()
            result = _peers(
                lambda x, y: our_loss(ours(x), y),
                None,
                lambda x, y: twin_loss(twin(x), y),
                (x, labels),
                leaves,
            )
        else:
            result = _peers(ours, None, twin, (x,), [])
        if device == "cpu" and dtype is float32:
            result["jax"] = partial(
                _jax, in_jax, (*leaves, x, labels.int()), len(leaves) * backward
            )
        return result

    products = [2 * batch * a * b for a, b in pairwise(widths)]
    flops = 3 * sum(products) - products[0] if backward else sum(products)
    return Case(_name([batch], dtype, "-".join(map(str, widths))), peers, dtype, flops=flops)


def head(
    shape: Sequence[int],
    dtype: torch.dtype = float32,
    kind: str = "",
    *,
    device: str,
    layout: str = "",
) -> Case:
    rows, features, classes = shape
    reduction = "none" if kind == "none" else "mean"

    def peers() -> Peers:
        x = _random((rows, features), dtype, device, layout)
        labels = torch.randint(classes, (rows,), device=device)
        if kind == "half ignored":
            labels[1::2] = -100
        ours = torchnn.DenseCrossEntropy(
            features, classes, reduction=reduction, device=device, dtype=dtype
        )
        weight = ours.linear.weight
        leaves = [x, weight]
        twin = nn.Linear(features, classes, bias=False, device="meta")
        twin.weight, twin_loss = weight, nn.CrossEntropyLoss(reduction=reduction)

        def chunked(size: int) -> Step:
            options = nn.LinearCrossEntropyOptions(batch_chunk_size=size)
            forward = partial(
                T.linear_cross_entropy, x, weight, labels, reduction=reduction, options=options
            )
            return training_step(forward, leaves)

        result = _peers(
            ours,
            lambda x, y: F.dense_cross_entropy(x, weight, y, reduction=reduction),
            lambda x, y: twin_loss(twin(x), y),
            (x, labels),
            leaves,
        )
        if classes <= 1000:
            layer, criterion = ours.linear, torchnn.SoftmaxCrossEntropy(reduction=reduction)
            result["unfused"] = partial(training_step, lambda: criterion(layer(x), labels), leaves)
        elif hasattr(T, "linear_cross_entropy"):
            sizes = [size for size in (128, 512, 2048) if size <= rows]
            result |= {f"chunked {size}": partial(chunked, size) for size in sizes}
        return result

    flops = 6 * prod(shape) / (2 if kind == "half ignored" else 1)
    return Case(_name(shape, dtype, kind, layout), peers, dtype, flops=flops)


def _in_chunks(rows_to_loss: Callable[..., Tensor], size: int, *rows: Tensor) -> Tensor:
    """How PyTorch bounds the logits' memory: chunks of rows, each under checkpointing."""
    chunks = zip(*[tensor.split(size) for tensor in rows])
    return torch.cat([checkpoint(rows_to_loss, *chunk, use_reentrant=False) for chunk in chunks])


def _output_layer(shape: Sequence[int], dtype: torch.dtype, device: str) -> tuple[Tensor, Tensor]:
    rows, features, classes = shape
    weight = _random((classes, features), dtype, device) / features**0.5
    return _random((rows, features), dtype, device), weight


def log_probs(
    shape: Sequence[int], dtype: torch.dtype = float32, kind: str = "", *, device: str
) -> Case:
    """`kind` may name "entropy", and a "frozen" weight. Each row has an upstream of its own."""
    has_entropy, is_frozen = "entropy" in kind, "frozen" in kind

    def peers() -> Peers:
        x, weight = _output_layer(shape, dtype, device)
        labels = torch.randint(shape[2], shape[:1], device=device)

        def ours(x: Tensor, labels: Tensor) -> Tensor:
            results = F.dense_log_probs(x, weight, labels, return_entropy=has_entropy)
            return results[0] + results[1] if has_entropy else results

        def twin(x: Tensor, labels: Tensor) -> Tensor:
            log_p = T.linear(x, weight).log_softmax(1)
            picked = log_p.gather(1, labels[:, None])[:, 0]
            return picked - (log_p.exp() * log_p).sum(1) if has_entropy else picked

        leaves = [x] if is_frozen else [x, weight]
        chunked = partial(_in_chunks, twin, 512, x, labels)
        result = _peers(ours, None, twin, (x, labels), leaves)
        return result | {"chunked 512": partial(training_step, chunked, leaves)}

    return Case(
        _name(shape, dtype, kind), peers, dtype, flops=(4 if is_frozen else 6) * prod(shape)
    )


def divergence(
    shape: Sequence[int], dtype: torch.dtype = float32, beta: float = 0, *, device: str
) -> Case:
    """The teacher is as wide as the student."""

    def peers() -> Peers:
        (x, weight), (teacher_x, teacher_weight) = (
            _output_layer(shape, dtype, device) for _ in range(2)
        )

        def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
            return T.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)

        def by_row(x: Tensor, teacher_x: Tensor) -> Tensor:
            s = T.linear(x, weight).log_softmax(1)
            t = T.linear(teacher_x, teacher_weight).log_softmax(1)
            if beta in (0, 1):
                return kl(s, t) if beta else kl(t, s)
            m = torch.logaddexp(t + log(beta), s + log(1 - beta))
            return beta * kl(t, m) + (1 - beta) * kl(s, m)

        def chunked() -> Tensor:
            return _in_chunks(by_row, 512, x, teacher_x).mean()

        result = _peers(
            lambda x, t: F.dense_kl_divergence(x, weight, t, teacher_weight, beta=beta),
            None,
            lambda x, t: by_row(x, t).mean(),
            (x, teacher_x),
            [x, weight],
        )
        return result | {"chunked 512": partial(training_step, chunked, [x, weight])}

    return Case(_name(shape, dtype, f"β = {beta}"), peers, dtype, flops=8 * prod(shape))


LOSS_SHAPES = [
    (512, 32_000),
    (2048, 50_257),
    (4096, 100),
    (1024, 1000),
    (65_536, 10),
    (8, 21, 128, 128),
    (32, 10),
    (300, 3),
]
NETWORKS = [
    (300, (2, 64, 3)),
    (32, (64, 64, 64, 10)),
    (256, (54, 128, 128, 7)),
    (128, (784, 256, 128, 10)),
    (1024, (1024, 1024, 1024, 100)),
    (77, (123, 201, 45, 13)),
    (333, (517, 389, 259, 31)),
]
HEADS = [(2048, 768, 50_257), (512, 896, 151_936), (8192, 256, 8000)]
SMALL_HEADS = [(32, 64, 10), (256, 128, 100), (1024, 512, 1000)]


def attention(
    shape: Sequence[int], kind: str = "", dtype: torch.dtype = float32, *, device: str = "cpu"
) -> Case:
    """Batch, heads, length and head size. `kind` may name "causal" and "dropout"."""
    options = {"is_causal": "causal" in kind, "dropout_p": 0.1 * ("dropout" in kind)}

    def peers() -> Peers:
        # As a projection gives them, with positions before heads in memory.
        stored = shape[0], shape[2], shape[1], shape[3]
        args = [_random(stored, dtype, device).transpose(1, 2) for _ in range(3)]
        ours, twin = (partial(each.scaled_dot_product_attention, **options) for each in (F, T))
        return _peers(ours, None, twin, args, args)

    flops = 6 * 2 * prod(shape) * shape[2] / (2 if options["is_causal"] else 1)
    return Case(_name(shape, dtype, kind), peers, dtype, flops, is_compared="dropout" not in kind)


def suites(device: str) -> dict[str, list[Case]]:
    def each(
        kind: Callable[..., Case], specs: Sequence[tuple[Any, ...]], **more: Any
    ) -> list[Case]:
        return [kind(*spec, device=device, **more) for spec in specs]

    if device != "cpu":
        shapes = [(8192, 32_000), (8192, 128_256), (8192, 50_257)]
        heads = [(8192, 4096, 128_256), (32_768, 2048, 128_256), (8192, 768, 50_257)]
        return {
            "loss": each(loss, [(s, dtype) for s in shapes for dtype in (bfloat16, float32)]),
            "loss-small": each(loss, [((256, 10),), ((1024, 1000),), ((8, 21, 128, 128),)]),
            "head": each(head, [(shape, bfloat16) for shape in heads]),
            "head-small": each(head, [((256, 128, 100),), ((1024, 768, 32_000), bfloat16)]),
            "log-probs": each(log_probs, [(shape, bfloat16, "entropy") for shape in heads[::2]]),
            "divergence": each(divergence, [(heads[0], bfloat16), (heads[2], bfloat16, 0.5)]),
        }
    odd = [(389, 30_011), (3001, 137), (50_021, 7), (5, 19, 97, 131)]
    sizes = [(317, 317), (1024, 1024), (4096, 4096)]
    products = [(64, 128, 64), (1, 1024, 1024), (128, 784, 256), (1024, 1024, 1024)]
    whole_steps = steps.suites() | transformer_steps.suites()
    return whole_steps | {
        "loss": each(
            loss,
            [(shape,) for shape in LOSS_SHAPES] + [(shape, bfloat16) for shape in LOSS_SHAPES[:2]],
        ),
        "loss-options": each(
            loss,
            [(shape, float32, "all options") for shape in [*odd, (45, 11)]]
            + [((1024, 1000), float32, kind) for kind in ("probabilities", "denormal gaps")],
        ),
        "loss-forward": each(loss, [(shape,) for shape in LOSS_SHAPES], backward=False),
        "softmax": each(
            partial(unary, "softmax"),
            [(shape, float32, 1) for shape in [(512, 32_000), *LOSS_SHAPES[2:6], (317, 317)]],
        ),
        "elementwise": each(unary, [(op, size) for op in ELEMENTWISE for size in sizes]),
        "norm": each(
            norm,
            [
                (layer, *spec)
                for layer in ("LayerNorm", "RMSNorm", "BatchNorm1d")
                for spec in [((800, 128),), ((256, 512),), ((1024, 512),), ((1024, 768), bfloat16)]
            ]
            + [("BatchNorm1d", (32, 64, 256))],
        ),
        "attention": each(
            attention,
            [
                ((16, 12, 64, 64),),
                ((8, 12, 128, 64), "causal"),
                ((8, 12, 128, 64), "causal, dropout"),
                ((3, 5, 333, 40),),
                ((1, 12, 1024, 64),),
                ((1, 12, 1024, 64), "causal"),
                ((1, 12, 1024, 64), "causal, dropout"),
                ((1, 4, 4096, 128), "causal"),
                ((2, 4, 256, 64), "causal", bfloat16),
            ],
        ),
        "dense": each(dense, [(shape,) for shape in products])
        + each(
            dense, [(s, dtype) for dtype in (float64, bfloat16, float16) for s in products[::2]]
        ),
        "network": each(network, NETWORKS),
        "inference": each(
            network, [(1, widths) for _, widths in NETWORKS[:5]] + NETWORKS[:5], backward=False
        ),
        "head": each(
            head,
            [(shape,) for shape in HEADS]
            + [(HEADS[2], float32, kind) for kind in ("half ignored", "none")],
        ),
        "log-probs": each(
            log_probs,
            [(HEADS[0], float32, kind) for kind in ("", "entropy", "frozen")]
            + [(shape, float32, "entropy") for shape in [(1111, 320, 30_011), *SMALL_HEADS]],
        ),
        "divergence": each(
            divergence,
            [(HEADS[0], float32, beta) for beta in (0, 0.5)]
            + [(shape, float32, 1) for shape in [(1111, 320, 30_011), *SMALL_HEADS]],
        ),
        "head-bfloat16": each(head, [(shape, bfloat16) for shape in HEADS]),
        "tenfold": each(
            loss, [((5120, 32_000),), ((655_360, 10),), ((3, 10_000_000),), ((5_000_000, 2),)]
        )
        + each(unary, [("softmax", (5120, 32_000)), ("relu", (40_960, 4096))])
        + each(network, [(10_240, (1024, 1024, 1024, 100)), (3000, (2, 64, 3))]),
        "head-small": each(head, [(shape,) for shape in SMALL_HEADS]),
    }
