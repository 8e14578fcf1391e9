"""Trains a classifier with hidden layers of 256 and 128 on images, in torchnn and in torch.nn.

Name a folder with Fashion-MNIST's four IDX files (Debian's dataset-fashion-mnist puts them in
/usr/share/datasets/fashion-mnist). Without one, scikit-learn's small digits serve.
"""

import argparse
import gzip
import statistics
import time
from copy import deepcopy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import ConfusionMatrixDisplay
from sklearn.neural_network import MLPClassifier
from torch import Tensor, nn
from tqdm import trange

import torchnn
from torchnn.functional import accuracy

Data = tuple[Tensor, Tensor]
BATCH, LEARNING_RATE = 128, 1e-3
GARMENTS = "T-shirt, trousers, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle boot"


def read_idx(folder: Path, name: str) -> Tensor:
    path = next(folder.glob(f"{name}*ubyte*"), None)
    if path is None:
        raise SystemExit(f"{folder} has no IDX file whose name starts with {name}")
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape))


def load(folder: Path | None) -> list[Data]:
    """Training and test data."""
    if folder is None:
        pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
        return list(zip((pixels.float() / 16).split(1400), labels.split(1400)))
    return [
        (
            read_idx(folder, f"{part}-images").flatten(1) / 255,
            read_idx(folder, f"{part}-labels").long(),
        )
        for part in ("train", "t10k")
    ]


class Learner:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.criterion = model, nn.CrossEntropyLoss()
        self.optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)

    def step(self, x: Tensor, labels: Tensor) -> None:
        self.optimizer.zero_grad()
        self.criterion(self.model(x), labels).backward()
        self.optimizer.step()

    def epoch(self, x: Tensor, labels: Tensor, order: Tensor) -> None:
        for rows, batch_labels in zip(order.split(BATCH), labels[order].split(BATCH)):
            self.step(x.index_select(0, rows), batch_labels)

    @torch.no_grad()
    def scores(self, x: Tensor) -> Tensor:
        return self.model(x)


class TorchnnLearner(Learner):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.step = torchnn.TrainStep(model, self.criterion, self.optimizer)


class SklearnLearner:
    def __init__(self) -> None:
        self.model = MLPClassifier(
            (256, 128), batch_size=BATCH, learning_rate_init=LEARNING_RATE, alpha=0, random_state=0
        )

    def epoch(self, x: Tensor, labels: Tensor, order: Tensor) -> None:
        self.model.partial_fit(x.numpy(), labels.numpy(), classes=range(10))  # shuffles by itself

    def scores(self, x: Tensor) -> Tensor:
        return torch.tensor(self.model.predict_proba(x.numpy()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--sklearn", action="store_true", help="also time its MLPClassifier")
    parser.add_argument("--picture", default="classifier.png")
    args = parser.parse_args()

    # Adam's averages for idle units decay into denormals, which would slow PyTorch's down.
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    (x, labels), (test_x, test_labels) = load(args.folder)
    stock = nn.Sequential(
        nn.Linear(x.shape[1], 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    learners = {"torchnn": TorchnnLearner(deepcopy(stock)), "torch.nn": Learner(stock)}
    if args.sklearn:
        learners["scikit-learn"] = SklearnLearner()

    seconds: dict[str, list[float]] = {name: [] for name in learners}
    for _ in trange(args.epochs, desc="training", unit="epoch"):
        order = torch.randperm(len(x))
        for name, learner in learners.items():
            start = time.perf_counter()
            learner.epoch(x, labels, order)
            seconds[name].append(time.perf_counter() - start)

    for name, learner in learners.items():
        score, epoch = (
            accuracy(learner.scores(test_x), test_labels),
            statistics.median(seconds[name]),
        )
        print(f"{name:>12}: test accuracy {score:.3f}, {epoch:.3f} s an epoch")
    predicted = learners["torchnn"].scores(test_x).argmax(1)
    ConfusionMatrixDisplay.from_predictions(
        test_labels,
        predicted,
        labels=range(10),
        display_labels=GARMENTS.split(", ") if args.folder else None,
        xticks_rotation="vertical" if args.folder else "horizontal",
        cmap="Blues",
        colorbar=False,
    )
    plt.title("torchnn on the test images")
    plt.savefig(args.picture, bbox_inches="tight")
    print(f"Saved {args.picture}")


if __name__ == "__main__":
    main()
