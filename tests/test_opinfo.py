"""PyTorch's own samples for the twins, as they are and widened to reach tails and threads."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as T
from judge import check

import torchnn.functional as F


def samples(name, device, dtype):
    pytest.importorskip("expecttest")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if info.name in (name, f"nn.functional.{name}")]
    if not infos:
        pytest.skip(f"this torch has no {name}")
    return list(infos[0].sample_inputs(device, dtype, requires_grad=True))


def tiled(tensor, dim, times):
    repeats = [times if i == dim else 1 for i in range(tensor.dim())]
    return tensor.detach().repeat(repeats).requires_grad_(tensor.requires_grad)


dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
widths = pytest.mark.parametrize("times", [1, 37, 3001])


@dtypes
@widths
def test_linear(device, dtype, times):
    for sample in samples("linear", device, dtype):
        weight, *bias = (tiled(tensor, 0, times) for tensor in sample.args)
        if weight.dim() == 2:
            check(F.dense, T.linear, sample.input, weight, *bias, cancels=True, copies=times)


@dtypes
@widths
def test_relu(device, dtype, times):
    for sample in samples("relu", device, dtype):
        check(F.relu, T.relu, tiled(sample.input, 0, times))


@dtypes
@pytest.mark.parametrize("name", ["leaky_relu", "tanh", "silu", "gelu"])
def test_activations(device, dtype, name):
    for sample in samples(name, device, dtype):
        ours, twin = (partial(getattr(each, name), **sample.kwargs) for each in (F, T))
        check(ours, twin, sample.input, *sample.args, cancels="relu" not in name)


@dtypes
@pytest.mark.parametrize(
    ("ours", "twin"),
    [
        (F.absolute_error, T.l1_loss),
        (F.huber_error, T.huber_loss),
        (F.sigmoid_cross_entropy, T.binary_cross_entropy_with_logits),
    ],
)
def test_elementwise_losses(device, dtype, ours, twin):
    def call(function, options, *tensors):
        return function(**dict(zip(names, tensors)), **options)

    usable = [
        sample
        for sample in samples(twin.__name__, device, dtype)
        if (sample.input.shape, dtype) == (sample.args[0].shape, sample.args[0].dtype)
    ]
    assert usable
    for sample in usable:
        options = {"input": sample.input, "target": sample.args[0], **sample.kwargs}
        names = [name for name, value in options.items() if torch.is_tensor(value)]
        tensors = [options.pop(name) for name in names]
        check(*[partial(call, f, options) for f in (ours, twin)], *tensors, cancels=True)


@dtypes
@widths
def test_cross_entropy(device, dtype, times):
    for sample in samples("cross_entropy", device, dtype):
        options, [target] = dict(sample.kwargs), sample.args
        weight, dim = options.pop("weight", None), min(1, sample.input.dim() - 1)
        check(
            partial(F.softmax_cross_entropy, **options),
            partial(T.cross_entropy, **options),
            tiled(sample.input, dim, times),
            tiled(target, dim, times) if target.is_floating_point() else target,
            None if weight is None else tiled(weight, 0, times),
            cancels=True,
            copies=times,
        )


@dtypes
def test_linear_cross_entropy(device, head_route, dtype):
    def call(function, options, x, linear_weight, target, linear_bias, weight):
        return function(x, linear_weight, target, linear_bias=linear_bias, weight=weight, **options)

    usable = [s for s in samples("linear_cross_entropy", device, dtype) if s.args[0].dim() == 2]
    assert usable
    for sample in usable:
        options = {key: value for key, value in sample.kwargs.items() if value is not None}
        tensors = options.pop("linear_bias", None), options.pop("weight", None)
        options.pop("options", None)
        ours, twin = (
            partial(call, f, options) for f in (F.dense_cross_entropy, T.linear_cross_entropy)
        )
        check(ours, twin, sample.input, *sample.args, *tensors, cancels=True)


@dtypes
@widths
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_layer_and_rms_norm(device, dtype, times, name):
    for sample in samples(name, device, dtype):
        x, (shape, *vectors) = sample.input, sample.args
        if tuple(shape) == (1,):  # the gradient is zero, and the twin's is its rounding error
            continue
        ours, twin = (partial(getattr(each, name), **sample.kwargs) for each in (F, T))
        x = tiled(x.unsqueeze(0), 0, times)
        check(ours, twin, x, shape, *vectors, cancels=True, copies=times)


@dtypes
@widths
def test_batch_norm(device, dtype, times):
    def call(function, options, x, *rest):
        running = [None if tensor is None else tensor.clone() for tensor in rest[:2]]
        return function(x, *running, *rest[2:], **options)

    for sample in samples("batch_norm", device, dtype):
        if sample.input.dim() < 2:  # no channels, which PyTorch overlooks in an empty tensor
            continue
        options = dict(sample.kwargs)
        vectors = *sample.args, options.pop("weight", None), options.pop("bias", None)
        ours, twin = (partial(call, f, options) for f in (F.batch_norm, T.batch_norm))
        check(ours, twin, tiled(sample.input, 0, times), *vectors[:4], cancels=True, copies=times)
