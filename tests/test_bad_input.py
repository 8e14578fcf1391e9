"""Each mistake gets the right exception, with a message that names its cause."""

import numpy as np
import pytest
import torch

import torchnn
import torchnn.functional as F
from torchnn import _C, ops

X, Y, W = torch.rand(4, 3), torch.tensor([0, 1, 2, 0]), torch.rand(5, 3)
META = torch.zeros(4, dtype=torch.int64, device="meta")
loss = F.softmax_cross_entropy

TYPE_ERRORS = {
    "input must be a Tensor, got ndarray": lambda: F.relu(X.numpy()),
    "input must be a Tensor, got list": lambda: F.dense([1.0, 2.0, 3.0], W),
    "input must be a Tensor, got NoneType": lambda: F.sigmoid(None),
    "target must be a Tensor, got list": lambda: loss(X, [0, 1, 2, 0]),
    "weight must be a Tensor, got list": lambda: loss(X, Y, [1.0, 1.0, 1.0]),
    "weight must be a Tensor, got NoneType": lambda: F.dense(X, None),
    "input must be float32, .* got torch.int64": lambda: loss(X.long(), Y),
    "input must be float32, .* got torch.uint8": lambda: F.dense(X.byte(), W),
    "input must be float32, .* got torch.int32": lambda: F.softmax(X.int()),
    "input has dtype torch.complex64": lambda: F.sigmoid(X.cfloat()),
    "input has dtype torch.float8_e5m2": lambda: F.step(X.to(torch.float8_e5m2)),
    "input must hold numbers, got torch.bool": lambda: F.relu(X.bool()),
    "target holds class labels, so must be integer, got torch.float32": lambda: loss(X, Y.float()),
    "weight is torch.float32, but input is torch.float64": lambda: F.dense(X.double(), W),
    "bias is torch.float64, but": lambda: F.dense(X, W, torch.rand(5).double()),
    "linear_weight is torch.float16, but": lambda: F.dense_cross_entropy(X, W.half(), Y),
    "label_smoothing must be a number, got str": lambda: loss(X, Y, label_smoothing="0.1"),
    "z_loss must be a number, got list": lambda: loss(X, Y, z_loss=[0.1]),
    "softcap must be a number, got Tensor": lambda: loss(X, Y, softcap=torch.tensor(2.0)),
    "ignore_index must be an integer, got float": lambda: loss(X, Y, ignore_index=-100.0),
    "dim must be an integer, got NoneType": lambda: torchnn.Softmax(None),
    "in_features must be an integer, got float": lambda: torchnn.Dense(2.0, 3),
}
VALUE_ERRORS = {
    r"target must have shape \(4,\) for labels or \(4, 3\) .* got \(3,\)": lambda: loss(X, Y[:3]),
    r"target must have shape .* got \(4, 1\)": lambda: loss(X, Y[:, None]),
    r"target must have shape \(4,\) for labels or \(4, 5\)": lambda: F.dense_cross_entropy(X, W, X),
    r"input must have shape \(C,\), .* got a scalar": lambda: loss(X[0, 0], Y[0]),
    r"input must have shape \(..., features\), got a scalar": lambda: F.dense(X[0, 0], W),
    r"weight must have shape \(3,\), one for each class, got \(4,\)": lambda: loss(X, Y, X[:, 0]),
    r"weight must have shape \(outputs, 3\) .* got \(3, 5\)": lambda: F.dense(X, W.t()),
    r"bias must have shape \(5,\), got \(3,\)": lambda: F.dense(X, W, X[0]),
    r"target must have input's shape \(4, 1\), got \(4,\)": lambda: F.squared_error(
        X[:, :1], X[:, 0]
    ),
    "weight requires grad, but gets none": lambda: loss(X, Y, torch.ones(3, requires_grad=True)),
    "ignore_index=0 needs class labels": lambda: loss(X, X, ignore_index=0),
    "ignore_index must fit in 64 bits": lambda: loss(X, Y, ignore_index=2**63),
    "target is on meta, but input is on cpu": lambda: loss(X, META),
    "weight is on meta, but input is on cpu": lambda: F.dense(X, W.to("meta")),
    "reduction must be 'mean', 'sum' or 'none', got 'avg'": lambda: loss(X, Y, reduction="avg"),
    "reduction must be .* got None": lambda: torchnn.SquaredError(reduction=None),
    "label_smoothing must be between 0 and 1, got -0.1": lambda: loss(X, Y, label_smoothing=-0.1),
    "label_smoothing must be .* got nan": lambda: torchnn.SoftmaxCrossEntropy(
        label_smoothing=np.nan
    ),
    "logit_scale must be finite, .* got inf": lambda: loss(X, Y, logit_scale=np.inf),
    "softcap must be positive .* got 0": lambda: torchnn.DenseCrossEntropy(3, 5, softcap=0),
    "z_loss must be between 0 and 1e30, got -1": lambda: loss(X, Y, z_loss=-1),
    "eps must be at least 1e-30 and below 0.5, got 0": lambda: torchnn.CategoricalCrossEntropy(
        eps=0
    ),
    r"dim 2 is out of range for input of shape \(4, 3\)": lambda: F.softmax(X, 2),
    "out_features must not be negative, got -1": lambda: torchnn.Dense(2, -1),
    "input must have at least one class": lambda: F.accuracy(X[:, :0], X[:, :0]),
    "target holds labels, so input must have at least one class": lambda: loss(X[:, :0], Y),
}


@pytest.mark.parametrize("message", TYPE_ERRORS)
def test_type_errors(message):
    loss(X, Y)  # options that were right a moment ago do not vouch for equal ones of another type
    with pytest.raises(TypeError, match=message):
        TYPE_ERRORS[message]()


@pytest.mark.parametrize("message", VALUE_ERRORS)
def test_value_errors(message):
    with pytest.raises(ValueError, match=message):
        VALUE_ERRORS[message]()


def test_numpy_scalars_are_numbers():
    got = loss(X, Y, ignore_index=np.int32(1), label_smoothing=np.float32(0.25), softcap=np.int8(2))
    assert got == loss(X, Y, ignore_index=1, label_smoothing=0.25, softcap=2.0)


@pytest.mark.parametrize("label", [-1, 3])
def test_the_reference_checks_labels_too(label):
    with pytest.raises(IndexError):
        loss(torch._neg_view(X), Y.masked_fill(Y == 1, label))


class Tagged(torch.Tensor):
    pass


def head(scores, target):
    return F.dense_cross_entropy(scores, torch.eye(scores.shape[-1]), target)


@pytest.fixture(params=["loss", "head", "fused head", "categorical"])
def criterion(request):
    if request.param == "fused head":
        request.getfixturevalue("heads_fused")
    return {"loss": loss, "categorical": F.categorical_cross_entropy}.get(request.param, head)


# Ways to call that keep a kernel from reading the tensors, and so from checking them.
CALLS = {
    "plain": lambda f, x, y: f(x, y),
    "vmap": lambda f, x, y: torch.func.vmap(f)(torch.stack([x, x]), torch.stack([y, y])),
    "vmap of input": lambda f, x, y: torch.func.vmap(f, (0, None))(torch.stack([x, x]), y),
    "grad": lambda f, x, y: torch.func.grad(f)(x, y),
    "subclass": lambda f, x, y: f(x.as_subclass(Tagged), y),
    "subclass of target": lambda f, x, y: f(x, y.as_subclass(Tagged)),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
NOT_ONE_HOT = [[1, 1, 0], [0, 0, 0], [0, 2, 0], [1, 1, -1]]


@every_call
@pytest.mark.parametrize("label", [-1, 3])
def test_labels_are_checked_however_they_come(criterion, call, label):
    for function in criterion, F.accuracy:
        with pytest.raises(IndexError, match=f"target {label} .*out of range for 3 classes"):
            call(function, X, Y.masked_fill(Y == 1, label))


@every_call
def test_logits_never_pass_as_probabilities(call):
    with pytest.raises(ValueError, match="For logits, use softmax_cross_entropy"):
        call(F.categorical_cross_entropy, torch.tensor([[2.0, -3.0]]), torch.tensor([0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool], ids=str)
def test_binary_targets_for_one_column_point_to_a_binary_loss(criterion, dtype):
    with pytest.raises(ValueError, match=r"torchnn\.SigmoidCrossEntropy or .*BCEWithLogitsLoss"):
        criterion(X[:2, :1], torch.tensor([[1], [0]]).to(dtype))


def test_binary_labels_for_one_column_point_to_a_binary_loss(criterion):
    with pytest.raises(IndexError, match=r"torchnn\.SigmoidCrossEntropy or .*BCEWithLogitsLoss"):
        criterion(X[:2, :1], torch.tensor([1, 0]))


@pytest.mark.parametrize(
    "row", [*map(torch.tensor, NOT_ONE_HOT), torch.tensor([True, False, True])], ids=str
)
def test_an_integer_target_in_the_shape_of_the_scores_must_be_one_hot(criterion, row):
    target = torch.cat([torch.eye(3, dtype=row.dtype), row[None]])
    for function in criterion, F.accuracy:
        with pytest.raises(ValueError, match="one-hot"):
            function(X, target)


def test_a_head_with_no_features_checks_labels(head_route):
    with pytest.raises(IndexError, match="target 5 at index 2 is out of range for 5 classes"):
        F.dense_cross_entropy(X[:, :0], W[:, :0], Y + 3)


def test_a_label_changed_after_forward_is_not_followed():
    logits, labels = X.clone().requires_grad_(), Y.clone()
    result = loss(logits, labels, torch.ones(3))
    labels.numpy()[0] = 2**40  # behind autograd's back
    result.backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.DenseFunction.apply(X, W.t(), None),
        lambda: ops.DenseFunction.apply(X, W.double(), None),
        lambda: ops.DenseFunction.apply(X, W, X[0]),
        lambda: ops.ReLUFunction.apply(Y),
        lambda: ops.SoftmaxFunction.apply(X, 2),
        lambda: ops.SquaredErrorFunction.apply(X, W),
        lambda: ops.SoftmaxCrossEntropyFunction.apply(X, Y[:3]),
        lambda: ops.SoftmaxCrossEntropyFunction.apply(X, Y.int()),
        lambda: ops.SoftmaxCrossEntropyFunction.apply(X, Y, W[:, 0]),
        lambda: ops.SequentialFunction.apply(("swish",), X, W, None),
        lambda: ops.DenseCrossEntropyFunction.apply(X, W.t(), None, Y),
        lambda: _C.softmax_cross_entropy_backward(
            X[0, 0], X, Y, None, ops.LossOptions(), X[0], False, None
        ),
    ],
)
def test_a_function_called_directly_cannot_leave_its_tensors(call):
    with pytest.raises(ValueError):
        call()
