"""The options and fixtures of `make test-gpu`, and its division into parts."""

import contextlib
import time
import zlib

import pytest
import torch

from tests import emulator
from tests.gpu import workers

pytest.register_assert_rewrite("tests.backends")

CONTRACT_PARTS = ("contract-1", "contract-2", "contract-3")
# The most valuable come first. Most of a part's time goes into compiling kernels.
PARTS = ("first", "models", "layers", "compiled", "peer", *CONTRACT_PARTS, "aten", "aten-compiled")
# A part stops with a report after this time, before a limit of ten minutes would kill it.
PART_SECONDS = 510
STARTED, PEERS = pytest.StashKey(), pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--part", choices=PARTS, help="run one part, which fits into ten minutes")


def pytest_configure(config):
    if not torch.cuda.is_available():
        raise pytest.UsageError(workers.NO_GPU)
    config.stash[STARTED] = time.monotonic()
    config.stash[PEERS] = workers.Workers(workers.get_world_size())
    config.add_cleanup(config.stash[PEERS].close)


def get_part(item):
    if item.cls is not None:  # the contract of a backend
        if item.cls.name != "triton":
            return "aten"
        return CONTRACT_PARTS[zlib.crc32(item.name.encode()) % len(CONTRACT_PARTS)]
    if item.path.name == "test_peer_scenarios.py":
        return "peer"
    compiles = item.path.name == "test_compiled_scenarios.py"
    if item.callspec.params["backend_name"] == "aten":
        return "aten-compiled" if compiles else "aten"
    if compiles:
        return "compiled"
    if hasattr(item.function, "is_essential"):
        return "first"
    return "layers" if item.path.name == "test_layer_scenarios.py" else "models"


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: PARTS.index(get_part(item)))
    if part := config.getoption("part"):
        config.hook.pytest_deselected(items=[item for item in items if get_part(item) != part])
        items[:] = [item for item in items if get_part(item) == part]


def pytest_runtest_teardown(item, nextitem):
    limited = item.config.getoption("part") and not emulator.is_active()
    if limited and nextitem and time.monotonic() - item.config.stash[STARTED] > PART_SECONDS:
        item.session.shouldfail = "Out of time. Run this part again: compiled kernels are cached."


def pytest_terminal_summary(terminalreporter, config):
    is_parallel = config.pluginmanager.has_plugin("dsession")  # xdist's workers have the ranks
    ranks = "several processes" if is_parallel else config.stash[PEERS].describe()
    terminalreporter.write_line(f"{workers.describe_machine()}; {ranks}")


@pytest.fixture(scope="session")
def run_scenario(pytestconfig):
    with contextlib.closing(workers.Workers(1)) as one_process:
        yield lambda run_rank, peers: (pytestconfig.stash[PEERS] if peers else one_process).run(
            run_rank
        )
