"""Finds a model's output layer, and decides on each call whether to defer its logits."""

from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchnn.adopt import rules
from torchnn.adopt.logits import deferred_dense
from torchnn.core import checks, internals
from torchnn.memory import empty_in_huge_pages
from torchnn.modules import Dense

OUTPUT_LAYERS = nn.Linear, Dense

# Deferring takes a few hundred microseconds of Python, which the fused loss must win back.
FEWEST_LOGITS = 1 << 20
# It also copies the weight. With fewer rows than this share of the features, that takes as much
# memory as the logits and their log-softmax.
FEWEST_ROWS_PER_FEATURE = 1 / 2


def declared_heads(model: nn.Module) -> list[nn.Module]:
    """What `get_output_embeddings()` returns, for the model or any model inside it."""
    heads = []
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            with suppress(AttributeError, NotImplementedError, TypeError):  # ways to have none
                heads.append(module.get_output_embeddings())  # type: ignore[operator]
    return [head for head in heads if isinstance(head, nn.Module)]


def layers_of_head(head: nn.Module) -> list[nn.Module]:
    """The head itself or, in a wrapper that chooses between copies of it, those. An adapter adds
    to the logits, so they would be computed anyway.
    """
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    shapes = {(layer.in_features, layer.out_features) for layer in layers}
    return [*layers] if len(shapes) == 1 else []


def _is_worth_deferring(x: Tensor, weight: Tensor) -> bool:
    if not (checks.is_ordinary(x) and checks.is_ordinary(weight) and weight.ndim == 2):
        return False
    is_usual_device = x.is_cpu or (x.is_cuda and not torch.cuda.is_current_stream_capturing())
    if not (is_usual_device and x.numel() and weight.numel()):
        return False
    classes, features = weight.shape
    rows = x.numel() // features
    is_large = rows * classes >= FEWEST_LOGITS and rows >= FEWEST_ROWS_PER_FEATURE * features
    return is_large or rules.ALWAYS_PAYS


def output_layer(module: nn.Linear, input: Tensor) -> Tensor:
    given = input, *internals.weight_and_bias(module)
    defers = (
        not is_dynamo_compiling()
        and checks.is_tracked(*given)
        and internals.can_wrap_tensors
        and not internals.has_forward_hooks(module)
        and _is_worth_deferring(*given[:2])
    )
    if not (defers and (operands := checks.fitting_layers(*given))):
        return rules.linear(module, input)
    # The logits may be read after the weight has changed, in ways that autograd does not see: by
    # `.data`, or by FSDP freeing it. So they get copies, unless autocast has just made those.
    return deferred_dense(
        *[
            empty_in_huge_pages(operand.shape, operand).copy_(operand)
            if operand is original and operand is not None
            else operand
            for operand, original in zip(operands, given)
        ]
    )
