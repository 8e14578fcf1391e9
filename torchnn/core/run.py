"""How an op's public function applies its Function to arguments of any kind."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchnn.core.function import Function
from torchnn.core.internals import is_view


def run(function: type[Function], *args: object) -> Any:
    """`function.apply(*args)`, in a form that torch.compile takes without a graph break."""
    if is_dynamo_compiling():
        # Dynamo carries out imports as it traces. This one is too slow to make before it is needed.
        import torchnn.core.compiled  # noqa: F401

        return function.apply(*args)
    result = function.apply(*args)
    # A subclass hands back aliases, and autograd forbids changing those of a Function in place.
    return result if type(result) in (Tensor, tuple) or not is_view(result) else result.clone()
