"""Describes a model, its loss and its optimizer to csrc/ops/train_step.cpp, or says why not."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchnn import modules, norms, optim
from torchnn.core import checks, internals, updates
from torchnn.core.options import DEFAULT_OPTIONS, check_eps, loss_options
from torchnn.core.snapshot import Snapshot
from torchnn.core.updates import NO_STATE, Entry, State
from torchnn.ops.huber_error import check_delta
from torchnn.sequential import FUSIBLE, Stage, add_stages

_RULES = {
    kind: ours._rule
    for ours in (optim.SGD, optim.Adam, optim.AdamW)
    for kind in (ours, ours.__bases__[1])
}
_LOSSES: dict[type, str] = {
    modules.SoftmaxCrossEntropy: "softmax_cross_entropy",
    modules.DenseCrossEntropy: "softmax_cross_entropy",
    nn.CrossEntropyLoss: "softmax_cross_entropy",
    modules.CategoricalCrossEntropy: "categorical_cross_entropy",
    **dict.fromkeys([modules.SquaredError, nn.MSELoss], "squared_error"),
    **dict.fromkeys([modules.AbsoluteError, nn.L1Loss], "absolute_error"),
    **dict.fromkeys([modules.HuberError, nn.HuberLoss], "huber_error"),
    **dict.fromkeys([modules.SigmoidCrossEntropy, nn.BCEWithLogitsLoss], "sigmoid_cross_entropy"),
}
# As they were at import, to notice one that has been patched since.
_FORWARDS: dict[type, object] = {
    kind: kind.forward  # type: ignore[attr-defined]
    for kind in (*_LOSSES, *FUSIBLE, nn.Identity, nn.Flatten, nn.Softmax, modules.Softmax)
}

Criterion = Callable[[Tensor, Tensor], Tensor]


class Unfusable(Exception):
    """Its message says why a step must go through autograd."""


def _check_module(module: nn.Module) -> None:
    name = type(module).__name__
    if type(module) not in _FORWARDS:
        raise Unfusable(f"{name} is none of the layers and losses that torchnn fuses")
    if type(module).forward is not _FORWARDS[type(module)] or internals.is_customized(module):
        raise Unfusable(f"a {name} has a hook, or its forward has been replaced")


class Plan:
    """The kernel's arguments that stay the same from step to step, for as long as `snapshot` holds.

    Making one changes nothing.
    """

    def __init__(self, model: nn.Module, criterion: Criterion, optimizer: Optimizer) -> None:
        self.owners = model, criterion, optimizer
        self.layers: list[tuple[object, ...]] = []
        self.numbers: dict[Tensor, int] = {}  # of the parameters
        self.changed: list[Tensor] = []  # whose versions a step moves
        self.new_states: dict[Tensor, State] = {}  # the optimizer gets them after the first step
        self.flattens = False
        self.is_unused = True

        self.rule = _rule_of(optimizer)
        self._add_layers(model)
        self.criterion = self._describe_criterion(criterion)
        self.takes_any_integers = type(criterion).__module__ == modules.__name__
        self.parameters = self._describe_parameters(optimizer)
        self.snapshot = self._take_snapshot()

    def finish_first_step(self) -> None:
        """What the optimizer's own first step would have left behind."""
        optimizer, self.is_unused = self.owners[2], False
        internals.note_step_for_schedulers(optimizer)
        for parameter, new_state in self.new_states.items():
            optimizer.state[parameter].update(new_state)

    def _add_layers(self, model: nn.Module) -> None:
        pending, stages = [model], list[Stage]()
        while (layer := add_stages(stages, pending, True)) is not None:
            _check_module(layer)
            if isinstance(layer, nn.Softmax) and layer.dim in (-1, 1):
                stages.append(("softmax", [layer], [], []))
            elif (
                type(layer) is nn.Flatten
                and (layer.start_dim, layer.end_dim) == (1, -1)
                and not stages
            ):
                self.flattens = True
            elif type(layer) is not nn.Identity:
                raise Unfusable(
                    f"a {type(layer).__name__} cannot be fused with its options or in its place"
                )
        for stage in stages:
            self._add_stage(stage)

    def _add_stage(self, stage: Stage) -> None:
        kind, layers, activations, parameters = stage
        dropout = float(layers[-1].p) if isinstance(layers[-1], nn.Dropout) else 0.0
        if kind == "dense":
            for weight, bias, activation in zip(parameters[::2], parameters[1::2], activations):
                self._add("dense", weight, bias, activation)
        elif kind == "norm":
            self._add_norm(layers[0], activations[0], dropout)
        elif kind == "softmax":
            self._add("softmax" if layers[0].dim == -1 else "row_softmax")
        else:
            self._add("plain", None, None, activations[0] if activations else "none", dropout)

    def _add(
        self,
        kind: str,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        activation: str = "none",
        dropout: float = 0.0,
        norm: tuple[object, ...] | None = None,
    ) -> None:
        numbers = [
            -1 if tensor is None else self.numbers.setdefault(tensor, len(self.numbers))
            for tensor in (weight, bias)
        ]
        self.layers.append((kind, *numbers, activation, dropout, norm))

    def _add_norm(self, layer: norms.NormLayer, activation: str, dropout: float) -> None:
        is_batch = isinstance(layer, nn.BatchNorm1d)
        features = layer.num_features if is_batch else layer.normalized_shape[-1]  # type: ignore[assignment, index, union-attr]
        # A batch must have the parameters' dtype, and the only ones may be a head's.
        owners = [owner for owner in self.owners if isinstance(owner, nn.Module)]
        dtype = next((p.dtype for owner in owners for p in owner.parameters()), None)
        call = norms.describe(layer, torch.empty(2, features, dtype=dtype, device="cpu"))  # type: ignore[arg-type]
        if call is None:
            raise Unfusable(f"a {type(layer).__name__} has unusual options or tensors")
        weight, bias, running, norm = call
        batch = (*(running or (None,) * 3), norm.momentum, norm.training) if is_batch else None
        self._add(norm.kind, weight, bias, activation, dropout, (features, norm.eps, batch))
        if running and norm.training:
            self.changed += norm.versioned(running)

    def _describe_criterion(self, criterion: Any) -> tuple[object, ...]:
        if type(criterion) not in _LOSSES:
            name = getattr(criterion, "__name__", type(criterion).__name__)
            raise Unfusable(
                f"the criterion, {name}, is none of torchnn's loss modules or their twins"
            )
        _check_module(criterion)
        if criterion.reduction not in ("mean", "sum"):
            raise Unfusable(f"the loss has reduction={criterion.reduction!r}")
        name, options, number = _LOSSES[type(criterion)], DEFAULT_OPTIONS, 0.0
        try:
            if type(criterion) is nn.CrossEntropyLoss:
                options = loss_options(criterion.ignore_index, "sum", criterion.label_smoothing)
            elif name == "softmax_cross_entropy":
                options = criterion._options()
                if type(options.logit_scale) is not float:
                    raise TypeError("logit_scale is a tensor")
            elif name == "huber_error":
                number = check_delta(criterion.delta)
            elif name == "categorical_cross_entropy":
                number = check_eps(criterion.eps)
        except (TypeError, ValueError) as error:
            raise Unfusable(f"the loss has an unusual option: {error}") from None
        has_weights = name in ("softmax_cross_entropy", "sigmoid_cross_entropy")
        weights = [
            getattr(criterion, key, None) if has_weights else None
            for key in ("weight", "pos_weight")
        ]
        self.constants = [weight for weight in weights if weight is not None]
        if not all(checks.is_ordinary(t) and not t.requires_grad for t in self.constants):
            raise Unfusable("the loss's weights are unusual, or require grad")
        if type(criterion) is modules.DenseCrossEntropy:
            self._add_head(criterion.linear)
        return name, options.with_reduction(criterion.reduction), number, *weights

    def _add_head(self, linear: nn.Linear) -> None:
        _check_module(linear)
        if not isinstance(linear, nn.Linear) or linear.weight.itemsize == 2:
            raise Unfusable("the head's layer is no plain Dense in full precision")
        self._add("head", *internals.weight_and_bias(linear))

    def _describe_parameters(self, optimizer: Optimizer) -> list[Entry]:
        groups = optimizer.param_groups
        group_of = {p: number for number, group in enumerate(groups) for p in group["params"]}
        if len(group_of) < sum(len(group["params"]) for group in groups):
            raise Unfusable("the optimizer lists a parameter twice")
        for parameter in self.numbers:
            if not checks.are_plain(parameter) or not checks.is_ordinary(parameter):
                raise Unfusable("a parameter is not a plain float tensor on the CPU")
            if parameter.requires_grad and parameter not in group_of:
                raise Unfusable("a parameter requires grad, but is not in the optimizer")
            if parameter.requires_grad and (
                not parameter.is_leaf or any(internals.tensor_hooks(parameter))
            ):
                raise Unfusable("a parameter has a hook, or is computed from others")
        if not any(parameter.requires_grad for parameter in self.numbers):
            raise Unfusable("no parameter requires grad")

        entries = []
        for parameter in self.numbers:
            number, state, new_state = -1, NO_STATE, NO_STATE
            if parameter.requires_grad:
                number, state = group_of[parameter], optimizer.state.get(parameter, NO_STATE)
                if new_state := self.rule.missing_state(parameter, groups[number], state):
                    self.new_states[parameter] = new_state
                self.changed.append(parameter)
            entries.append(self.rule.entry(parameter, number, state, new_state))
        return entries

    def _take_snapshot(self) -> Snapshot:
        (model, criterion, optimizer), snapshot = self.owners, Snapshot()
        snapshot.add_modules(model)
        snapshot.add_modules(criterion)  # type: ignore[arg-type]
        snapshot.add_object(optimizer, "step")
        snapshot.add_contents(optimizer.param_groups, *optimizer.state.values())
        snapshot.add_contents(*internals.GLOBAL_STEP_HOOKS)
        for group in optimizer.param_groups:
            snapshot.add_members(group, "params")
            snapshot.add_contents(group["params"])
            for parameter in group["params"]:
                snapshot.members.append((parameter, "grad", None))
        for tensor in *self.numbers, *self.constants:
            snapshot.add_members(tensor, "requires_grad", *internals.TENSOR_HOOKS)
            snapshot.add_contents(*internals.tensor_hooks(tensor))
        snapshot.add_members(next(iter(self.numbers)), "dtype")  # RMSNorm's default eps follows it
        return snapshot


def _rule_of(optimizer: Optimizer) -> updates.UpdateRule:
    if type(optimizer) not in _RULES:
        raise Unfusable(f"the optimizer, {type(optimizer).__name__}, is not SGD, Adam or AdamW")
    if internals.has_step_hooks(optimizer) or internals.has_own_step(optimizer):
        raise Unfusable("the optimizer has a hook, or its step has been replaced")
    rule = _RULES[type(optimizer)]
    if None in map(rule.options, optimizer.param_groups):
        raise Unfusable("the optimizer is differentiable or capturable")
    return rule
