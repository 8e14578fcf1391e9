import os

import pytest
import torch
from every_op import OPS, Op
from hypothesis import HealthCheck, settings
from routes import ALWAYS_FUSED, fuse_heads, take_route

import torchnn
from torchnn import _C
from torchnn.core import product
from torchnn.core.multiply import multiply
from torchnn.heads import plan

# Parallel workers inherit this. Their idle threads would otherwise spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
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


def pytest_collection_modifyitems(items):
    def is_duplicate(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        route = params.get("device", params.get("loss_device"))
        return params.get("head_route") == "fused" and route in ALWAYS_FUSED

    items[:] = [item for item in items if not is_duplicate(item)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seed_and_restore():
    torch.manual_seed(0)
    threads, instruction_set = torch.get_num_threads(), _C.instruction_set()
    limits = dict(product.limits)
    yield
    product.set_limits(limits)
    torch.set_num_threads(threads)
    _C.use_instruction_set(instruction_set)


@pytest.fixture
def heads_fused(monkeypatch):
    fuse_heads(monkeypatch)


@pytest.fixture(params=["as chosen", "fused"])
def head_route(request, monkeypatch):
    if request.param == "fused":
        fuse_heads(monkeypatch)


@pytest.fixture
def chunks_of(monkeypatch):
    return lambda rows: monkeypatch.setattr(plan, "chunk_rows", lambda x, n, *_: min(rows, n) or 1)


@pytest.fixture
def products(monkeypatch):
    """The multiply-adds of each product that the chunks ask for."""
    seen, direct = [], multiply.direct

    def counting(out, left, right, addend):
        seen.append(out.numel() * left.shape[1])
        return direct(out, left, right, addend)

    monkeypatch.setattr(multiply, "direct", counting)
    return seen


@pytest.fixture(params=ROUTES)
def device(request, monkeypatch):
    return take_route(request.param, monkeypatch)


@pytest.fixture(
    params=[
        *[route for route in ROUTES if route != "library"],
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
def op(request, plain_device, seed_and_restore, monkeypatch):
    if request.param.endswith("fused"):
        fuse_heads(monkeypatch)
    return Op(request.param, plain_device)
