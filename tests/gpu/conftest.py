"""In the ordinary run the scenarios use the emulator. `plugin.py` serves `make test-gpu`."""

import pytest


@pytest.fixture
def run_scenario(device_ranks, backend_name, request):
    """Runs Triton's kernels in both orders of warps. Only the slow tests wait for Inductor."""
    env = {} if request.node.get_closest_marker("slow") else {"SCENARIO_WITHOUT_INDUCTOR": "1"}

    def run(run_rank, peers):
        size, backend = (2, "nccl") if peers else (1, None)
        for reverse in "01" if backend_name == "triton" else "0":
            options = {"backend": backend, "env": {**env, "EMU_REVERSE": reverse}}
            results = device_ranks.run(size, lambda rank, device: run_rank(device), **options)
        return results

    return run
