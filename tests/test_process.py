"""torchnn as part of a process: import, settings, forks, memory and interrupts."""

import ast
import os
import platform
import shutil
import sys

import pytest
import torch
from judge import ROOT, python

import torchnn
from torchnn import _C
from torchnn.core import internals

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork or resource limits")


def test_import_leaves_the_heavy_modules_alone():
    python(
        code="""
        import sys, torch, torchnn
        model = torchnn.Sequential(torchnn.Dense(2, 3))
        torchnn.SoftmaxCrossEntropy()(model(torch.randn(1, 2)), torch.tensor([0])).backward()
        heavy = {"torch._dynamo", "torch.distributed.tensor", "triton", "nnfs", "sympy"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        """
    )


def test_imports_run_one_way():
    layers = ["__init__", "adopt", "train_step", "train_plan", "optim", "sequential", "modules"]
    layers += ["norms", "functional", "ops", "heads", "triton", "memory", "core", "_C"]
    for path in (ROOT / "torchnn").rglob("*.py"):
        own = path.relative_to(ROOT / "torchnn").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, *rest in ((prefix + name.name).split(".") for name in node.names):
                    assert package != "torchnn" or rest[0] in layers[layers.index(own) :], path


def test_build_info():
    torch.set_num_threads(1)
    assert torchnn.build_info()["threads"] == 1


@pytest.mark.parametrize("limit", ["avx512", "default"])
def test_the_environment_lowers_the_instruction_set(limit):
    code = "import torchnn; print(torchnn.build_info()['instruction_set'])"
    printed = python(code=code, env=os.environ | {"TORCHNN_CPU_CAPABILITY": limit})
    assert printed.strip() == _C.supported_instruction_sets()[0 if limit == "avx512" else -1]


def test_an_unknown_instruction_set_is_refused():
    env = os.environ | {"TORCHNN_CPU_CAPABILITY": "sse9"}
    assert "must be one of avx512, avx2, default" in python(
        code="import torchnn", env=env, fails=True
    )


def test_an_unbuilt_extension_says_what_to_do(tmp_path):
    shutil.copytree(
        ROOT / "torchnn", tmp_path / "torchnn", ignore=shutil.ignore_patterns("*.so", "*.pyd")
    )
    code = """
        import sys
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in str(finder)]
        import torchnn
        """
    assert "Run `pip install -e .`" in python(code=code, cwd=tmp_path, fails=True)


def test_every_private_name_exists():
    assert internals.missing == []


@linux_only
def test_without_any_one_private_name_results_are_the_same():
    printed = python(ROOT / "tests" / "without_private_names.py")
    assert printed.count("right without") > 15


def test_import_finds_torchs_libraries_wherever_they_lie(tmp_path):
    """In an editable torch, they are not beside `torch/__init__.py`."""
    code = f"""
        import torch
        torch.__file__ = {str(tmp_path / "__init__.py")!r}
        import torchnn
        print(torchnn.functional.relu(-torch.ones(1 << 20)).sum().item())
        """
    assert float(python(code=code)) == 0


@linux_only
def test_kernels_run_in_forked_workers():
    python(
        code="""
        import torch, torchnn.functional as F
        x, y = torch.randn(2000, 300), torch.randint(300, (2000,))
        def work(_):
            return F.softmax_cross_entropy(F.dense(x, x[:300]), y)
        torch.set_num_threads(2)
        expected = work(None)
        loader = torch.utils.data.DataLoader(
            range(4), collate_fn=work, num_workers=2, multiprocessing_context="fork", timeout=60
        )
        torch.testing.assert_close(list(loader), [expected] * 4)
        """
    )


@linux_only
def test_a_forked_pool_does_not_hang_after_our_threads_ran():
    python(
        code="""
        import multiprocessing, torch, torchnn, torchnn.functional as F
        torch.set_num_threads(1)  # torch's own threads do not survive a fork, so start none
        layers = torchnn.Dense(8, 256), torchnn.ReLU(), torchnn.Dense(256, 256)
        model, x, y = torchnn.Sequential(*layers), torch.rand(2000, 300), torch.arange(2000) % 300
        torch.set_num_threads(2)
        calls = [
            lambda: model(x[:1, :8]), lambda: F.relu(x), lambda: F.softmax(x),
            lambda: F.dense(x, x[:300]), lambda: F.softmax_cross_entropy(x, y),
        ]
        def ours(i):
            return calls[i]().flatten()[0].item()
        def torchs(_):
            return x.exp().sum().item()
        expected = [ours(i) for i in range(len(calls))]
        for work in ours, torchs:
            with multiprocessing.get_context("fork").Pool(1) as pool:
                got = pool.map_async(work, range(len(calls))).get(timeout=30)
            assert got == expected if work is ours else min(got) > x.numel()
        """
    )


@linux_only
def test_an_impossible_allocation_raises():
    python(
        code="""
        import resource, pytest, torch, torchnn.functional as F
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 35, 1 << 35))
        one, label = torch.ones(1, 1, requires_grad=True), torch.zeros(1, dtype=torch.int64)
        huge = one.expand(1 << 40, 4)
        for call in (
            lambda: F.relu(huge),
            lambda: F.softmax(huge),
            lambda: F.dense(huge, torch.ones(4, 4)),
            lambda: F.squared_error(huge, huge, reduction="none"),
            lambda: F.softmax_cross_entropy(huge, label.expand(1 << 40)),
        ):
            with pytest.raises((RuntimeError, MemoryError), match="alloc"):
                call()
        """
    )


@linux_only
def test_an_interrupt_stops_the_head_after_the_chunk_in_hand():
    python(
        code="""
        import signal, pytest, torch, torchnn
        from torchnn.ops.softmax_cross_entropy import softmax_cross_entropy_forward as kernel
        torchnn.heads.plan.CHUNK_BYTES, loss, chunks = 1 << 16, kernel.cpu, []
        def interrupted(*args):
            chunks.append(signal.raise_signal(signal.SIGINT) if len(chunks) == 2 else None)
            return loss(*args)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        kernel.cpu, head = interrupted, torchnn.DenseCrossEntropy(8, 1000)
        with pytest.raises(KeyboardInterrupt):
            head(torch.randn(5000, 8), torch.randint(1000, (5000,)))
        assert len(chunks) == 2 and head.linear.weight.grad is None
        """
    )


@pytest.mark.parametrize("steps", [3000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_stays_flat(steps):
    grown = python(
        code=f"""
        import psutil, torch, torchnn, torchnn.functional as F
        body = torchnn.Sequential(torchnn.Dense(8, 64), torchnn.ReLU(), torchnn.Dense(64, 16))
        head = torchnn.DenseCrossEntropy(16, 30)
        def memory_after(steps):
            for step in range(steps):
                rows = 32 + step % 50
                hidden, y = body(torch.randn(rows, 8)), torch.randint(16, (rows,))
                loss = head(F.softmax(hidden), y) + F.softmax_cross_entropy(F.sigmoid(hidden), y)
                loss.backward()
            return psutil.Process().memory_info().rss
        print(-memory_after(1000) + memory_after({steps}))
        """
    )
    assert int(grown) < 1 << 20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it does nothing elsewhere")
def test_kept_memory_is_reused_and_given_back():
    printed = python(
        code="""
        import psutil, resource, torch, torchnn
        def faults_and_megabytes():
            for _ in range(20):
                before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                torch.ones(16 << 20)
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
            print(faults, psutil.Process().memory_info().rss >> 20)
        faults_and_megabytes()
        torchnn.keep_memory()
        faults_and_megabytes()
        torchnn.keep_memory(False)
        print(psutil.Process().memory_info().rss >> 20)
        """,
        env={name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")},
    )
    faults, size, faults_if_kept, size_if_kept, size_after = map(int, printed.split())
    assert faults_if_kept < 8 < faults
    assert size_if_kept > size + 50 and size_after < size + 10


def test_without_torchs_private_cpp_parts_results_are_the_same():
    python(
        code="""
        import pytest, torch, torchnn.functional as F
        from torchnn.core import extension
        x, weight = torch.randn(5, 3), torch.randn(4, 3)
        expected = F.dense(x, weight)
        extension._C.connect(torch, extension._template, lambda symbol: 0)
        assert torch.equal(F.dense(x, weight), expected)
        weight.untyped_storage().resize_(8)
        with pytest.raises(ValueError, match="storage"):
            F.dense(x, weight)
        """
    )


def test_a_twins_name_points_to_ours():
    with pytest.raises(AttributeError, match=r"Its twin here is torchnn\.Dense"):
        torchnn.Linear  # noqa: B018


def test_nested_loops_after_a_subinterpreter_has_existed():
    name = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    pytest.importorskip(name)
    python(
        code=f"""
        import torch, torchnn, {name} as interpreters
        from torch import nn
        interpreters.destroy(interpreters.create())
        model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 10))
        x, labels = torch.randn(512, 64), torch.randint(10, (512,))
        expected = nn.functional.cross_entropy(model(x), labels)
        step = torchnn.TrainStep(model, nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters()))
        torch.testing.assert_close(step(x, labels), expected)
        """
    )
