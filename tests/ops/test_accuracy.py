import pytest
import torch
import torch.nn.functional as T
from judge import (
    labels_for,
)

from torchnn.functional import accuracy


@pytest.mark.parametrize("shape", [(5,), (200, 4), (6, 3, 7, 5)], ids=str)
def test_accuracy(plain_device, shape):
    scores = torch.randn(shape, device=plain_device)
    dim, labels = min(1, len(shape) - 1), labels_for(scores)
    is_right = scores.argmax(dim) == labels
    one_hot = T.one_hot(labels, shape[dim]).movedim(-1, dim)
    for target in labels, labels.int(), one_hot, one_hot.bool(), one_hot.double():
        torch.testing.assert_close(accuracy(scores, target), is_right.float().mean())
        torch.testing.assert_close(accuracy(scores.softmax(dim), target), is_right.float().mean())
    expected = is_right[labels != 1].float().mean()
    torch.testing.assert_close(accuracy(scores, labels, ignore_index=1), expected, equal_nan=True)


def test_accuracy_checks_labels():
    assert accuracy(torch.eye(3), torch.tensor([0, -100, 1])) == 0.5
    with pytest.raises(IndexError, match="target 3 at index 2 is out of range for 3 classes"):
        accuracy(torch.eye(3), torch.tensor([0, -100, 3]))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(4,), (4, 1)], ids=str)
def test_one_column_holds_binary_logits(plain_device, shape, dtype):
    scores = torch.tensor([[-5.0], [5.0], [0.1], [-0.1]], device=plain_device)
    for labels, expected in ([1, 0, 0, 1], 0), ([0, 1, 1, 0], 1), ([1, 1, 1, 0], 0.75):
        assert (
            accuracy(scores, torch.tensor(labels).to(plain_device, dtype).view(shape)) == expected
        )


def test_binary_labels_are_ignored_and_checked_like_others():
    scores = torch.tensor([[-5.0], [5.0], [5.0]])
    assert accuracy(scores, torch.tensor([0, -100, 0])) == 0.5
    with pytest.raises(IndexError, match="target 2 at index 1 is out of range"):
        accuracy(scores, torch.tensor([0, 2, 0]))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (40,), (40, 1), (40, 6), (4, 3, 5)], ids=str)
def test_multi_label(plain_device, shape, dtype):
    scores, labels = torch.randn(2, *shape, device=plain_device)
    expected = ((scores > 0) == (labels > 0)).float().mean()
    got = accuracy(scores, (labels > 0).to(dtype), multi_label=True)
    torch.testing.assert_close(got, expected, equal_nan=True)


def test_only_the_keyword_tells_multi_label_from_one_hot():
    scores, target = torch.tensor([[2.0, 1], [-2, -1]]), torch.eye(2)
    assert (accuracy(scores, target), accuracy(scores, target, multi_label=True)) == (1, 0.5)


def test_multi_label_targets_are_ignored_and_checked():
    scores = torch.tensor([[2.0, 1], [-2, -1]])
    assert accuracy(scores, torch.tensor([[1, -100], [-100, 1]]), multi_label=True) == 0.5
    with pytest.raises(IndexError, match="target 2 at index 3 is out of range"):
        accuracy(scores, torch.tensor([[1, 0], [0, 2]]), multi_label=True)
    with pytest.raises(ValueError, match=r"target must have input's shape \(2, 2\), got \(4,\)"):
        accuracy(scores, torch.ones(4), multi_label=True)


def test_a_nan_logit_is_not_above_zero():
    scores = torch.full((2, 3), torch.nan)
    assert accuracy(scores, torch.ones(2, 3), multi_label=True) == 0
    assert accuracy(scores[:, :1], torch.zeros(2)) == 1


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("value", [0.25, 1.25, -0.25, torch.nan, torch.inf])
def test_a_binary_float_target_is_checked(value, multi_label):
    scores, target = torch.ones(3, 1), torch.tensor([[1.0], [-100], [0]])
    assert accuracy(scores, target, multi_label=multi_label) == 0.5
    target[2] = value
    with pytest.raises(ValueError, match=f"target must hold 0 or 1, got {value} at index 2"):
        accuracy(scores, target, multi_label=multi_label)
