"""Each example is launched as its first line says, and must print what one process prints."""

import io
import os
import re
import runpy
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from tests.support.launching import TORCHRUN, run_python

EXAMPLES = Path(__file__).parents[2] / "examples"


def parse_result(output):
    (number,) = re.findall(r"^result (\S+)$", output, re.MULTILINE)
    return float(number)


def launch_example(arguments, directory):
    job = run_python(*arguments, directory=directory)
    assert job.returncode == 0, job.stderr
    return parse_result(job.stdout)


def run_single_process(ranks, script):
    """In a process of the pool, which has imported PyTorch already."""

    def run_rank(rank, start_group):
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        output = io.StringIO()
        with (
            mock.patch("sys.argv", [script, "1"]),
            redirect_stdout(output),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")  # Lightning's advice
            runpy.run_path(script, run_name="__main__")
        return parse_result(output.getvalue())

    return ranks.run(1, run_rank, start_group=False)[0]


@pytest.mark.parametrize(
    ("name", "launcher"), [("ddp", TORCHRUN), ("gan", TORCHRUN), ("lightning_trainer", [])]
)
def test_two_processes_print_what_one_prints(ranks, tmp_path, name, launcher):
    script = str(EXAMPLES / f"{name}.py")
    assert launch_example([*launcher, script], tmp_path) == pytest.approx(
        run_single_process(ranks, script), abs=1e-4
    )
