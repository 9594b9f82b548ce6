import copy
import json
import math
import os
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from syncnorm import RunningMoments, RunningNorm, SyncNormError
from syncnorm.running import formats
from tests.running.checks import STORED, assert_summarizes

# The files in `stored` were written after these rows, and must load for ever.
ROWS = [[1, 10], [2, 30], [6, 20], [7, 60]]
GOOD = json.loads((STORED / "format1.json").read_text())
TRL = json.loads((STORED / "trl_running.json").read_text())


def create_updated_moments(**options):
    moments = RunningMoments(2, **options)
    moments.update(ROWS)
    return moments


def load_content(tmp_path, content):
    path = tmp_path / "given.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return RunningMoments.load_json(path)


def test_stored_formats_still_load(tmp_path):
    from_state_dict = RunningNorm(2)
    from_state_dict.load_state_dict(torch.load(STORED / "format1.pt", weights_only=True))
    from_pickle = pickle.loads((STORED / "format1.pickle").read_bytes())
    from_json = RunningMoments.load_json(STORED / "format1.json")
    for moments in (from_state_dict.moments, from_pickle.moments, from_json):
        assert moments.skipped == 1
        assert_summarizes(moments, ROWS)
    from_json.save_json(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == (STORED / "format1.json").read_text()
    assert from_pickle(torch.tensor([[1e3, 30]])).tolist() == [[1.5, 0]]
    assert from_pickle.moments.count == 5


def test_formats_with_buffers_and_new_options_still_load(tmp_path):
    """These were written after ROWS and one more row, [NaN, 30]."""
    options = {"feature_dim": 1, "per_feature": True, "half_life": 1e18}
    from_state_dict = RunningNorm(2, **options)
    from_state_dict.load_state_dict(torch.load(STORED / "buffers.pt", weights_only=True))
    from_pickle = pickle.loads((STORED / "buffers.pickle").read_bytes())
    from_json = RunningMoments.load_json(STORED / "per_feature.json")
    expected = {**GOOD, "count": [4, 5], "skipped": [1, 0], "var": [6.5, 280], "feature_dim": 1}
    for moments in (from_state_dict.moments, from_pickle.moments, from_json):
        assert moments.to_dict() == {**expected, "half_life": 1e18}
        assert moments.update(torch.ones(1, 2, 3)).count.tolist() == [3, 3]
    portable = pickle.loads((STORED / "portable.pickle").read_bytes())
    assert portable(torch.tensor([[1e3, 30]])).tolist() == [[1.5, 0]]


def test_one_count_loads_into_a_count_for_each_feature():
    moments = RunningMoments(2, per_feature=True)
    moments.load_state_dict(create_updated_moments().state_dict())
    assert moments.count.tolist() == [4, 4]


@given(
    mean=st.lists(st.floats(-1e140, 1e140), min_size=2, max_size=2),
    var=st.lists(st.floats(0, 1e280), min_size=2, max_size=2),
    count=st.integers(0, 2**63 - 1),
)
def test_values_come_back_bit_for_bit(tmp_path, mean, var, count):
    state = {**GOOD, "count": count, "mean": mean, "var": var}
    RunningMoments.from_dict(state).save_json(tmp_path / "moments.json")
    again = RunningMoments.load_json(tmp_path / "moments.json")
    assert again.count == count
    assert again.mean.numpy().tobytes() == np.array(mean).tobytes()
    assert again.var.numpy().tobytes() == np.array(var).tobytes()


@pytest.mark.parametrize("half_life", [None, 3])
def test_every_copy_continues_with_the_same_bits(half_life):
    moments, by_state_dict = (
        create_updated_moments(half_life=half_life),
        RunningMoments(2, half_life=half_life),
    )
    moments.update([[0.1, 0.7]])
    by_state_dict.load_state_dict(moments.state_dict())
    copies = [copy.deepcopy(moments), copy.copy(moments), pickle.loads(pickle.dumps(moments))]
    copies += by_state_dict, RunningMoments.from_dict(moments.to_dict())
    for each in (moments, *copies):
        each.update([[0.3, 1 / 3]])
    assert all(each.to_dict() == moments.to_dict() for each in copies) and moments.count == 6


def test_unsent_samples_of_one_process_are_saved_and_loading_replaces_them():
    moments = RunningMoments(2)
    moments.update(ROWS, sync=False)
    assert_summarizes(moments.to_dict(), ROWS)
    moments.load_state_dict(moments.state_dict())
    moments.sync()
    assert_summarizes(moments, ROWS)


def test_loading_makes_no_python_object_for_each_feature():
    moments = RunningMoments(20_000, per_feature=True)
    moments.update(torch.rand(2, 20_000))
    state = copy.deepcopy(moments.state_dict())
    tracemalloc.start()
    try:
        moments.load_state_dict(state)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * sum(tensor.nbytes for tensor in state.values())


def test_safetensors():
    from safetensors.torch import load, save

    again = RunningMoments(2)
    again.load_state_dict(load(save(create_updated_moments().state_dict())))
    assert_summarizes(again, ROWS)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"count_digits": -torch.ones(8)}, "'count_digits' holds -1.0, which is negative"),
        ({"count_digits": torch.full((8,), 255)}, "too large"),
        ({"count_digits": torch.ones(3)}, r"has shape \(3,\)"),
        ({"count_digits": torch.ones(2, 8)}, "differ in shape"),
        ({"count_digits": torch.ones(2, 8), "skipped_digits": torch.ones(2, 8)}, "per_feature"),
        ({"running_var": torch.tensor([1, math.nan])}, "not finite"),
        ({"running_mean": torch.ones(3), "running_var": torch.ones(3)}, "size mismatch"),
        ({"running_mean": torch.ones(2, device="meta")}, "meta device"),
        ({"running_var": None}, "Missing key"),
    ],
)
def test_bad_state_dict_changes_nothing(change, words):
    state, moments = {**RunningMoments(2).state_dict(), **change}, create_updated_moments()
    with pytest.raises(RuntimeError, match=words):
        moments.load_state_dict({key: value for key, value in state.items() if value is not None})
    assert_summarizes(moments, ROWS)


def test_missing_and_unexpected_keys_are_reported():
    result = RunningNorm(2).load_state_dict({"moments.other": torch.ones(1)}, strict=False)
    assert result.unexpected_keys == ["moments.other"] and len(result.missing_keys) == 5


@pytest.mark.parametrize("state", [GOOD, TRL], ids=["ours", "TRL"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_line_ends_and_extra_keys(tmp_path, state, encoding):
    extra = {"note": 'café \\"' + "[" * 99, "format": "pt", "loss": [math.nan, {"count": "x"}]}
    text = json.dumps({**extra, **state}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    expected = RunningMoments.from_dict(state).to_dict()
    assert load_content(tmp_path, text.encode(encoding)).to_dict() == expected


@pytest.mark.parametrize("name", ["format1.json", "per_feature.json"])
def test_whole_numbers_written_with_a_point(tmp_path, name):
    original = (STORED / name).read_text()
    text = json.dumps(json.loads(original, parse_int=float))
    assert json.dumps(load_content(tmp_path, text).to_dict()) == json.dumps(json.loads(original))


DAMAGED = [
    *[
        ({k: v for k, v in GOOD.items() if k != key}, f"'{key}' is missing")
        for key in list(GOOD)[1:]
    ],
    ({**GOOD, "syncnorm_format": 2}, "format 2.*Upgrade"),
    ({**GOOD, "syncnorm_format": 0}, "start at 1"),
    ({**GOOD, "count": -1}, "'count' is -1, which is negative"),
    ({**GOOD, "count": 1.5}, "not a whole number"),
    ({**GOOD, "count": 10**400}, "too large"),
    ({**GOOD, "count": "4"}, "not a number"),
    ({**GOOD, "count": True}, "not a number"),
    ({**GOOD, "var": [1, -1e-9]}, "'var' holds -1e-09, which is negative"),
    ({**GOOD, "var": [1, math.inf]}, "not finite"),
    ({**GOOD, "mean": [math.nan, 0]}, "not finite"),
    ({**GOOD, "mean": [-1e200, 0]}, "too large"),
    ({**GOOD, "mean": [10**400, 0]}, "too large"),
    ({**GOOD, "mean": [1, None]}, "not a number"),
    ({**GOOD, "mean": [1.5, True]}, "not a number"),
    ({**GOOD, "mean": [1, [2]]}, "differ in length"),
    ({**GOOD, "mean": [1, 2, 3]}, r"shape \(3,\).*shape \(2,\)"),
    ({**GOOD, "shape": [10**9, 10**9]}, "'shape' is"),
    ({**GOOD, "shape": None}, "'shape' is None"),
    ({**GOOD, "half_life": -1}, "half_life"),
    ({**GOOD, "feature_dim": "1"}, "feature_dim"),
    ({**GOOD, "count": [4, 4]}, r"'skipped' has shape \(\)"),
    ({**GOOD, "count": [4, -4], "skipped": [0, 0]}, "'count' holds -4, which is negative"),
    ({**GOOD, "count": [4, 0.5], "skipped": [0, 0]}, "not a whole number"),
    ({**TRL, "count": math.nan}, "not finite"),
    ({**TRL, "count": -0.2}, "negative"),
    ({**TRL, "std": -1}, "'std' holds -1.0, which is negative"),
    ({"count": 1, "mean": [], "var": []}, "positive integers"),
    ({"count": 1, "_mean": [1, 2], "_var": [1, 2]}, "starts with 1"),
    ([GOOD], "holds a list"),
]


@pytest.mark.parametrize(("state", "words"), DAMAGED, ids=[words for _, words in DAMAGED])
def test_corrupt_states(tmp_path, state, words):
    with pytest.raises(SyncNormError, match=rf"given\.json.*{words}"):
        load_content(tmp_path, json.dumps(state))
    with pytest.raises(SyncNormError, match=words):
        RunningMoments.from_dict(state)


def test_every_truncation(tmp_path):
    text = (STORED / "format1.json").read_text().rstrip()
    for end in range(len(text)):
        with pytest.raises(SyncNormError, match=r"given\.json.*truncated"):
            load_content(tmp_path, text[:end])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"[" * 10**6, "nested too deeply"),
        (b'{"a":' * 10**6, "nested too deeply"),
        (b'{"a":' * 33 + b"1" + b"}" * 33, "'mean' is missing"),
        (b'{"count": 1, "var": 1, "mean": ' + b"[" * 900 + b"]" * 900 + b"}", "has no shape"),
        (b'{"a": "' + b'\\"' * 10**6, "truncated"),
        (b'{"count": 1, "count": 2}', "twice"),
        (b"1" * 10**5, "digits"),
        (b"count: 1", "not valid JSON.*line 1"),
        ((STORED / "format1.pt").read_bytes(), "not valid JSON"),
    ],
    ids=range(9),
)
def test_invalid_json_raises(tmp_path, content, words):
    with pytest.raises(SyncNormError, match=rf"given\.json.*{words}"):
        load_content(tmp_path, content)


def test_size_limit(tmp_path, monkeypatch):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(2**32)
    with pytest.raises(SyncNormError, match=r"huge\.json.*limit of 32 MiB"):
        RunningMoments.load_json(tmp_path / "huge.json")
    monkeypatch.setattr(formats, "MAX_FILE_BYTES", 50)
    with pytest.raises(SyncNormError, match="would not load"):
        create_updated_moments().save_json(tmp_path / "new.json")
    assert os.listdir(tmp_path) == ["huge.json"]


def test_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "moments.json"
    create_updated_moments().save_json(path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*moments\.json"):
        RunningMoments(2).save_json(path)
    assert os.listdir(tmp_path) == ["moments.json"]
    assert_summarizes(RunningMoments.load_json(path), ROWS)


def test_missing_paths_are_named(tmp_path):
    for use in (create_updated_moments().save_json, RunningMoments.load_json):
        with pytest.raises(FileNotFoundError, match=r"moments\.json"):
            use(tmp_path / "nowhere" / "moments.json")


@pytest.mark.skipif(sys.platform == "win32", reason="pipes")
def test_saving_replaces_nothing_but_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(tmp_path / "pipe")
    for name in ("pipe", "link"):
        with pytest.raises(OSError, match=f"Not a regular file.*{name}"):
            create_updated_moments().save_json(tmp_path / name)
    for path in (tmp_path, f"{tmp_path}/folder/", f"{tmp_path}/folder/.", ""):
        with pytest.raises(IsADirectoryError, match="name of a file"):
            create_updated_moments().save_json(path)
    assert sorted(os.listdir(tmp_path)) == ["link", "pipe"] and (tmp_path / "pipe").is_fifo()


@pytest.mark.skipif(sys.platform == "win32", reason="names")
def test_names_are_escaped_in_messages(tmp_path):
    path = tmp_path / "a\nb\x1b[2J.json"
    path.write_text(json.dumps({"c\n": TRL, "d\x1b": TRL}))
    for use in (
        RunningMoments.load_json,
        lambda path: create_updated_moments().save_json(path / "x"),
    ):
        with pytest.raises((SyncNormError, OSError), match=r"a\\nb\\x1b") as error:
            use(path)
        assert str(error.value).isprintable()


@pytest.mark.skipif(sys.platform == "win32", reason="links and modes")
def test_saving_keeps_links_and_modes(tmp_path):
    target, link = tmp_path / "target.json", tmp_path / "latest.json"
    target.touch(0o600)
    link.symlink_to(target)
    create_updated_moments().save_json(link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert_summarizes(RunningMoments.load_json(target), ROWS)
