from collections.abc import Sequence

from torch import Tensor

from torchnn.options import LossOptions

is_amd: bool
has_bfloat16: bool
compiler: str

def connect(tensor_type: type, parameter_type: type, parallel_for: int, /) -> None: ...
def supported_instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
def instruction_set() -> str: ...
def readable(*tensors: object) -> bool: ...
def check_labels(labels: Tensor, classes: int, ignore_index: int, /) -> int: ...
def loss_forward(
    losses: Tensor,
    statistics: Tensor | None,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    shard: tuple[int, int] | None,
    /,
) -> None: ...
def loss_backward(
    grad_logits: Tensor,
    grad: Tensor,
    statistics: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    shard: tuple[int, int] | None,
    /,
) -> None: ...
def softmax_forward(output: Tensor, input: Tensor, dim: int, /) -> None: ...
def softmax_backward(grad_input: Tensor, grad: Tensor, output: Tensor, dim: int, /) -> None: ...
def map(formula: str, output: Tensor, inputs: Sequence[Tensor], scale: float, /) -> None: ...
def multiply(out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None, /) -> None: ...
def dense_forward(
    outputs: Sequence[Tensor | None],
    input: Tensor,
    parameters: Sequence[Tensor | None],
    activations: Sequence[str],
    /,
) -> None: ...
def dense_backward(
    grads: Sequence[Tensor | None],
    grad: Tensor,
    input: Tensor,
    input_activation: str,
    parameters: Sequence[Tensor | None],
    activations: Sequence[str],
    outputs: Sequence[Tensor | None],
    /,
) -> None: ...
