"""Every use of PyTorch's private API in Python.

Each name is looked up once. Where a torch version lacks it, the fallback gives the cautious answer,
which sends the call down a slower route that is right in any case.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import wraps
from operator import attrgetter
from types import FrameType
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

Step = TypeVar("Step", bound=Callable[..., object])
Subclass = TypeVar("Subclass", bound=Tensor)

missing: list[str] = []  # for the tests, which check that a supported torch lacks none


def _find(path: str, fallback: object) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        missing.append(path)
        return fallback


# ---- Transforms, tracers and modes.

_functorch_is_active = _find("_C._are_functorch_transforms_active", lambda: True)
_knows_dual_level = _find("autograd.forward_ad._current_level", None) is not None
_transform_stack = _find("_C._functorch.get_interpreter_stack", None)
_set_forward_mode = _find("autograd.forward_ad._set_fwd_grad_enabled", None)
_dispatch_mode_count = _find("_C._len_torch_dispatch_stack", lambda: 1)
_pre_dispatch_mode_count = _find("_ops._len_torch_dispatch_stack_pre_dispatch", lambda: 1)
_function_modes = _find("overrides._get_current_function_mode_stack", lambda: [None])
has_function_mode = _find("_C._is_torch_function_mode_enabled", lambda: True)
_is_jit_tracing = _find("_C._is_tracing", getattr(torch.jit, "is_tracing", bool))

# Whether a Function can take part in every transform. If not, autograd differentiates its formula.
can_transform_functions = _transform_stack is not None and _set_forward_mode is not None

# Tells a compiler that a relation between sizes holds, and has it check that at run time.
assume = _find("_check", lambda condition: None)

softmax_backward_in_torch = _find("_softmax_backward_data", lambda *_: NotImplemented)
rms_norm_in_torch = _find("_fused_rms_norm", None)
rms_norm_backward_in_torch = _find("ops.aten._fused_rms_norm_backward", None)

# The tensors with which torch.compile traces. They stand for plain ones.
TRACING_TENSORS = tuple(
    _find(f"_subclasses.{path}", type(None))
    for path in ("fake_tensor.FakeTensor", "functional_tensor.FunctionalTensor")
)


def is_watched() -> bool:
    """Whether a compiler, a transform, a tracer or a dispatch mode must see each operation."""
    return (
        is_dynamo_compiling()
        or _functorch_is_active()
        or not _knows_dual_level
        or forward_ad._current_level >= 0
        or _dispatch_mode_count() > 0
        or (has_function_mode() and _pre_dispatch_mode_count() > 0)
        or _is_jit_tracing()
    )


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is at work."""
    return _functorch_is_active() or not _knows_dual_level or forward_ad._current_level >= 0


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is at work, which takes no autograd.Function."""
    levels = _transform_stack and _transform_stack()
    return any(level.key().name == "Functionalize" for level in levels or ())


def is_recording_for_export() -> bool:
    """Whether a program is being recorded that should run without torchnn."""
    return torch.compiler.is_exporting() or (not is_dynamo_compiling() and _is_jit_tracing())


def has_only_default_device_mode() -> bool:
    """Whether no `TorchFunctionMode` is on but that of `torch.set_default_device`."""
    return all(type(mode).__name__ == "DeviceContext" for mode in _function_modes())


def top_function_mode() -> TorchFunctionMode | None:
    """The innermost `TorchFunctionMode`, or None."""
    return (_function_modes() or [None])[-1]


def forward_mode_enabled() -> AbstractContextManager[None]:
    """Lets an outer forward-mode transform see the operations inside a `jvp`."""
    if _set_forward_mode is None:
        raise NotImplementedError("with this torch, a subclass of ops.Function has no forward mode")
    return _set_forward_mode(True)


# ---- Autograd.

_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", lambda _: [checkpoint])
_will_execute = _find("_C._will_engine_execute_node", lambda node: True)
_clear_saved = _find("_C._FunctionBase.maybe_clear_saved_tensors", lambda ctx: None)
set_grad_mode = _find("_C._set_grad_enabled", torch.set_grad_enabled)  # without a context manager
# Whether the running backward pass keeps its graph, so that another may read the saved tensors.
retains_graph = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
_backward_pass_id = _find("_C._current_graph_task_id", lambda: 0)
_is_forward_mode_on = _find("_C._is_fwd_grad_enabled", lambda: False)


def records_graph() -> bool:
    """Whether autograd is on. In inference mode it is not, even under `enable_grad`."""
    return is_grad_enabled() and (is_dynamo_compiling() or not is_inference_mode_enabled())


def bare_apply(function: type) -> Callable[..., object]:
    """`function.apply` without its Python prelude, which only tensors from `torch.func` need."""
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type, misc]


def release_saved_tensors(ctx: Any) -> None:
    """Lets go of a node's saved tensors during its backward pass, unless the graph is retained."""
    if not is_dynamo_compiling() and hasattr(ctx, "next_functions"):
        _clear_saved(ctx)


def has_saved_tensor_hooks() -> bool:
    return not is_dynamo_compiling() and _saved_tensor_hooks(False) is not None


def is_checkpointing() -> bool:
    """Whether what is saved now will be computed again in backward, and matched by position.

    Both passes must then take the same route, whatever hooks or modes come and go between them.
    """
    hooks = None if is_dynamo_compiling() else _saved_tensor_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def is_inside_function() -> bool:
    """Whether this may be a Function's forward pass, which turns forward mode off, or any backward
    pass. Reentrant checkpointing runs a module in both, and needs one dropout mask from the two.
    """
    return not is_dynamo_compiling() and (not _is_forward_mode_on() or _backward_pass_id() >= 0)


def wanted_grads(ctx: Any) -> tuple[bool, ...]:
    """`ctx.needs_input_grad`, less what this backward pass, such as `grad(y, x)`, will not use."""
    if is_dynamo_compiling() or not hasattr(ctx, "next_functions"):
        return ctx.needs_input_grad
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return tuple(needs and _is_awaited(next(nodes)) for needs in ctx.needs_input_grad)


def _is_awaited(node: object) -> bool:
    try:
        return _will_execute(node)
    except RuntimeError:  # torch raises for a leaf whose gradient autograd.grad was asked for
        return True


def is_view(tensor: Tensor) -> bool:
    return getattr(tensor, "_base", tensor) is not None


# ---- Tensors' hooks, and optimizers.

TENSOR_HOOKS = [
    name
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
    if _find(f"Tensor.{name}", None) is not None
]
# Where these cannot be found, there seems to be a hook.
_optimizers = vars(sys.modules[Optimizer.__module__])
GLOBAL_STEP_HOOKS = [
    _optimizers.get(f"_global_optimizer_{when}_hooks", {0: "unknown"}) for when in ("pre", "post")
]
_is_profiling = _find("_C._autograd._profiler_enabled", lambda: True)


def tensor_hooks(tensor: Tensor) -> list[dict[int, object]]:
    """The dicts that hold a tensor's hooks. Removing the last hook leaves an empty one."""
    dicts = [getattr(tensor, name) for name in TENSOR_HOOKS]
    return [each for each in dicts if each is not None] if len(dicts) == 2 else [{0: "unknown"}]


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer.__dict__
    return bool(
        own.get("_optimizer_step_pre_hooks", True)
        or own.get("_optimizer_step_post_hooks", True)
        or any(GLOBAL_STEP_HOOKS)
    )


def with_step_hooks(step: Step) -> Step:
    """Optimizer wraps a class's `step` in its hooks and a profiler's label, which takes longer than
    a small update. This does so only when there is a hook or a profiler.
    """
    wrapped = Optimizer.profile_hook_step(step)

    @wraps(step)
    def call(self: Optimizer, *args: object, **kwargs: object) -> object:
        # A subclass's own `step` is wrapped already.
        is_wanted = (has_step_hooks(self) or _is_profiling()) and type(self).step is call
        return (wrapped if is_wanted else step)(self, *args, **kwargs)

    call.hooked = True  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]


def without_step_hooks(step: Step) -> Step:
    """A class's `step` is wrapped once that class has had an instance."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[attr-defined]


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether `step` has been replaced, other than by a scheduler that only notes its calls."""
    step, own = type(optimizer).step, vars(optimizer).get("step")
    layer: object = step
    while layer is not None:  # `wraps` copies a function's module, but not its globals
        home = getattr(layer, "__globals__", {}).get("__name__", "")
        if not home.startswith(("torch.optim.", "torchnn.")):
            return True
        layer = getattr(layer, "__wrapped__", None)
    is_scheduler = hasattr(own, "_wrapped_by_lr_sched") and own.__wrapped__ is step  # type: ignore[union-attr]
    return own is not None and not is_scheduler


def note_step_for_schedulers(optimizer: Optimizer) -> None:
    """Without this, a scheduler warns that it has stepped before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


# ---- Modules.

has_global_hooks = _find("nn.modules.module._has_any_global_hook", lambda: True)
_MODULE_GLOBALS = vars(nn.modules.module)

# The method with which DataParallel makes a shallow copy of a module for each device.
REPLICATE = "_replicate_for_data_parallel"


class EquivalentForward:
    """A `forward` that is bound to one of these computes the same as that of its owner's class."""

    owner: Callable[[], nn.Module | None]


def is_customized(module: nn.Module) -> bool:
    """Whether calling `module` would compute anything but its class's `forward`."""
    state = module.__dict__
    if "forward" in state:
        bound_to = getattr(state["forward"], "__self__", None)
        if not isinstance(bound_to, EquivalentForward) or bound_to.owner() is not module:
            return True
    try:
        return bool(
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or "_compiled_call_impl" in state
            or type(module).__call__ is not nn.Module.__call__
        )
    except KeyError:
        return True


def is_compiled_function(function: object) -> bool:
    """Whether `torch.compile` has wrapped it. If the mark is renamed, the wrapper's file tells."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    return hasattr(function, "_torchdynamo_orig_callable") or "_dynamo" in file


def backward_hooks(module: nn.Module) -> dict[int, object]:
    """The module's own dict of them, which every shallow copy of the module shares."""
    return vars(module).get("_backward_hooks", {0: "unknown"})


def module_called_from(frame: FrameType) -> nn.Module | None:
    """The module whose `__call__` is running in this frame, if it is such a frame."""
    return frame.f_locals.get("self") if frame.f_globals is _MODULE_GLOBALS else None


def column_parallel_hook(layer: nn.Module) -> Callable[..., object] | None:
    """The hook that prepares a layer's input, if `ColwiseParallel`'s two are all that it has."""
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    hooks = [hook for kind in kinds for hook in getattr(layer, kind, {}).values()]
    names = [getattr(hook, "__qualname__", "").split(".")[0] for hook in hooks]
    if names != ["distribute_module"] * 2 or "forward" in vars(layer):
        return None
    is_by_column = any(place.is_shard(0) for place in getattr(layer.weight, "placements", ()))
    return hooks[0] if is_by_column else None


def weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    """A layer's parameters, without the microsecond that each takes through `__getattr__`."""
    try:
        parameters = layer._parameters
        return parameters["weight"], parameters["bias"]  # type: ignore[return-value]
    except (AttributeError, KeyError):
        return layer.weight, layer.bias  # type: ignore[return-value]


def parameter(module: nn.Module, name: str) -> Tensor | None:
    """The same for one parameter."""
    try:
        return module._parameters[name]
    except (AttributeError, KeyError):
        return getattr(module, name)


def buffer(module: nn.Module, name: str) -> Tensor | None:
    """The same for a buffer."""
    try:
        return module._buffers[name]
    except (AttributeError, KeyError):
        return getattr(module, name)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(vars(module).get("_forward_hooks", True))


def remove_forward_pre_hook(module: nn.Module, hook: Callable[..., object]) -> None:
    """Needs no handle, which would not follow the module through a copy."""
    hooks = vars(module).get("_forward_pre_hooks", {})
    for key in [key for key in hooks if hooks[key] is hook]:
        del hooks[key]


# The attributes that every module has.
MODULE_STATE = frozenset(vars(nn.Module()))


Tensors = Mapping[str, Tensor | None]


def members(module: nn.Module) -> tuple[Tensors, Tensors, Mapping[str, nn.Module | None]]:
    """The module's own parameters, buffers and children by name, with those that are None."""
    try:
        return module._parameters, module._buffers, module._modules
    except AttributeError:
        own = module.named_parameters(recurse=False), module.named_buffers(recurse=False)
        return dict(own[0]), dict(own[1]), dict(module.named_children())


# ---- Tensor subclasses.

_make_wrapper = _find("Tensor._make_wrapper_subclass", None)
_forbid_data_pointer = _find("_C._set_throw_on_mutable_data_ptr", None)
without_torch_function = _find("_C.DisableTorchFunctionSubclass", None)
without_torch_dispatch = _find("_C._DisableTorchDispatch", None)
_UntraceableError = _find("_subclasses.fake_tensor.DataDependentOutputException", RuntimeError)

can_wrap_tensors = all(
    [_make_wrapper, _forbid_data_pointer, without_torch_function, without_torch_dispatch]
)


class Operator(Protocol):
    """What `__torch_dispatch__` is given."""

    tags: list[torch.Tag]
    overloadpacket: Callable[..., object]

    def __call__(self, *args: object, **kwargs: object) -> Tensor: ...


# What a tensor that is no view answers when asked about that.
ANSWERS_OF_NO_VIEW = {"_is_view": False, "_base": None}


def break_graph(func: object) -> None:
    """While Dynamo runs `func` on fake tensors, makes it leave that call out of its graph."""
    raise _UntraceableError(func)


def name_of(func: object) -> str:
    """The name of a function that `__torch_function__` is given, or of the property behind it."""
    name = getattr(func, "__name__", "")
    return name_of(getattr(func, "__self__", None)) if name in ("__get__", "__set__") else name


def is_data_parallel(frame: FrameType) -> bool:
    """Whether it is DDP or FSDP that has called the tensor method which runs in this frame."""
    while frame.f_back and frame.f_globals.get("__name__") in ("torch.overrides", "torch._tensor"):
        frame = frame.f_back
    wrappers = "torch.nn.parallel.distributed", "torch.distributed.fsdp"
    return frame.f_globals.get("__name__", "").startswith(wrappers)


def make_wrapper(
    subclass: type[Subclass], geometry: tuple[object, ...], dtype: torch.dtype, device: torch.device
) -> Subclass:
    """A tensor without memory. `geometry` is its shape, strides and storage offset."""
    wrapper = _make_wrapper(subclass, *geometry, dtype=dtype, device=device)
    _forbid_data_pointer(wrapper)  # or C++ that goes around the dispatcher would read address 0
    return wrapper
