from activation import Activation
from judge import step

import torchnn.functional as F


class TestStep(Activation):
    ours, twin = staticmethod(F.step), staticmethod(step)
