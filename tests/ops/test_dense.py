from itertools import product
from pathlib import Path

import pytest
import torch
import torch.nn.functional as T
from judge import FLOATS, LAYOUTS, NAN, assert_near, check, leaf, restrided
from routes import limit_products

from torchnn import _C
from torchnn.core.multiply import multiply
from torchnn.core.product import (
    ANY_PRODUCT,
    MEDIUM_PRODUCT,
    SMALL_PRODUCT,
    SMALL_PRODUCT_ON_APPLE,
    Processor,
    product_limits,
)
from torchnn.functional import dense

# Rows, inputs, outputs: dot products, ragged panels, several blocks each way, both ways to split.
SHAPES = [(1, 64, 10), (3, 77, 300), (8, 2100, 21), (9, 5, 3), (300, 2, 64), (53, 600, 70)]
SHAPES += [(2200, 9, 17), (50, 40, 1100)]
# One output, few inputs, dot products of several runs, and odd depths of several blocks.
SHAPES += [(150, 67, 1), (70, 5, 300), (13, 8301, 6), (1, 94, 333), (21, 1031, 531)]
# One sample, whose blocks are the widest.
SHAPES += [(1, 4203, 70)]


def operands(rows, inputs, outputs, **kind):
    return leaf(rows, inputs, **kind), leaf(outputs, inputs, **kind), leaf(outputs, **kind)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(device, shape, dtype):
    x, weight, bias = operands(*shape, dtype=dtype, device=device)
    check(dense, T.linear, x, weight, bias, roundings=2)
    check(dense, T.linear, x, weight, None, roundings=2)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_our_kernel_rounds_half_precision_once(instruction_set, monkeypatch, dtype):
    limit_products(ANY_PRODUCT, dtype)
    check(dense, T.linear, *operands(600, 700, 40, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(2, 67, 75), (75, 67, 2), (40, 67, 75)], ids=str)
def test_ragged_rows_take_in_nothing_beside_them(device, shape, dtype):
    def among_nans(tensor):
        return T.pad(tensor.detach(), (3, 2), value=NAN)[..., 3:-2].requires_grad_()

    x, weight, bias = map(among_nans, operands(*shape, dtype=dtype, device=device))
    check(dense, T.linear, x, weight, bias, roundings=2)
    with torch.no_grad():  # a last vector that overlaps its neighbour must not count this twice
        x[0, -5], weight[0, -6] = torch.inf, torch.inf
        assert dense(x, weight)[1:, 0].isinf().all() and dense(x, weight)[0, 1:].isinf().all()


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 1, 4)], ids=str)
def test_any_rank(device, batch):
    _, weight, bias = operands(1, 37, 5, device=device)
    check(dense, T.linear, leaf(*batch, 37, device=device), weight, bias)


@pytest.mark.parametrize("shape", list(product([0, 1, 4], repeat=3)), ids=str)
def test_degenerate_shapes(device, shape):
    check(dense, T.linear, *operands(*shape, device=device))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("batch", [(3,), (29,), (400,), (5, 4)], ids=str)
def test_strides(device, batch, layout):
    tensors = leaf(*batch, 70, device=device), *operands(1, 70, 19, device=device)[1:]
    upstream = restrided(torch.randn(*batch, 19, device=device), layout)
    check(dense, T.linear, *[restrided(t, layout) for t in tensors], upstream=upstream)


def test_the_upstream_of_a_sum(device):
    check(
        lambda *a: dense(*a).sum(),
        lambda *a: T.linear(*a).sum(),
        *operands(20, 9, 33, device=device),
    )


def test_the_bias_gradient_of_ten_million_rows(instruction_set):
    x, weight, bias = torch.ones(10**7, 2), leaf(1, 2), leaf(1)
    dense(x, weight, bias).mean().backward()
    assert_near(bias.grad, torch.ones(1).double())


def test_saves_only_what_the_gradients_need():
    x, weight, bias = operands(4, 3, 2)
    hidden = x * 2
    output = dense(hidden, weight.detach(), bias)
    hidden.zero_()  # legal with nn.Linear too, as the weight is frozen
    output.sum().backward()
    torch.testing.assert_close(x.grad, 2 * weight.sum(0).expand(4, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(300, 520, 290), (3, 1100, 700), (900, 700, 3)], ids=str)
def test_bits_do_not_depend_on_threads(instruction_set, monkeypatch, shape, dtype):
    limit_products(ANY_PRODUCT, dtype)
    args, results = operands(*shape, dtype=dtype), []
    upstream = torch.randn(shape[0], shape[2], dtype=dtype)
    for threads in 1, 2, 3:
        torch.set_num_threads(threads)
        output = dense(*args)
        results.append((output, *torch.autograd.grad(output, args, upstream)))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


ANY, MEDIUM, SMALL, TINY = ANY_PRODUCT, MEDIUM_PRODUCT, SMALL_PRODUCT, SMALL_PRODUCT_ON_APPLE
NATIVE_HALVES = {"has_bfloat16": True, "has_float16": True}
# The largest product that is ours in float32 and float64, in bfloat16, and in float16.
PROCESSORS = {
    "Zen 3": (Processor("avx2", is_amd=True), ANY, ANY, ANY),
    "Zen 4": (Processor("avx512", is_amd=True, has_bfloat16=True), ANY, ANY, ANY),
    "Piledriver": (Processor("default", is_amd=True), SMALL, ANY, ANY),
    "Nehalem": (Processor("default"), SMALL, ANY, ANY),
    "Alder Lake": (Processor("avx2"), SMALL, ANY, ANY),
    "Ice Lake": (Processor("avx512"), MEDIUM, ANY, ANY),
    "Cooper Lake": (Processor("avx512", has_bfloat16=True), MEDIUM, SMALL, ANY),
    "Sapphire Rapids": (Processor("avx512", **NATIVE_HALVES), MEDIUM, SMALL, SMALL),
    "Graviton 2": (Processor("default"), SMALL, ANY, ANY),
    "Graviton 3": (Processor("default", has_bfloat16=True), SMALL, SMALL, ANY),
    "Apple M1": (Processor("default", is_apple=True), TINY, ANY, ANY),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_who_takes_large_products(name):
    processor, full, bfloat16, float16 = PROCESSORS[name]
    assert product_limits(processor) == dict(zip(FLOATS, [full, full, bfloat16, float16]))


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="asks Linux")
def test_the_processors_features_are_found():
    words = set(Path("/proc/cpuinfo").read_text().split())
    found = _C.supported_instruction_sets()
    assert ("avx2" in found) == (words >= {"avx2", "fma", "f16c"})
    assert ("avx512" in found) == (words >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"})
    assert _C.is_amd == ("AuthenticAMD" in words)
    assert _C.has_bfloat16 == bool(words & {"avx512_bf16", "bf16"})
    assert _C.has_float16 == ("avx512_fp16" in words)


def test_a_weight_with_its_own_linear_is_obeyed():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result if function is T.linear else result

    x, weight, bias = operands(2, 3, 4)
    torch.testing.assert_close(
        dense(x, weight.as_subclass(Doubling), bias), 2 * dense(x, weight, bias)
    )


def test_one_element_has_ordinary_strides():
    assert dense(torch.ones(1, 3), torch.ones(1, 3)).stride() == (1, 1)


def test_weights_mapped_from_a_file_at_an_odd_offset_reach_the_kernel():
    assert _C.are_readable(restrided(leaf(4, 3), "misaligned"))


@pytest.mark.parametrize("addend", ["none", "bias", "itself"])
def test_a_product_may_be_wider_than_its_factors(device, addend):
    left, right = torch.randn(2, 9, 9, device=device).bfloat16()
    out = torch.randn(9, 9, device=device)
    addend = {"none": None, "bias": left[0], "itself": out}[addend]
    expected = left.float() @ right.float() + (0 if addend is None else addend)
    assert (multiply.direct(out, left, right, addend) - expected).norm() < 0.01 * expected.norm()
