"""Trains one classifier two ways: with the batch split over the ranks, and with the classes split.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import argparse

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import torchnn

FEATURES, CLASSES, BATCH = 32, 1001, 255


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = torchnn.Sequential(torchnn.Dense(FEATURES, 64), torchnn.ReLU())
        self.head = torchnn.DenseCrossEntropy(64, CLASSES, reduction="sum")

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.head(self.body(x), labels)


def train(split: str, steps: int) -> None:
    torch.manual_seed(0)  # every rank draws the same model and the same data
    rank, ranks = dist.get_rank(), dist.get_world_size()
    centres, model = torch.randn(CLASSES, FEATURES), Classifier()
    if split == "batch":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        parallelize_module(
            model, init_device_mesh("cpu", (ranks,)), {"head.linear": ColwiseParallel()}
        )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    for step in range(1, steps + 1):
        labels = torch.randint(CLASSES, (BATCH,))
        x = centres[labels] + 0.5 * torch.randn(BATCH, FEATURES)
        if split == "batch":
            loss = model(x.tensor_split(ranks)[rank], labels.tensor_split(ranks)[rank]) / BATCH
            # DDP averages the ranks' gradients, where the true mean needs their sum.
            (loss * ranks).backward()
            dist.all_reduce(loss := loss.detach())
        else:
            loss = model(x, labels) / BATCH
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % max(1, steps // 4) == 0:
            print(f"split by {split}, step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    dist.init_process_group("gloo")
    train("batch", steps)
    train("class", steps)
    dist.destroy_process_group()
