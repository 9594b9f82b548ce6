"""`RunningMoments.merge` against the moments of the joined samples."""

import math

import pytest
import torch

from syncnorm import RunningMoments, RunningNorm, SyncNormError
from tests.running.checks import assert_summarizes
from tests.support.oracle import create_random_tensor
from tests.support.threads import run_on_threads

X = create_random_tensor(12, 3) + 1e4


def create_moments(x, group=None, **options):
    moments = RunningMoments(3, group, **options)
    moments.update(x)
    return moments


@pytest.mark.parametrize("sizes", [(5, 7), (0, 12), (12, 0), (1, 2, 9)])
def test_stored_parts_give_the_whole(sizes, tmp_path):
    total = RunningMoments(3)
    for part in X.split(sizes):
        create_moments(part).save_json(tmp_path / "part.json")
        stored = RunningMoments.load_json(tmp_path / "part.json")
        assert total.merge(stored) is total
        assert stored.to_dict() == create_moments(part).to_dict()
    assert_summarizes(total, X, 1e-11)


def test_merge_decays_and_counts_features_as_an_update_does():
    options, gaps = {"half_life": 4, "per_feature": True}, X[5:].clone()
    gaps[0, 1] = math.nan
    merged = (
        create_moments(X[:5], **options)
        .merge(create_moments(gaps, per_feature=True))
        .merge(create_moments(X))
    )
    updated = create_moments(X[:5], **options)
    updated.update(gaps)
    updated.update(X)
    torch.testing.assert_close(merged.state_dict(), updated.state_dict(), rtol=1e-11, atol=0)


def test_shared_moments_count_once_and_each_ranks_own_are_synchronized():
    def run_on_rank(rank, group):
        total, pooled = RunningMoments(3, group), create_moments(X[rank : rank + 1], group)
        pooled.update(X[2:4], sync=False)
        total.merge(pooled).merge(create_moments(X[4:].split([3, 5])[rank]), per_rank=True)
        assert (total.count, total.unsent, pooled.unsent) == (4, [3, 5][rank], 2)
        total.sync()
        return total.to_dict()

    first, second = run_on_threads(2, run_on_rank)
    assert first == second
    assert_summarizes(first, X, 1e-11)


@pytest.mark.parametrize("per_rank", [False, True])
def test_unsent_samples_follow_per_rank(per_rank):
    def merge_and_sync(rank, group):
        total, other = RunningMoments(3, group), RunningMoments(3, group)
        other.update(X.split([5, 7])[rank] if per_rank else X, sync=False)
        total.merge(other, per_rank=per_rank).sync()
        assert_summarizes(total, X, 1e-11)

    run_on_threads(2, merge_and_sync)


def test_merging_different_moments_without_per_rank_raises():
    def merge_and_sync(rank, group):
        total, other = RunningMoments(3, group), RunningMoments(3, group)
        other.update(X[rank], sync=False)
        with pytest.raises(SyncNormError, match=r"different histories.*per_rank=True"):
            total.merge(other).sync()

    run_on_threads(2, merge_and_sync)


HUGE = {"count": 2**63 - 1, "mean": [0] * 3, "var": [1] * 3}


@pytest.mark.parametrize(
    ("other", "kind", "words"),
    [
        (RunningMoments(2), ValueError, r"shape \(2,\).*module has \(3,\)"),
        (RunningMoments(3, per_feature=True), ValueError, "per_feature=True"),
        (RunningMoments.from_dict(HUGE), ValueError, "would exceed"),
        (RunningNorm(3), TypeError, "`moments` of a RunningNorm"),
        (HUGE, TypeError, "from_dict"),
    ],
)
def test_what_does_not_fit_changes_nothing(other, kind, words):
    moments = create_moments(X)
    with pytest.raises(kind, match=words):
        moments.merge(other)
    assert moments.to_dict() == create_moments(X).to_dict()
