import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.backends.contract", "tests.support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript; `make test-oldest` runs this test")


@pytest.fixture(scope="session")
def ranks():
    """Real processes: `ranks.run(2, f)` calls `f(rank)` in each, inside a gloo group."""
    from tests.support.processes import RankPool

    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def device_ranks():
    """Processes on emulated GPUs: `device_ranks.run(2, f)` calls `f(rank,
    device)` in each, inside an "nccl" group that has no CPU backend."""
    from tests.emulator.ranks import DeviceRanks

    pool = DeviceRanks()
    yield pool
    pool.close()


@pytest.fixture(params=["shared memory", "gloo"])
def route(request):
    """The environment that selects the transport between CPU ranks."""
    return {"SYNCNORM_SHM": "1" if request.param == "shared memory" else "0"}


@pytest.fixture(params=["numba", "reference"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("SYNCNORM_KERNELS", request.param)
