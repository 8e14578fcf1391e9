"""With 64 threads set, large work reaches at least 48 of them, and the bits stay the same."""

from collections import Counter
from itertools import count

import pytest
import torch
import torch.nn.functional as T
from judge import FLOATS, NAN, check, leaf
from routes import limit_products
from threads import busy_threads, watched_loops

import torchnn
import torchnn.functional as F
from torchnn import _C
from torchnn.core.product import ANY_PRODUCT

THREADS, ENOUGH = 64, 48


@pytest.fixture(autouse=True)
def our_products(seed_and_restore):
    limit_products(ANY_PRODUCT)


def busy_in_each_loop(run):
    with watched_loops(THREADS) as loops:
        run()
    return [busy_threads(loop) for loop in loops]


def output_and_gradients(function, *args):
    output = function(*args)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, args, upstream.to(output.dtype))


@pytest.mark.parametrize(
    "shape", [(1024, 64, 1024), (256, 300, 768), (5000, 100, 70), (3, 1024, 4096)], ids=str
)
def test_threads_write_like_shares_of_a_product(instruction_set, shape):
    rows, depth, cols = shape
    out = torch.full((rows, cols), NAN)
    with watched_loops(THREADS, lambda: (out.numpy() == depth).sum()) as loops:
        _C.multiply(out, torch.ones(rows, depth), torch.ones(cols, depth).t(), None)
    assert busy_threads(loops[0]) >= ENOUGH and loops[0].total() == out.numel()


@pytest.mark.parametrize("shape", [(256, 1024, 1024), (256, 784, 256), (1, 4096, 4096)], ids=str)
def test_a_layer(instruction_set, shape):
    x, weight = leaf(shape[0], shape[1]), leaf(shape[2], shape[1])
    busy = busy_in_each_loop(lambda: output_and_gradients(F.dense, x, weight))
    assert len(busy) == 3 and min(busy) >= ENOUGH


def test_a_narrow_layers_weight_gradient(instruction_set):
    """Its 200 elements would not go round, so its depth is shared out."""
    grad, x = torch.randn(100_000, 10), torch.randn(100_000, 20)
    busy = busy_in_each_loop(lambda: _C.dense_backward(grad, x, None, [False, True, True]))
    assert busy[0] >= ENOUGH


def test_a_head(instruction_set, heads_fused):
    x, weight, labels = leaf(256, 768), leaf(4000, 768), torch.randint(4000, (256,))
    busy = busy_in_each_loop(lambda: F.dense_cross_entropy(x, weight, labels))
    assert len(busy) >= 4 and min(busy) >= ENOUGH  # three products and the loss


@pytest.mark.parametrize("shape", [(1, 12, 1024, 32), (1, 4, 1024, 32), (8, 12, 128, 32)], ids=str)
def test_attention(instruction_set, shape):
    """Each thread finds another number in the values and the upstream. With equal scores, the rows
    that it writes then hold that number.
    """
    zeros, values, upstream = torch.zeros(shape), leaf(*shape), torch.ones(shape)
    numbers = count(1)

    def renumber():
        values.data.copy_(upstream.fill_(next(numbers)))
        return 0

    with watched_loops(THREADS, renumber):
        output = F.scaled_dot_product_attention(zeros, zeros, values)
        output.backward(upstream)
    for written in output, values.grad:
        assert busy_threads(Counter(written[..., 0].round().flatten().tolist())) >= ENOUGH


@pytest.mark.parametrize(
    "layer",
    [
        torchnn.GELU(),
        torchnn.Dropout(),
        torchnn.Softmax(),
        torchnn.LayerNorm(512),
        torchnn.RMSNorm(512),
        torchnn.BatchNorm1d(512),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_other_layers(layer):
    x = leaf(4096, 512)
    busy = busy_in_each_loop(lambda: output_and_gradients(layer, x))
    assert len(busy) >= 2 and min(busy) >= ENOUGH


# Rows, inputs, outputs. After the first, one of the three products is deep enough to be sliced.
SHAPES = [(130, 300, 200), (9001, 33, 7), (5, 20_011, 37), (40, 70, 4200)]


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_layers_bits(instruction_set, shape, dtype):
    rows, inputs, outputs = shape
    args = [leaf(*size, dtype=dtype) for size in [(rows, inputs), (outputs, inputs), (outputs,)]]
    check(F.dense, T.linear, *args, roundings=2)
    assert_same_bits(lambda: output_and_gradients(F.dense, *args))


@pytest.mark.parametrize("activation", ["ReLU", "GELU"])
def test_sliced_products_apply_activations(instruction_set, activation):
    layers = torchnn.Dense(4200, 21), getattr(torchnn, activation)(), torchnn.Dense(21, 4200)
    model, x = torchnn.Sequential(*layers).double(), leaf(30, 4200, dtype=torch.float64)

    def twin(x):
        hidden = getattr(T, activation.lower())(T.linear(x, *layers[0].parameters()))
        return T.linear(hidden, *layers[2].parameters())

    torch.testing.assert_close(output_and_gradients(model, x), output_and_gradients(twin, x))
    assert_same_bits(lambda: output_and_gradients(model, x))


def test_a_norms_bits():
    x, weight = leaf(8200, 520), leaf(520)
    check(
        lambda x, w: F.rms_norm(x, [520], w, 1e-5),
        lambda x, w: T.rms_norm(x, [520], w, 1e-5),
        x,
        weight,
    )
    assert_same_bits(lambda: output_and_gradients(lambda x, w: F.rms_norm(x, [520], w), x, weight))


def assert_same_bits(compute):
    torch.set_num_threads(1)
    expected = compute()
    for threads in 2, 7, THREADS:
        torch.set_num_threads(threads)
        assert all(map(torch.equal, compute(), expected))
