"""Logits that are computed only if something other than a cross-entropy reads them.

Autograd sees an ordinary tensor, and records its views, arithmetic and changes in place as usual.
Below autograd, `__torch_dispatch__` notes what a fused loss can absorb, and gives any other
operation the real values. Above it, `__torch_function__` catches the loss.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeGuard, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import enable_reentrant_dispatch

from torchnn.adopt.fused_loss import fused_cross_entropy
from torchnn.adopt.recipe import Buffer, Geometry, Product, Step
from torchnn.core import checks, internals
from torchnn.core.transforms import replace_nested
from torchnn.ops.dense import DenseFunction

aten = torch.ops.aten
Nested = TypeVar("Nested")

_VIEWS = {
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.detach.default),
    *(aten.slice.Tensor, aten.select.int, aten.expand.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
    *(aten.t.default, aten.transpose.int, aten.permute.default),
}
# Methods that reach for a tensor's memory without the dispatcher, or whose result outlives the
# step and should not keep its graph alive. They are called on the real logits.
_NEED_VALUES = {
    *("detach", "data", "numpy", "tolist", "__array__", "__dlpack__", "__cuda_array_interface__"),
    *("data_ptr", "const_data_ptr", "storage", "untyped_storage", "is_shared", "share_memory_"),
    *("__format__", "__reduce_ex__", "__deepcopy__", "record_stream"),
}
_CHANGE_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_CHANGE_IN_PLACE |= {name for name in dir(Tensor) if name[0] != "_" == name[-1]}
_CHANGE_IN_PLACE -= {"requires_grad_"}
# After one of these, the logits' own gradient may be looked at. DDP and FSDP use them on every
# output, but only to learn whether and when backward reaches it.
_OBSERVE_GRADIENT = {"register_hook", "retain_grad", "grad_fn", "grad", "backward"}


class DeferredLogits(checks.Deferred):
    buffer = Buffer(Product(None))  # the default, for those that a compiler makes of real logits

    @cached_property
    def real_logits(self) -> Tensor:
        """What a compiled function takes. It shares the version counter, so that autograd notices
        a change between that function's forward and backward.
        """
        return _as_plain(self).detach()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.real_logits if torch.compiler.is_compiling() else _as_plain(self))

    # With these three, a compiled function takes the real logits in place of deferred ones.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["real_logits"], None

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], _: None, shape: Sequence[int], strides: Sequence[int]
    ) -> Tensor:
        values = inner["real_logits"]
        geometry = shape, strides, values.storage_offset()
        logits = internals.make_wrapper(DeferredLogits, geometry, values.dtype, values.device)
        logits.real_logits = values
        return logits

    def _stable_hash_for_caching(self) -> str:
        return repr((Geometry.of(self), self.dtype, self.device, self.requires_grad))

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name, kwargs = internals.name_of(func), kwargs or {}
        if torch.compiler.is_compiling():
            return _while_compiling(func, name, args, kwargs)
        if not all(issubclass(cls, kind) for kind in types):
            # Another subclass may have its own idea of this function, and knows nothing of ours.
            args, kwargs = _map(_as_plain, (args, kwargs))
            return func(*args, **kwargs)
        with internals.without_torch_function():
            if func is torch.nn.functional.cross_entropy and isinstance(args[0], cls):
                loss = fused_cross_entropy(args[0].buffer, *args, **kwargs)  # type: ignore[arg-type]
                if loss is not NotImplemented:
                    return loss
            elif name == "data" and func.__name__ == "__set__":
                raise _cannot_replace_memory("assigning to .data")
            elif name in _NEED_VALUES:
                args = _map(_as_plain, args)
            elif name in _OBSERVE_GRADIENT and not internals.is_data_parallel(sys._getframe(1)):
                _map(_observe_gradient, (args, kwargs))
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: internals.Operator,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls) and torch.Tag.inplace_view in func.tags:
            if func.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
                raise _cannot_replace_memory(func.overloadpacket.__name__)
            if "real_logits" in vars(first):
                func(first.real_logits, *args[1:], **kwargs)
            with internals.without_torch_dispatch():
                return func(*args, **kwargs)
        if isinstance(first, cls) and func is aten.detach.default and first.buffer is cls.buffer:
            # The compiler's stand-in for an input must keep its class when it is given a history.
            inner = {"real_logits": first.real_logits.detach()}
            return cls.__tensor_unflatten__(inner, None, first.shape, first.stride())
        if isinstance(first, cls) and first.buffer.product.operands:
            if func in _VIEWS:
                layout = func(_layout(first), *args[1:], **kwargs)
                with torch.inference_mode(first.is_inference()):  # a view is of its base's kind
                    return _wrap(first.buffer, layout, first.device)
            if (derived := _derive(func, first, *args[1:], **kwargs)) is not None:
                return derived
        args, kwargs = _map(_values, (args, kwargs))
        return func(*args, **kwargs)


def _while_compiling(
    func: Callable[..., object], name: str, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """`__torch_function__` for a compiler, which is tracing it or inspecting an input."""
    if not is_dynamo_compiling():
        if name in internals.ANSWERS_OF_NO_VIEW:  # it cannot trace a view of a subclass
            return internals.ANSWERS_OF_NO_VIEW[name]
        if name in _CHANGE_IN_PLACE:
            internals.break_graph(func)  # Inductor fails on a subclass that is changed
    with internals.without_torch_function():
        if name in _NEED_VALUES and is_dynamo_compiling():
            logits = cast(Tensor, args[0])
            args = logits.view(logits.shape), *args[1:]
        return func(*args, **kwargs)


def _map(function: Callable[[DeferredLogits], object], value: Nested) -> Nested:
    """Applies `function` to the deferred logits in nested arguments."""
    return replace_nested(value, DeferredLogits, function)


def _values(logits: DeferredLogits) -> Tensor:
    if logits.buffer is DeferredLogits.buffer:
        return aten.alias.default(logits.real_logits)
    logits.buffer.product.compute()
    return Geometry.of(logits).view(logits.buffer.values)


def _as_plain(logits: DeferredLogits) -> Tensor:
    """An ordinary tensor that autograd knows as a view of the logits."""
    logits.buffer.product.compute()
    with torch.inference_mode(False), torch.enable_grad():
        return logits.view(logits.shape)


def _observe_gradient(logits: DeferredLogits) -> None:
    logits.buffer.product.is_gradient_observed = True


def _cannot_replace_memory(how: str) -> RuntimeError:
    return RuntimeError(
        f"these logits were deferred by torchnn.convert, and {how} cannot replace their memory. "
        "Use logits.detach(), which is an ordinary tensor, or torchnn.revert the output layer."
    )


def _layout(logits: Tensor) -> Tensor:
    """A meta tensor on which PyTorch works out the strides of a view, or refuses it."""
    shape, strides, offset = geometry = Geometry.of(logits)
    extent = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
    return geometry.view(torch.empty(extent, dtype=logits.dtype, device="meta"))


def _wrap(buffer: Buffer, layout: Tensor, device: torch.device) -> DeferredLogits:
    logits = internals.make_wrapper(DeferredLogits, Geometry.of(layout), layout.dtype, device)
    logits.buffer = buffer
    return logits


def _is_bias(operand: object, logits: Tensor) -> TypeGuard[Tensor]:
    return (
        checks.is_ordinary(operand)
        and operand.shape[-1:] == logits.shape[-1:] == (operand.numel(),)
        and operand.ndim <= logits.ndim
        and operand.device == logits.device
    )


def _derive(
    func: Callable[..., Tensor], logits: DeferredLogits, *operands: object, **options: object
) -> Tensor | None:
    """The result of an elementwise operation, still deferred, if a fused loss can absorb it."""
    product, source, dtype = logits.buffer.product, Geometry.of(logits), logits.dtype
    memory_format = cast(
        torch.memory_format, options.pop("memory_format", None) or torch.preserve_format
    )
    layout = torch.empty_like(_layout(logits), memory_format=memory_format)
    if not (source.has_whole_rows(product.classes) and layout.is_contiguous()):
        return None
    if func is aten._to_copy.default and options.get("dtype") is torch.float32:
        if options.get("device", logits.device) != logits.device:
            return None
        func, dtype = partial(Tensor.to, dtype=torch.float32, copy=True), torch.float32
    elif options:
        return None
    elif func is aten.add.Tensor and _is_bias(operands[0], logits):
        dtype = torch.promote_types(dtype, operands[0].dtype)
        with enable_reentrant_dispatch():  # so that the copy passes its gradient on
            operands = (operands[0].clone(),)
    elif func in (aten.mul.Tensor, aten.div.Tensor):
        if type(operands[0]) not in (int, float):
            return None
    elif func not in (aten.tanh.default, aten.clone.default):
        return None
    if dtype is not logits.dtype and torch.float64 in (dtype, logits.dtype):
        return None  # the loss would be computed in the wrong precision
    buffer = Buffer(product, (*logits.buffer.steps, Step(source, func, operands)))
    return _wrap(buffer, torch.empty(layout.shape, dtype=dtype, device="meta"), logits.device)


class DeferredDenseFunction(DenseFunction):
    """Dense without its product. A gradient arrives only if the logits have been read."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight)
        layout = torch.empty(*x.shape[:-1], len(weight), dtype=x.dtype, device="meta")
        return _wrap(Buffer(Product((x, weight, bias))), layout, x.device)


def deferred_dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, for checked tensors that nobody else can change."""
    logits = DeferredDenseFunction.apply_directly(x, weight, bias)
    with internals.without_torch_function():
        logits.buffer.product.node = logits.grad_fn
    return logits
