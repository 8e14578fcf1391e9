"""SGD, Adam and AdamW, each a subclass of its twin that updates all parameters in one C++ call.

Options, groups, state and hooks are the twin's own. A step that the kernel cannot take whole, such
as one with a sparse gradient or a parameter on a GPU, is left to the twin's code.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from torchnn.core import updates
from torchnn.core.extension import _C
from torchnn.core.internals import is_watched, with_step_hooks, without_step_hooks
from torchnn.core.updates import NO_STATE

__all__ = ["SGD", "Adam", "AdamW"]


class _Optimizer(torch.optim.Optimizer):
    _rule: ClassVar[updates.UpdateRule]

    @with_step_hooks
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Updates the parameters. A `closure` is called first, and its result is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # GradScaler leaves a `fused=True` optimizer to unscale the gradients, and to skip a step.
        if is_watched() or hasattr(self, "found_inf") or not self._update():
            without_step_hooks(super().step.__func__)(self)  # type: ignore[attr-defined]
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or is_watched():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _update(self) -> bool:
        """Whether the kernel took the step. If not, nothing has changed."""
        rule, entries, new_states = self._rule, [], {}
        parameters: list[Tensor] = []
        grads: list[Tensor] = []
        for number, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if (grad := parameter.grad) is None:
                    continue
                state = self.state.get(parameter, NO_STATE)
                if not (state or _C.are_readable(parameter, grad)):
                    return False  # before any state is allocated in vain
                if new_state := rule.missing_state(parameter, group, state):
                    if parameter in new_states:  # it is listed twice
                        return False
                    new_states[parameter] = new_state
                parameters.append(parameter)
                grads.append(grad)
                entries.append(rule.entry(parameter, number, state, new_state))
        if not entries:
            return True
        options = rule.options_of(self)
        if _C.update_parameters(parameters[0], entries, grads, options) is NotImplemented:
            return False
        increment_version(parameters)
        for parameter, new_state in new_states.items():
            self.state[parameter].update(new_state)
        return True


class SGD(_Optimizer, torch.optim.SGD):
    """Gradient descent, with momentum if asked for. The twin of `torch.optim.SGD`."""

    _rule = updates.SGD


class Adam(_Optimizer, torch.optim.Adam):
    """The twin of `torch.optim.Adam`."""

    _rule = updates.ADAM


class AdamW(_Optimizer, torch.optim.AdamW):
    """Adam with decoupled weight decay. The twin of `torch.optim.AdamW`."""

    _rule = updates.ADAM
