"""Reads an optimizer's groups and state, ours or its twin's, as csrc/ops/optim.cpp takes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Group = dict[str, Any]
State = dict[str, Tensor]
# A parameter, the number of its group, whether its state is new, and four tensors of state.
Entry = tuple[object, ...]


class UpdateRule(NamedTuple):
    options: Callable[[Group], tuple[object, ...] | None]  # None if the kernel lacks one of them
    # What the twin would add to a parameter's state on its next step.
    missing_state: Callable[[Tensor, Group, State], State]
    state_names: tuple[str, str, str, str]

    def entry(self, parameter: Tensor, number: int, state: State, new_state: State) -> Entry:
        return parameter, number, bool(new_state), *map((new_state or state).get, self.state_names)


def _sgd_options(group: Group) -> tuple[object, ...] | None:
    if group["differentiable"]:
        return None
    own = group["momentum"], group["dampening"], group["nesterov"]
    return group["lr"], group["weight_decay"], group["maximize"], own, None


def _missing_sgd_state(parameter: Tensor, group: Group, state: State) -> State:
    if state.get("momentum_buffer") is not None or group["momentum"] == 0:
        return {}
    return {"momentum_buffer": torch.zeros_like(parameter)}


def _adam_options(group: Group) -> tuple[object, ...] | None:
    if group["differentiable"] or group["capturable"]:
        return None
    own = group["betas"], group["eps"], group["amsgrad"], group["decoupled_weight_decay"]
    return group["lr"], group["weight_decay"], group["maximize"], None, own


def _missing_adam_state(parameter: Tensor, group: Group, state: State) -> State:
    if state:
        return {}
    is_double = torch.get_default_dtype() is torch.float64 and not group["fused"]
    step = torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device="cpu")
    averages = ADAM.state_names[: 3 if group["amsgrad"] else 2]
    return {"step": step} | {name: torch.zeros_like(parameter) for name in averages}


SGD = UpdateRule(_sgd_options, _missing_sgd_state, ("momentum_buffer", "", "", ""))
ADAM = UpdateRule(
    _adam_options, _missing_adam_state, ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
)
NO_STATE: State = {}
