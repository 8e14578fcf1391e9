"""Distils one language model into another on a text file, without the logits of either."""

import argparse
from pathlib import Path

import torch
from language_model import read_text
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchnn
from torchnn.functional import dense_kl_divergence


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--teacher", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--student", default="distilbert/distilgpt2", help="with the same tokens")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--beta", type=float, default=0.0, help="0 is KL(teacher‖student)")
    parser.add_argument("--save", type=Path, help="a folder for the student")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.student)
    tokens = torch.tensor(tokenizer(read_text(args.text), verbose=False).input_ids)
    if not 0 < 5 * args.length <= len(tokens):
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, and needs five times --length")
    held_out = tokens[: 4 * args.length].view(4, -1)
    windows = tokens[4 * args.length :].unfold(0, args.length, 1)

    student, teacher = (
        torchnn.convert(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
        for name in (args.student, args.teacher)
    )
    teacher.requires_grad_(False)

    def divergence(batch: torch.Tensor) -> torch.Tensor:
        student_head, teacher_head = student.lm_head, teacher.lm_head
        return dense_kl_divergence(
            student.base_model(batch).last_hidden_state,
            student_head.weight,
            teacher.base_model(batch).last_hidden_state,
            teacher_head.weight,
            linear_bias=student_head.bias,
            teacher_bias=teacher_head.bias,
            beta=args.beta,
        )

    evaluate = torch.no_grad()(divergence)
    before = evaluate(held_out)
    torch.manual_seed(0)
    optimizer = torchnn.optim.AdamW(student.parameters(), 5e-5)
    for _ in trange(args.steps, unit="step"):
        divergence(windows[torch.randint(len(windows), (4,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"on held-out text: divergence {before:.4f} to {evaluate(held_out):.4f}")
    if args.save:
        student.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
