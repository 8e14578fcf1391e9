"""Figures from Kinsley and Kukieła's *Neural Networks from Scratch* and from Rashid's *Make Your
Own Neural Network*, computed through torchnn."""

import json
import runpy

import pytest
import torch
from judge import ROOT, python

import torchnn.functional as F


def t(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_figures(got, expected, within=1e-9):
    torch.testing.assert_close(got.detach(), t(expected), rtol=0, atol=within)


W1 = t([[0.2, 0.8, -0.5, 1], [0.5, -0.91, 0.26, -0.5], [-0.26, -0.27, 0.17, 0.87]])
W2 = t([[0.1, -0.14, 0.5], [-0.5, 0.12, -0.33], [-0.44, 0.73, -0.13]])
X = t([[1, 2, 3, 2.5], [2, 5, -1, 2], [-1.5, 2.7, 3.3, -0.8]])


def test_neuron_layer_and_two_layers():
    assert_figures(F.dense(t([1, 2, 3]), t([[0.2, 0.8, -0.5]]), t([2])), [2.3])
    first = F.dense(X, W1, t([2, 3, 0.5]))
    assert_figures(first, [[4.8, 1.21, 2.385], [8.9, -1.81, 0.2], [1.41, 1.051, 0.026]])
    assert_figures(
        F.dense(first, W2, t([-1, 2, -0.5])),
        [[0.5031, -1.04185, -2.03875], [0.2434, -2.7332, -5.7633], [-0.99314, 1.41254, -0.35655]],
    )


def test_backward_through_dense():
    x = X.clone().requires_grad_()
    F.dense(x, W1).backward(t([[1] * 3, [2] * 3, [3] * 3]))
    assert_figures(x.grad, [[n * g for g in (0.44, -0.38, -0.07, 1.37)] for n in (1, 2, 3)])


def test_the_spiral():
    printed = python(  # nnfs.init() patches NumPy for the whole process
        code="""
        import nnfs, numpy as np, torch, torchnn.functional as F
        from nnfs.datasets import spiral_data
        nnfs.init()
        spiral_data(100, 3)
        x, _ = spiral_data(100, 3)
        weight = torch.from_numpy(0.01 * np.random.randn(2, 3)).t()
        y = F.dense(torch.from_numpy(x), weight, torch.zeros(3))[:4]
        print([y.tolist(), F.relu(y).tolist()])
        """
    )
    outputs, rectified = t(json.loads(printed))
    expected = [
        [0, 0, 0],
        [-1.11171044e-04, -5.11007493e-05, -1.12099799e-04],
        [2.99257295e-06, -2.69126613e-04, -1.45165104e-04],
        [8.95101766e-05, -4.30442247e-04, -1.68079801e-04],
    ]
    assert_figures(outputs, expected, 1e-10)
    assert_figures(rectified[rectified != 0], [2.992573e-06, 8.951018e-05], 1e-10)


def test_activations():
    x = t([-1, 0, 0.25, 0.5, 2]).requires_grad_()
    assert_figures(F.step(x), [0, 0, 1, 1, 1])
    assert not torch.autograd.grad(F.step(x).sum(), x)[0].any()
    assert_figures(F.sigmoid(x), (1 / (1 + (-x).exp())).tolist())
    assert_figures(F.softmax(t([1000, 0, 1000])), [0.5, 0, 0.5])

    def two_neurons(activation):
        hidden = activation(F.dense(x[:, None], t([[-1]]), t([0.5])))
        return activation(F.dense(hidden, t([[-2]]), t([1])))[:, 0]

    assert_figures(two_neurons(F.relu), [0, 0, 0.5, 1, 1])
    assert_figures(two_neurons(lambda linear: linear), (2 * x).tolist())


@pytest.mark.parametrize("target", [torch.tensor([1] * 3), torch.tensor([[0, 1, 0]] * 3)])
def test_cross_entropy_and_accuracy(target):
    p = t([[0.22, 0.6, 0.18], [0.32, 0.36, 0.32], [1, 0, 0]])
    losses = F.categorical_cross_entropy(p, target, reduction="none")
    assert_figures(losses[:2], [0.5108256, 1.0216512], 1e-7)
    assert_figures(losses[2], 16.118, 1e-3)
    assert_figures(F.categorical_cross_entropy(p, target), losses.mean().item())
    assert F.accuracy(p[:2], target[:2]) == 1 and F.accuracy(p, target) == pytest.approx(2 / 3)


def test_numerical_and_analytical_derivatives():
    def f(x):
        return 2 * F.squared_error(x, torch.zeros_like(x), reduction="none")

    x = t([0, 1, 2, 3, 4]).requires_grad_()
    assert_figures((f(x + 1e-4) - f(x)) / 1e-4, [0.0002, 4.0002, 8.0002, 12.0002, 16.0002])
    assert_figures(torch.autograd.grad(f(x).sum(), x)[0], [0, 4, 8, 12, 16])


def test_a_sigmoid_layer():
    sums = F.dense(t([1.0, 0.5]), t([[0.9, 0.3], [0.2, 0.8]]))
    assert_figures(sums, [1.05, 0.6])
    assert_figures(F.sigmoid(sums), [0.7408, 0.6457], 5e-5)


def test_sharing_out_the_error():
    shared = runpy.run_path(ROOT / "examples" / "own_function.py")["ProportionalDense"].apply
    hidden, weight = t([[1, 1]]).requires_grad_(), t([[2, 3], [1, 4]])
    for layer, expected in (shared, [[0.7, 1.3]]), (F.dense, [[3.5, 6.5]]):
        assert_figures(
            torch.autograd.grad(layer(hidden, weight), hidden, t([[1.5, 0.5]]))[0], expected
        )


def test_one_step_of_gradient_descent():
    weight = t([[2, 4]]).requires_grad_()
    sums = F.dense(t([0.4, 0.5]), weight)
    output = F.sigmoid(sums)
    (F.squared_error(output, output.detach() + 1.5) / 2).backward()
    assert_figures(torch.cat([sums, output]), [2.8, 0.94268], 5e-6)
    assert_figures(weight.grad[0, 0], -0.032423, 5e-7)
    assert_figures((weight - 0.1 * weight.grad)[0, 0], 2.003242, 5e-7)


LN3 = 1.0986122886681098
W = [[1, -1], [2, 0.5]]
# A function, its arguments, an upstream gradient, and then the output and each gradient.
IDENTITY = t([[1, 0], [0, 1]])
DERIVATIONS = [
    (F.dense, [[1, 2], W, [0, 1]], [1, 2], [[-1, 4], [5, 0], [[1, 2], [2, 4]], [1, 2]]),
    (F.relu, [[-1, 2]], [3, 3], [[0, 2], [0, 3]]),
    (F.leaky_relu, [[-1, 2]], [3, 3], [[-0.01, 2], [0.03, 3]]),
    (F.sigmoid, [[-1, 2]], [3, 3], [[0.269, 0.881], [0.590, 0.315]]),
    (F.tanh, [[-1, 2]], [3, 3], [[-0.762, 0.964], [1.260, 0.212]]),
    (F.silu, [[-1, 2]], [3, 3], [[-0.269, 1.762], [0.217, 3.272]]),
    (F.gelu, [[-1, 2]], [3, 3], [[-0.159, 1.954], [-0.250, 3.256]]),
    (lambda x: F.gelu(x, "tanh"), [[-1, 2]], [3, 3], [[-0.159, 1.955], [-0.249, 3.258]]),
    (F.step, [[-1, 2]], [3, 3], [[0, 1], [0, 0]]),
    (
        lambda x, w: F.relu(F.dense(x, w, t([0, 1]))),
        [[1, 2], W],
        [1, 2],
        [[0, 4], [4, 1], [[0, 0], [2, 4]]],
    ),
    (F.softmax, [[0, LN3]], [1, 0], [[0.25, 0.75], [0.1875, -0.1875]]),
    (
        lambda x: F.layer_norm(x, (3,)),
        [[0, 3, 6]],
        [1, 0, 0],
        [[-1.225, 0, 1.225], [0.068, -0.136, 0.068]],
    ),
    (
        lambda x: F.batch_norm(x[:, None], None, None, training=True)[:, 0],
        [[0, 3, 6]],
        [1, 0, 0],
        [[-1.225, 0, 1.225], [0.068, -0.136, 0.068]],
    ),
    (
        lambda x: F.rms_norm(x, (3,)),
        [[1, 1, 5]],
        [1, 0, 0],
        [[0.333, 0.333, 1.667], [0.321, -0.012, -0.062]],
    ),
    (lambda x: F.squared_error(x, t([0, 1])), [[1, 3]], 1, [2.5, [1, 2]]),
    (lambda x: F.absolute_error(x, t([2, 1])), [[1, 4]], 1, [2, [-0.5, 0.5]]),
    (lambda x: F.huber_error(x, t([0, 1])), [[0.5, 4]], 1, [1.3125, [0.25, 0.5]]),
    (F.sigmoid_cross_entropy, [[0, LN3], [0, 1]], 1, [0.490, [0.25, -0.125], [0, -0.549]]),
    (
        lambda p: F.categorical_cross_entropy(p, torch.tensor(1)),
        [[0.25, 0.75]],
        1,
        [0.288, [0, -1.333]],
    ),
    (lambda z: F.softmax_cross_entropy(z, torch.tensor(1)), [[0, LN3]], 1, [0.288, [0.25, -0.25]]),
    (
        lambda x, w: F.dense_cross_entropy(x, w, torch.tensor(1)),
        [[1, 2], [[0, 0], [LN3, 0]]],
        1,
        [0.288, [-0.275, 0], [[0.25, 0.5], [-0.25, -0.5]]],
    ),
    (
        lambda z: F.dense_log_probs(z, IDENTITY, torch.tensor(1), return_entropy=True)[1],
        [[0, LN3]],
        1,
        [0.562, [0.206, -0.206]],
    ),
    (
        lambda z: F.dense_kl_divergence(z, IDENTITY, 0 * z, IDENTITY),
        [[0, LN3]],
        1,
        [0.144, [-0.25, 0.25]],
    ),
    (
        lambda z: F.dense_kl_divergence(z, IDENTITY, 0 * z, IDENTITY, beta=1),
        [[0, LN3]],
        1,
        [0.131, [-0.206, 0.206]],
    ),
]


@pytest.mark.parametrize(("function", "args", "upstream", "figures"), DERIVATIONS)
def test_the_examples_in_the_derivations(function, args, upstream, figures):
    args = [t(arg).requires_grad_() for arg in args]
    output = function(*args)
    results = output, *torch.autograd.grad(output, args, t(upstream))
    for got, expected in zip(results, figures, strict=True):
        assert_figures(got, expected, 5e-4)
