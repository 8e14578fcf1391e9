import torch
from activation import Activation

import torchnn.functional as F


class TestTanh(Activation):
    ours, twin = staticmethod(F.tanh), staticmethod(torch.tanh)
    roundings = 4
