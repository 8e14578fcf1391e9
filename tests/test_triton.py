"""What the Triton kernels must do beyond the cases that they share with the C++ kernel."""

import json
import os

import pytest
import torch
from judge import ROOT, check, cross_entropy, labels_for, leaf, python
from routes import take_route

import torchnn
from torchnn.functional import softmax_cross_entropy

# For each element of bfloat16. An H100 can issue about 21 in the time that it takes to move one,
# and the kernels move an element once or twice, the entropy's backward three times, and the
# divergence five times.
MOST_INSTRUCTIONS = {"plain": 21, "smoothed": 21, "capped": 42, "entropy": 63, "divergence": 105}


@pytest.mark.triton
@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_kernels_compile_for_gpus(capability, tmp_path):
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = ROOT / "tests" / "compile_triton.py"
    printed = python(script, capability, env=env | {"TRITON_CACHE_DIR": str(tmp_path)})
    report = json.loads(printed)
    assert report["variants"] > 20
    assert report["measured"].keys() == (MOST_INSTRUCTIONS.keys() if capability == 90 else set())
    for name, kernels in report["measured"].items():
        assert all(kernel["has_vector_loads"] for kernel in kernels)
        assert all(5 < kernel["instructions"] < MOST_INSTRUCTIONS[name] for kernel in kernels)


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("label", [5, -1, 2**32 + 1])
def test_a_stray_label_is_not_silent_even_without_assertions(monkeypatch, label):
    take_route("triton", monkeypatch)
    try:
        losses = softmax_cross_entropy(leaf(2, 5), torch.tensor([0, label]), reduction="none")
    except Exception as error:  # some versions of the interpreter do check assertions
        assert "out of range" in str(error)
    else:
        assert losses.isnan().tolist() == [False, True]


@pytest.mark.cuda
def test_a_stray_label_trips_a_device_assertion():
    code = """
        import torch, torchnn.functional as F
        F.softmax_cross_entropy(torch.randn(2, 5).cuda(), torch.tensor([0, 5]).cuda()).item()
        """
    assert "device-side assert" in python(code=code, fails=True)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_loss_never_waits_for_the_device():
    logits = leaf(64, 1000, device="cuda")
    labels, weight = labels_for(logits), torch.rand(1000, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        softmax_cross_entropy(logits, labels, weight, label_smoothing=0.1).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.grad.isfinite().all()


@pytest.mark.cuda
def test_cuda_graphs():
    head = torchnn.DenseCrossEntropy(16, 300, device="cuda")
    x, labels = leaf(40, 16, device="cuda"), torch.randint(16, (40,), device="cuda")

    def step():
        loss = head(x, labels) + softmax_cross_entropy(x, labels)
        return loss.detach(), torch.autograd.grad(loss, [x, head.linear.weight])

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    labels[::2] = -100
    graph.replay()
    torch.testing.assert_close(captured, step())


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    logits = leaf(64, 1000, device="cuda:1")
    check(softmax_cross_entropy, cross_entropy, logits, labels_for(logits))


@pytest.mark.triton
def test_a_function_called_directly_cannot_leave_its_tensors(monkeypatch):
    take_route("triton", monkeypatch)
    x, labels = leaf(4, 3), torch.zeros(4, dtype=torch.int64)
    for args in (x, labels[:2]), (x, labels, x[0, :1]), (x[..., None, None], labels), (x, x[:2]):
        with pytest.raises(ValueError, match="wrong shape"):
            torchnn.ops.SoftmaxCrossEntropyFunction.apply(*args)


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton has a driver here")
def test_a_triton_that_cannot_run_gives_way():
    pytest.importorskip("triton")
    with pytest.warns(UserWarning, match="cannot use Triton"):
        assert not torchnn.core.kernel.triton_works.__wrapped__()
