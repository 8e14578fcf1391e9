"""Several Functions, each taking the last one's output, as a single autograd node.

Each node costs the engine about as much as a small kernel takes. The Functions run as they always
do, but on a `ctx` of ours, and one node then saves what they all saved.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.autograd.function import FunctionCtx

from torchnn.core.function import Function
from torchnn.core.internals import release_saved_tensors, set_grad_mode, wanted_grads
from torchnn.core.kernel import Grads, add

T = TypeVar("T")

# A Function, its arguments, and which of those is the output of the Function before.
Call = tuple[type[Function], Sequence[object], int]


class Link(FunctionCtx):
    """The `ctx` of one Function in a chain."""

    function: type[Function]
    input_at: int
    output_count: int
    saved_count: int
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor | None, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Only its own Function sees such an intermediate, and that ignores its gradient."""


class Chain:
    """For plain tensors that only autograd is watching. Results have no history until `finish`."""

    def __init__(self) -> None:
        self.links: list[Link] = []
        self.args: list[object] = []
        self.outputs: list[Tensor] = []
        self.saved: list[Tensor | None] = []
        self.is_tracked = False

    def apply(self, function: type[Function], args: Sequence[object], input_at: int) -> Tensor:
        link, needs = Link(), [isinstance(arg, Tensor) and arg.requires_grad for arg in args]
        self.args += args
        if self.links:  # the input is no argument of the node, but one of its outputs
            self.args[input_at - len(args)], needs[input_at] = None, self.is_tracked
        self.is_tracked, link.needs_input_grad = True in needs, tuple(needs)
        try:
            set_grad_mode(False)
            result = function.forward(link, *args)
        finally:
            set_grad_mode(True)
        outputs = result if function.returns_intermediates else (result,)
        link.function, link.input_at, link.output_count = function, input_at, len(outputs)
        link.saved_count = len(link.saved_tensors)
        self.links.append(link)
        self.outputs += outputs
        self.saved += link.saved_tensors
        link.saved_tensors = ()
        return outputs[0]

    def finish(self) -> Tensor:
        """The last Function's output, with its history."""
        return ChainFunction.apply_directly(self, *self.args)


class ChainFunction(Function):
    returns_intermediates = True

    @staticmethod
    def forward(ctx: Any, chain: Chain, *_: object) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*chain.saved)
        ctx.links, count = chain.links, chain.links[-1].output_count
        return *chain.outputs[-count:], *chain.outputs[:-count]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        links, saved = ctx.links, [*ctx.saved_tensors]
        release_saved_tensors(ctx)
        # If the input takes a gradient, that may be all that is asked for.
        asks = ctx.needs_input_grad[1 + links[0].input_at]
        needs = [*(wanted_grads(ctx) if asks else ctx.needs_input_grad)]
        # Only a second derivative brings gradients for the outputs that callers never saw.
        count = links[-1].output_count
        upstreams = [*grads[count:], *grads[:count]] if len(grads) > 1 else None
        grad, results = None if upstreams else grads[0], [None] * len(needs)
        for original in reversed(links):
            link = Link()  # a copy, as a retained graph may be in use on other threads
            link.__dict__.update(original.__dict__)
            start = len(needs) - len(link.needs_input_grad)
            own = _pop(needs, len(link.needs_input_grad))
            own[link.input_at] |= True in needs
            if True not in own:
                break
            link.needs_input_grad, link.saved_tensors = (
                tuple(own),
                (*_pop(saved, link.saved_count),),
            )
            first, *others = _pop(upstreams, link.output_count) if upstreams else (None,)
            own_grads = link.function.backward(link, add(grad, first), *others)
            own_grads = own_grads if isinstance(own_grads, tuple) else (own_grads,)
            results[start : start + len(own)] = own_grads[: len(own)]
            if start > 1:
                grad, results[start + link.input_at] = results[start + link.input_at], None
        return tuple(results)


def _pop(items: list[T], count: int) -> list[T]:
    """Removes and returns the last `count` items."""
    last = items[len(items) - count :]
    del items[len(items) - count :]
    return last
