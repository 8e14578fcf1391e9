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
