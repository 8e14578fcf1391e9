"""The softmax losses on DTensors: to local tensors and a ClassShard, and back.

One mesh dimension may split the classes. Along any other, the arguments are gathered.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from torchnn.core.checks import is_tracked
from torchnn.core.kernel import PLAIN_TENSORS, triton_works
from torchnn.heads.class_shard import ClassShard
from torchnn.heads.driver import Outcome

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)
Result = TypeVar("Result")


class _Layout:
    """How the classes, on dimension `dim` of `scores` (logits or a weight), lie on its mesh."""

    def __init__(
        self,
        scores: Tensor,
        dim: int,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        bias: Tensor | None = None,
    ) -> None:
        self.mesh = next(
            t.device_mesh for t in (scores, input, target, weight, bias) if isinstance(t, DTensor)
        )
        self.shard, self.axis = None, 0
        axes = [
            i for i, place in enumerate(getattr(scores, "placements", ())) if place == Shard(dim)
        ]
        has_kernel = scores.is_cpu or (scores.is_cuda and triton_works())
        # The kernels give no gradient to the target or the class weights.
        if len(axes) != 1 or not has_kernel or is_tracked(target, weight):
            return
        classes, ranks = scores.shape[dim], self.mesh.size(axes[0])
        widest = -(-classes // ranks)  # DTensor shards as torch.chunk does
        # A rank with nothing to compute has no kernel to run.
        if scores.numel() and input.numel() and (ranks - 1) * widest < classes:
            self.axis = axes[0]
            first = self.mesh.get_local_rank(self.axis) * widest
            group = self.mesh.get_group(self.axis)
            self.shard = ClassShard(group, scores.device, first, classes, widest)

    def replicated(self, tensor: Tensor) -> DTensor:
        return DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)

    def local(self, tensor: MaybeTensor, class_dim: int | None = None) -> MaybeTensor:
        """The whole of a tensor, or this rank's classes of one that has them."""
        is_split = class_dim is not None and self.shard is not None
        if not isinstance(tensor, Tensor):
            return tensor
        if not (is_split or isinstance(tensor, DTensor)):
            return _plain(tensor)
        spread = tensor if isinstance(tensor, DTensor) else self.replicated(tensor)
        places: list[Placement] = [Replicate()] * spread.device_mesh.ndim
        if is_split and class_dim is not None:
            places[self.axis] = Shard(class_dim)
        return _plain(spread.redistribute(placements=places).to_local())

    def run(self, local_op: Callable[..., Result], width: int, *arguments: Tensor | None) -> Result:
        """`width` is the number of classes that this rank really has."""
        try:
            if self.shard is not None:
                due = min(self.shard.widest, self.shard.total_classes - self.shard.first_class)
                if width != due:
                    raise ValueError(
                        f"this rank has {width} classes, but a DTensor of "
                        f"{self.shard.total_classes} gives it {due}, as torch.chunk would"
                    )
            return local_op(*arguments, shard=self.shard)
        except Exception:
            if self.shard is not None and not self.shard.has_agreed:
                self.shard.agree()
            raise


def _plain(tensor: Tensor) -> Tensor:
    """A collective's result comes in a wrapper, which any op waits for and takes off."""
    return tensor.resolve_neg() if type(tensor) in PLAIN_TENSORS else tensor.clone()


@torch.compiler.disable
def softmax_cross_entropy(
    local_op: Callable[..., Tensor], input: Tensor, target: Tensor, weight: Tensor | None
) -> Tensor:
    class_dim = min(1, input.dim() - 1)
    layout = _Layout(input, class_dim, input, target, weight)
    target_dim = class_dim if getattr(target, "shape", None) == input.shape else None
    arguments = (
        layout.local(input, class_dim),
        layout.local(target, target_dim),
        layout.local(weight),
    )
    loss = layout.run(local_op, arguments[0].shape[class_dim], *arguments)
    return layout.replicated(loss) if isinstance(input, DTensor) else loss


@torch.compiler.disable
def dense_cross_entropy(
    local_op: Callable[..., Outcome],
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
) -> Outcome:
    layout = _Layout(linear_weight, 0, input, target, weight, linear_bias)
    scores = (*input.shape[:-1], linear_weight.shape[0])
    arguments = (
        layout.local(input),
        layout.local(linear_weight, 0),
        layout.local(linear_bias, 0),
        layout.local(target, input.dim() - 1 if getattr(target, "shape", None) == scores else None),
        layout.local(weight),
    )
    result = layout.run(local_op, len(arguments[1]), *arguments)
    if not isinstance(input, DTensor):
        return result
    return (
        (layout.replicated(result[0]), layout.replicated(result[1]))
        if isinstance(result, tuple)
        else layout.replicated(result)
    )
