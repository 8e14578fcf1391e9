"""The class-sharded loss beside PyTorch's loss_parallel.

torchrun --standalone --nproc-per-node 2 benchmarks/sharded.py
"""

import statistics
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as T
from harness import clock, duration, hardware, markdown
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

import torchnn.functional as F


def compare(mesh: DeviceMesh, rows: int, classes: int) -> list[str]:
    torch.manual_seed(0)
    logits = distribute_tensor(torch.randn(rows, classes), mesh, [Shard(1)]).requires_grad_()
    labels = torch.randint(classes, (rows,))

    def step(is_ours: bool) -> list[torch.Tensor]:
        logits.grad = None
        with nullcontext() if is_ours else loss_parallel():
            loss = (F.softmax_cross_entropy if is_ours else T.cross_entropy)(logits, labels)
            loss.backward()
        return [loss.to_local(), logits.grad.to_local()]

    torch.testing.assert_close(step(True), step(False))
    steps = (lambda: step(True)), (lambda: step(False))
    rounds = [[clock(peer, 1, "cpu") for peer in steps] for _ in range(9)]
    ours, theirs = map(statistics.median, zip(*rounds))
    return [f"{rows:,} × {classes:,}", duration(ours), duration(theirs), f"{theirs / ours:.2f}x"]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    table = [compare(mesh, *shape) for shape in [(512, 32_000), (2048, 50_257)]]
    if dist.get_rank() == 0:
        print(
            hardware("cpu"),
            markdown(["", "torchnn", "loss_parallel", "speed-up"], table),
            sep="\n\n",
        )
    dist.destroy_process_group()
