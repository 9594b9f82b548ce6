"""Runs `on_device.py` on the emulator, which must be loaded when a process starts."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.emulator.ranks import create_environment_or_skip

# Each new variant of a Triton kernel takes about a second, and the whole contract needs hundreds.
FEW_VARIANTS = (
    "more_channels or semaphores or merge_protects or merge_flags "
    "or constant_channel or many_rows or tags_keep or on_several_ranks"
)


def run_contract(selection, reverse):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "--timeout=0"]
    run = subprocess.run(
        [*command, "tests/backends/on_device.py", "-k", selection],
        cwd=Path(__file__).parents[2],
        env={**create_environment_or_skip(), "EMU_REVERSE": str(int(reverse))},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def test_aten_and_a_part_of_triton():
    run_contract(f"TestAten or {FEW_VARIANTS}", False)


def test_a_part_of_triton_with_warps_in_the_opposite_order():
    run_contract(f"TestTriton and ({FEW_VARIANTS})", True)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("reverse", [False, True])
def test_all_of_triton(reverse):
    run_contract("TestTriton", reverse)
