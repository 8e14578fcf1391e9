import torch
import torch.nn.functional as T
from elementwise_loss import ElementwiseLoss
from judge import leaf

import torchnn.functional as F


class TestAbsoluteError(ElementwiseLoss):
    ours, twin = staticmethod(F.absolute_error), staticmethod(T.l1_loss)

    def test_no_difference_has_no_gradient(self, device):
        x = leaf(20, device=device)
        self.check(x, x.detach().clamp_min(0))


def test_the_operands_may_change_before_backward(plain_device):
    x, target = leaf(20, device=plain_device), torch.zeros(20, device=plain_device)
    loss = F.absolute_error(output := x * 1, target, reduction="sum")
    output.neg_(), target.add_(9)
    torch.testing.assert_close(torch.autograd.grad(loss, x)[0], x.sign())
