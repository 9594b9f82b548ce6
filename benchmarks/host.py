"""The launches, Python calls and host time of a layer's step on CUDA, measured on the emulator.

A step is forward and backward through a stack of norms, each with a ReLU, and all figures are for
one layer of it. While it is timed, kernels and NCCL return at once, so what remains is the time of
Python and of PyTorch's host code.

    python -m benchmarks.host [CASE...]
"""

import contextlib
import itertools
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

import syncnorm
from benchmarks import report
from syncnorm.transports.lookup import get_transport
from tests import emulator
from tests.emulator import build
from tests.gpu.workers import Workers

SHAPE = (2, 256, 14, 14)
LAYER_COUNT = 12
ROUNDS, STEPS = 15, 8  # Eight steps include one that copies the error counts to the host.
NOTE = (
    "These are host times on an emulator, against nn.SyncBatchNorm or, without peers, against "
    "nn.BatchNorm2d without cuDNN. They say nothing about time on a GPU."
)


class Case(NamedTuple):
    """A layer to measure, and its targets. The norm "torch" is PyTorch's own layer."""

    norm: str = "batch"  # or "masked", "group", "instance", "renorm", "torch"
    max_kernels: int | None = None
    max_time_ratio: float | None = None
    backend: str = ""  # the value of SYNCNORM_KERNELS
    fuse: bool = False
    peers: bool = True
    mode: str = "training"  # or "eval", "eval, no_grad"
    compiled: bool = False
    activation: type[nn.Module] = nn.ReLU
    dtype: torch.dtype = torch.bfloat16
    layout: torch.memory_format = torch.channels_last
    momentum: float | None = 0.1
    track_running_stats: bool = True
    parameters: torch.dtype = torch.float32
    transport: str = ""  # the value of SYNCNORM_TRANSPORT

    def get_baseline(self) -> "Case":
        """PyTorch's layer in the same setting.

        It always has a momentum. Without one it divides by its counter, which reads as zero once
        the emulator has stopped executing.
        """
        same = (
            "peers",
            "mode",
            "activation",
            "dtype",
            "layout",
            "track_running_stats",
            "parameters",
        )
        return Case("torch", **{field: getattr(self, field) for field in same})


CONTIGUOUS = {"dtype": torch.float32, "layout": torch.contiguous_format}
OTHER_NORMS = ("group", "instance", "renorm")
CASES = {
    "fused": Case("batch", 4, 0.4, fuse=True),
    "fused, peer memory": Case("batch", 6, 0.25, fuse=True, transport="peer"),
    "not fused": Case("batch", 6, 0.5),
    "masked": Case("masked", 6, 0.6),
    **{norm: Case(norm, 7, 0.6) for norm in OTHER_NORMS},
    "fused, SiLU": Case("batch", 4, 0.4, fuse=True, activation=nn.SiLU),
    "fused, float32 contiguous": Case("batch", 4, 0.4, fuse=True, **CONTIGUOUS),
    "fused, momentum=None": Case("batch", 4, 0.4, fuse=True, momentum=None),
    "aten": Case("batch", backend="aten"),
    **{f"aten, {norm}": Case(norm, backend="aten") for norm in ("masked", *OTHER_NORMS)},
    "compiled": Case("batch", 14, compiled=True),
    "no peers": Case("batch", peers=False),
    "no peers, fused": Case("batch", 4, 1.0, peers=False, fuse=True),
    "eval": Case("batch", peers=False, mode="eval"),
    "eval, no_grad": Case("batch", peers=False, mode="eval, no_grad"),
    "eval, no_grad, fused": Case("batch", 1, 1.2, peers=False, fuse=True, mode="eval, no_grad"),
}


def create_layers(case: Case, channels: int) -> list[nn.Module]:
    options = {"momentum": case.momentum, "track_running_stats": case.track_running_stats}
    if case.norm == "torch":
        kind = nn.SyncBatchNorm if case.peers else nn.BatchNorm2d
        norm = kind(channels, **options)
    elif case.norm == "group":
        norm = syncnorm.SyncGroupNorm(min(32, channels // 2), channels)
    elif case.norm == "instance":
        norm = syncnorm.SyncInstanceNorm(channels, affine=True)
    elif case.norm == "renorm":
        norm = syncnorm.SyncBatchRenorm(channels)
    else:
        norm = nn.BatchNorm2d(channels, **options)
    # An in-place SiLU would make autograd copy its input first.
    return [norm, case.activation(inplace=case.activation is nn.ReLU)]


def create_step(
    case: Case, device: torch.device, shape: tuple[int, ...] = SHAPE, layer_count: int = 1
) -> Callable:
    """A function that runs one step. Call it inside `apply_settings(case)`."""
    x, grad = (torch.randn(shape).to(device, case.dtype, memory_format=case.layout) for _ in "xg")
    pairs = [create_layers(case, shape[1]) for _ in range(layer_count)]
    model = nn.Sequential(*itertools.chain.from_iterable(pairs))
    if case.norm in ("batch", "masked"):
        group = torch.distributed.new_group() if case.transport else None
        with mock.patch.dict(os.environ, SYNCNORM_TRANSPORT=case.transport):
            get_transport(group, device)  # A group's first lookup reads the variable.
        model = syncnorm.convert(model, process_group=group, fuse=case.fuse)
    model.train(case.mode == "training").to(device, case.parameters)
    inputs, mask = [x.requires_grad_(), *model.parameters()], x[:, 0] > -1

    def run_masked(y: torch.Tensor) -> torch.Tensor:
        for norm, activation in pairs:
            y = activation(norm(y, mask))
        return y

    forward = run_masked if case.norm == "masked" else model
    if case.compiled:
        forward = torch.compile(model, fullgraph=True)
    if case.mode == "eval, no_grad":
        return lambda: forward(x)
    return lambda: torch.autograd.grad(forward(x), inputs, grad)


@contextlib.contextmanager
def apply_settings(case: Case) -> Iterator[None]:
    """Sets the backend and the gradient mode. A fallback to another backend becomes an error."""
    os.environ.pop("SYNCNORM_KERNELS", None)
    if case.backend:
        os.environ["SYNCNORM_KERNELS"] = case.backend
    with torch.set_grad_enabled(case.mode != "eval, no_grad"), warnings.catch_warnings():
        warnings.simplefilter("error", syncnorm.SyncNormWarning)
        yield


def count_launches_and_waits(step: Callable) -> tuple[int, int]:
    """The most kernels, and the most waits of the host, in any of several steps."""
    kernels = waits = 0
    for _ in range(STEPS):
        with emulator.count_calls() as counts:
            step()
        kernels = max(kernels, counts.launches.total())
        waits = max(waits, counts.host_waits.total())
    return kernels, waits


def count_python_calls(step: Callable) -> float:
    """The average number of calls of Python functions in a step, on all threads."""
    calls = itertools.count()

    def count_call(*_: object) -> None:
        next(calls)

    monitoring, tool = sys.monitoring, sys.monitoring.PROFILER_ID
    monitoring.use_tool_id(tool, "benchmarks.host")
    monitoring.register_callback(tool, monitoring.events.PY_START, count_call)
    monitoring.set_events(tool, monitoring.events.PY_START)
    try:
        for _ in range(STEPS):
            step()
    finally:
        monitoring.set_events(tool, 0)
        monitoring.free_tool_id(tool)
    return next(calls) / STEPS


def time_interleaved(steps: dict[Case, Callable], rounds: int, count: int) -> dict[Case, dict]:
    """Seconds a step in each round: until the "host" is done, and until the whole "step" is."""
    times = {case: {"host": [], "step": []} for case in steps}
    for _ in range(rounds):
        for case, step in steps.items():
            with apply_settings(case):
                step()  # This warms the caches, and waits for a rank that is behind.
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(count):
                    step()
                times[case]["host"].append((time.perf_counter() - start) / count)
                torch.cuda.synchronize()
                times[case]["step"].append((time.perf_counter() - start) / count)
    return times


def get_slowest_rank_times(by_rank: list[dict], case: Case, kind: str) -> list[float]:
    """Each round's time on its slowest rank, for which a step has to wait."""
    return [
        max(ranks)
        for ranks in zip(*(rank_times[case][kind] for rank_times in by_rank), strict=True)
    ]


def compute_median_ratio(times_of_case: list[float], baseline_times: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(times_of_case, baseline_times, strict=True))


def _measure_on_rank(device: torch.device, cases: list[Case]) -> dict[Case, dict]:
    steps = {case: create_step(case, device, layer_count=LAYER_COUNT) for case in cases}
    for case, step in steps.items():  # Compiling, and the kernels' own checks, need real values.
        with apply_settings(case):
            step(), step()
    emulator.stop_executing()
    results = time_interleaved(steps, ROUNDS, STEPS)
    for case, step in steps.items():
        with apply_settings(case):
            step()
            counts = *count_launches_and_waits(step), count_python_calls(step)
            results[case]["counts"] = [round(count / LAYER_COUNT) for count in counts]
    return results


def _create_row(name: str, case: Case, by_rank: list[dict]) -> dict:
    pair = case, case.get_baseline()
    times_of_case, baseline_times = (get_slowest_rank_times(by_rank, each, "host") for each in pair)
    (kernels, waits, calls), (baseline_kernels, baseline_waits, baseline_calls) = (
        by_rank[0][each]["counts"] for each in pair
    )
    microseconds = [
        1e6 * statistics.median(each) / LAYER_COUNT for each in (times_of_case, baseline_times)
    ]
    ratio = compute_median_ratio(times_of_case, baseline_times)
    return {
        "case": name,
        "kernels": f"{kernels} / {baseline_kernels}",
        "kernels at most": _format_target(kernels, case.max_kernels),
        "host waits": f"{waits} / {baseline_waits}",
        "Python calls": f"{calls} / {baseline_calls}",
        "µs": "{:.0f} / {:.0f}".format(*microseconds),
        "time ratio": round(ratio, 2),
        "ratio at most": _format_target(ratio, case.max_time_ratio),
        "of best rounds": round(min(times_of_case) / min(baseline_times), 2),
        "note": f"Each pair is syncnorm / PyTorch. {NOTE}",
    }


def _format_target(value: float, target: float | None) -> str:
    return "" if target is None else f"{target} {'met' if value <= target else 'MISSED'}"


def measure_cases(names: list[str] | None = None) -> Iterator[dict]:
    for ranks in (2, 1):
        chosen = {name: CASES[name] for name in names or CASES if CASES[name].peers == (ranks > 1)}
        cases = [each for case in chosen.values() for each in (case.get_baseline(), case)]
        if cases:
            with contextlib.closing(
                Workers(ranks, build.create_environment(), timeout=800)
            ) as workers:
                by_rank = workers.run(_measure_on_rank, list(dict.fromkeys(cases)))
            yield from (_create_row(name, case, by_rank) for name, case in chosen.items())


if __name__ == "__main__":
    report.print_part("host", list(measure_cases(sys.argv[1:])))
