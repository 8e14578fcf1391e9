"""The softmax losses when each rank of a process group holds some of the classes.

Each rank runs its own kernel on its own classes. The ranks then exchange the kernel's four numbers
a position, and merge them as the kernel merges the parts of a long row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor

from torchnn.core import targets
from torchnn.core.internals import is_transformed
from torchnn.core.kernel import holds_values
from torchnn.core.options import LossOptions

SAMPLES = 4  # of the head's input, by which ranks see that they have the same one


@dataclass
class ClassShard:
    """This rank's part in one call."""

    group: "dist.ProcessGroup"
    device: torch.device
    first_class: int
    total_classes: int
    widest: int  # the most classes that any rank has
    has_agreed: bool = False

    @property
    def place(self) -> tuple[int, int]:
        """The shard, as the kernels take it."""
        return self.first_class, self.total_classes

    def check(self, *tensors: Tensor | None) -> None:
        """Only the kernels know about shards, so a pass that needs the formula cannot be made."""
        are_plain = all(tensor is None or holds_values(tensor) for tensor in tensors)
        if torch.is_grad_enabled() or is_transformed() or not are_plain:
            raise NotImplementedError(
                "a loss sharded by class has only first derivatives, of plain tensors. Gather its "
                "input with full_tensor() for create_graph=True or torch.func."
            )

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

    def begin(
        self,
        target: Tensor,
        options: LossOptions,
        flags: Sequence[bool] = (),
        x: Tensor | None = None,
    ) -> None:
        """Agrees on the target, on `flags` and on a head's input `x`, unless that has been done."""
        if self.has_agreed:
            return
        facts = [len(target), *flags]
        if target.dtype is torch.int64 and (x is None or target.dim() == 1):
            labels = target.cpu().contiguous()
            targets.check_labels(labels, self.total_classes, options.ignore_index)
            facts.append(crc32(labels.numpy().data))
        self.agree(facts, () if x is None else x[-1, :SAMPLES].tolist())

    def merge(
        self,
        statistics: Tensor,
        positions: torch.Size,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
    ) -> Tensor:
        """Turns this rank's statistics into those of all the classes, and returns the loss."""
        mine = statistics[:-1].view(4, *positions)
        peaks, sums, weights, shortfalls = self.gather(mine).unbind(1)

        peak = peaks.amax(0)
        total, total_weight = (sums * (peaks - peak).exp()).sum(0), weights.sum(0)
        shortfall = (shortfalls + torch.where(weights == 0, 0, weights * (peak - peaks))).sum(0)
        losses = shortfall + total_weight * total.log()
        if options.z_loss:
            losses += options.z_loss * (peak + total.log()).square()
        if not target.is_floating_point():
            losses.masked_fill_(target == options.ignore_index, 0)

        torch.stack((peak, total, total_weight, shortfall), out=mine)
        if options.reduction == "mean":
            statistics[-1] = targets.mean_divisor(target, weight, options, losses.dtype)
        return targets.reduce(losses, options.reduction, statistics[-1])

    def best_class(self, logits: Tensor, choose: Callable[[Tensor, int], Tensor]) -> Tensor:
        """`choose(logits, 1)`, an argmax or argmin, over the classes of every rank."""
        mine = choose(logits, 1).unsqueeze(1)
        winners = choose(self.gather(logits.gather(1, mine)[:, 0]), 0)
        return self.gather(mine[:, 0] + self.first_class).gather(0, winners.unsqueeze(0))[0]
