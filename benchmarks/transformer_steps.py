"""Pretrained Hugging Face models before and after `convert`.

run.py times the suites. Run by itself, this prints peak memory at 2,048 tokens (Linux only).
"""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from harness import Case, Step, hardware, inference_step, markdown, peak_memory
from torch import Tensor

import torchnn

DISTILBERT = "distilbert/distilbert-base-uncased"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The weights in each model's blocks, and in its head. Attention's own products are not counted.
WEIGHTS = {
    DISTILBERT: (6 * 12 * 768**2, 0),
    DISTILGPT2: (6 * 12 * 768**2, 768 * 50_257),
    SMOLLM2: (30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 576 * 49_152),
}


def short(name: str) -> str:
    return name.partition("/")[2]


def load(name: str, converts: bool, has_lora: bool = False) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    task = "SequenceClassification" if name == DISTILBERT else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(name, dtype=torch.float32)
    if has_lora:
        import peft

        config = peft.LoraConfig(r=8, task_type="CAUSAL_LM", fan_in_fan_out=name == DISTILGPT2)
        model = peft.get_peft_model(model, config)
    return torchnn.convert(model) if converts else model


def tokens_of(*shape: int) -> Tensor:
    return torch.randint(30_000, shape, generator=torch.Generator().manual_seed(0))


def training(name: str, shape: tuple[int, int], has_lora: bool, peer: str) -> Step:
    """The ordinary loop, which holds the model's outputs until the step is over."""
    model, tokens = load(name, peer == "module", has_lora).train(), tokens_of(*shape)
    labels = tokens[:, 0] % 2 if name == DISTILBERT else tokens
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # The rate is so low that every peer goes on meeting the same weights.
    optimizer = torch.optim.AdamW(trained, 1e-7, fused=True)
    forward = torch.compile(model, dynamic=False) if peer == "compiled" else model

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        outputs = forward(tokens, labels=labels)
        outputs.loss.backward()
        optimizer.step()
        return [outputs.loss]

    step.leaves = trained
    return step


def generation(name: str, batch: int, peer: str) -> Step:
    model, prompt = load(name, peer == "module"), tokens_of(batch, 16)
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    mask = torch.ones_like(prompt)
    return inference_step(partial(model.generate, prompt, attention_mask=mask, **options))


def peers(build: Callable[[str], Step], *names: str) -> Callable[[], dict[str, Callable[[], Step]]]:
    return lambda: {name: partial(build, name) for name in ("module", "eager", *names)}


def training_case(name: str, has_lora: bool = False) -> Case:
    shape = (16 if name == DISTILBERT else 8), 128
    products = 2 if has_lora else 3  # a frozen weight needs no gradient
    return Case(
        short(name) + ", LoRA" * has_lora + f", {shape[0]} × {shape[1]}",
        peers(partial(training, name, shape, has_lora), "compiled"),
        flops=2 * products * shape[0] * shape[1] * sum(WEIGHTS[name]),
        is_compared=name == SMOLLM2,  # the others have dropout, and the peers' masks differ
    )


def suites() -> dict[str, list[Case]]:
    language_models = DISTILGPT2, SMOLLM2
    return {
        "steps-transformers": [training_case(name) for name in WEIGHTS]
        + [training_case(name, has_lora=True) for name in language_models],
        "generate": [
            Case(f"{short(name)}, batch {batch}", peers(partial(generation, name, batch)))
            for name in language_models
            for batch in (1, 8)
        ],
    }


def peak_beyond_state(name: str, shape: tuple[int, int], peer: str) -> int:
    """In bytes, beyond the weights, their gradients and the optimizer's state."""
    step = training(name, shape, False, peer)
    step()
    return peak_memory(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only models whose name contains this")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    args = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what is freed leaves the process

    rows, shape = [], (2048 // args.length, args.length)
    for name in filter(lambda name: args.match in name, (DISTILGPT2, SMOLLM2)):
        peaks = []
        for peer in "module", "eager":
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                peaks.append(process.submit(peak_beyond_state, name, shape, peer).result())
        sizes = [f"{peak / 1e6:,.0f} MB" for peak in peaks]
        rows.append(
            [f"{short(name)}, {shape[0]} × {shape[1]}", *sizes, f"{peaks[0] / peaks[1]:.0%}"]
        )
    print(hardware("cpu"), markdown(["", "torchnn", "eager", "share"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
