"""Each example at a small size, from another folder, and the code in the docs."""

import gzip
import os
import re
import runpy
import struct

import pytest
import torch
from judge import ROOT, python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(tmp_path):
    def run(name, *args, draws=True):
        env = os.environ | {"MPLBACKEND": "agg"}
        printed = python(EXAMPLES / f"{name}.py", *args, cwd=tmp_path, env=env)
        assert not draws or (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return printed

    return run


def figures(word, printed):
    return [float(number) for number in re.findall(rf"{word} ([\d.]*\d)", printed)]


def test_spiral(example):
    assert min(figures("accuracy", example("spiral", "--points", 300, "--steps", 700))) > 0.8


def test_tour(example):
    assert "x = 4:  16.0002  16.0000" in example("tour")


def test_own_function(example):
    printed = example("own_function", "--steps", 200)
    assert "true gradient: gradcheck passes" in printed and "split: gradcheck fails" in printed
    assert figures("accuracy", printed)[0] > 0.85


def test_classifier_on_digits(example):
    ours, stock, _ = figures("accuracy", example("classifier", "--sklearn"))
    assert ours > 0.85 and ours == pytest.approx(stock, abs=0.01)


def test_classifier_on_idx_files(example, tmp_path):
    labels = torch.arange(1000) % 10
    images = 255 * torch.eye(16)[labels].reshape(-1, 4, 4)
    for name, values in ("images-idx3", images), ("labels-idx1", labels):
        raw = struct.pack(f">4B{values.dim()}I", 0, 0, 8, values.dim(), *values.shape)
        raw += values.byte().numpy().tobytes()
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(raw))
        (tmp_path / f"t10k-{name}-ubyte").write_bytes(raw)
    assert figures("accuracy", example("classifier", tmp_path, "--epochs", 3)) == [1, 1]


@pytest.fixture
def models_and_text(tmp_path):
    from adopt.families import word_tokenizer
    from transformers import GPT2Config, GPT2LMHeadModel

    words = ["the", "cat", "sat", "on", "a", "mat"]
    word_tokenizer(words).save_pretrained(tmp_path / "model")
    for name, width in ("model", 32), ("teacher", 48):
        config = GPT2Config(vocab_size=6, n_embd=width, n_layer=1, n_head=2)
        GPT2LMHeadModel(config).save_pretrained(tmp_path / name)
    (tmp_path / "text").write_text(" ".join(words * 20))


def test_distill(example, models_and_text):
    arguments = "text", "--student", "model", "--teacher", "teacher", "--length", 12
    printed = example("distill", *arguments, draws=False)
    assert figures("to", printed)[0] < 0.9 * figures("divergence", printed)[0]


def test_language_model(example, models_and_text, tmp_path):
    arguments = "text", "--model", "model", "--length", 12, "--steps", 20, "--save", "tuned"
    printed = example("language_model", *arguments, draws=False)
    assert figures("to", printed)[0] < figures("loss", printed)[0] and "the head, fused" in printed
    assert (tmp_path / "tuned" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("content", "message"), [(b"caf\xe9", "is not UTF-8: byte 0xe9 at offset 3"), (None, "No such")]
)
def test_language_model_refuses_an_unreadable_text(tmp_path, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(EXAMPLES / "language_model.py")["read_text"](tmp_path / "text")


@pytest.mark.distributed
def test_distributed(tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
    printed = python(
        *launcher,
        "--local-addr",
        "127.0.0.1",
        EXAMPLES / "distributed.py",
        "--steps",
        20,
        cwd=tmp_path,
    )
    losses = figures("loss", printed)
    assert losses[3] < losses[0] and losses[:4] == pytest.approx(losses[4:], abs=0.005)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_code_in_the_docs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    python(code="\n".join(blocks))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs(page):
    for link in re.findall(r"\]\(([^)#:]+)[^):]*\)", page.read_text()):
        assert (page.parent / link).exists(), link
