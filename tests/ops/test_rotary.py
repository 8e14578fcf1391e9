import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from torchnn import _C
from torchnn.ops.rotary import Layout, RotaryFunction


def twin(x, cos, sin):
    turned, rest = x.tensor_split([cos.shape[-1]], -1)
    first, second = turned.chunk(2, -1)
    return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, rest], -1)


@pytest.mark.usefixtures("instruction_set")
@given(
    leading=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 20)),
    half=st.integers(1, 40),
    rest=st.sampled_from([0, 0, 1, 24]),
    orders=st.tuples(*[st.permutations(range(4)).map(tuple)] * 2),
    dtypes=st.sampled_from(
        [
            (torch.float32, torch.float32),
            (torch.float64, torch.float64),
            (torch.bfloat16, torch.float32),
            (torch.float16, torch.float16),
        ]
    ),
    is_shared=st.booleans(),
)
def test_values_gradients_and_layouts(leading, half, rest, orders, dtypes, is_shared):
    torch.manual_seed(0)
    given_layout, layout = map(Layout, dtypes, orders)
    x = given_layout.empty((*leading, 2 * half + rest)).normal_().requires_grad_()
    # The halves of the angles differ, as they do not in a model, to tell them apart.
    cos, sin = torch.randn(2, 1 if is_shared else len(x), 1, leading[2], 2 * half).to(dtypes[1])
    upstream = torch.randn(x.shape).to(dtypes[1])

    y = RotaryFunction.apply(x, cos, sin, layout)
    [grad] = torch.autograd.grad(y, x, upstream)
    exact = x.detach().double().requires_grad_()
    expected = twin(exact, cos.double(), sin.double())
    expected.backward(upstream.double())
    assert_close(y, expected.to(y.dtype))
    assert_close(grad, exact.grad.to(x.dtype))
    assert (y.dtype, y.stride()) == (layout.dtype, layout.empty(x.shape).stride())
    assert grad.permute(orders[0]).is_contiguous()


def test_first_and_second_derivatives():
    x = torch.randn(2, 2, 3, 7, dtype=torch.float64, requires_grad=True)
    cos, sin = torch.randn(2, 2, 1, 3, 4, dtype=torch.float64)

    def function(x):
        return RotaryFunction.apply(x, cos, sin, Layout.of(x)).sin()

    assert torch.autograd.gradcheck(function, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x)


@pytest.mark.parametrize("shape", [(1, 1, 2, 6), (1, 1, 2, 3), (1, 1, 3, 4), (1, 2, 4)])
def test_the_kernel_refuses_angles_that_do_not_fit(shape):
    x, angles = torch.ones(1, 1, 2, 4), torch.ones(shape)
    with pytest.raises(ValueError, match="wrong shape"):
        _C.rotate(torch.empty_like(x), x, angles, angles, False)
