"""The rule for modules from other libraries, which probes recognise by what they compute."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchnn.adopt import rules
from torchnn.adopt.layer_probe import (
    ActivationForm,
    Call,
    DenseForm,
    LayerForm,
    NormForm,
    recognise_layer,
)
from torchnn.adopt.mlp_probe import DENSE, DROPOUT, IDENTITY, MLPForm, Role, recognise_mlp
from torchnn.adopt.probe import LARGEST_PROBED_SIZE, describe, is_foreign
from torchnn.core import checks
from torchnn.core.activation import ACTIVATIONS
from torchnn.core.autocast import autocast_dtype, cast
from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.extension import _C
from torchnn.core.internals import Tensors, is_customized, members, weight_and_bias
from torchnn.ops.dense import (
    AutocastDenseFunction,
    DenseFunction,
    foldable,
    may_pass_cast,
    wide_dense_backward,
)
from torchnn.ops.feed_forward import AutocastFeedForwardFunction, FeedForwardFunction
from torchnn.ops.norm import NORMS, remembered
from torchnn.ops.transposed_dense import TransposedDenseFunction, wide_transposed_dense_backward
from torchnn.sequential import FUSIBLE

# An MLP's node saves memory more than time, so for a small input its layers are called one by one.
FEWEST_FOR_MLP = 1 << 15
# Where PyTorch's products are as fast as ours, the node only breaks even in time, from this size.
FEWEST_FOR_MEMORY_ALONE = 1 << 18
# A smaller product cannot win back the time that it takes to recognise a call.
FEWEST_MULTIPLY_ADDS = 1 << 19
# Enough samples to tell the forms of GELU apart, for a module whose parameters fix no width.
PROBED_WIDTH = 64


class Layer(NamedTuple):
    """A Dense layer's parameters, as a Linear would hold them."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    uncast: Tensor | None = None  # the weight, which may have been cast for autocast already


# ---- Recognition.


@lru_cache(1024)
def _probed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *[min(size, LARGEST_PROBED_SIZE) for size in shape[:-1]], shape[-1]


def _layer_form(
    module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype, autocast: torch.dtype | None
) -> tuple[LayerForm, torch.dtype] | None:
    parameters, buffers, _ = members(module)
    specs = [(name, p if p is None else (p.shape, p.dtype)) for name, p in parameters.items()]
    call = Call(_probed_shape(shape), dtype, autocast, tuple(specs), tuple(buffers))
    return recognise_layer(describe(module), call)


def _usual_layer_form(module: nn.Module) -> LayerForm | None:
    """What the module computes for a batch of sequences, of whatever width it takes."""
    parameters = [p for p in members(module)[0].values() if p is not None]
    if len(parameters) > 2 or any(nn.parameter.is_lazy(p) or p.ndim > 2 for p in parameters):
        return None
    if not all(p.dtype in COMPUTE_DTYPE for p in parameters):
        return None
    shapes: list[object] = [p.shape for p in parameters]
    shapes = shapes or [getattr(module, "normalized_shape", ())]
    sizes = [size for shape in shapes if isinstance(shape, tuple) for size in shape]
    widths = dict.fromkeys(sizes) or [PROBED_WIDTH]
    dtype = parameters[0].dtype if parameters else torch.float32
    for width in widths:
        if found := _layer_form(module, (2, 2, width), dtype, None):
            return found[0]
    return None


def _role(child: nn.Module | None) -> Role | None:
    if child is None:
        return None
    if type(child) is nn.Identity:
        return IDENTITY
    kind, forward, fuses_as = FUSIBLE.get(type(child), ("", None, ""))
    if not kind:
        form = _usual_layer_form(child) if _is_foreign_layer(child) else None
        if isinstance(form, ActivationForm):
            return "activation", form.name
        return DENSE if isinstance(form, DenseForm) else None
    if type(child).forward is not forward:
        return None
    if kind == "activation" and not getattr(child, "inplace", False):
        name = fuses_as if isinstance(fuses_as, str) else fuses_as(child)
        return (kind, name) if name else None
    if kind == "dropout" and not child.inplace:  # in place, its result need not be used
        return DROPOUT if child.training and child.p != 0 else IDENTITY
    return DENSE if kind == "dense" else None


def _is_foreign_layer(module: nn.Module) -> bool:
    return not members(module)[2] and is_foreign(module)


def may_be_mlp(module: nn.Module) -> bool:
    return is_foreign(module) and [*map(_role, module.children())].count(DENSE) >= 2


def _mlp_form(module: nn.Module) -> MLPForm | None:
    parameters, buffers, children = members(module)
    roles = [(name, _role(child)) for name, child in children.items()]
    return recognise_mlp(describe(module), tuple(roles), (*parameters, *buffers))


def _child(module: nn.Module, name: str) -> nn.Module:
    return members(module)[2][name]  # type: ignore[return-value]


def has_customized_child(module: nn.Module, form: MLPForm) -> bool:
    return any(is_customized(_child(module, name)) for name in form.children)


def form_of(module: nn.Module) -> LayerForm | MLPForm | None:
    """What a foreign module computes as it is now, if we have an op for that."""
    if _is_foreign_layer(module):
        return _usual_layer_form(module)
    return _mlp_form(module) if may_be_mlp(module) else None


def fewest_elements(form: LayerForm | MLPForm) -> int:
    """The size of input from which ours is faster. A formula in several ops always loses."""
    if isinstance(form, ActivationForm) and form.is_one_op:
        return rules.FEWEST[nn.SiLU if form.name == "silu" else nn.GELU]
    if isinstance(form, NormForm) and form.is_one_op:
        return rules.FEWEST[nn.LayerNorm]
    return FEWEST_FOR_MLP if isinstance(form, MLPForm) else 0


# ---- The rule.


def block(module: nn.Module, input: Tensor) -> Tensor:
    # A compiler cannot trace a probe, and fuses these formulas by itself.
    if is_dynamo_compiling() or not (rules.pays(input) and input.ndim):
        return NotImplemented
    parameters, _, children = members(module)
    if not _C.are_readable(input, *parameters.values()):
        return NotImplemented
    if children:
        return _mlp(module, input)
    for each in parameters.values():  # asked first, as recognising the call takes longer
        if each is not None and each.ndim == 2 and not _product_pays(input, each):
            return NotImplemented
    found = _layer_form(module, input.shape, input.dtype, autocast_dtype(input))
    if found is None or not input.is_contiguous():
        return NotImplemented
    form, dtype = found
    if isinstance(form, DenseForm):
        if dtype is not (autocast_dtype(input) or input.dtype):
            return NotImplemented  # such as a router, which wants its product in float32
        y = _dense(module, form, input)
    else:
        # A formula in several ops may save only what it computes from x, and so let x be changed.
        is_tracked = checks.is_tracked(input, *parameters.values())
        # So may a norm of half precision, which it widens first.
        saves_x = form.is_one_op and not (isinstance(form, NormForm) and input.itemsize == 2)
        wide = torch.promote_types(input.dtype, dtype)  # a wider result is not rounded on the way
        x = input.to(wide, copy=is_tracked and not saves_x)
        if isinstance(form, NormForm):
            y = _norm(parameters, form, x, is_tracked)
        else:
            y = ACTIVATIONS[form.name].apply_directly(x)  # type: ignore[union-attr]
    return y if y is NotImplemented or y.dtype is dtype else y.to(dtype)


def _product_pays(x: Tensor, weight: Tensor) -> bool:
    is_large = x.numel() // x.shape[-1] * weight.numel() >= FEWEST_MULTIPLY_ADDS
    return (is_large or rules.ALWAYS_PAYS) and rules.products_pay(x, [weight])


def _weight_and_bias(layer: nn.Module, form: DenseForm, x: Tensor) -> Layer:
    parameters = members(layer)[0]
    weight, bias = parameters[form.weight], parameters[form.bias] if form.bias else None
    if form.is_transposed and checks.is_ordinary(weight):
        # Autocast keeps the cast of a parameter, but not that of a view.
        dtype, uncast = autocast_dtype(x), weight.t()
        return Layer(cast(weight, dtype).t() if dtype else uncast, bias, uncast)
    return Layer(weight, bias, weight)


def _dense(module: nn.Module, form: DenseForm, x: Tensor) -> Tensor:
    *layer, uncast = _weight_and_bias(module, form, x)
    operands = (x, *layer) if checks.are_layers(x, *layer) else checks.fitting_layers(x, *layer)
    if not operands:
        return NotImplemented
    input, weight, bias = operands
    if may_pass_cast(uncast, weight):
        compute = wide_transposed_dense_backward if form.is_transposed else wide_dense_backward
        return AutocastDenseFunction.apply_directly(input, uncast, bias, (weight,), compute)
    function = TransposedDenseFunction if form.is_transposed else DenseFunction
    return function.apply_directly(*operands)


def _norm(parameters: Tensors, form: NormForm, x: Tensor, is_tracked: bool) -> Tensor:
    weight, bias = parameters.get(form.weight), parameters.get(form.bias)  # type: ignore[arg-type]
    if form.adds_one or not _C.are_features(x, x.shape[-1:], weight, bias):
        wide = COMPUTE_DTYPE[x.dtype]
        if any(each is not None and each.itemsize > wide.itemsize for each in (weight, bias)):
            return NotImplemented  # float64 parameters promote the result
        weight, bias = (each if each is None else each.to(wide) for each in (weight, bias))
        weight = weight + 1 if weight is not None and form.adds_one else weight
    function = NORMS[form.kind]
    if not is_tracked:  # for one token of `generate`, a Function takes as long as the kernel
        return function.forward_kernel.direct(x, weight, bias, form.eps, "none")[0]
    return function.apply_directly(x, weight, bias, None, remembered(form.kind, form.eps))


def _mlp(module: nn.Module, x: Tensor) -> Tensor:
    form = _mlp_form(module)
    if form is None or has_customized_child(module, form):
        return NotImplemented
    layers = [_layer_of(_child(module, name), x) for name in form.layers]
    last, *firsts = [layer[:2] for layer in layers]
    if not all(rules.pays(weight) for weight, _ in (last, *firsts)):
        return NotImplemented
    if not (rules.products_pay(x, last) or rules.is_large_enough(x, FEWEST_FOR_MEMORY_ALONE)):
        return NotImplemented
    if form.halves:
        # Joining the halves' gradients copies a whole weight, which few rows would not win back.
        if not rules.is_large_enough(x, x.shape[-1] ** 2):
            return NotImplemented
        if not (whole := checks.fitting_layers(x, *firsts[0])) or len(whole[1]) % 2:
            return NotImplemented
        weights, biases = [(None, None) if each is None else each.chunk(2) for each in whole[1:]]
        x, firsts = whole[0], [(weights[half], biases[half]) for half in form.halves]
    parameters: list[Tensor | None] = []
    for first in firsts:
        if not (operands := checks.fitting_layers(x, *first, *last)):
            return NotImplemented
        x, last = operands[0], (operands[3], operands[4])
        parameters += operands[1:3]
    parameters[:0], x = last, foldable(x)
    uncast = [layer.uncast for layer in layers]
    if not form.halves and all(map(may_pass_cast, uncast, parameters[::2])):
        casts, parameters[::2] = tuple(parameters), uncast
        y = AutocastFeedForwardFunction.apply_directly(form.activation, x, *parameters, casts)
    else:
        y = FeedForwardFunction.apply_directly(form.activation, x, *parameters)
    return _child(module, form.dropout)(y) if form.dropout else y


def _layer_of(child: nn.Module, x: Tensor) -> Layer:
    """A Dense child's weight and bias, or an empty Layer if it would not compute as Dense does."""
    if type(child) in FUSIBLE:
        weight, bias = weight_and_bias(child)
        return Layer(weight, bias, weight)
    form = _usual_layer_form(child)
    assert isinstance(form, DenseForm)  # that is its role
    shape = *x.shape[:-1], getattr(child, form.weight).shape[not form.is_transposed]
    autocast = autocast_dtype(x)
    is_same = _layer_form(child, shape, x.dtype, autocast) == (form, autocast or x.dtype)
    return _weight_and_bias(child, form, x) if is_same else Layer()
