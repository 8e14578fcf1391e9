"""One training step through each kind of kernel, checked: one_step.py [INSTRUCTION_SET]

For fresh installations and emulated processors, where there may be no pytest.
"""

import copy
import sys

sys.modules["numpy"] = None  # its OpenBLAS may be built for a newer processor

import torch  # noqa: E402
from torch import nn  # noqa: E402

import torchnn  # noqa: E402

stock = nn.Sequential(nn.Linear(9, 70), nn.ReLU(), nn.Linear(70, 99), nn.Softmax(1), nn.Sigmoid())
stock = nn.ModuleList([stock, nn.CrossEntropyLoss(label_smoothing=0.1)])
x, labels, results = torch.randn(200, 9), torch.randint(99, (200,)), []
for model, criterion in torchnn.convert(copy.deepcopy(stock)), stock:
    loss = criterion(model(x), labels)
    results.append((loss, torch.autograd.grad(loss, model.parameters())))
torch.testing.assert_close(*results)

info = torchnn.build_info()
assert torchnn.backends.choose_by_device(x) is torchnn.backends.cpu
assert sys.argv[1:] in ([], [info["instruction_set"]])
print("right with", info, "from", torchnn.__path__[0])
