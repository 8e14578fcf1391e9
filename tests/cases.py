"""Random shapes, strides, dtypes and non-finite values, for the property tests."""

import torch
from hypothesis import strategies as st
from judge import FLOATS, INF, LAYOUTS, NAN, labels_for, restrided

from torchnn import _C

small = st.integers(1, 9)
sizes = st.one_of(small, st.integers(1, 70), st.sampled_from([127, 128, 257]))


class Case:
    """Draws what every test needs, and then tensors."""

    def __init__(self, data):
        self.draw = data.draw
        self.dtype = self.pick(FLOATS)
        torch.manual_seed(self.draw(st.integers(0, 2**31)))
        torch.set_num_threads(self.pick([1, 2]))
        _C.use_instruction_set(self.pick(_C.supported_instruction_sets()))

    def pick(self, choices):
        return self.draw(st.sampled_from(choices))

    def shape(self):
        rest = self.draw(st.lists(small, max_size=2))
        if not rest and self.pick([False, False, True]):
            return self.draw(small), self.draw(st.integers(2000, 9000))
        return self.draw(st.integers(0, 70)), self.draw(sizes), *rest

    def tensor(self, *shape, values=torch.randn, junk=(), trainable=None):
        tensor = values(shape).to(self.dtype)
        for value in self.draw(st.lists(st.sampled_from(junk), max_size=3)) if junk else ():
            tensor.view(-1)[torch.randint(max(1, tensor.numel()), ()) :][:1] = value
        trainable = self.pick([True, True, False]) if trainable is None else trainable
        return self.strided(tensor.requires_grad_(trainable))

    def strided(self, tensor):
        return restrided(tensor, self.pick(LAYOUTS))

    def target(self, scores):
        if self.pick([False, False, True]):
            return self.tensor(*scores.shape, values=lambda s: (torch.rand(s) + 0.1) / s[1])
        labels = labels_for(scores)
        return self.strided(labels.masked_fill(torch.rand(labels.shape) < 0.2, -100))

    def class_weight(self, classes):
        weight = self.tensor(classes, values=lambda s: torch.rand(s) + 0.1, trainable=False)
        return self.pick([None, weight])


JUNK = (NAN, INF, -INF)
