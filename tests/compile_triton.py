"""Compiles the kernels' variants for a GPU that need not be here: compile_triton.py 80|90

The launchers are run on CPU tensors, with each launch turned into a compilation.
"""

import sys
from itertools import cycle, product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchnn.ops import LossOptions
from torchnn.triton import softmax_cross_entropy as cuda

POINTERS = {torch.float32: "*fp32", torch.float64: "*fp64", torch.bfloat16: "*bf16"}
POINTERS |= {torch.float16: "*fp16", torch.int64: "*i64"}


def compile_instead(kernel, programs, **arguments):
    signature, constants = {}, {}
    for parameter in kernel.params:
        name, value = parameter.name, arguments[parameter.name]
        if isinstance(value, torch.Tensor):
            signature[name] = POINTERS[value.dtype]
        elif parameter.do_not_specialize:
            signature[name] = "i32"
        elif parameter.annotation_type:
            signature[name] = parameter.annotation_type
        elif parameter.is_constexpr or value is None or value == 1:  # as a launch specialises
            signature[name], constants[name] = "constexpr", value
        else:
            signature[name] = "i32"
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants), target, cuda.LAUNCH_OPTIONS)
    assert compiled.asm["cubin"]
    assert ("__assertfail" in compiled.asm["ptx"]) == (arguments["labels"] is not None)
    print("compiled", kernel.__name__)


cuda.launch = compile_instead

# Every kind of target with every kind of option. Shapes and dtypes take turns among them.
shapes = cycle([(9, 5000), (300, 3), (1, 1), (2, 21, 50), (1, 100)])
OPTIONS = [
    LossOptions(),
    LossOptions(reduction="none", label_smoothing=0.1),
    LossOptions(logit_scale=2.0),
    LossOptions(label_smoothing=0.1, logit_scale=2.0, softcap=5.0, z_loss=0.1),
]
dtypes = cycle(
    [
        torch.float32,
        torch.bfloat16,
        torch.float16,
        torch.float64,
        torch.bfloat16,
        torch.float32,
        torch.float64,
    ]
)
for has_labels, has_weight, options in product([True, False], [False, True], OPTIONS):
    logits = torch.zeros(next(shapes), dtype=next(dtypes))
    target = logits[:, 0].long() if has_labels else logits
    weight = logits.new_ones(logits.shape[1]) if has_weight else None
    args = logits, target, weight, options
    loss, statistics, _ = cuda.softmax_cross_entropy_forward(*args, 1 + has_weight, None)
    cuda.softmax_cross_entropy_backward(loss, *args, statistics, has_weight, None)
cuda.softmax_cross_entropy_forward(*args, 0, None)
cuda.softmax_cross_entropy_backward(loss, *args, statistics, False, None)
