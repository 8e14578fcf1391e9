"""One training step through each kind of kernel, checked: one_step.py [INSTRUCTION_SET]

For fresh installations and emulated processors, where there may be no pytest.
"""

import sys

sys.modules["numpy"] = None  # its OpenBLAS may be built for a newer processor

import torch  # noqa: E402
from torch import nn  # noqa: E402

import torchnn  # noqa: E402


def build(sequential, dense, relu, softmax, sigmoid, loss):
    torch.manual_seed(0)
    model = sequential(dense(9, 70), relu(), dense(70, 99), softmax(1), sigmoid())
    return model, loss(label_smoothing=0.1)


stock = nn.Sequential, nn.Linear, nn.ReLU, nn.Softmax, nn.Sigmoid, nn.CrossEntropyLoss
ours = torchnn.Sequential, torchnn.Dense, torchnn.ReLU, torchnn.Softmax, torchnn.Sigmoid
x, labels, results = torch.randn(200, 9), torch.randint(99, (200,)), []
for model, criterion in build(*ours, torchnn.SoftmaxCrossEntropy), build(*stock):
    loss = criterion(model(x), labels)
    results.append((loss, torch.autograd.grad(loss, model.parameters())))
torch.testing.assert_close(*results)

info = torchnn.build_info()
assert torchnn._C.are_readable(x)
assert sys.argv[1:] in ([], [info["instruction_set"]])
print("right with", info, "from", torchnn.__path__[0])
