"""Two real processes, on gloo over the loopback address. Both run each scenario."""

import os
import sys
import traceback
from contextlib import nullcontext
from copy import deepcopy
from datetime import timedelta
from functools import partial
from itertools import product

import judge
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from every_op import as_ours
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torchnn
import torchnn.functional as F
from torchnn.heads import plan as head_plan

pytestmark = [pytest.mark.distributed, pytest.mark.timeout(180)]


def serve(rank, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    head_plan.CHUNK_BYTES = 500  # so that small heads go in several chunks
    limit = timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", limit, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    while job := connection.recv():
        torch.manual_seed(0)
        try:
            job(mesh)
            connection.send("")
        except BaseException:
            connection.send(traceback.format_exc())
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def on_both_ranks(tmp_path_factory):
    context, ranks = torch.multiprocessing.get_context("spawn"), []

    def stop():
        while ranks:
            process, _ = ranks.pop()
            process.kill()
            process.join()

    def run(scenario, **arguments):
        store = tmp_path_factory.mktemp("group") / "store"
        for rank in range(len(ranks), 2):
            ours, theirs = context.Pipe()
            ranks.append((context.Process(target=serve, args=(rank, store, theirs)), ours))
            ranks[-1][0].start()
        for _, connection in ranks:
            connection.send(partial(scenario, **arguments))
        errors = "".join(c.recv() if c.poll(90) else "a rank hung" for _, c in ranks)
        if errors:
            stop()  # the ranks may be out of step
        assert not errors, errors

    yield run
    stop()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def grads(model):
    return [whole(parameter.grad) for parameter in model.parameters()]


# ---- Data parallelism.


class Model(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        self.body = torchnn.Sequential(
            *[torchnn.Dense(6, 9), torchnn.ReLU(), torchnn.Dense(9, 11), torchnn.Sigmoid()]
        )
        self.last = nn.Sequential(torchnn.Softmax(), torchnn.Dense(11, 6), torchnn.ReLU())
        self.head = torchnn.DenseCrossEntropy(6, 11, bias=True, reduction="sum")
        self.side = torchnn.SoftmaxCrossEntropy(reduction="sum")
        if is_tied:
            self.head.linear.weight = self.embedding.weight

    def forward(self, tokens, labels):
        hidden = self.body(self.embedding(tokens))
        return self.head(self.last(hidden), labels) + self.side(hidden, labels)


WRAPPERS = {
    "ddp": lambda model, mesh: DistributedDataParallel(model),
    "fsdp whole": lambda model, mesh: fully_shard(model, mesh=mesh),
    "fsdp blocks": lambda model, mesh: [
        fully_shard(m, mesh=mesh) for m in (model.body, model.head, model)
    ][-1],
    "fsdp layers": lambda model, mesh: [
        fully_shard(m, mesh=mesh) for m in (model.body[2], model.last[1], model.head.linear, model)
    ][-1],
}


def data_parallel(mesh, wrapper):
    alone = Model(is_tied=wrapper in ("ddp", "fsdp whole"))
    model = WRAPPERS[wrapper](deepcopy(alone), mesh)
    optimizers = [torch.optim.SGD(m.parameters(), 0.5) for m in (alone, model)]
    for _ in range(2):
        tokens, labels = torch.randint(11, (2, 2, 2, 7))  # micro-batch, rank, row
        labels[0, 0, :3] = labels[1, 1] = -100
        count = (labels != -100).sum()
        (alone(tokens.flatten(), labels.flatten()) / count).backward()
        for micro in 0, 1:
            if wrapper != "ddp":
                model.set_requires_gradient_sync(micro == 1)
            with model.no_sync() if wrapper == "ddp" and micro == 0 else nullcontext():
                mine = micro, mesh.get_rank()
                (model(tokens[mine], labels[mine]) * 2 / count).backward()
        assert_close(grads(model), grads(alone))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_data_parallel_gradients_are_those_of_one_process(on_both_ranks, wrapper):
    on_both_ranks(data_parallel, wrapper=wrapper)


def train_step(mesh, wrapper):
    alone = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3)).double()
    shared = (
        DistributedDataParallel(deepcopy(alone))
        if wrapper == "DDP"
        else fully_shard(deepcopy(alone), mesh=mesh)
    )
    steps = [
        torchnn.TrainStep(
            m, nn.CrossEntropyLoss(), torchnn.optim.AdamW(m.parameters(), 0.1), max_grad_norm=0.1
        )
        for m in (alone, shared)
    ]
    for _ in range(3):
        x, labels = torch.randn(8, 4).double(), torch.randint(3, (8,))
        steps[0](x, labels)
        steps[1](x.chunk(2)[dist.get_rank()], labels.chunk(2)[dist.get_rank()])
    assert ["through autograd" in torchnn.explain(step) for step in steps] == [False, True]
    assert_close([*map(whole, shared.parameters())], [*alone.parameters()])


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_a_data_parallel_train_step_is_that_of_one_process(on_both_ranks, wrapper):
    on_both_ranks(train_step, wrapper=wrapper)


def layers():
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))


def save(mesh, folder):
    checkpoint.save(fully_shard(as_ours(layers()), mesh=mesh).state_dict(), checkpoint_id=folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_checkpoint_loads_in_one_process(on_both_ranks, tmp_path):
    on_both_ranks(save, folder=tmp_path)
    torch.manual_seed(0)
    expected = layers().state_dict()
    for model in layers(), as_ours(layers()):
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
        assert_close(model.state_dict(), expected)


# ---- Tensor parallelism.


def column_then_row(mesh):
    alone, plan = layers(), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(as_ours(deepcopy(alone)), mesh, plan)
    for x in torch.randn(4, 5), torch.randn(2, 3, 5):
        results = []
        for each in model, alone:
            output = each(x.requires_grad_())
            output.sin().sum().backward()
            results.append((output, x.grad, grads(each)))
            x.grad = None
        assert_close(*results)


def test_dense_under_tensor_parallelism(on_both_ranks):
    on_both_ranks(column_then_row)


EVERYTHING = {"label_smoothing": 0.1, "logit_scale": 0.8, "softcap": 3.0, "z_loss": 0.05}


def targets(rows, classes, *rest):
    labels = torch.randint(classes, (rows, *rest))
    labels[1] = -100
    return labels, torch.rand(rows, classes, *rest)


def assert_same_as_alone(ours, oracle, sharded, plain):
    got, expected = whole(ours(*sharded)), oracle(*plain)
    upstream = torch.randn_like(expected)
    for output in got, expected:
        output.backward(upstream)
    assert_close(got, expected)
    assert_close([whole(t.grad) for t in sharded], [t.grad for t in plain])


def placed(mesh, tensors, placements):
    """Sharded and plain leaves of the same values. A placement of None is a plain tensor."""
    sharded = [
        (t.clone() if p is None else distribute_tensor(t, mesh, [p])).requires_grad_()
        for t, p in zip(tensors, placements)
    ]
    return sharded, [t.clone().requires_grad_() for t in tensors]


def sharded_loss(mesh):
    for shape, reduction in product([(6, 301), (5, 3), (4, 1), (3, 7, 2, 2)], judge.REDUCTIONS):
        for target, more in product(targets(*shape), [{}, EVERYTHING]):
            weight = torch.rand(shape[1]) + 0.1 if more else None
            ours, oracle = (
                partial(f, target=target, weight=weight, reduction=reduction, **more)
                for f in (F.softmax_cross_entropy, judge.cross_entropy)
            )
            assert_same_as_alone(ours, oracle, *placed(mesh, [torch.randn(shape)], [Shard(1)]))

    logits, labels = torch.randn(6, 10), torch.randint(5, (6,))
    logits[:, 5:] = -judge.INF  # the whole of one rank's share
    ours, twin = (partial(f, target=labels) for f in (F.softmax_cross_entropy, judge.cross_entropy))
    assert_same_as_alone(ours, twin, *placed(mesh, [logits], [Shard(1)]))
    logits = distribute_tensor(torch.randn(6, 10), mesh, [Shard(1)])
    with loss_parallel():
        assert_close(whole(ours(logits)), whole(nn.functional.cross_entropy(logits, labels)))


def other_placements(mesh):
    logits, labels = torch.randn(6, 5), torch.randint(5, (6,))
    oracle = partial(judge.cross_entropy, target=labels)
    for placement in Shard(0), Replicate():
        for target in labels, distribute_tensor(labels, mesh, [placement]):
            ours = partial(F.softmax_cross_entropy, target=target)
            assert_same_as_alone(ours, oracle, *placed(mesh, [logits], [placement]))
    halves = DTensor.from_local(logits / 2, mesh, [Partial()])
    assert_close(whole(F.softmax_cross_entropy(halves, labels)), oracle(logits))

    [sharded], _ = placed(mesh, [logits], [Shard(1)])
    assert_close(whole(torch.compile(ours, backend="aot_eager")(sharded)), oracle(logits))
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        torch.autograd.grad(ours(sharded), sharded, create_graph=True)


def sharded_head(mesh):
    placements = [
        [None, Shard(0), Shard(0)],
        [Shard(0), Shard(0), None],
        [None, Shard(1), Replicate()],
    ]
    for places, reduction, target in product(placements, judge.REDUCTIONS, targets(17, 41)):
        options = {"weight": torch.rand(41), "reduction": reduction, **EVERYTHING}
        assert_same_as_alone(
            lambda x, w, b, t=target, o=options: F.dense_cross_entropy(x, w, t, linear_bias=b, **o),
            lambda x, w, b, t=target, o=options: judge.dense_cross_entropy(x, w, t, b, **o),
            *placed(mesh, [torch.randn(17, 4), torch.randn(41, 4), torch.randn(41)], places),
        )

    alone = torchnn.DenseCrossEntropy(4, 41)
    head = parallelize_module(deepcopy(alone), mesh, {"linear": ColwiseParallel()})
    x, labels = torch.randn(3, 5, 4), targets(3, 41, 5)[0]
    assert_close(*[each(x, labels, return_predictions=True) for each in (head, alone)])


def hooks_of_a_sharded_head(mesh):
    alone, rank = torchnn.DenseCrossEntropy(4, 9), mesh.get_rank()
    x, labels = torch.randn(6, 4), torch.randint(9, (6,))
    expected = alone(x, labels)
    expected.backward()
    for layout, mine in (Partial(), x / 2), (Shard(0), x.chunk(2)[rank]):
        plan = {"linear": ColwiseParallel(input_layouts=layout)}
        head = parallelize_module(torchnn.DenseCrossEntropy(4, 9), mesh, plan)
        head.linear.weight = nn.Parameter(distribute_tensor(alone.linear.weight, mesh, [Shard(0)]))
        loss = head(mine, labels)
        loss.backward()
        assert_close((loss, grads(head)), (expected, grads(alone)))

    for is_local in False, True:
        plan = {"linear": ColwiseParallel(use_local_output=is_local)}
        head = parallelize_module(deepcopy(alone), mesh, plan)
        head.linear.register_forward_hook(lambda _, args, logits: 2 * logits)
        with pytest.raises(ValueError, match="use_local_output") if is_local else nullcontext():
            assert_close(whole(head(x, labels)), alone(2 * x, labels))


def half_precision_is_summed_in_full(mesh):
    x, weight = torch.randn(20, 8).bfloat16(), (torch.randn(50, 8) + 5).bfloat16()
    labels = torch.randint(50, (20,))
    sharded, plain = placed(mesh, [x, weight], [None, Shard(0)])
    for leaves in sharded, plain:
        F.dense_cross_entropy(*leaves, labels).backward()
    assert_close(sharded[0].grad, plain[0].grad)


def little_is_exchanged(mesh):
    head = parallelize_module(
        torchnn.DenseCrossEntropy(8, 5000), mesh, {"linear": ColwiseParallel()}
    )
    x, labels = torch.randn(10, 8, requires_grad=True), torch.randint(5000, (10,))
    [logits], _ = placed(mesh, [torch.randn(10, 5000)], [Shard(1)])
    with torch.profiler.profile(record_shapes=True) as profile:
        head(x, labels).backward()
        F.softmax_cross_entropy(logits, labels).backward()
    sent = [e.input_shapes[0] for e in profile.events() if e.name.startswith("gloo:")]
    assert sent == [[5], *[[4, 1]] * 10, [10, 8], [5], [4, 10]]  # the head's chunks are one row


def errors_reach_every_rank(mesh):
    is_bad = mesh.get_rank() == 1
    logits = distribute_tensor(torch.randn(4, 6), mesh, [Shard(1)])
    weight = distribute_tensor(torch.randn(6, 3), mesh, [Shard(0)])
    good, x = torch.tensor([0, 1, 2, 3]), torch.randn(4, 3)
    for loss in partial(F.softmax_cross_entropy, logits), partial(F.dense_cross_entropy, x, weight):
        for bad, kind in (good + 3, IndexError), (good[:3], ValueError), (good.float(), TypeError):
            with pytest.raises(
                kind if is_bad else RuntimeError, match="target" if is_bad else "rank 1"
            ):
                loss(bad if is_bad else good)
        with pytest.raises(ValueError, match="must be the same on every rank"):
            loss(good.flip(0) if is_bad else good)
        assert whole(loss(good)).isfinite()

    with pytest.raises(ValueError if is_bad else RuntimeError, match=r"features|rank 1"):
        F.dense_cross_entropy(x[:, is_bad:], weight, good)
    for mine in x + is_bad, x.clone().requires_grad_(is_bad):
        with pytest.raises(ValueError, match="must be the same on every rank"):
            F.dense_cross_entropy(mine, weight, torch.rand(4, 6))
    for width, shape in (4 + 2 * is_bad, {"shape": (4, 10), "stride": (10, 1)}), (6 - is_bad, {}):
        uneven = DTensor.from_local(torch.randn(4, width), mesh, [Shard(1)], **shape)
        with pytest.raises(ValueError, match="classes"):
            F.softmax_cross_entropy(uneven, good)


@pytest.mark.parametrize(
    "scenario",
    [
        sharded_loss,
        other_placements,
        little_is_exchanged,
        hooks_of_a_sharded_head,
        half_precision_is_summed_in_full,
        sharded_head,
        errors_reach_every_rank,
    ],
)
def test_sharded_by_class(on_both_ranks, scenario):
    on_both_ranks(scenario)
