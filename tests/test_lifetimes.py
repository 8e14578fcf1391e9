"""What every op keeps for backward, and what happens when that is changed or freed."""

from itertools import product

import pytest
import torch
import torch.nn.functional as T
from every_op import OPS, Op, all_but, only, scalar
from torch import func

import torchnn.functional as F


def free(tensor):
    tensor.untyped_storage().resize_(0)


def shrink(tensor):
    tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() - tensor.itemsize)


CHANGES = {
    "in place": lambda tensor: tensor.detach().fill_(1),
    "data": lambda tensor: tensor.data.fill_(1),
    "numpy": lambda tensor: tensor.detach().numpy().fill(1) if tensor.is_cpu else tensor.fill_(1),
    "freed": free,
}


def backward(loss, leaves):
    return torch.autograd.grad(loss, leaves, retain_graph=True)


def second_backward(loss, leaves):
    return backward(loss, leaves), backward(3 * loss, leaves)


def double_backward(loss, leaves):
    grads = torch.autograd.grad(loss, leaves, create_graph=True)
    return backward(loss + sum(grad.square().sum() for grad in grads), leaves)


def after_change(function, args, place, change, use):
    copies = [arg.clone() for arg in args]
    loss = scalar(function(*copies))
    change(copies[place])
    return use(loss, [arg for arg in args if arg.requires_grad])


@all_but("categorical, soft")  # which has no twin, and whose formula keeps a logarithm instead
@pytest.mark.parametrize("use", [backward, second_backward, double_backward])
@pytest.mark.parametrize("change", CHANGES)
def test_what_the_twin_lets_change_before_backward_may_change(op, change, use):
    # A fused head computes its logits again for these, and can only refuse a change that shows.
    may_refuse = op.name.endswith("fused") and use is not backward
    for trainable in list(product([False, True], repeat=len(op.floats)))[1:]:
        for tensor, is_trainable in zip(op.leaves, trainable):
            tensor.requires_grad_(is_trainable)
        for place in range(len(op.args)):
            try:
                expected = after_change(op.twin, op.args, place, CHANGES["in place"], use)
            except RuntimeError as error:
                assert "modified by an inplace operation" in str(error)
                continue
            shown = "in place" if may_refuse and change != "freed" else change
            try:
                got = after_change(op.ours, op.args, place, CHANGES[shown], use)
            except (RuntimeError, ValueError) as error:
                words = "storage" if change == "freed" else "modified by an inplace operation"
                if not (may_refuse and words in str(error)):
                    raise
            else:
                case = f"argument {place} changed, trainable {trainable}: {{}}"
                torch.testing.assert_close(got, expected, msg=case.format)


def in_flat_buffer(tensor):
    """A view at an offset, as FSDP makes of parameters: its address is not null once freed."""
    return torch.cat([tensor.new_zeros(64), tensor.flatten()])[64:].view(tensor.shape)


# In these an op of torch's reads an input first.
@all_but("relu in place", *[name for name in OPS if "student" in name])
@pytest.mark.parametrize("release", [free, shrink])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_released_argument_is_refused(op, release, mode):
    for place in range(len(op.args)):
        args = list(map(in_flat_buffer, op.args))
        release(args[place])
        with mode(), pytest.raises(ValueError, match="storage"):
            op.ours(*args)


@pytest.mark.parametrize("release", [free, shrink])
def test_backward_reads_no_released_tensor(op, release):
    upstream = torch.randn_like(op.twin(*op.args))
    expected = torch.autograd.grad(op.twin(*op.args), op.leaves, upstream)
    for place in range(len(op.args)):
        args = list(map(in_flat_buffer, op.args))
        output = op.ours(*args)
        release(args[place])
        try:
            got = torch.autograd.grad(output, op.leaves, upstream)
        except ValueError as error:
            assert "storage" in str(error)
        else:
            torch.testing.assert_close(got, expected)


def test_tensors_that_outlive_a_transform_still_get_gradients(op):
    def through_kept(function):
        args = list(op.args)

        def keep(*leaves):  # as a forward hook might
            for place, tensor in zip(op.floats, leaves):
                args[place] = tensor * 1
            return leaves[0].sum()

        func.vjp(keep, *op.leaves)
        return torch.autograd.grad(scalar(function(*args)), op.leaves)

    op.agree(through_kept)


@only("dense", "sequential", "head")
def test_an_autocast_region_casts_each_weight_once(op):
    op = Op(op.name, op.device, torch.float32)
    shapes = {weight.shape for weight in op.module.parameters() if weight.dim() == 2}
    inputs, casts = op.new_inputs(7), set()

    def pack(tensor):
        if tensor.dim() == 2 and {tensor.shape, tensor.t().shape} & shapes:
            casts.add(tensor.untyped_storage().data_ptr())
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    with torch.autocast(op.device, torch.bfloat16), hooks:
        outputs = [op.module(*inputs) for _ in range(200)]
    assert 0 < len(casts) <= len(shapes) and torch.equal(outputs[0], outputs[-1])


@only("dense", "sequential", "head")
def test_a_new_autocast_region_sees_new_weights(op):
    op = Op(op.name, op.device, torch.float32)

    def train(module):
        for _ in range(2):
            for parameter in module.parameters():
                parameter.data.mul_(-2)
            with torch.autocast(op.device, torch.bfloat16):
                output = module(*op.inputs) + module(*op.inputs)
        return output, torch.autograd.grad(output.sum(), module.parameters())

    torch.testing.assert_close(train(op.module), train(op.twin_module), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("lower", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("ours", "twin"),
    [
        (F.dense, T.linear),
        (F.squared_error, T.mse_loss),
        (F.absolute_error, T.l1_loss),
        (F.huber_error, T.huber_loss),
        (F.sigmoid_cross_entropy, T.binary_cross_entropy_with_logits),
    ],
)
def test_autocast_keeps_only_the_casts_that_pytorch_keeps(ours, twin, dtype, lower):
    def before_and_after_a_step(function):
        x, other = torch.ones(2, 2, dtype=dtype, requires_grad=True), torch.eye(2, dtype=dtype)
        with torch.autocast("cpu", lower):
            before = function(x, other)
            x.detach().mul_(2)
            return before, function(x, other)

    torch.testing.assert_close(before_and_after_a_step(ours), before_and_after_a_step(twin))
