"""A whole training step in one call."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, is_anomaly_enabled, is_autocast_enabled, nn
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from torchnn.core import internals
from torchnn.core.extension import _C
from torchnn.core.kernel import holds_values
from torchnn.core.observers import is_observed
from torchnn.core.options import as_number
from torchnn.ops.dropout import draw_key
from torchnn.train_plan import Criterion, Plan, Unfusable

_UNFIT = (
    "the batch or the optimizer's state did not fit the model as plain CPU tensors, or the "
    "products were large enough for PyTorch's libraries to be faster"
)


class TrainStep:
    """`loss = step(x, target)` clears the gradients, runs forward and backward, clips, and updates.

    A Sequential of layers that torchnn fuses, with one of its losses and SGD, Adam or AdamW, takes
    one C++ call and no autograd. Anything else runs the ordinary lines. That is decided anew on
    every call, and `torchnn.explain(step)` says which it is.

    The result is the detached loss. The optimizer's parameters are left with no `.grad`.
    """

    def __init__(
        self,
        model: nn.Module,
        criterion: Criterion,
        optimizer: Optimizer,
        max_grad_norm: float | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        if isinstance(criterion, type) or not callable(criterion):
            raise TypeError(f"criterion must be a loss module or a function, got {criterion!r}")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}"
            )
        self.model, self.criterion, self.optimizer = model, criterion, optimizer
        self.max_grad_norm = max_grad_norm
        self._plan: Plan | None = None
        self._memory = _C.new_step_memory()
        self._last_refusal = ""

    @property
    def max_grad_norm(self) -> float | None:
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None and not as_number("max_grad_norm", value) > 0:
            raise ValueError(f"max_grad_norm must be positive or None, got {value}")
        self._max_grad_norm = value

    def __reduce__(self) -> tuple[object, ...]:
        """A copy makes its own plan and memory."""
        owners = self.model, self.criterion, self.optimizer
        return type(self), owners, {"_max_grad_norm": self.max_grad_norm}

    def __call__(self, input: Tensor, target: Tensor) -> Tensor:
        if not is_dynamo_compiling():
            try:
                return self._in_one_call(input, target)
            except Unfusable as reason:
                self._last_refusal = str(reason)
        return self._through_autograd(input, target)

    def _reason_for_autograd(self) -> str:
        """For `explain`: why the last call went through autograd, or why the next one will."""
        try:
            _check_context()
            Plan(self.model, self.criterion, self.optimizer)
        except Unfusable as reason:
            return str(reason)
        return self._last_refusal and f"in the last call, {self._last_refusal}"

    def _in_one_call(self, input: Tensor, target: Tensor) -> Tensor:
        _check_context()
        plan, optimizer = self._plan, self.optimizer
        owners = self.model, self.criterion, optimizer
        if plan is None or plan.owners != owners or not plan.snapshot.holds():
            self._plan = None
            self._plan = plan = Plan(*owners)
            optimizer.zero_grad()
        if type(input) is not Tensor or type(target) is not Tensor:
            raise Unfusable("the input or the target is not a plain tensor")
        if input.requires_grad or target.requires_grad:
            raise Unfusable("the input or the target requires grad")
        if plan.flattens and input.ndim != 2:
            input = input.flatten(1)
        if plan.takes_any_integers and target.dtype in _NARROW_INTEGERS:
            target = target.long()

        loss = _C.train_step(
            input,
            target,
            plan.layers,
            plan.criterion,
            plan.parameters,
            plan.rule.options_of(optimizer),
            self._max_grad_norm,
            draw_key,
            self._memory,
        )
        if loss is NotImplemented:
            raise Unfusable(_UNFIT)
        increment_version(plan.changed)
        if plan.is_unused:
            plan.finish_first_step()
            if plan.new_states:  # which the next step must not take for new again
                self._plan = None
        self._last_refusal = ""
        return loss

    def _through_autograd(self, input: Tensor, target: Tensor) -> Tensor:
        optimizer = self.optimizer

        def compute_gradients() -> Tensor:
            optimizer.zero_grad()
            with _statistics_restored_on_error(self.model):
                loss = self.criterion(self.model(input), target)
                loss.backward()
            if self.max_grad_norm is not None:
                parameters = [p for group in optimizer.param_groups for p in group["params"]]
                nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):  # which evaluates the loss many times a step
            loss = optimizer.step(compute_gradients)
        else:
            loss = compute_gradients()
            optimizer.step()
        optimizer.zero_grad()
        return loss.detach()


_NARROW_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32}


def _check_context() -> None:
    if is_autocast_enabled("cpu"):
        raise Unfusable("autocast is on")
    if not internals.records_graph():
        raise Unfusable("gradients are turned off")
    if is_observed() or is_anomaly_enabled() or internals.has_saved_tensor_hooks():
        raise Unfusable("a mode, a transform or a global hook expects PyTorch's own operations")


@contextmanager
def _statistics_restored_on_error(model: nn.Module) -> Iterator[None]:
    """A bad target shows only in the loss, when the norms have already counted the batch."""
    # Statistics are vectors or scalars. Larger buffers, such as masks, would be slow to copy.
    saved, lazy = [], []
    for module in model.modules():
        for buffer in internals.members(module)[1].values() if module.training else ():
            if buffer is None:
                continue
            if nn.parameter.is_lazy(buffer):
                lazy.append(module)
            elif buffer.ndim <= 1 and holds_values(buffer):
                saved.append((buffer, buffer.clone()))
    try:
        yield
    except Exception:
        for buffer, before in saved:
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)
        for module in lazy:
            if hasattr(module, "reset_running_stats") and not any(
                map(nn.parameter.is_lazy, module.buffers())
            ):
                module.reset_running_stats()  # type: ignore[operator]
        raise
