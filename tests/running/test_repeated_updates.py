"""A repeated update looks its kernel up by the metadata of the batch."""

import math

import numpy as np
import pytest
import torch

from syncnorm import RunningMoments, SyncNormError, SyncNormWarning
from syncnorm.running import batch, kernels, state
from tests.running.checks import assert_summarizes
from tests.support.oracle import create_random_tensor
from tests.support.threads import run_on_threads


@pytest.mark.parametrize("shape", [(16, 64), (4096,), (2, 3, 4), (3,)])
@pytest.mark.parametrize("convert", [torch.Tensor.float, torch.Tensor.numpy])
def test_repeated_update_skips_validation(shape, convert, monkeypatch):
    x, moments = convert(create_random_tensor(*shape)), RunningMoments(shape[1:])
    first = moments.update(x)
    monkeypatch.setattr(batch, "_reshape_samples", None)
    torch.testing.assert_close(moments.update(x), first, rtol=0, atol=0)
    assert_summarizes(moments, np.concatenate([x, x]))


def test_repeated_update_excludes_non_finite_samples(ranks, route):
    steps = create_random_tensor(6, 2, 16, 64).float()
    steps[4, 1, 3, 5] = math.nan

    def run_updates(rank):
        moments = RunningMoments(64)
        with pytest.warns(SyncNormWarning, match="excluded 1 sample"):
            for x in steps:
                moments.update(x[rank].numpy())
        return moments.to_dict()

    first, second = ranks.run(2, run_updates, env=route)
    assert first == second and first["skipped"] == 1
    assert_summarizes(first, steps[steps.isfinite().all(-1)])


def test_message_longer_than_a_shared_memory_slot(ranks):
    steps = create_random_tensor(2, 2, 3, 3000)

    def run_updates(rank):
        moments = RunningMoments(3000)
        for x in steps:
            moments.update(x[rank])
        assert_summarizes(moments, steps.flatten(0, 2))

    ranks.run(2, run_updates)


def test_backend_can_change_between_updates(monkeypatch):
    x, moments = create_random_tensor(16, 64).float(), RunningMoments(64)
    moments.update(x.numpy())
    monkeypatch.setenv("SYNCNORM_KERNELS", "reference")
    moments.update(x.numpy())
    assert_summarizes(moments, torch.cat([x, x]))


def test_update_survives_buffers_moved_to_meta():
    x, moments = create_random_tensor(4, 3), RunningMoments(3)
    moments.update(x)
    moments._buffers.update({name: buffer.to("meta") for name, buffer in moments.named_buffers()})
    moments.update(x)
    assert_summarizes(moments.to_empty(device="cpu"), torch.cat([x, x]))


def test_count_carries_across_digits():
    stored = {**RunningMoments().to_dict(), "count": 2**40 - 2, "skipped": 2**33 + 5}
    moments = RunningMoments.from_dict(stored)
    moments.update(np.ones(259))
    assert moments.count_digits.tolist() == [1, 1, 0, 0, 0, 1, 0, 0]
    assert (moments.count, moments.skipped) == (2**40 + 257, 2**33 + 5)


@pytest.mark.parametrize("options", [{}, {"per_feature": True}, {"half_life": 5}])
def test_numpy_kernels_match_compiled_ones(options, monkeypatch):
    steps = create_random_tensor(4, 300, 3) * 7 + 100

    def run_updates(rank, group):
        moments, batches = RunningMoments(3, group, **options), []
        for step, x in enumerate(steps):
            if (step + rank) % 3 == 0:
                moments.update(x[:2] + rank, sync=False)
            batch_moments = moments.update(x.split([0, 1, 299])[rank])
            batches.append([torch.as_tensor(field).tolist() for field in batch_moments])
        return batches, moments.to_dict()

    expected = run_on_threads(3, run_updates)
    assert kernels.load_kernels() != kernels.Kernels()
    for module in (batch, state):
        monkeypatch.setattr(module, "load_kernels", kernels.Kernels)
    assert run_on_threads(3, run_updates) == expected == [expected[0]] * 3


@pytest.mark.parametrize("value", [-1, math.nan, 1e30])
def test_corrupted_count_raises_before_the_update(value):
    moments = RunningMoments()
    moments.count_digits[0] = value
    with pytest.raises(SyncNormError, match="digits of a count"):
        moments.update([1.0])
    assert moments.running_mean == 0
