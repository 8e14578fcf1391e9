"""Compiles the kernels for a GPU that need not be here: compile_triton.py 80|90

The launchers run on CPU tensors, and Triton specialises each launch as it would on the GPU. For
the variants of a large vocabulary, this prints their loads' width and an element's instructions.
"""

import json
import re
import sys
from itertools import cycle, product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchnn.ops import LossOptions
from torchnn.triton import dense_kl_divergence, dense_log_probs, launch
from torchnn.triton import softmax_cross_entropy as loss

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
)
compiled = []
triton.JITFunction.__getitem__ = lambda kernel, grid: (
    lambda **arguments: compiled.append(kernel.warmup(grid=grid, **arguments))
)


def labels_of(logits):
    return logits[:, 0].long()


def both_ways(logits, target, weight, options, copies=True):
    args = logits, target, weight, options
    result, statistics, _ = loss.softmax_cross_entropy_forward(*args, 1 + copies, None)
    loss.softmax_cross_entropy_backward(result, *args, statistics, copies, None)


def log_probs(logits, options):
    args = logits, labels_of(logits), options
    dense_log_probs.log_probs_backward(*args, *dense_log_probs.log_probs_forward(*args), True)


def measure(run):
    """Of each kernel that `run` launches. An element costs what doubling the tile adds."""
    lengths, tile = [], launch.TILE
    for launch.TILE in 2 * tile, tile:
        compiled.clear()
        run()
        lengths.append([len(re.findall(r";\s*$", k.asm["sass"], re.M)) for k in compiled])
    per_thread = tile / (32 * launch.OPTIONS["num_warps"])
    return [
        {
            "instructions": round((longer - shorter) / per_thread, 1),
            "has_vector_loads": "LDG.E.128" in kernel.asm["sass"],
        }
        for kernel, longer, shorter in zip(compiled, *lengths)
    ]


def every_kind():
    """Every kind of target with every kind of option. Shapes and dtypes take turns among them."""
    shapes = cycle([(9, 5001), (300, 3), (1, 1), (2, 21, 50), (1, 100)])
    dtypes = cycle([torch.float32, torch.float64, torch.float16])
    extras = LossOptions(reduction="none", label_smoothing=0.1, softcap=5.0, z_loss=0.1)
    for has_labels, has_weight, options in product(
        [True, False], [False, True], [LossOptions(logit_scale=2.0), extras]
    ):
        logits = torch.zeros(next(shapes), dtype=next(dtypes))
        weight = logits.new_ones(logits.shape[1]) if has_weight else None
        both_ways(logits, labels_of(logits) if has_labels else logits, weight, options, has_weight)
        assert ("__assertfail" in compiled[-1].asm["ptx"]) == has_labels
    logits = torch.zeros(9, 601)
    gradient = loss.softmax_cross_entropy_with_gradient(
        logits, labels_of(logits), None, LossOptions()
    )
    loss.scale_gradient(*gradient[::-1], True)
    log_probs(logits.double(), extras)
    for beta, grad in (0.0, None), (1.0, logits[:, 0]), (0.3, logits[:, 0]):
        dense_kl_divergence.kl_divergence(logits, logits.bfloat16(), 2.0, beta, grad)


every_kind()
count, z = len(compiled), torch.zeros(16, 50_257, dtype=torch.bfloat16)
runs = {
    "plain": lambda: both_ways(z, labels_of(z), None, LossOptions()),
    "smoothed": lambda: both_ways(z, labels_of(z), None, LossOptions(label_smoothing=0.1)),
    "capped": lambda: both_ways(z, labels_of(z), None, LossOptions(softcap=30.0)),
    "entropy": lambda: log_probs(z, LossOptions(reduction="none")),
    "divergence": lambda: dense_kl_divergence.kl_divergence(z, z, 2.0, 0.0, z[:, 0].float()),
}
measured = {name: measure(run) for name, run in runs.items()} if target.arch == 90 else {}
print(json.dumps({"variants": count, "measured": measured}))
