"""Small programs that follow the manual of the last release still give the same results.

Each program checks its own results, and must never be edited to suit a later release. To confirm a
new one against the release that it was written for:

    PYTHONPATH=../release/src pytest tests/release/test_programs.py
"""

import contextlib
import runpy
from pathlib import Path

import pytest
import torch

DIRECTORY = Path(__file__).parent / "programs"
PROGRAMS = sorted(path.relative_to(DIRECTORY).as_posix() for path in DIRECTORY.glob("*/*.py"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_passes_its_assertions(name, request, tmp_path):
    program = str(DIRECTORY / name)

    def run_program(rank):
        with contextlib.chdir(tmp_path):
            torch.manual_seed(0)
            runpy.run_path(program, run_name="__main__")

    if name.endswith("_on_two_ranks.py"):
        request.getfixturevalue("ranks").run(2, run_program, group_timeout=30)
    else:
        run_program(0)
