"""One module shared by threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from syncnorm import RunningMoments, RunningNorm, SyncNormError
from syncnorm.running import state
from syncnorm.transports.base import Transport
from tests.running.checks import assert_summarizes
from tests.support.oracle import create_random_tensor


class Echo(Transport):
    """A peer that sends what this rank sends, after calling `during_exchange`."""

    rank, size, ranks = 0, 2, (0, 1)

    def __init__(self, during_exchange):
        self.during_exchange = during_exchange

    def all_gather(self, collective_key, message, *_):
        self.during_exchange()
        return torch.stack([message, message])

    def describe(self):
        return "an echo"


def test_one_thread_collects_while_another_syncs(ranks):
    values = create_random_tensor(2, 2000)

    def run_on_rank(rank):
        moments, interval = RunningMoments(), sys.getswitchinterval()
        sys.setswitchinterval(1e-5)
        try:
            with ThreadPoolExecutor(1) as pool:
                collected = pool.map(lambda x: moments.update(x, sync=False), values[rank].tolist())
                for _ in range(200):
                    moments.sync()
                list(collected)
        finally:
            sys.setswitchinterval(interval)
        moments.sync()
        return moments.to_dict()

    first, second = ranks.run(2, run_on_rank)
    assert first == second
    assert_summarizes(first, values.flatten())


def test_threads_of_one_process_all_update():
    values, norm = create_random_tensor(200, 2, 3), RunningNorm(3)

    def run_update(step):
        if step % 3:
            return norm(values[step])
        return norm.moments.update(values[step], sync=False)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_update, range(200)))
    norm.sync()
    assert_summarizes(norm.moments, values.flatten(0, 1))


@pytest.mark.parametrize("batch", [[2.0], np.array([2.0])], ids=["list", "array"])
def test_other_threads_continues_while_an_exchange_waits(batch):
    def during_exchange():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(norm, torch.tensor([7.0])).result(timeout=60)
            assert pool.submit(lambda: norm.moments.count).result(timeout=60) == 0

    norm = RunningNorm((), Echo(during_exchange), sync=False)
    norm.moments.update(batch)
    assert (norm.moments.count, norm.moments.unsent) == (2, 1)


def test_signal_handler_may_sync_while_samples_are_added(monkeypatch):
    def interrupt_merge(old, new):
        monkeypatch.undo()
        moments.sync()
        return state.merge_moments(old, new)

    moments = RunningMoments()
    moments.update([1, 3], sync=False)
    monkeypatch.setattr(state, "merge_moments", interrupt_merge)
    moments.update([8], sync=False)
    assert (moments.count, moments.unsent) == (2, 1)
    moments.sync()
    assert_summarizes(moments, [1, 3, 8])


def test_exchange_inside_another_raises_and_loses_nothing():
    peer = Echo(lambda: moments.sync())
    moments = RunningMoments((), peer)
    moments.update([1, 3], sync=False)
    with pytest.raises(SyncNormError, match="signal handler"):
        moments.sync()
    assert (moments.count, moments.unsent) == (0, 2)
    peer.during_exchange = lambda: None
    moments.sync()
    assert_summarizes(moments, [1, 3, 1, 3])
