import gc
import math
import threading
import tracemalloc
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import syncnorm
from syncnorm import RunningMoments, SyncNormWarning
from syncnorm import messages as layer_moments
from syncnorm.running import batch as running_batch
from syncnorm.sync.modes import repeating
from tests.running.checks import assert_summarizes
from tests.support.oracle import create_random_tensor
from tests.support.threads import run_on_threads

ROWS = [[1, 0], [3, 4], [0, 8], [2, 2]]


def make_read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "list": ROWS,
    "tuples": tuple(map(tuple, ROWS)),
    "list of arrays": [np.array(row) for row in ROWS],
    "list of tensors": [torch.tensor(r, dtype=torch.bfloat16, requires_grad=True) for r in ROWS],
    "reversed array": np.array(ROWS[::-1], "float32")[::-1],
    "read-only array": make_read_only(np.array(ROWS, "float32")),
    "Fortran array": np.asfortranarray(ROWS, "float64"),
    "two leading dimensions": torch.tensor(ROWS).view(2, 2, 2),
    "transposed": torch.tensor(ROWS).float().T.contiguous().T,
    "parameter": torch.nn.Parameter(torch.tensor(ROWS).float()),
    "lazily negated": (torch.tensor(ROWS) * -1j).conj().imag,
    **{name: np.array(ROWS, name) for name in ["int8", "uint64", "float16", ">f4", "longdouble"]},
    **{
        str(dtype): torch.tensor(ROWS).to(dtype)
        for dtype in [torch.uint8, torch.half, torch.bfloat16, torch.float8_e4m3fn, torch.double]
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input(form):
    moments = RunningMoments(2)
    assert_summarizes(moments.update(FORMS[form]), ROWS)
    assert_summarizes(moments, ROWS)
    assert torch.equal(moments.std, moments.var.sqrt()) and not moments.mean.requires_grad


def test_single_samples_and_booleans():
    moments = RunningMoments()
    for value in (2.5, np.float32(1), torch.tensor(4), [True, False], np.array(7.0)):
        moments.update(value)
    assert_summarizes(moments, [2.5, 1, 4, 1, 0, 7])


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_integers_keep_their_low_digits(convert):
    batch = RunningMoments().update(convert([2**40 + 1, 2**40 + 3]))
    assert (batch.mean, batch.var) == (2**40 + 2, 1)


def test_integers_beyond_64_bits():
    assert RunningMoments().update([2**70, 3 * 2**70]).mean == 2.0**71


@pytest.mark.parametrize("kernels", ["numba", "reference"])
def test_float32_far_from_zero_is_summed_in_float64(kernels, monkeypatch):
    monkeypatch.setenv("SYNCNORM_KERNELS", kernels)
    x, moments = (create_random_tensor(3000, 3) + 1e4).float(), RunningMoments(3)
    for part in x.split(700):
        moments.update(part)
    assert_summarizes(moments, x, 1e-11)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_16_bit_batch_is_summed_in_float64(dtype):
    x = (create_random_tensor(4096, 32) * 9 + 50).to(dtype)
    assert_summarizes(RunningMoments(32).update(x), x)


@given(
    sizes=st.lists(st.integers(0, 5), min_size=1, max_size=5),
    shape=st.sampled_from([(), (1,), (3,), (2, 9)]),
    half_life=st.sampled_from([None, 4.0]),
    seed=st.integers(0, 99),
)
def test_any_split_over_ranks_and_calls_equals_the_whole(sizes, shape, half_life, seed):
    steps = create_random_tensor(3, sum(sizes), *shape, seed=seed) + 3
    masks = create_random_tensor(3, sum(sizes), seed=seed + 1) > -0.5
    whole = RunningMoments(shape, half_life=half_life)
    for x, mask in zip(steps, masks, strict=True):
        whole.update(x[mask])

    def run_on_rank(rank, group):
        moments = RunningMoments(shape, group, half_life=half_life)
        for x, mask in zip(steps, masks, strict=True):
            x, mask = x.split(sizes)[rank].clone(), mask.split(sizes)[rank]
            x[~mask] = math.nan
            for index in range(min(rank, len(x))):
                moments.update(x[index], mask[index], sync=False)
            moments.update(x[rank:], mask[rank:])
        return moments.to_dict()

    first, *others = run_on_threads(len(sizes), run_on_rank)
    assert all(other == first for other in others)
    assert (first["count"], first["skipped"]) == (masks.sum(), 0)
    for key in ("mean", "var"):
        np.testing.assert_allclose(first[key], getattr(whole, key), rtol=1e-12, atol=1e-14)
    if half_life is None and masks.any():
        assert_summarizes(first, steps[masks])


def test_merge_is_the_layers():
    parts, moments = (
        [create_random_tensor(3, 4) + 5, create_random_tensor(8, 4, seed=1)],
        RunningMoments(4),
    )
    for part in parts:
        moments.update(part)
    count, mean, m2 = layer_moments.merge(
        *(
            layer_moments.Moments(torch.tensor(len(p)).double(), p.mean(0), p.var(0) * (len(p) - 1))
            for p in parts
        )
    )
    torch.testing.assert_close((moments.mean, moments.var), (mean, m2 / count), rtol=1e-14, atol=0)


def test_half_life_weighs_a_sample_by_how_many_followed():
    batches = [create_random_tensor(size, seed=size) + size for size in (5, 1, 0, 12, 3)]
    moments = RunningMoments(half_life=6)
    for batch in batches:
        moments.update(batch)
    values = torch.cat(batches)
    by_age = 0.5 ** (torch.arange(20, -1, -1, dtype=torch.float64) / 6)
    weights = torch.cat([part.mean().expand(len(part)) for part in by_age.split([5, 1, 0, 12, 3])])
    mean = np.average(values, weights=weights)
    assert moments.count == 21
    assert moments.mean.item() == pytest.approx(mean, rel=1e-13)
    var = np.average((values - mean) ** 2, weights=weights)
    assert moments.var.item() == pytest.approx(var, rel=1e-13)


@pytest.mark.parametrize("pieces", [1, 4, 100])
def test_history_decays_alike_however_new_samples_arrive(pieces):
    moments = RunningMoments.from_dict(
        {**RunningMoments(half_life=100).to_dict(), "count": 10**12, "mean": 8.0}
    )
    for part in torch.zeros(100).chunk(pieces):
        moments.update(part)
    assert moments.mean.item() == pytest.approx(4, rel=1e-13)


@pytest.mark.parametrize("count", [2**24, 2**32, 2**60])
def test_count_stays_exact(count):
    moments = RunningMoments.from_dict({"count": count, "mean": 0, "var": 1})
    moments.update([3.0])
    assert moments.count == count + 1
    assert moments.mean.item() == pytest.approx(float(Fraction(3, count + 1)), rel=1e-15, abs=0)
    again = RunningMoments()
    again.load_state_dict(moments.state_dict())
    assert again.count == count + 1


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1e200])
@pytest.mark.parametrize("index", [0, 2, 4])
def test_non_finite_samples_are_excluded_counted_and_reported_once(bad, index):
    rows, moments = [*ROWS[:index], [1, bad], *ROWS[index:]], RunningMoments(2)
    with pytest.warns(SyncNormWarning, match="excluded 1 sample"):
        assert_summarizes(moments.update(rows), ROWS)
    assert moments.update([[bad, bad], [bad, 0], [0, bad]], mask=[1, 1, 0]).count == 0
    assert moments.skipped == 3
    assert_summarizes(moments, ROWS)


def create_table_with_nan(rows=200, columns=20):
    table = create_random_tensor(rows, columns) * 3 + 5
    table[create_random_tensor(rows, columns, seed=1) > 1.28] = math.nan  # a tenth
    table[:, 0], table[7, 1], table[:, 2] = math.nan, math.inf, table[:, 2] * 0 + 0.1
    return table


def test_missing_values_are_excluded_feature_by_feature():
    table = create_table_with_nan()

    def run_on_rank(rank, group):
        moments, local_table = (
            RunningMoments(20, group, per_feature=True),
            table.split([0, 50, 150])[rank],
        )
        moments.update(local_table[:30].numpy(), sync=False)
        assert moments.unsent == len(local_table[:30])
        padded = torch.cat([local_table[30:], torch.ones(2, 20)])
        batch = moments.update(padded, torch.arange(len(padded)) < len(local_table[30:]))
        assert torch.equal(batch.count, torch.cat([table[30:50], table[80:]]).isfinite().sum(0))
        assert moments.count.dtype == torch.int64
        return moments.to_dict()

    state, *others = run_on_threads(3, run_on_rank)
    assert others == [state, state]
    assert [state[key][0] for key in ("count", "skipped", "mean", "var")] == [0, 200, 0, 1]
    assert (state["mean"][2], state["var"][2]) == (0.1, 0)
    for column in range(1, 20):
        values = table[:, column][table[:, column].isfinite()]
        assert_summarizes({key: state[key][column] for key in ("count", "mean", "var")}, values)
        assert state["skipped"][column] == 200 - len(values) < 40


def test_each_feature_decays_by_its_own_count():
    table, moments = create_table_with_nan(40, 5), RunningMoments(5, per_feature=True, half_life=7)
    columns = [RunningMoments(half_life=7) for _ in range(5)]
    for part in table.split([1, 9, 30]):
        moments.update(part)
        for each, values in zip(columns, part.T, strict=True):
            each.update(values[values.isfinite()])
    for key in ("mean", "var"):
        expected = torch.stack([getattr(each, key) for each in columns])
        torch.testing.assert_close(getattr(moments, key), expected, rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize("per_feature", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_channels_of_sharded_images_in_one_call(dtype, per_feature):
    images = (create_random_tensor(5, 3, 4, 6) * 20 + 100).to(dtype)

    def run_on_rank(rank, group):
        moments = RunningMoments(3, group, feature_dim=1, per_feature=per_feature)
        batch = moments.update([[], images[:2].numpy(), images[2:]][rank])
        return {**batch._asdict(), "count": int(torch.as_tensor(batch.count).max())}

    for state in run_on_threads(3, run_on_rank):
        assert_summarizes(state, images.movedim(1, -1).reshape(-1, 3))


def test_feature_dimension_that_does_not_fit():
    with pytest.raises(ValueError, match=r"from 1 on are \(3,\).*\(2, 4, 3\)"):
        RunningMoments(3, feature_dim=1).update(torch.ones(2, 4, 3))
    with pytest.raises(ValueError, match="needs a shape"):
        RunningMoments(feature_dim=1)
    with pytest.raises(ValueError, match="feature_dim must be"):
        RunningMoments((2, 3), feature_dim=-1)


def test_tensor_whose_storage_is_gone():
    moments = RunningMoments(2)
    for size in (0, 8):
        x = torch.ones(4, 2)
        moments.update(x)
        x.untyped_storage().resize_(size)
        with pytest.raises(ValueError, match="freed or shrunk"):
            moments.update(x)
    assert moments.count == 8


def test_repeated_batch_counts_for_nothing(monkeypatch):
    moments = RunningMoments(2)
    moments.update(ROWS, sync=False)
    monkeypatch.setattr(repeating, "active", True)
    monkeypatch.setattr(repeating, "thread_id", threading.get_ident())
    moments.update([[math.nan, 1], [5, 5]], sync=False)
    assert moments.update(torch.ones(3, 2)).count == moments.skipped == 0
    assert_summarizes(moments, ROWS)


def test_large_finite_values_are_kept():
    for x in (torch.tensor([3e38, -3e38]), torch.tensor([1e139, -1e139], dtype=torch.float64)):
        assert_summarizes(RunningMoments().update(x), x)


def test_clean_data_is_read_once(monkeypatch):
    passes, real = [], running_batch._reduce_samples
    monkeypatch.setattr(running_batch, "_reduce_samples", lambda *a: passes.append(a) or real(*a))
    x = torch.ones(8, 2)
    RunningMoments(2).update(x, mask=[1] * 8)
    assert [arguments[1].data_ptr() for arguments in passes] == [x.data_ptr()]


@pytest.mark.parametrize(
    ("x", "mask", "kind", "words"),
    [
        (torch.ones(4, 3), None, ValueError, r"rank 0, running moments.*\(2,\).*\(4, 3\)"),
        (torch.ones(0, 3), None, ValueError, "last dimensions"),
        (1.0, None, ValueError, "last dimensions"),
        (ROWS, [True], ValueError, r"mask of shape \(4,\)"),
        (ROWS, [1, 0.5, 1, 1], ValueError, "0 and 1"),
        ([[1, 2], [3]], None, ValueError, "equally long lists"),
        (None, None, TypeError, "NoneType"),
        ([["1", "2"]], None, TypeError, "real numbers"),
        ([[1j, 2]], None, TypeError, "complex"),
        (torch.ones(1, 2) * 1j, None, TypeError, "complex"),
        (torch.ones(1, 2).to_sparse(), None, TypeError, "dense"),
        (torch.ones(1, 2, device="meta"), None, TypeError, "dense"),
        (np.ma.array(ROWS), None, TypeError, "masked array"),
    ],
)
@pytest.mark.parametrize("sync", [True, False])
def test_bad_input_raises_and_changes_nothing(x, mask, kind, words, sync):
    moments = RunningMoments(2)
    moments.update(ROWS)
    moments.update(ROWS, sync=False)
    before = moments.to_dict()
    with pytest.raises(kind, match=words):
        moments.update(x, mask, sync)
    assert (moments.to_dict(), moments.count, moments.unsent) == (before, 4, 4)


@pytest.mark.parametrize(
    "options",
    [{"shape": 0}, {"shape": (2, -1)}, {"shape": 1.5}, {"half_life": 0}, {"half_life": math.nan}],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RunningMoments(**options)


def test_what_is_read_or_given_is_not_the_state():
    x, moments = np.array(ROWS, float), RunningMoments(2)
    batch = moments.update(x)
    x[:] = 0
    for tensor in (*batch[1:], moments.mean, moments.var):
        tensor.zero_()
    assert_summarizes(moments, ROWS)
    assert_summarizes(moments.to_dict(), ROWS)


def test_local_changes_nothing():
    moments = RunningMoments(2)
    moments.update(ROWS, sync=False)
    with syncnorm.local(moments):
        assert_summarizes(moments.update(ROWS[:2]), ROWS[:2])
        moments.update(ROWS, sync=False)
        syncnorm.sync_moments(moments)
    assert (moments.count, moments.unsent) == (0, 4)


def test_warning_raised_as_an_error_comes_after_the_update():
    moments = RunningMoments()
    with warnings.catch_warnings(), pytest.raises(SyncNormWarning):
        warnings.simplefilter("error")
        moments.update([1, math.nan])
    assert (moments.count, moments.skipped) == (1, 1)


def test_memory_does_not_grow():
    x, moments = torch.randn(16, 64, requires_grad=True), RunningMoments(64)

    def measure_memory_after(updates):
        for step in range(updates):
            moments.update(x * 2, sync=step < updates // 2)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    measure_memory_after(10)
    tracemalloc.start()
    try:
        before = measure_memory_after(10)
        assert measure_memory_after(1000) - before < 8000  # less than one pointer an update
    finally:
        tracemalloc.stop()
