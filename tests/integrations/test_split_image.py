"""The example of images that are split over ranks equals one process on the whole images."""

import re
from pathlib import Path

import pytest

from tests.support.scripts import run_script

EXAMPLE = Path(__file__).parents[2] / "examples/split_image.py"


@pytest.mark.parametrize("size", [2, 3])  # with three, one rank has a neighbor on both sides
def test_outputs_and_gradients_are_exact_with_borders_only(ranks, tmp_path, size):
    lines = run_script(ranks, size, EXAMPLE.read_text(), tmp_path).splitlines()
    without, with_borders = ([float(x) for x in re.findall(r"by ([^,]+)", line)] for line in lines)
    assert len(without) == len(with_borders) == 3
    assert all(difference > 0.01 for difference in without)
    assert all(difference < 1e-12 for difference in with_borders)
