"""The peer-memory transport: its kernel with ranks as streams, and other scenarios on top of it."""

import functools
from unittest import SkipTest

import pytest

from tests import emulator
from tests.gpu import (
    peer,
    test_compiled_scenarios,
    test_graph_scenarios,
    test_layer_scenarios,
    test_norm_scenarios,
)
from tests.gpu.scenario import run_in_one_process, run_on_ranks

pytestmark = pytest.mark.slow  # The ordinary run has tests/transports/test_peer.py.

# These go on after a mismatch, which this transport does not allow.
EXCLUDED = ("test_a_compiled_layer_keeps_its_guards",)


@pytest.fixture
def run_scenario(run_scenario):
    def run(function, peers):
        wrapped = functools.partial(peer.run_with_peer_transport, function)
        return run_scenario(wrapped if peers else function, peers)

    return run


@run_on_ranks
def test_gathers_keep_bits_and_sums_are_in_rank_order(device):
    peer.check_collectives(device)


@run_in_one_process
@pytest.mark.parametrize("size", [2, 3, 8])
def test_ranks_as_concurrent_streams(device, size):
    if emulator.is_active():
        raise SkipTest("the emulator runs one kernel at a time")
    peer.check_streams(device, size)


for module in (
    test_layer_scenarios,
    test_norm_scenarios,
    test_graph_scenarios,
    test_compiled_scenarios,
):
    for name, test in vars(module).items():
        if getattr(test, "has_peers", False) and name not in EXCLUDED:
            globals()[name] = test
