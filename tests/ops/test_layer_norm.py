import pytest
import torch
import torch.nn.functional as T
from judge import check, leaf
from norm import NormTests
from torch import nn

import torchnn.functional as F


class TestLayerNorm(NormTests):
    module = nn.LayerNorm
    ours = staticmethod(lambda x, *vectors: F.layer_norm(x, x.shape[1:], *vectors))
    twin = staticmethod(lambda x, *vectors: T.layer_norm(x, x.shape[1:], *vectors))


@pytest.mark.parametrize("shape", [(5,), (4, 5), (3, 4, 5)])
def test_several_dimensions(device, shape):
    def over(layer_norm):
        return lambda x, w, b: layer_norm(x.transpose(0, 1), shape, w, b, 0.1).mul_(2)

    args = [leaf(*each, device=device) for each in ((4, 3, 5), shape, shape)]
    check(over(F.layer_norm), over(T.layer_norm), *args)


@pytest.mark.parametrize("shape", [(), (4,), (5, 4), (1, 4, 5)])
def test_a_shape_that_is_not_the_inputs(shape):
    with pytest.raises(ValueError, match="normalized_shape must be the last dimensions"):
        F.layer_norm(torch.randn(4, 5), shape)
