from functools import partial

import torch.nn.functional as T
from activation import Activation
from judge import check, leaf

import torchnn.functional as F


class TestSiLU(Activation):
    ours, twin = staticmethod(F.silu), staticmethod(T.silu)
    takes_integers = False


def test_in_place(device):
    def through(silu, x):
        hidden = x * 2
        assert silu(hidden, inplace=True) is hidden
        return hidden

    check(partial(through, F.silu), partial(through, T.silu), leaf(5, 9, device=device))
