"""What earlier releases pickled still loads, and computes what it computed then."""

import io
import re
from pathlib import Path

import pytest
import torch

from tests.release import behavior
from tests.support.oracle import assert_close

RELEASES = sorted((Path(__file__).parent / "stored").iterdir())
CASES = {
    f"{release.name}/{name}": (release / f"{name}.pt", case)
    for release in RELEASES
    for name, case in torch.load(release / "expected.pt").items()
}


def load_pickle(file):
    return torch.load(file, weights_only=False)


def save_and_load(stored):
    file = io.BytesIO()
    torch.save(stored, file)
    return load_pickle(io.BytesIO(file.getvalue()))


def assert_same_results(actual, expected, where="results"):
    """Today's results may have more keys than the release's."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), where
        for key in expected:
            assert_same_results(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            actual,
            expected,
            rtol=1e-10,
            atol=1e-10,
            equal_nan=True,
            msg=lambda text: f"{where}: {text}",
        )
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        assert_same_results(dict(enumerate(actual)), dict(enumerate(expected)), where)
    else:
        expected_value = (
            pytest.approx(expected, rel=1e-10) if isinstance(expected, float) else expected
        )
        assert actual == expected_value, where


@pytest.mark.parametrize("name", CASES)
def test_it_computes_what_the_release_computed(name):
    file, case = CASES[name]
    describe = getattr(behavior, re.sub("^of_", "describe_", case["function"]))  # as 0.2.0 named it
    assert_same_results(describe(load_pickle(file), case["input"]), case["results"])
    if (
        describe is not behavior.describe_vec_normalize
    ):  # SB3 cannot save one without its environments
        assert_same_results(
            describe(save_and_load(load_pickle(file)), case["input"]), case["results"]
        )


@pytest.mark.parametrize("name", [n for n in CASES if CASES[n][1]["results"].get("state after")])
def test_a_state_dict_of_running_moments_loads_strictly(name):
    file, case = CASES[name]
    model, results = load_pickle(file), case["results"]
    model.load_state_dict(results["state after"])
    assert_close(model.eval()(case["input"]), results["reverted eval"])


@pytest.mark.parametrize("name", [n for n in CASES if n.endswith(("/group", "/group-torch-sync"))])
def test_a_stored_group_pools_over_its_ranks(ranks, name):
    file, case = CASES[name]
    x = case["input"]

    def run_model(rank):
        return torch.load(file, weights_only=False)(x.split([2, 4])[rank]).detach()

    assert_close(torch.cat(ranks.run(2, run_model)), case["results"]["train"]["output"])
