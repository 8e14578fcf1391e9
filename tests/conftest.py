import os
from importlib import import_module

import pytest
import torch
from every_op import OPS, Op
from hypothesis import HealthCheck, settings

import torchnn
from torchnn import _C, backends
from torchnn.backends.cpu import ANY_PRODUCT

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TORCHNN_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
# Every way in which an op can be computed. "eager" is what a device without kernels gets, and
# "library" sends all products to torch.
ROUTES = [*_C.supported_instruction_sets(), "reference", "eager", "library", CUDA]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seed_and_restore():
    torch.manual_seed(0)
    threads, instruction_set = torch.get_num_threads(), _C.instruction_set()
    yield
    torch.set_num_threads(threads)
    _C.use_instruction_set(instruction_set)


@pytest.fixture(autouse=True)
def heads_fused(monkeypatch):
    """A head as small as the tests' would run as Dense and the loss, which have their own tests."""
    monkeypatch.setattr(torchnn.functional, "is_faster_unfused", lambda *_: False)


@pytest.fixture
def small_heads_unfused(heads_fused, monkeypatch):
    monkeypatch.setattr(torchnn.functional, "is_faster_unfused", backends.is_faster_unfused)


def take_route(route, monkeypatch):
    """Makes the ops take this route, and returns the device to put tensors on."""
    if route == "cuda":
        return "cuda"
    if route in ("reference", "eager"):
        monkeypatch.setattr(backends, "cpu", getattr(backends, route))
    elif route == "triton":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("with a GPU, these cases run on it")
        pytest.importorskip("triton")
        monkeypatch.setattr(backends, "cpu", import_module("torchnn.backends.cuda").cuda)
    else:
        limit = 0 if route == "library" else ANY_PRODUCT
        monkeypatch.setattr(backends.cpu, "limits", dict.fromkeys(backends.cpu.limits, limit))
        if route != "library":
            _C.use_instruction_set(route)
    return "cpu"


@pytest.fixture(params=ROUTES)
def device(request, monkeypatch):
    return take_route(request.param, monkeypatch)


@pytest.fixture(
    params=[
        *[route for route in ROUTES if route not in ("eager", "library")],
        pytest.param(
            "triton",
            # The interpreter computes with NumPy, which remarks on every infinity.
            marks=[pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")],
        ),
    ]
)
def loss_device(request, monkeypatch):
    return take_route(request.param, monkeypatch)


@pytest.fixture(params=["cpu", CUDA])
def plain_device(request):
    """A device with its default route, for what does not depend on the kernel."""
    return request.param


@pytest.fixture(params=_C.supported_instruction_sets())
def instruction_set(request):
    _C.use_instruction_set(request.param)
    assert torchnn.build_info()["instruction_set"] == request.param


@pytest.fixture(params=OPS)
def op(request, plain_device, seed_and_restore):
    return Op(request.param, plain_device)
