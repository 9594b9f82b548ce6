"""Time contenders against each other: interleaved, and on all ranks at the same time."""

import gc
import statistics
import time
from collections.abc import Callable, Container
from pathlib import Path

import torch
import torch.distributed as dist

_BURST_SECONDS = 0.005  # seconds that a contender runs before the next one does
_LONG_CALL_SECONDS = 0.05
_BRIEF_SAMPLE_COUNT = 3
_MAX_STEAL_FRACTION = 0.1  # of a round's time
_RETRY_TIMEOUT_SECONDS = 15.0  # seconds that a case may spend on rounds that it discards


def time_contenders(
    contenders: dict[str, Callable[[], object]],
    seconds: float = 1.0,
    rounds: int = 7,
    brief: Container[str] = (),
) -> dict[str, float]:
    """The median seconds per call. The slower rank's time counts, since a step waits for it.

    Runs for about `seconds`, and at least `rounds` bursts each. The contenders in `brief`, which
    are slow and have no target, get about three bursts, spread over the run. A round is repeated
    if the hypervisor has stolen too much of its CPU time.
    """
    for call in contenders.values():
        call()  # compiles and allocates
    gc.collect()
    estimates = {name: _estimate_seconds(call) for name, call in contenders.items()}
    call_counts = {
        name: max(1, round(_BURST_SECONDS / duration)) for name, duration in estimates.items()
    }
    round_seconds = sum(
        estimates[name] * call_counts[name] for name in contenders if name not in brief
    )
    rounds = max(rounds, round(seconds / round_seconds))
    brief_rounds = {
        (rounds - 1) * sample_index // (_BRIEF_SAMPLE_COUNT - 1)
        for sample_index in range(_BRIEF_SAMPLE_COUNT)
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    index, retry_seconds = 0, _RETRY_TIMEOUT_SECONDS
    while index < rounds:
        start, steal_seconds, samples = time.perf_counter(), _read_steal_seconds(), {}
        for name, call in contenders.items():
            if index == 0 and estimates[name] >= _LONG_CALL_SECONDS:
                samples[name] = estimates[name]  # that was already a whole burst
            elif name not in brief or index in brief_rounds:
                samples[name] = _time_burst(call, call_counts[name])
        elapsed, steal_seconds = _reduce_max(
            [time.perf_counter() - start, _read_steal_seconds() - steal_seconds]
        )
        if (
            steal_seconds > _MAX_STEAL_FRACTION * elapsed + 0.01 and retry_seconds > 0
        ):  # the count is in hundredths
            retry_seconds -= elapsed
            continue
        for name, duration in samples.items():
            times[name].append(duration)
        index += 1
    return {name: statistics.median(_reduce_max(samples)) for name, samples in times.items()}


def _estimate_seconds(call: Callable[[], object]) -> float:
    """About the seconds per call, the same on all ranks. A short call is tried more than once."""
    (first,) = _reduce_max([_time_burst(call, 1)])
    return (
        first if first >= _LONG_CALL_SECONDS else min(first, *_reduce_max([_time_burst(call, 2)]))
    )


def _time_burst(call: Callable[[], object], count: int) -> float:
    if dist.is_initialized():
        dist.barrier()
    if count > 1:
        call()  # brings the data back into cache, and the ranks closer than a barrier does
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def _read_steal_seconds() -> float:
    """The seconds for which the host has kept this machine's cores waiting; 0 outside Linux."""
    stat = Path("/proc/stat")
    return int(stat.read_text().split()[8]) / 100 if stat.exists() else 0.0


def _reduce_max(times: list[float]) -> list[float]:
    values = torch.tensor(times, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()
