"""`torchnn.ops.Function` as the base of a user's op."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from torchnn.ops import Function


def rms_norm(x, weight):
    return x * x.square().mean(-1, keepdim=True).rsqrt() * weight


class RMSNorm(Function):
    """Keeps one intermediate in the proper way, and one as an attribute."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.root = x.square().mean(-1, keepdim=True).rsqrt()
        unit = x * ctx.root
        ctx.save_for_backward(unit, weight)
        return unit * weight

    @staticmethod
    def backward(ctx, grad):
        unit, weight = ctx.saved_tensors
        grad_x = ctx.root * (grad * weight - unit * (grad * weight * unit).mean(-1, keepdim=True))
        return grad_x, (grad * unit).sum_to_size(weight.shape)

    @staticmethod
    def jvp(ctx, x_dot, weight_dot):
        unit, weight = ctx.saved_tensors
        unit_dot = ctx.root * (x_dot - unit * (x_dot * unit).mean(-1, keepdim=True))
        return unit_dot * weight + unit * weight_dot


BOTH = (0, 1)
TRANSFORMS = {
    "grad": lambda f: func.grad(f, BOTH),
    "jacfwd": lambda f: func.jacfwd(f, BOTH),
    "per-sample gradients": lambda f: func.vmap(func.grad(f, BOTH), (0, None)),
    "grad of vmap": lambda f: func.grad(lambda *a: func.vmap(f, (0, None))(*a).sum(), BOTH),
    "hessian": lambda f: func.hessian(f, BOTH),
    "jacrev of jacrev": lambda f: func.jacrev(func.jacrev(f, BOTH), BOTH),
    "jacfwd of jacfwd": lambda f: func.jacfwd(func.jacfwd(f, BOTH), BOTH),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(f, BOTH), BOTH),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_saved_intermediates_under_torch_func(transform):
    args = torch.randn(3, 4, dtype=torch.float64), torch.randn(4, dtype=torch.float64)
    results = [
        transform(lambda *a, f=f: f(*a).sin().sum())(*args) for f in (RMSNorm.apply, rms_norm)
    ]
    torch.testing.assert_close(*results)


def test_saved_intermediates_in_gradcheck():
    args = [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 4), [4]]]
    assert torch.autograd.gradcheck(RMSNorm.apply, args, check_forward_ad=True)


def test_a_random_intermediate_is_the_one_that_forward_used():
    class Dropout(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(mask := torch.rand_like(x) > 0.5)
            return x * mask

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    output, vjp = func.vjp(Dropout.apply, torch.ones(100))
    assert torch.equal(vjp(torch.ones(100))[0], output) and 0 < output.sum() < 100


def test_returned_intermediates_carry_second_derivatives():
    class Cube(Function):
        returns_intermediates = True

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, square := x * x)
            return square * x, square

        @staticmethod
        def backward(ctx, grad, grad_square=0):
            x, square = ctx.saved_tensors
            return 3 * square * grad + 2 * x * grad_square

    x = torch.randn(4, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(Cube.apply(x), x**3)
    assert torch.autograd.gradgradcheck(Cube.apply, x)


class Sorted(Function):
    """Doubles and sorts in place, and so uses every method of `ctx`."""

    @staticmethod
    def forward(ctx, x):
        assert len(ctx.needs_input_grad) == 1
        values, order = (2 * x).sort()
        ctx.mark_dirty(x)
        ctx.mark_non_differentiable(order)
        ctx.save_for_backward(order.argsort())
        ctx.save_for_forward(order)
        return x.copy_(values), order

    @staticmethod
    def backward(ctx, grad, grad_order):
        assert not grad_order.any()  # zeros, unless `set_materialize_grads(False)` asks for None
        return 2 * grad[ctx.saved_tensors[0]]

    @staticmethod
    def jvp(ctx, x_dot):
        return x_dot.copy_(2 * x_dot[ctx.saved_tensors[0]]), None


def test_all_of_ctx_under_a_transform():
    def ours(x):
        y = x * 1
        Sorted.apply(y)
        return y

    x, v = torch.randn(2, 5)
    expected = func.jacrev(lambda x: (2 * x).sort().values)(x)
    torch.testing.assert_close(func.vjp(ours, x)[1](v)[0], v @ expected)
    torch.testing.assert_close(func.jvp(ours, (x,), (v,))[1], expected @ v)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(ours(forward_ad.make_dual(x, v))).tangent
    torch.testing.assert_close(tangent, expected @ v)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), (2 * x).sort().values)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_alone", [True, False])
@pytest.mark.parametrize(
    ("requires_grad", "is_dirty"), [(True, False), (False, False), (False, True)]
)
def test_an_input_that_is_returned_without_a_graph(mode, is_alone, requires_grad, is_dirty):
    def outcome(base):
        class Reversal(base):
            @staticmethod
            def forward(ctx, x):
                if is_dirty:
                    ctx.mark_dirty(x)
                return x if is_alone else (x, None)

            @staticmethod
            def backward(ctx, grad, *_):
                return -grad

        x = torch.ones(2, requires_grad=requires_grad)
        with mode():
            y = Reversal.apply(x) if is_alone else Reversal.apply(x)[0]
        return y is x, y.requires_grad, y.data_ptr() == x.data_ptr()

    assert outcome(Function) == outcome(torch.autograd.Function)
