"""Pretrained Hugging Face models before and after `convert`.

run.py times the suites. Run by itself, this prints peak memory at 2,048 tokens (Linux only).
"""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from math import prod
from multiprocessing import get_context
from typing import Any

import torch
from harness import Case, Step, hardware, inference_step, markdown, peak_memory
from torch import Tensor

import torchnn

DISTILBERT = "distilbert/distilbert-base-uncased"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Two shapes that nothing was tuned to. Their weights are random.
NEOX, QWEN3 = "gpt_neox/GPT-NeoX, 6 × 512", "qwen3/Qwen3, 4 × 1,024"
CONFIGURATIONS = {
    NEOX: {
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "vocab_size": 50_304,
    },
    QWEN3: {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 32_000,
    },
}

# The weights in each model's blocks, and in its head.
WEIGHTS = {
    DISTILBERT: (6 * 12 * 768**2, 0),
    DISTILGPT2: (6 * 12 * 768**2, 768 * 50_257),
    SMOLLM2: (30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 576 * 49_152),
    NEOX: (6 * 12 * 512**2, 512 * 50_304),
    QWEN3: (4 * 1024 * (2 * 2048 + 2 * 1024 + 3 * 3072), 1024 * 32_000),
}
# A token's multiply-adds for each key, in attention's two products. A causal mask halves them.
ATTENTION = {
    DISTILBERT: 6 * 2 * 768,
    DISTILGPT2: 6 * 768,
    SMOLLM2: 30 * 576,
    NEOX: 6 * 512,
    QWEN3: 4 * 2048,
}


def short(name: str) -> str:
    return name.partition("/")[2]


def load(name: str, converts: bool, has_lora: bool = False) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    task = "SequenceClassification" if name == DISTILBERT else "CausalLM"
    auto = getattr(transformers, f"AutoModelFor{task}")
    if name in CONFIGURATIONS:
        torch.manual_seed(0)
        kind = name.partition("/")[0]
        model = auto.from_config(transformers.AutoConfig.for_model(kind, **CONFIGURATIONS[name]))
    else:
        model = auto.from_pretrained(name, dtype=torch.float32)
    if has_lora:
        import peft

        config = peft.LoraConfig(r=8, task_type="CAUSAL_LM", fan_in_fan_out=name == DISTILGPT2)
        model = peft.get_peft_model(model, config)
    return torchnn.convert(model) if converts else model


def tokens_of(*shape: int) -> Tensor:
    return torch.randint(30_000, shape, generator=torch.Generator().manual_seed(0))


def training(
    name: str, shape: tuple[int, int], variant: str, peer: str, autocasts: bool = False
) -> Step:
    """The ordinary loop, which holds the model's outputs until the step is over."""
    model, tokens = load(name, peer == "module", variant == "LoRA").train(), tokens_of(*shape)
    labels, mask = tokens, None
    if variant == "half padding":  # lengths run evenly up to the whole
        mask = torch.arange(shape[1]) < torch.linspace(4, shape[1], shape[0])[:, None]
        labels = tokens.masked_fill(~mask, -100)
    labels = tokens[:, 0] % 2 if name == DISTILBERT else labels
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # The rate is so low that every peer goes on meeting the same weights.
    optimizer = torch.optim.AdamW(trained, 1e-7, fused=True)
    forward = torch.compile(model, dynamic=False) if peer == "compiled" else model

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, autocasts):
            outputs = forward(tokens, attention_mask=mask, labels=labels)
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


def shape_of(name: str, length: int) -> tuple[int, int]:
    return max(1, (2048 if name == DISTILBERT else 1024) // length), length


def flops_of(name: str, length: int, variant: str = "") -> int:
    products = 2 if variant == "LoRA" else 3  # a frozen weight needs no gradient
    multiply_adds = products * sum(WEIGHTS[name]) + 3 * ATTENTION[name] * length
    return 2 * prod(shape_of(name, length)) * multiply_adds


def training_case(name: str, variant: str = "") -> Case:
    _, length = shape = shape_of(name, 128)
    return Case(
        ", ".join(filter(None, [short(name), variant, f"{shape[0]} × {length:,}"])),
        peers(partial(training, name, shape, variant), "compiled"),
        # Padding makes an unknown part of the work needless.
        flops=0 if variant == "half padding" else flops_of(name, length, variant),
        is_compared=name not in (DISTILBERT, DISTILGPT2),  # their peers' dropout masks differ
    )


def suites() -> dict[str, list[Case]]:
    language_models = DISTILGPT2, SMOLLM2
    pretrained = DISTILBERT, *language_models
    return {
        "steps-transformers": [training_case(name) for name in pretrained]
        + [training_case(name, "LoRA") for name in language_models],
        "steps-padded": [training_case(name, "half padding") for name in pretrained],
        "generate": [
            Case(f"{short(name)}, batch {batch}", peers(partial(generation, name, batch)))
            for name in language_models
            for batch in (1, 8)
        ],
    }


def peak_beyond_state(name: str, shape: tuple[int, int], peer: str) -> int:
    """In bytes, beyond the weights, their gradients and the optimizer's state."""
    step = training(name, shape, "", peer)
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
