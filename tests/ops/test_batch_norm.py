from copy import deepcopy

import pytest
import torch
import torch.nn.functional as T
from every_op import as_ours, scalar, trained
from judge import LAYOUTS, assert_near, leaf, restrided
from norm import NormTests, dtypes
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchnn
import torchnn.functional as F


class TestBatchNorm(NormTests):
    module = nn.BatchNorm1d
    ours = staticmethod(lambda x, *vectors: F.batch_norm(x, None, None, *vectors, True))
    twin = staticmethod(lambda x, *vectors: T.batch_norm(x, None, None, *vectors, True))

    @dtypes
    def test_positions(self, device, dtype):
        for shape in (1, 3, 9), (9, 20, 1), (40, 9, 3), (5, 19, 70), (2, 600, 11), (3, 4, 5, 6):
            self.check(*self.args(*shape, dtype=dtype, device=device))

    @pytest.mark.parametrize("layout", LAYOUTS[1:])
    @pytest.mark.parametrize("positions", [21, 45])
    def test_layouts_of_positions(self, instruction_set, layout, positions):
        x, *vectors = self.args(6, 19, positions)
        self.check(restrided(x, layout), *vectors, upstream=restrided(torch.randn_like(x), layout))

    @pytest.mark.parametrize("shape", [(3000, 3, 40), (2, 3, 50_000)])
    def test_many_positions_with_a_large_mean(self, instruction_set, shape):
        x, *vectors = self.args(*shape)
        self.check((x.detach() + 1e4).requires_grad_(), *vectors, upstream=x.detach().exp())

    @pytest.mark.parametrize("training", [True, False])
    def test_positions_with_an_activation(self, instruction_set, training):
        self.check_fused(trained(self.module(7)).train(training), "silu", leaf(5, 7, 43))

    def test_first_rows_that_are_unlike_the_others(self, instruction_set):
        x, *vectors = self.args(20_000, 5)
        x.detach()[:40] += 1000
        self.check(x, *vectors)


def pair(**options):
    twin = trained(nn.BatchNorm1d(5, **options))
    return as_ours(deepcopy(twin)), twin


def history(module, call, shapes, **placement):
    """The outputs, gradients and states of some steps of training and one of evaluation."""
    torch.manual_seed(1)
    results = []
    for i, shape in enumerate(shapes):
        module.train(i != 2)
        x = leaf(*shape, scale=i + 1, **placement)
        y = call(x)
        grads = torch.autograd.grad(scalar(y), [x, *module.parameters()]) if x.numel() else ()
        results.append((y, grads, deepcopy(module.state_dict())))
    return results


OPTIONS = [{}, {"momentum": None}, {"momentum": 1, "affine": False}, {"track_running_stats": False}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_running_statistics(device, options):
    shapes = [(4, 5), (3, 5, 7), (2, 5, 40), (0, 5), (2, 5, 33), (9, 5)]
    ours, twin = (module.to(device, torch.float64) for module in pair(**options))
    torch.testing.assert_close(
        *[history(m, m, shapes, dtype=torch.float64, device=device) for m in (ours, twin)]
    )


@dtypes
def test_running_statistics_are_rounded_once(device, dtype):
    ours, twin = (module.to(dtype) for module in pair())
    x = leaf(50, 5, dtype=dtype)
    ours.to(device)(x.to(device)), twin.double()(x.double())
    assert_near(ours.running_mean, twin.running_mean)
    assert_near(ours.running_var, twin.running_var)


CALLERS = {
    "checkpoint": lambda m: lambda x: checkpoint(m, x, use_reentrant=False),
    "compile": lambda m: torch.compile(m, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("caller", CALLERS)
def test_running_statistics_under(caller, momentum):
    torch.compiler.reset()
    ours, twin = (module.double() for module in pair(momentum=momentum))
    calls = CALLERS[caller](ours), twin if caller == "compile" else CALLERS[caller](twin)
    shapes = [(4, 5), (4, 5), (4, 5), (6, 5)]
    torch.testing.assert_close(
        *[history(m, call, shapes, dtype=torch.float64) for m, call in zip((ours, twin), calls)]
    )


def test_forward_mode_counts_a_batch_once():
    results, x = [], torch.randn(4, 5)
    for module in pair():
        with torch.autograd.forward_ad.dual_level():
            y = module(torch.autograd.forward_ad.make_dual(x, x.flip(0)))
            results.append((*torch.autograd.forward_ad.unpack_dual(y), module.state_dict()))
    torch.testing.assert_close(*results)


def test_autograd_sees_the_buffers_change():
    ours, _ = pair()
    for buffer in ours.buffers():
        product = leaf(5) * buffer
        ours(torch.randn(4, 5))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


def test_a_converted_layer_may_take_both_routes_before_backward():
    module = torchnn.convert(nn.BatchNorm1d(512))
    small, large = module(torch.randn(2, 512)), module(torch.randn(512, 512))
    assert small.grad_fn.name() != large.grad_fn.name()
    (small.sum() + large.sum()).backward()


@pytest.mark.parametrize("shape", [(1, 5), (1, 5, 1), (4, 6), (5,), (2, 5, 2, 2)])
def test_bad_input_changes_nothing(shape):
    ours, twin = pair()
    with pytest.raises(ValueError) as error:
        ours(torch.randn(shape))
    torch.testing.assert_close(ours.state_dict(), twin.state_dict(), rtol=0, atol=0)
    with pytest.raises((ValueError, RuntimeError)) as twins:
        twin(torch.randn(shape))
    assert twins.type is RuntimeError or str(error.value) == str(twins.value)


def test_bad_statistics():
    x, ones = torch.randn(4, 5), torch.ones(5)
    for words, mean, variance, options in [
        ("must both be given", None, None, {}),
        ("must both be given", ones, None, {"training": True}),
        ("must not require grad", leaf(5), ones, {}),
        ("eps must be positive", None, None, {"training": True, "eps": 0}),
    ]:
        with pytest.raises(ValueError, match=words):
            F.batch_norm(x, mean, variance, **options)
