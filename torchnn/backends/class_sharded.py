"""The softmax losses when each rank of a process group holds some of the classes.

Each rank runs its own kernel on its own classes. The ranks then exchange the kernel's four numbers
a position, and merge them as the kernel merges the parts of a long row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor

from torchnn.backends import check_labels, choose_by_device
from torchnn.backends.eager import Eager
from torchnn.backends.loss_formula import mean_divisor, reduce
from torchnn.backends.reference import Head, HeadResult
from torchnn.dtypes import COMPUTE_DTYPE
from torchnn.internals import is_transformed
from torchnn.options import LossOptions

SAMPLES = 4  # of the head's input, by which ranks see that they have the same one


@dataclass
class ClassShard:
    """This rank's part in one call."""

    group: Any
    device: torch.device
    first_class: int
    total_classes: int
    widest: int  # the most classes that any rank has
    has_agreed: bool = False

    def choose(self, *tensors: Tensor | None) -> "ClassSharded":
        local = choose_by_device(*tensors)
        if torch.is_grad_enabled() or is_transformed() or not isinstance(local, Eager):
            raise NotImplementedError(
                "a loss sharded by class has only first derivatives, of plain tensors. Gather its "
                "input with full_tensor() for create_graph=True or torch.func."
            )
        return ClassSharded(local, self)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked."""
        stacked = tensor.new_empty(dist.get_world_size(self.group), *tensor.shape)
        dist.all_gather(list(stacked), tensor.contiguous(), self.group)
        return stacked

    def agree(self, facts: Sequence[int] = (), samples: Sequence[float] = ()) -> None:
        """The first exchange of a call, so that no rank is left waiting in a later one.

        All must have the same `facts` and nearly the same `samples`. A rank that failed has none.
        """
        self.has_agreed = True
        digest = hash((*facts, self.total_classes)) % 2**52 if facts else -1
        report = [digest, *samples, *[0.0] * (SAMPLES - len(samples))]
        reports = self.gather(torch.tensor(report, dtype=torch.float64, device=self.device)).cpu()
        if not facts:
            return
        digests, seen = reports[:, 0].tolist(), reports[:, 1:].nan_to_num()
        if -1 in digests:
            rank = digests.index(-1)
            raise RuntimeError(f"the loss was given bad arguments on rank {rank} of its group")
        if len(set(digests)) > 1 or (seen - seen[0]).abs().max() > 0.05 * seen.abs().max():
            raise ValueError(
                "input, target, the number of classes and what requires grad must be the same on "
                "every rank that shares the classes"
            )


class ClassSharded(Eager):
    sums_grad_input = True

    def __init__(self, local: Any, shard: ClassShard) -> None:
        self.local, self.shard = local, shard
        self.place = shard.first_class, shard.total_classes
        for name in "chunk_bytes", "multiply", "add_rows", "logits_dtype":
            setattr(self, name, getattr(local, name))

    def _begin(
        self,
        target: Tensor,
        has_labels: bool,
        options: LossOptions,
        *flags: bool,
        samples: Any = (),
    ) -> None:
        if self.shard.has_agreed:
            return
        facts = [len(target), *flags]
        if has_labels:
            labels = target.cpu().contiguous()
            check_labels(labels, self.shard.total_classes, options.ignore_index)
            facts.append(crc32(labels.numpy().data))
        self.shard.agree(facts, samples)

    def loss(
        self,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        keep: bool,
    ) -> tuple[Tensor, Tensor | None]:
        has_labels = target.dim() < logits.dim()
        self._begin(target, has_labels, options)
        unreduced = options.with_reduction("none")
        losses, statistics = self.local.loss(logits, target, weight, unreduced, True, self.place)
        mine = statistics[:-1].view(4, *losses.shape)
        peaks, sums, masses, costs = self.shard.gather(mine).unbind(1)

        peak = peaks.amax(0)
        total, mass = (sums * (peaks - peak).exp()).sum(0), masses.sum(0)
        cost = (costs + torch.where(masses == 0, 0, masses * (peak - peaks))).sum(0)
        losses = cost + mass * total.log()
        if options.z_loss:
            losses += options.z_loss * (peak + total.log()).square()
        if has_labels:
            losses.masked_fill_(target == options.ignore_index, 0)

        torch.stack((peak, total, mass, cost), out=mine)
        if options.reduction == "mean":
            statistics[-1] = mean_divisor(target, weight, options, losses.dtype)
        return reduce(losses, options.reduction, statistics[-1]), statistics

    def loss_backward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.local.loss_backward(*args, **kwargs, shard=self.place)

    # ---- The chunked head. Every rank must cut the same chunks.

    def chunk_rows(self, head: Head, rows: int, classes: int, itemsize: int, _: bool) -> int:
        # Neither this shard's size nor whether it is frozen may count.
        wide = COMPUTE_DTYPE[head.input.dtype].itemsize
        return super().chunk_rows(head, rows, self.shard.widest, wide, False)

    def predict(self, logits: Tensor, options: LossOptions) -> Tensor:
        mine = self.local.predict(logits, options).unsqueeze(1)
        winners = self.local.predict(self.shard.gather(logits.gather(1, mine)[:, 0]).t(), options)
        classes = self.shard.gather(mine[:, 0] + self.shard.first_class)
        return classes.gather(0, winners.unsqueeze(0))[0]

    def head(
        self,
        head: Head,
        options: LossOptions,
        predicts: bool,
        needs: Sequence[bool],
        grad: Tensor | None,
    ) -> HeadResult:
        samples = head.input[-1, :SAMPLES].tolist()
        self._begin(
            head.target, head.target.dim() == 1, options, predicts, needs[0], samples=samples
        )
        result = super().head(head, options, predicts, needs, grad)
        if needs[0]:
            dist.all_reduce(result.grads[0], group=self.shard.group)
        return result
