from functools import partial

import pytest
import torch
from judge import (
    FLOATS,
    INF,
    LAYOUTS,
    NAN,
    assert_keeps_denormals,
    assert_near,
    check,
    denormal_logarithms,
    leaf,
    needs_jit,
    restrided,
)

from torchnn.functional import softmax


def check_softmax(x, dim, **more):
    # Backward reads the rounded output, as the twin's does.
    check(partial(softmax, dim=dim), lambda x: x.softmax(dim), x, roundings=3, **more)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shape",
    [(), (9,), (0, 4), (131, 10), (70, 104), (3, 9001), (3, 21, 5, 8), (2, 2, 520)],
    ids=str,
)
def test_every_dim(device, shape, dtype):
    x = leaf(*shape, dtype=dtype, device=device)
    for dim in range(-1, len(shape)):
        check_softmax(x, dim)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(700, 2, 16), (9, 75, 19), (2, 3, 300), (12, 3001, 11)], ids=str)
def test_few_positions_after_the_classes(instruction_set, shape, dtype):
    x = torch.randn(shape, dtype=dtype)
    x[0, :-1, 0] = x[0, :, 1] = -INF
    x[1, 0, -1], x[1, 0, -2], x[1, 1, -3] = NAN, INF, 1000
    check_softmax(x.requires_grad_(), 1)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("shape", [(37, 5), (18, 130), (3, 70, 5), (3, 5, 18)], ids=str)
def test_strides(device, shape, layout):
    x = restrided(leaf(*shape, device=device), layout)
    for dim in range(len(shape)):
        check_softmax(x, dim, upstream=restrided(torch.randn_like(x), layout), cancels=True)


@pytest.mark.parametrize("classes", [5, 9000])
def test_extreme_rows(device, classes):
    x = torch.randn(9, classes, device=device)
    x[0, :-1] = x[1] = -INF
    x[2, -1], x[3, -1], x[4, 0] = NAN, INF, 1000
    x[5] = 1e8
    check_softmax(x.requires_grad_(), -1)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", [2, 70, 9000])
def test_denormal_outputs_are_kept(device, classes, dtype):
    x = torch.full((70, classes), -INF, dtype=dtype, device=device)
    x[:, 0], x[:, -1] = 0, denormal_logarithms(dtype)
    for got in softmax(x, 1)[:, -1], softmax(x.t().contiguous(), 0)[-1]:
        assert_keeps_denormals(got, x[:, -1].double().exp())


@pytest.mark.parametrize("shape", [(1, 2_000_000), (1, 500_000, 4), (1, 500_000, 8)], ids=str)
def test_long_sums_are_as_accurate_as_the_twins(instruction_set, shape):
    x = torch.zeros(shape)
    x[:, 0] = 1  # the other terms are equal, so their rounding errors all go one way
    exact, got = x.double().softmax(1), softmax(x, 1)
    if (got - exact).norm() > 2 * (x.softmax(1) - exact).norm():
        assert_near(got, exact)


@needs_jit
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_keeps_a_negative_dim():
    traced, x = torch.jit.trace(lambda x: softmax(x, -1), torch.randn(2, 3)), torch.randn(2, 3, 4)
    torch.testing.assert_close(traced(x), x.softmax(-1))
