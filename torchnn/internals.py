"""Every use of PyTorch's private API.

Each name is looked up once. Where a torch version lacks it, the answer is the cautious one, which
sends the call down a slower path that is right in any case.
"""

from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

missing: list[str] = []


def _find(path: str, fallback: Any) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        missing.append(path)
        return fallback


_functorch_is_active = _find("_C._are_functorch_transforms_active", lambda: True)
_dispatch_mode_count = _find("_C._len_torch_dispatch_stack", lambda: 1)
_has_function_mode = _find("_C._is_torch_function_mode_enabled", lambda: True)
_knows_dual_level = _find("autograd.forward_ad._current_level", None) is not None
_pre_dispatch_mode_count = _find("_ops._len_torch_dispatch_stack_pre_dispatch", lambda: 1)
_transform_stack = _find("_C._functorch.get_interpreter_stack", lambda: None)
_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
_will_execute = _find("_C._will_engine_execute_node", lambda node: True)
_is_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
_clear_saved = _find("_C._FunctionBase.maybe_clear_saved_tensors", lambda ctx: None)
has_global_hooks = _find("nn.modules.module._has_any_global_hook", lambda: True)

# Tells a compiler that a relation between sizes holds, and has it check that at run time.
assume = _find("_check", lambda condition: None)

softmax_backward = _find("_softmax_backward_data", None)

# `with forward_mode(True):` lets an outer forward-mode transform see the operations inside.
forward_mode = _find("autograd.forward_ad._set_fwd_grad_enabled", nullcontext)

# The tensors with which torch.compile traces. They stand for plain ones.
TRACING_TENSORS = (
    _find("_subclasses.fake_tensor.FakeTensor", torch.Tensor),
    _find("_subclasses.functional_tensor.FunctionalTensor", torch.Tensor),
)


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is at work."""
    return _functorch_is_active() or not _knows_dual_level or forward_ad._current_level >= 0


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is at work, which takes no autograd.Function."""
    return any(level.key().name == "Functionalize" for level in _transform_stack() or ())


def is_intercepted() -> bool:
    """Whether a transform, a tracer or another mode expects to see each operation."""
    return (
        is_dynamo_compiling()
        or is_transformed()
        or _dispatch_mode_count() > 0
        or (_has_function_mode() and _pre_dispatch_mode_count() > 0)
        or _is_jit_tracing()
    )


def bare_apply(function: type) -> Callable[..., Any]:
    """`function.apply` without its Python prelude, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type, misc]


def release_saved_tensors(ctx: Any) -> None:
    """Lets go of a node's saved tensors during its backward pass, unless the graph is retained."""
    if not is_dynamo_compiling() and isinstance(ctx, torch.autograd.function.FunctionCtx):
        _clear_saved(ctx)


def has_saved_tensor_hooks() -> bool:
    return not is_dynamo_compiling() and _saved_tensor_hooks(False) is not None


def wanted_grads(ctx: Any) -> tuple[bool, ...]:
    """`ctx.needs_input_grad`, less what this backward pass, such as `grad(y, x)`, will not use."""
    if is_intercepted() or not hasattr(ctx, "next_functions"):
        return ctx.needs_input_grad
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return tuple(needs and _is_awaited(next(nodes)) for needs in ctx.needs_input_grad)


def _is_awaited(node: Any) -> bool:
    try:
        return _will_execute(node)
    except RuntimeError:  # which is how it speaks of a leaf that autograd.grad was asked for
        return True


def is_view(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "_base", tensor) is not None


def is_customized(module: torch.nn.Module) -> bool:
    """Whether calling `module` would do anything but run its class's `forward`."""
    state = module.__dict__
    try:
        return bool(
            state["_forward_hooks"]
            or state["_forward_pre_hooks"]
            or state["_backward_hooks"]
            or state["_backward_pre_hooks"]
            or "_compiled_call_impl" in state
            or "forward" in state
            or type(module).__call__ is not torch.nn.Module.__call__
        )
    except KeyError:
        return True


def column_parallel_hook(layer: Any) -> Any:
    """The hook that prepares a layer's input, if `ColwiseParallel`'s two are all that it has."""
    if not any(place.is_shard(0) for place in getattr(layer.weight, "placements", ())):
        return None
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    hooks = [hook for kind in kinds for hook in getattr(layer, kind, {}).values()]
    names = [getattr(hook, "__qualname__", "").split(".")[0] for hook in hooks]
    return hooks[0] if names == ["distribute_module"] * 2 and "forward" not in vars(layer) else None


def weight_and_bias(layer: torch.nn.Module) -> tuple[Any, Any]:
    """A layer's parameters, without the microsecond that each takes through `__getattr__`."""
    try:
        parameters = layer._parameters
        return parameters["weight"], parameters["bias"]
    except (AttributeError, KeyError):
        return layer.weight, layer.bias


def buffer(module: torch.nn.Module, name: str) -> Any:
    """The same for a buffer."""
    try:
        return module._buffers[name]
    except (AttributeError, KeyError):
        return getattr(module, name)
