from functools import partial

import pytest
import torch
import torch.nn.functional as T
from elementwise_loss import ElementwiseLoss
from every_op import second_derivatives
from judge import NAN, leaf

import torchnn
import torchnn.functional as F


class TestHuberError(ElementwiseLoss):
    ours, twin = staticmethod(F.huber_error), staticmethod(T.huber_loss)

    def options(self, case):
        return {"delta": case.pick([0.01, 0.7, 2, 1e6])}


def test_second_derivatives_at_the_corners():
    x = torch.tensor([-2.0, -1, 0, 0.5, 1, 2], requires_grad=True)
    torch.testing.assert_close(
        *[second_derivatives(f(x, torch.zeros(6)), [x]) for f in (F.huber_error, T.huber_loss)]
    )


@pytest.mark.parametrize("call", [torchnn.HuberError, partial(F.huber_error, leaf(3), leaf(3))])
def test_a_bad_delta(call):
    for delta in 0, -1.0, NAN:
        with pytest.raises(ValueError, match="delta must be positive"):
            call(delta=delta)
    with pytest.raises(TypeError, match="delta must be a number, got str"):
        call(delta="1")
