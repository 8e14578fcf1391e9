"""Times peers in turns in one process, after checking that they agree."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchnn

# Runs once, and returns what peers must agree on.
Step = Callable[[], Sequence[Any]]

OURS = ("module", "TrainStep", "function", "ours compiled")
PYTORCH_PEERS = ("eager", "compiled", "chunked")


@dataclass
class Case:
    name: str
    # Each builds its Step only when asked, so that one case's tensors exist at a time.
    peers: Callable[[], dict[str, Callable[[], Step]]]
    dtype: torch.dtype = torch.float32
    flops: float = 0  # the least that the job needs
    traffic: float = 0  # bytes, likewise
    is_compared: bool = True


@dataclass
class Result:
    case: Case
    seconds: dict[str, float] = field(default_factory=dict)

    def speedup(self, ours: str = "module", peers: Iterable[str] = PYTORCH_PEERS) -> float | None:
        """Against the fastest of `peers`."""
        times = [time for peer, time in self.seconds.items() if peer.startswith(tuple(peers))]
        return min(times) / self.seconds[ours] if times and ours in self.seconds else None


def training_step(forward: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Step:
    """Forward and backward. An output that is no scalar gets a fixed random upstream gradient."""
    upstream = None

    def step() -> list[Any]:
        nonlocal upstream
        for leaf in leaves:
            leaf.grad = None
        output = forward()
        if upstream is None and output.dim():
            generator = torch.Generator().manual_seed(1)
            upstream = torch.randn(output.shape, generator=generator).to(output)
        output.backward(upstream)
        return [output, leaves[0].grad]

    step.leaves = leaves
    return step


def inference_step(forward: Callable[[], Tensor]) -> Step:
    def step() -> list[Any]:
        return [forward()]

    step.needs_no_grad = True
    return step


def call(step: Step, repeats: int = 1) -> Sequence[Any]:
    with torch.set_grad_enabled(not hasattr(step, "needs_no_grad")):
        for _ in range(repeats - 1):
            step()
        return step.wait(step()) if hasattr(step, "wait") else step()


def clock(step: Step, repeats: int, device: str) -> float:
    """Seconds a call."""
    if device == "cpu":
        start = time.perf_counter()
        call(step, repeats)
        return (time.perf_counter() - start) / repeats
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    begin.record()
    call(step, repeats)
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3 / repeats


def _resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_memory(step: Step, device: str = "cpu") -> int:
    """The most bytes that a step adds to the process, beyond the gradients of its leaves."""
    gradients = sum(leaf.nbytes for leaf in step.leaves)
    for leaf in step.leaves:
        leaf.grad = None
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before, _, after = _resident("VmRSS"), step(), _resident("VmHWM")
    else:
        torch.cuda.reset_peak_memory_stats()
        before, _, after = torch.cuda.memory_allocated(), step(), torch.cuda.max_memory_allocated()
    return max(0, after - before - gradients)


def _sample(value: Any) -> Tensor:
    """Up to a million evenly spaced elements."""
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.array(value.astype("float32")))
    flat = value.detach().reshape(-1)
    return flat[:: len(flat) >> 20 | 1].double().cpu()


def check_agreement(case: Case, steps: dict[str, Step]) -> None:
    # Loose enough for the peers' own half-precision sums, and for a ReLU that rounds the other way.
    tolerance = 0.1 if case.dtype.itemsize == 2 else 5e-3
    expected = None
    for peer, step in steps.items():
        got = [_sample(value) for value in call(step)]
        expected = expected or got
        for a, b in zip(got, expected):
            if case.is_compared and not (a - b).norm() <= tolerance * b.norm():
                raise AssertionError(f"{case.name}: {peer} disagrees with {next(iter(steps))}")


def measure(
    case: Case, wanted: Sequence[str], device: str, budget: float, most_rounds: int = 21
) -> Result:
    """The median over rounds in which each peer has a turn, for about `budget` seconds a peer."""
    torch.manual_seed(0)
    if "compiled" in wanted or "ours compiled" in wanted:
        torch.compiler.reset()
    steps = {
        peer: build() for peer, build in case.peers().items() if peer.startswith(tuple(wanted))
    }
    check_agreement(case, steps)
    once = {peer: clock(step, 1, device) for peer, step in steps.items()}
    rounds = int(np.clip(budget / min(once.values()), 3, most_rounds))
    # A call of seconds needs no rehearsal, so that one counts as a round.
    is_long = min(once.values()) > 0.5
    times: dict[str, list[float]] = {peer: [once[peer]] * is_long for peer in steps}
    for _ in range(rounds - is_long):
        for peer, step in steps.items():
            if "jax" in steps:  # it has threads of its own, and each pool spins for a while
                time.sleep(0.01)
            if once[peer] < 1:  # as in training: warm caches, threads awake, memory lately in use
                call(step, 2 if once[peer] < 0.1 else 1)
                once[peer] = clock(step, 1, device)
            times[peer].append(clock(step, max(1, int(budget / rounds / once[peer])), device))
    return Result(case, {peer: statistics.median(values) for peer, values in times.items()})


def hardware(device: str) -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name, cpuinfo = platform.processor(), Path("/proc/cpuinfo")
    if cpuinfo.exists():
        rows = (line.partition(":") for line in cpuinfo.read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in rows}
        name, family, model = (facts.get(key) for key in ("model name", "cpu family", "model"))
        name = f"{name} (family {family}, model {model})"
    info = torchnn.build_info()
    settings = ("THP_MEM_ALLOC_ENABLE", "ATEN_CPU_CAPABILITY")
    return ", ".join(
        [name, f"{info['threads']} threads", f"torchnn on {info['instruction_set']}"]
        + [f"torch {info['torch']} on {torch.backends.cpu.get_cpu_capability().lower()}"]
        + [f"{setting}={os.environ[setting]}" for setting in settings if setting in os.environ]
    )


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def duration(seconds: float) -> str:
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
