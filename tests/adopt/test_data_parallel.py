"""A converted Hugging Face model on two ranks trains as the stock one does in one process."""

from copy import deepcopy

import families
import pytest
import torch
from adoption import assert_near, is_unread
from test_distributed import on_both_ranks, whole  # noqa: F401
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchnn
from torchnn.adopt import rules

pytestmark = [pytest.mark.distributed, pytest.mark.timeout(180)]


def wrap(model, wrapper, mesh):
    if wrapper.startswith("ddp"):
        return DistributedDataParallel(model, find_unused_parameters="unused" in wrapper)
    policy = MixedPrecisionPolicy(torch.bfloat16 if "bfloat16" in wrapper else None)
    blocks = [each for each in model.modules() if type(each).__name__ in model._no_split_modules]
    for module in *blocks, *[model.lm_head] * ("head" in wrapper), model:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    return model


def two_steps(mesh, family, wrapper, is_converted_first):
    rules.ALWAYS_PAYS = True
    alone = families.build("causal", family)
    model = torchnn.convert(deepcopy(alone)) if is_converted_first else deepcopy(alone)
    model = wrap(model, wrapper, mesh)
    model = model if is_converted_first else torchnn.convert(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (alone, model)]
    rank, tolerance = mesh.get_rank(), 0.05 if "bfloat16" in wrapper else 1e-4

    for reads_early in False, True:
        batch = families.batch()
        count = (batch["labels"][:, 1:] != -100).sum()
        expected = alone(**batch)
        mine = {name: tensor[rank : rank + 1] for name, tensor in batch.items()}
        outputs = model(**mine, num_items_in_batch=count)
        for each, share in (expected, 1), (outputs, 2):
            penalty = each.logits.float().square().mean() if reads_early else 0
            (share * each.loss + penalty).backward()
        assert is_unread(outputs.logits) == (not reads_early and "head" not in wrapper)
        assert_near(
            dict(enumerate(whole(each.grad) for each in model.parameters())),
            dict(enumerate(each.grad for each in alone.parameters())),
            tolerance,
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_near(outputs.logits.float(), expected.logits[rank : rank + 1], tolerance)


@pytest.mark.parametrize(
    ("family", "wrapper", "is_converted_first"),
    [
        ("gpt2", "ddp", True),
        ("llama", "ddp, unused parameters", False),
        ("gpt2", "fsdp", True),
        ("llama", "fsdp", False),
        ("llama", "fsdp, bfloat16", True),
        ("llama", "fsdp, the head by itself", True),
    ],
)
def test_gradients_and_logits(on_both_ranks, family, wrapper, is_converted_first):  # noqa: F811
    on_both_ranks(two_steps, family=family, wrapper=wrapper, is_converted_first=is_converted_first)
