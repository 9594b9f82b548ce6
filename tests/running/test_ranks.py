"""Faults of running statistics on several ranks, over shared memory and over gloo."""

import copy
import io
import json
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from syncnorm import RunningMoments, RunningNorm, SyncNormError, SyncNormWarning
from tests.running.checks import assert_summarizes, get_sequence_number
from tests.support.oracle import create_random_tensor
from tests.support.threads import collect_thread_outcomes, run_on_threads


def assert_all_equal(results):
    assert all(result == results[0] for result in results)
    return results[0]


def test_normalizers_do_not_drift_apart(ranks, route):
    def run_on_rank(rank):
        moments = RunningMoments(3)
        batch = moments.update(torch.full((6, 3), 4.0) if rank else torch.zeros(2, 3))
        assert get_sequence_number(moments) == 1
        return [(m.count, m.mean.tolist(), m.var.tolist()) for m in (batch, moments)]

    assert assert_all_equal(ranks.run(2, run_on_rank, env=route)) == [(8, [3.0] * 3, [3.0] * 3)] * 2


def test_history_is_not_merged_again(ranks, route):
    values = create_random_tensor(10, 2, 100)

    def run_on_rank(rank):
        moments = RunningMoments()
        for step, both in enumerate(values):
            moments.update(both[rank], sync=False)
            assert (moments.count, moments.unsent) == (200 * step, 100)
            moments.sync()
        moments.sync()
        return moments.to_dict()

    state = assert_all_equal(ranks.run(2, run_on_rank, env=route))
    assert state["count"] == 2000
    assert_summarizes(state, values.flatten())


def test_empty_ranks_cancellation_and_padding(ranks, route):
    sequences = create_random_tensor(2, 2, 10, 3)
    masks = torch.arange(10) < torch.tensor([[10, 3], [6, 0]])[..., None]

    def run_on_rank(rank):
        moments = RunningMoments(2)
        assert moments.update([]).count == moments.count == 0
        moments.update([[10000.0, 7]] if rank else torch.empty(0, 2))
        moments.update(torch.tensor([[10001.0 + rank, 7]]))
        before = moments.to_dict()
        moments.update([])
        assert moments.to_dict() == before
        assert before["var"] == [pytest.approx(2 / 3, rel=1e-15), 0]
        for padding in (0, 1e6, math.nan):
            padded = torch.where(masks[rank, ..., None], sequences[rank], padding)
            assert_summarizes(RunningMoments(3).update(padded, masks[rank]), sequences[masks])
        return before

    assert_all_equal(ranks.run(2, run_on_rank, env=route))


def test_uneven_calls_pair_and_return_only_the_batch(ranks, route):
    def run_on_rank(rank):
        moments = RunningMoments()
        for value in range(3 * rank):
            assert moments.update([value], sync=False).count == 1
        assert_summarizes(moments.update([10 + rank]), [10, 11])
        moments.update([20]) if rank else moments.sync()
        assert get_sequence_number(moments) == 2
        return moments.to_dict()

    assert_summarizes(assert_all_equal(ranks.run(2, run_on_rank, env=route)), [0, 1, 2, 10, 11, 20])


def test_one_overflow_affects_no_other_sample(ranks, route):
    values = create_random_tensor(5, 2, 4, 3).float()
    values[2, 1, 0, 1] = math.inf

    def run_on_rank(rank):
        norm = RunningNorm(3)
        with pytest.warns(SyncNormWarning, match="excluded 1 sample") as caught:
            outputs = [norm(step[rank]) for step in values]
        assert len(caught) == 1
        assert bool(outputs[2].isfinite().all()) == (rank == 0)
        return norm.moments.to_dict()

    state = assert_all_equal(ranks.run(2, run_on_rank, env=route))
    assert state["skipped"] == 1
    assert_summarizes(state, values[values.isfinite().all(-1)])


def test_state_saves_when_distributed(ranks, route, tmp_path):
    def run_on_rank(rank):
        moments = RunningMoments(2)
        moments.update(create_random_tensor(3 + rank, 2, seed=rank))
        file, again = io.BytesIO(), RunningMoments(2)
        if rank == 0:  # reading and saving are one rank's business
            torch.save(moments.state_dict(), file)
            again.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            assert again.to_dict() == json.loads(json.dumps(moments.to_dict()))
            assert torch.equal(again.std, moments.std)
        for _ in range(10):
            moments.save_json(tmp_path / "moments.json")
            assert (
                RunningMoments.load_json(tmp_path / "moments.json").to_dict() == moments.to_dict()
            )
        assert get_sequence_number(moments) == 1
        return moments.to_dict()

    state, alone = (
        assert_all_equal(ranks.run(2, run_on_rank, env=route)),
        RunningMoments(2).to_dict(),
    )
    assert {k: type(v) for k, v in state.items()} == {k: type(v) for k, v in alone.items()}
    assert type(state["count"]) is int
    assert [path.name for path in tmp_path.iterdir()] == ["moments.json"]


@pytest.mark.parametrize("size", [1, 3])
def test_resume_on_another_world_size(ranks, route, size):
    early, late = create_random_tensor(9, 2), create_random_tensor(7, 2, seed=1) + 2

    def run_first_job(rank):
        moments = RunningMoments(2)
        moments.update(early.tensor_split(2)[rank])
        return moments.state_dict()

    saved = ranks.run(2, run_first_job, env=route)[0]

    def run_resumed_job(rank):
        moments = RunningMoments(2)
        moments.load_state_dict(saved)
        moments.update(late.tensor_split(size)[rank])
        return moments.to_dict()

    assert_summarizes(
        assert_all_equal(ranks.run(size, run_resumed_job, env=route)), torch.cat([early, late])
    )


def test_constant_rewards_then_eval(ranks, route):
    def run_on_rank(rank):
        norm = RunningNorm()
        assert torch.equal(norm(torch.full((3 + rank,), 5.0)), torch.zeros(3 + rank))
        before = norm.moments.to_dict()
        if rank == 0:
            with syncnorm.local(norm):
                norm(torch.full((4,), 100.0))
            assert norm.eval()(torch.full((4,), 100.0)).isfinite().all()
        assert norm.moments.to_dict() == before and get_sequence_number(norm.moments) == 1
        return before

    assert_summarizes(assert_all_equal(ranks.run(2, run_on_rank, env=route)), [5] * 7)


def test_ddp_neither_loses_nor_duplicates_unsent_samples(ranks, route):
    values = create_random_tensor(3, 2, 4, 3).float()

    def run_on_rank(rank):
        norm = RunningNorm(3, sync=False)
        norm(values[0, rank])
        # The batch norm has buffers, so DDP broadcasts at construction and at each forward.
        model = nn.parallel.DistributedDataParallel(nn.Sequential(norm, nn.BatchNorm1d(3).eval()))
        (model(values[1, rank]).sum() + model(values[2, rank]).sum()).backward()
        assert norm.moments.unsent == 12
        syncnorm.sync_moments(model)
        return norm.moments.to_dict()

    assert_summarizes(assert_all_equal(ranks.run(2, run_on_rank, env=route)), values.view(-1, 3))


def test_saving_unsent_samples_raises_and_loses_nothing(ranks, route, tmp_path):
    def save_before_sync(rank):
        moments, path = RunningMoments(), tmp_path / f"{rank}.json"
        moments.update([rank])
        moments.update([10] * rank, sync=False)  # rank 0 has none, but knows that others may
        for save in (
            moments.to_dict,
            moments.state_dict,
            lambda: moments.save_json(path),
            lambda: pickle.dumps(moments),
            lambda: pickle.dumps(syncnorm.revert(copy.deepcopy(moments))),
        ):
            with pytest.raises(SyncNormError, match=r"unsent samples.*`sync\(\)`"):
                save()
        assert not path.exists()
        with syncnorm.local(moments):
            assert_summarizes(moments.to_dict(), [0, 1] + [10] * rank)
        for module in (copy.deepcopy(moments), moments):
            module.sync()
            assert_summarizes(module.to_dict(), [0, 1, 10])

    ranks.run(2, save_before_sync, env=route)


def test_several_in_one_exchange(ranks, route):
    shapes = {"camera": (3, 20, 20), "joints": (5,), "reward": ()}
    data = {key: create_random_tensor(5, *shape) for key, shape in shapes.items()}

    def run_on_rank(rank):
        keys = sorted(shapes, reverse=bool(rank))
        several = {key: RunningMoments(shapes[key]) for key in keys}
        several["again"] = several["joints"]
        for key in keys:
            if key != "reward":
                several[key].update(data[key].tensor_split(2)[rank], sync=False)
            elif rank:
                several[key].update(data[key], sync=False)
        syncnorm.sync_moments(several)
        assert get_sequence_number(several["reward"]) == 1
        return {key: several[key].to_dict() for key in keys}

    for key, state in assert_all_equal(ranks.run(2, run_on_rank, env=route)).items():
        assert_summarizes(state, data[key])


def test_ranks_that_are_desynchronized_get_an_error_and_keep_their_samples(ranks, route):
    def run_on_rank(rank):
        model = syncnorm.convert(nn.ModuleDict({"a": RunningMoments(), "b": RunningMoments()}))
        model["a"].update([rank], sync=False)
        with pytest.raises(SyncNormError, match=r"(?s)out of step.*moments 'a'.*moments 'b'"):
            model["ab"[rank]].update([100])
        with pytest.raises(SyncNormError, match=r"(?s)\(2, 3\).*\(3, 2\)"):
            RunningMoments((3, 2) if rank else (2, 3)).sync()
        with pytest.raises(SyncNormError, match="half_life=9"):
            RunningMoments(half_life=9 if rank else None).sync()
        syncnorm.sync_moments(model)
        assert_summarizes(model["a"], [0, 1])
        assert model["b"].count == 0

    ranks.run(2, run_on_rank, env=route)


def test_state_loaded_on_one_rank_only_raises(ranks, route):
    def run_on_rank(rank):
        moments = RunningMoments.from_dict({"count": 4, "mean": float(rank == 2), "var": 1})
        with pytest.raises(SyncNormError, match=f"rank {rank}.*different histories"):
            moments.update([1])
        assert moments.count == 4

    ranks.run(3, run_on_rank, env=route)


def test_updates_before_the_group_starts_are_kept(ranks, route):
    def run_on_rank(rank, start):
        moments = RunningMoments()
        moments.update([1, 2])
        moments.update([5 + rank], sync=False)
        start()
        moments.update([8 + rank])
        assert_summarizes(moments, [1, 2, 5, 6, 8, 9])

    ranks.run(2, run_on_rank, env=route, start_group=False)


def test_subgroups_survive_copies_and_pickles(ranks, route):
    def run_on_rank(rank):
        group = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2]
        norm = syncnorm.convert(RunningNorm(), group)
        assert norm.moments.process_group is group
        for each in (norm, copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
            each(torch.tensor([float(rank)]))
            assert_summarizes(each.moments, [2] if rank == 2 else [0, 1])
        with pytest.raises(ValueError, match="different process groups"):
            syncnorm.sync_moments([norm, RunningMoments()])

    ranks.run(3, run_on_rank, env=route)


def test_five_hosts_merge_on_the_way(ranks):
    values = create_random_tensor(15, 3)

    def run_on_rank(rank):
        moments, own = RunningMoments(3), values.split([0, 1, 2, 5, 7])[rank]
        moments.update(own[:1], sync=False)
        assert moments.update(own[1:]).count == 11
        return moments.to_dict()

    assert_summarizes(
        assert_all_equal(ranks.run(5, run_on_rank, env={"SYNCNORM_SHM": "0"})), values
    )


def test_wrong_shape_on_one_rank_can_be_retried():
    def run_on_rank(rank, group):
        moments = RunningMoments(2, group)
        if rank:
            with pytest.raises(ValueError, match="last dimensions"):
                moments.update([1, 2, 3])
        assert_summarizes(moments.update([rank, rank]), [[0, 0], [1, 1]])

    run_on_threads(2, run_on_rank)


def test_lost_peer_is_an_error():
    def run_on_rank(rank, group):
        return None if rank else RunningMoments((), group).sync()

    assert "lost rank 1" in str(collect_thread_outcomes(2, run_on_rank)[0])


def test_nothing_to_synchronize_is_an_error():
    with pytest.raises(ValueError, match="found no RunningMoments"):
        syncnorm.sync_moments(nn.Linear(1, 1))


@pytest.mark.parametrize("sync", [True, False])
def test_inside_whole_batch_each_sample_counts_once(ranks, sync):
    x = create_random_tensor(8, 3)

    def run_on_rank(rank):
        norm = RunningNorm(3, sync=sync)
        syncnorm.whole_batch(norm)(x.split([3, 5])[rank])
        norm.sync()
        assert_summarizes(norm.moments, x)

    ranks.run(2, run_on_rank)


@pytest.mark.parametrize("sync", [RunningMoments.sync, syncnorm.sync_moments])
def test_sync_inside_whole_batch_raises_and_loses_nothing(ranks, sync):
    x = create_random_tensor(10, 3)

    def run_on_rank(rank):
        def collect(joined):
            moments.update(joined, sync=False)
            sync(moments)

        moments = RunningMoments(3)
        moments.update(x[8 + rank], sync=False)
        with pytest.raises(SyncNormError, match=r"inside `whole_batch`.*outside it"):
            syncnorm.whole_batch(collect)(x[:8].split([3, 5])[rank])
        sync(moments)
        assert_summarizes(moments, x)

    ranks.run(2, run_on_rank)


def test_update_inside_whole_batch_keeps_unsent_samples_out_of_the_history(ranks):
    x = create_random_tensor(10, 3)

    def run_on_rank(rank):
        norm = RunningNorm(3)
        norm.moments.update(x[8 + rank], sync=False)
        syncnorm.whole_batch(norm)(x[:8].split([3, 5])[rank])
        assert_summarizes(norm.moments, x[:8])
        assert norm.moments.unsent == 1
        norm.sync()
        assert_summarizes(norm.moments, x)

    ranks.run(2, run_on_rank)
