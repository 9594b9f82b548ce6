"""Reading what other libraries store. The files in `stored` follow their source code."""

import json

import numpy as np
import pytest
import torch

from syncnorm import RunningMoments, SyncNormError
from tests.running.checks import STORED, assert_summarizes

ROWS = [[1, 10], [2, 30], [6, 20], [7, 60]]
TRL_VALUES = [1, 2, 3, 4, 5, 10, 20, 30]
RL_GAMES, SKRL, LEROBOT = (
    json.loads((STORED / f"{name}.json").read_text()) for name in ("rl_games", "skrl", "lerobot")
)


def load_text(tmp_path, text, **choices):
    (tmp_path / "given.json").write_text(text)
    return RunningMoments.load_json(tmp_path / "given.json", **choices)


def create_module(state):
    module = torch.nn.Module()
    for key, value in state.items():
        module.register_buffer(key, torch.tensor(value, dtype=torch.float64))
    return module


def test_trls_file(tmp_path):
    assert_summarizes(RunningMoments.load_json(STORED / "trl_running.json"), TRL_VALUES)
    after_one_sample = '{"count": 1.0, "mean": 3.0, "std": Infinity, "var": 1e-23}'
    assert load_text(tmp_path, after_one_sample).mean == 3
    fresh = RunningMoments.from_dict({"count": 1e-24, "mean": 0, "std": 1, "var": 1})
    assert fresh.to_dict() == RunningMoments().to_dict()


def test_rsl_rls_state(tmp_path):
    theirs, rows = torch.nn.Module(), torch.tensor(ROWS).float()
    theirs.register_buffer("_mean", rows.mean(0, keepdim=True))
    theirs.register_buffer("_var", rows.var(0, correction=0, keepdim=True))
    theirs.register_buffer("_std", rows.std(0, correction=0, keepdim=True))
    theirs.register_buffer("count", torch.tensor(4))
    text = json.dumps({key: value.tolist() for key, value in theirs.state_dict().items()})
    for state in (theirs, theirs.state_dict()):
        assert_summarizes(RunningMoments.from_dict(state), ROWS)
    assert_summarizes(load_text(tmp_path, text), ROWS)


@pytest.mark.parametrize("name", ["rl_games", "skrl"])
def test_rl_games_and_skrl(name):
    theirs = create_module({"rl_games": RL_GAMES, "skrl": SKRL}[name])
    assert_summarizes(RunningMoments.load_json(STORED / f"{name}.json"), ROWS)
    for state in (theirs, theirs.state_dict()):
        assert_summarizes(RunningMoments.from_dict(state), ROWS)


def test_whole_checkpoint():
    model = torch.nn.ModuleDict({"norm": torch.nn.BatchNorm1d(2)})
    model["running_mean_std"] = create_module(RL_GAMES)
    checkpoint = {"model": model.state_dict(), "epoch": 3, "optimizer": {"state": {0: {}}}}
    assert_summarizes(RunningMoments.from_dict(checkpoint), ROWS)
    checkpoint["value_preprocessor"] = create_module(SKRL).state_dict()
    with pytest.raises(SyncNormError, match=r"'model\.running_mean_std', 'value_prep.*`feature=`"):
        RunningMoments.from_dict(checkpoint)
    assert_summarizes(RunningMoments.from_dict(checkpoint, feature="value_preprocessor"), ROWS)


def test_lerobot():
    path = STORED / "lerobot.json"
    assert_summarizes(RunningMoments.load_json(path, feature="observation.state"), ROWS)
    camera = RunningMoments.load_json(path, feature="observation.images.top")
    assert camera.shape == (3, 1, 1) and camera.std.flatten().tolist() == [0.25, 0.125, 0.5]
    one = LEROBOT["observation.state"]
    arrays = {f"observation.state/{key}": np.array(value) for key, value in one.items()}
    for state in (one, {"action": one}, arrays):
        assert_summarizes(RunningMoments.from_dict(state), ROWS)


WITHOUT_COUNT = {key: LEROBOT["observation.state"][key] for key in ("mean", "std")}
UNBIASED = {"count": 4, "mean": [4, 30], "std": np.std(ROWS, 0, ddof=1).tolist()}


@pytest.mark.parametrize(
    ("state", "words", "choice"),
    [
        (LEROBOT, "several features: 'observation.state', .*`feature=`", "observation.state"),
        (WITHOUT_COUNT, "number of samples as `count=`", 4),
        (UNBIASED, "two meanings.*`library='trl'`", "trl"),
        ({**WITHOUT_COUNT, "count": 4}, "two meanings.*`library='lerobot'`", "lerobot"),
        ({**SKRL, "running_var": [0, 0], "count": 1}, "'rl_games', 'skrl'.*`library=`", "skrl"),
    ],
    ids=range(5),
)
def test_message_names_the_choice_to_make(tmp_path, state, words, choice):
    with pytest.raises(SyncNormError, match=words) as error:
        load_text(tmp_path, json.dumps(state))
    option = str(error.value).split("`")[1].split("=")[0]
    assert_summarizes(load_text(tmp_path, json.dumps(state), **{option: choice}), ROWS)


@pytest.mark.parametrize(
    ("state", "choices", "words"),
    [
        (LEROBOT, {"feature": "action"}, "no feature 'action'. Its features are 'observation"),
        (SKRL, {"feature": "action"}, "Omit `feature=`"),
        (SKRL, {"count": 9}, "count of its own"),
        (SKRL, {"library": "rl_games"}, "'running_var' is missing"),
        (WITHOUT_COUNT, {"count": -1}, "negative"),
        ({"a": {**UNBIASED, "count": [1, 2]}}, {}, "'a' of .*'count' is .1, 2."),
        ({"a": SKRL, "a.current_count": 9}, {}, "twice"),
    ],
    ids=range(7),
)
def test_choices_that_do_not_fit(state, choices, words):
    with pytest.raises(SyncNormError, match=words):
        RunningMoments.from_dict(state, **choices)


def test_unknown_library():
    with pytest.raises(ValueError, match=r"library must be one of.*skrl"):
        RunningMoments.from_dict(SKRL, library="SKRL")
