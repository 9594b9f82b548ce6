import pytest
import torch
from torch import nn

import syncnorm
from syncnorm import SyncNormError, merge_running_stats
from tests.support.networks import assert_identical, clone_state, create_images, create_network
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.threads import run_on_threads


def create_layer(mean, var=1.0, batches=1, **options):
    layer = nn.BatchNorm1d(2, **options)
    layer.running_mean.fill_(mean)
    layer.running_var.fill_(var)
    layer.num_batches_tracked.fill_(batches)
    return layer


def merge_on_ranks(size, make, weights=None):
    def run_on_rank(rank, group):
        layer = merge_running_stats(make(rank), group, weight=weights[rank] if weights else 1)
        return [buffer.flatten()[0].item() for buffer in layer.buffers()]

    results = run_on_threads(size, run_on_rank)
    assert results == results[:1] * size
    return results[0]


def test_variance_between_ranks_is_included(ranks, route):
    def run_on_rank(rank):
        layer = nn.BatchNorm1d(2)
        layer.running_mean.fill_(10 * rank - 5)
        merge_running_stats(layer)
        return layer.running_mean.tolist(), layer.running_var.tolist()

    assert ranks.run(2, run_on_rank, env=route) == [([0, 0], [26, 26])] * 2


def test_whole_model_takes_one_exchange_and_a_second_merge_changes_nothing():
    def run_on_rank(rank, group):
        model = create_network()
        for x in create_images(rank, [4] * (rank + 1)):
            model(x)
        before = clone_state(model)
        merge_running_stats(model, group)
        assert group.sequence_number == 1
        after = clone_state(model)
        torch.testing.assert_close(clone_state(merge_running_stats(model, group)), after)
        return before, after

    befores, afters = zip(*run_on_threads(3, run_on_rank), strict=True)
    for path in "15":
        means, variances = (
            torch.stack([state[f"{path}.running_{name}"] for state in befores])
            for name in ("mean", "var")
        )
        assert_close(afters[0][f"{path}.running_mean"], means.mean(0))
        assert_close(afters[0][f"{path}.running_var"], variances.mean(0) + means.var(0, False))
        assert afters[0][f"{path}.num_batches_tracked"] == 3
    assert_identical(afters[0], afters[2])


def test_ranks_are_weighted_by_batch_size():
    assert merge_on_ranks(2, lambda rank: create_layer(4 * rank, 0), weights=[2, 6]) == [3, 3, 1]


def test_cumulative_averages_are_weighted_by_their_batches():
    assert merge_on_ranks(2, lambda r: create_layer(4 * r, 0, [2, 6][r], momentum=None)) == [
        3,
        3,
        6,
    ]


@pytest.mark.parametrize("idle", [0, 1])
def test_rank_that_has_seen_nothing_is_excluded(idle):
    result = merge_on_ranks(
        2, lambda rank: nn.BatchNorm1d(2) if rank == idle else create_layer(7, 2, 5)
    )
    assert result == [7, 2, 5]


def test_large_mean_loses_no_precision():
    assert merge_on_ranks(2, lambda rank: create_layer(1e6 + 2 * rank)) == [1e6 + 1, 2, 1]


def test_frozen_lazy_and_untracked_layers_are_skipped():
    def run_on_rank(rank, group):
        model = nn.Sequential(
            syncnorm.freeze(create_layer(rank)),
            nn.LazyBatchNorm1d(),
            nn.BatchNorm1d(2, track_running_stats=False),
            syncnorm.RunningNorm(2),
        )
        return merge_running_stats(model, group)[0].running_mean[0].item()

    assert run_on_threads(2, run_on_rank) == [0, 1]


def test_single_rank_changes_nothing():
    model = create_network()
    model[1].running_mean.copy_(create_random_tensor(3))
    before = clone_state(model)
    assert_identical(clone_state(merge_running_stats(model)), before)


@pytest.mark.parametrize("fault", ["not finite for 'b'", "out of step"])
def test_error_on_one_rank_changes_nothing_on_any(fault):
    def run_on_rank(rank, group):
        name = "c" if rank and fault == "out of step" else "b"
        model = nn.ModuleDict(
            {"a": create_layer(rank), name: create_layer(torch.nan if rank else 0)}
        )
        before = clone_state(model)
        with pytest.raises(SyncNormError, match=fault):
            merge_running_stats(model, group)
        assert_identical(clone_state(model), before)

    run_on_threads(2, run_on_rank)


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), "2"])
def test_bad_weight(weight):
    with pytest.raises(ValueError, match="`weight` must be"):
        merge_running_stats(create_network(), weight=weight)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.InstanceNorm1d(2, momentum=1.0, track_running_stats=True),
        lambda: syncnorm.SyncBatchNorm(2, momentum=1.0, ghost_batch=2),
    ],
)
def test_average_of_variances_is_averaged(build):
    x, whole = create_random_tensor(6, 2, 5) + torch.arange(6.0).view(6, 1, 1), build().double()
    whole(x)

    def run_on_rank(rank, group):
        layer, part = build().double(), x.split([2, 4])[rank]
        layer(part)
        return merge_running_stats(layer, group, weight=len(part))

    for layer in run_on_threads(2, run_on_rank):
        assert_close(layer.running_mean, whole.running_mean)
        assert_close(layer.running_var, whole.running_var)


def test_running_moments_are_unchanged():
    def run_on_rank(rank, group):
        norm = syncnorm.RunningNorm(2)
        norm(create_random_tensor(4, 2, seed=rank))
        before = clone_state(norm)
        assert_identical(clone_state(merge_running_stats(norm, group)), before)

    run_on_threads(2, run_on_rank)


def test_listed_module_raises():
    class Whitening(nn.Module):
        def forward(self, x):
            return nn.functional.batch_norm(x, None, None, training=True)

    def merge_listed(rank, group):
        model = syncnorm.convert(nn.Sequential(Whitening()), group, also=[Whitening])
        with pytest.raises(syncnorm.SyncNormError, match="'0', converted with `also=`"):
            syncnorm.merge_running_stats(model, group)

    run_on_threads(2, merge_listed)
