"""Whole runs of Hugging Face models under the usual tools give the same after `convert`."""

import copy
import pickle
import re
from functools import partial

import families
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from adoption import assert_near, is_ours, is_unread, unchanged
from judge import python
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import torchnn
from torchnn.adopt import fused_loss, recipe

# The tools warn about themselves and about each other.
pytestmark = [pytest.mark.usefixtures("always_pays"), pytest.mark.filterwarnings("ignore")]
both_families = pytest.mark.parametrize("family", ["gpt2", "llama"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    folders = {family: tmp_path_factory.mktemp(family) for family in ("gpt2", "llama")}
    for family, folder in folders.items():
        families.build("causal", family).save_pretrained(folder)
    return folders


@pytest.fixture
def load(folders, family):
    return partial(AutoModelForCausalLM.from_pretrained, folders[family])


@pytest.fixture
def family():
    return "llama"


@pytest.fixture
def calls(monkeypatch):
    """Notes each fused loss, and each time that deferred logits are computed after all."""
    seen = []

    def note(module, name, word):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: seen.append(word) or original(*args))

    note(fused_loss, "checked_head", "fused")
    note(recipe, "dense_forward", "read")
    return seen


def assert_as_stock(program, tolerance=1e-4):
    results = []
    for convert in unchanged, torchnn.convert:
        torch.manual_seed(0)
        try:
            results.append(program(convert))
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
    assert_near(results[1], results[0], tolerance)


def grads(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def progress(model, start):
    """How far training has moved each weight. The weights themselves would hide an error."""
    moves = {name: weight - start[name] for name, weight in weights(model).items()}
    assert any(move.any() for move in moves.values())
    return moves


def samples(count=16):
    """Each has another number of labels."""
    tokens = torch.randint(4, families.VOCABULARY, (count, 10), generator=torch.manual_seed(1))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(10) < number % 8, -100)}
        for number, row in enumerate(tokens)
    ]


def arguments(folder, **options):
    usual = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    usual |= {
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0,
        "max_steps": 2,
        "bf16": False,
    }
    usual |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    return {"output_dir": folder} | usual | options


def checkpointing(is_reentrant):
    options = {"use_reentrant": is_reentrant}
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": options}


# ---- Trainer.

SETTINGS = {
    "accumulation": {},
    "bfloat16": {"bf16": True},
    "checkpointing": checkpointing(False),
    "reentrant checkpointing": checkpointing(True),
    "label smoothing": {"label_smoothing_factor": 0.1},
}


@both_families
@pytest.mark.parametrize("setting", SETTINGS)
def test_trainer(setting, load, calls, tmp_path):
    def program(convert):
        start = weights(model := convert(load()))
        args = TrainingArguments(**arguments(tmp_path, **SETTINGS[setting]))
        loss = Trainer(model, args, train_dataset=samples()).train().training_loss
        return torch.tensor(loss), progress(model, start)

    assert_as_stock(program, 0.05 if setting == "bfloat16" else 1e-4)
    # Trainer smooths labels with a log-softmax of its own.
    assert calls == ["read" if setting == "label smoothing" else "fused"] * 6


def test_evaluation_prediction_and_resuming(load, tmp_path):
    def metrics(prediction):
        return {"spread": float(prediction.predictions.std())}

    def program(convert):
        folder = tmp_path / convert.__name__
        options = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps"}
        args = TrainingArguments(**arguments(folder, eval_steps=1, **options))
        results = []
        for checkpoint in None, str(folder / "checkpoint-1"):
            start = weights(model := convert(load()))
            data = {"train_dataset": samples(), "eval_dataset": samples(4)}
            trainer = Trainer(model, args, compute_metrics=metrics, **data)
            trainer.train(checkpoint)
            results.append(progress(model, start))
        assert_near(*results)
        scores = trainer.evaluate()
        predicted = trainer.predict(samples(4)).predictions
        return *results, *map(torch.tensor, (scores["eval_loss"], scores["eval_spread"], predicted))

    assert_as_stock(program)


def test_logits_in_a_trainers_own_loss(load, calls, tmp_path):
    class WithPenalty(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return loss + 0.1 * outputs.logits.logsumexp(-1).square().mean()

    def program(convert):
        start = weights(model := convert(load()))
        WithPenalty(
            model, TrainingArguments(**arguments(tmp_path)), train_dataset=samples()
        ).train()
        return progress(model, start)

    assert_as_stock(program)
    assert calls == ["fused", "read"] * 6


@pytest.mark.parametrize("loss", ["TRL's", "the model's"])
def test_trl(loss, load, calls, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    class WithModelsLoss(trl.SFTTrainer):
        compute_loss = Trainer.compute_loss

    def program(convert):
        start = weights(model := convert(load()))
        data = [
            {"input_ids": s["input_ids"][: 3 + i % 7].tolist()} for i, s in enumerate(samples())
        ]
        trainer = (trl.SFTTrainer if loss == "TRL's" else WithModelsLoss)(
            model,
            trl.SFTConfig(**arguments(tmp_path)),
            train_dataset=datasets.Dataset.from_list(data),
            processing_class=families.word_tokenizer(["end", "word"]),
        )
        return torch.tensor(trainer.train().training_loss), progress(model, start)

    assert_as_stock(program)
    assert calls == ["fused"] * (0 if loss == "TRL's" else 6)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(precision, load, calls, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = load().train()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def program(convert):
        start = weights(task := convert(Task()))
        options = {"precision": precision, "accumulate_grad_batches": 2, "max_steps": 2}
        trainer = lightning.Trainer(
            accelerator="cpu", barebones=True, default_root_dir=tmp_path, **options
        )
        trainer.fit(task, torch.utils.data.DataLoader(samples(), 2))
        return progress(task, start)

    assert_as_stock(program, 1e-4 if precision == "32-true" else 0.05)
    assert calls == ["fused"] * 4


# ---- PEFT.

ADAPTERS = {
    "usual": {},
    "every layer": {"target_modules": "all-linear"},
    "head": {"target_modules": ["lm_head"]},
    "trained head": {"modules_to_save": ["lm_head"]},
}


@both_families
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("when", ["before", "after", "before and after"])
def test_lora(when, adapter, load, calls):
    def program(convert):
        config = LoraConfig(
            r=2, task_type="CAUSAL_LM", init_lora_weights=False, **ADAPTERS[adapter]
        )
        model = get_peft_model(convert(load()) if "before" in when else load(), config)
        model, batch = (convert(model) if "after" in when else model).train(), families.batch()
        (loss := model(**batch).loss).backward()
        if adapter == "head" and "after" in when:
            assert not calls and "a head that has an adapter" in torchnn.explain(model)
        results = loss, grads(model)
        with torch.no_grad(), model.disable_adapter():
            plain = model(**batch).logits
        with torch.no_grad():
            return *results, plain, model.merge_and_unload()(**batch).logits

    assert_as_stock(program)
    assert adapter == "head" or calls == ["fused"]


# ---- The model itself.


@both_families
@pytest.mark.parametrize("when", ["before", "after", "before and after"])
def test_resized_embeddings(when, load, family):
    def program(convert):
        model = convert(load()) if "before" in when else load()
        model.resize_token_embeddings(families.VOCABULARY + 9, mean_resizing=False)
        model = convert(model) if "after" in when else model
        is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        assert is_tied == (family == "gpt2")
        outputs = model(**{name: t + 9 * (t > 0) for name, t in families.batch().items()})
        outputs.loss.backward()
        assert is_unread(outputs.logits) or convert is unchanged or when == "before"
        return outputs.loss, outputs.logits, grads(model)

    assert_as_stock(program)


@both_families
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile(backend, load):
    def program(convert):
        torch.compiler.reset()
        model = convert(load()).train()
        model.loss_type = "ForCausalLM"  # or GPT-2 logs a warning, which breaks the graph
        outputs = torch.compile(model, backend=backend, fullgraph=True)(**families.batch())
        outputs.loss.backward()
        return outputs.loss, outputs.logits, grads(model)

    assert_as_stock(program)


def test_a_pretrained_model_stays_converted_through_changes_of_mode(load):
    model, tokens = load(), families.batch()["input_ids"]
    torchnn.convert(torchnn.convert(model))
    for each in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model:
        for mode in True, False:
            assert "not converted" not in torchnn.explain(each.train(mode))
            assert is_ours(each.model(tokens).last_hidden_state)  # the last norm's output
        assert is_unread(each(tokens).logits)
    torchnn.revert(model.train())
    assert not is_ours(model.model(tokens).last_hidden_state)
    assert b"torchnn" not in pickle.dumps(model)


def test_a_saved_model_loads_without_torchnn(load, tmp_path):
    model = torchnn.convert(load())
    model.save_pretrained(tmp_path)
    code = f"""
        import sys
        sys.modules["torchnn"] = None
        import torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
        tokens = torch.arange(9)[None]
        print("loss", model(tokens, labels=tokens).loss.item())
        """
    tokens = torch.arange(9)[None]
    loss = float(re.search(r"loss (\S+)", python(code=code))[1])
    assert loss == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-5)
