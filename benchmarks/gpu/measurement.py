"""Measure workloads in worker processes, so that a CUDA error or a hang loses one measurement."""

import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import queue
import signal
import statistics
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

import syncnorm
from benchmarks.gpu.cases import FUSED, IS_DRY_RUN, PARTS, UNFUSED, Case, Workload, create_workload
from benchmarks.gpu.mirror import init_mirror_group

type Task = tuple[Case, str]  # a case and a contender

MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = (1, 1) if IS_DRY_RUN else (3, 15)
LAYER_SECONDS, MODEL_SECONDS = 0.01, 0.2  # the duration of the samples of one measurement
MAX_CONSECUTIVE_FAILURES = 3


def time_calls(function: Callable[[], object], seconds: float) -> list[float]:
    """The seconds between CUDA events around consecutive calls, for about `seconds` in all.

    The calls are queued without a host wait. So a sample is the device time of a graph replay, and
    the longer of the host time and the device time of an eager step.
    """

    def record_samples(count: int) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:  # The first call fills the queue and is not timed.
            function()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(events)]

    samples = record_samples(MIN_SAMPLE_COUNT)
    count = min(MAX_SAMPLE_COUNT, int(seconds / max(min(samples), 1e-9)))
    return samples + record_samples(count - len(samples)) if count > len(samples) + 1 else samples


def capture_graph(function: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Capture `function` on the current stream, which must not be the default stream."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        function()
    return graph


def _initialize_worker() -> None:
    torch.set_num_threads(1)
    torch.cuda.set_stream(torch.cuda.Stream())
    init_mirror_group()
    # A fallback to another backend must not be reported as the time of the default one.
    warnings.simplefilter("error", syncnorm.SyncNormWarning)
    gc.freeze()


@functools.cache
def _get_warm_workload(task: Task) -> Workload:
    if PARTS[task[0].part].is_compiled:
        torch.compiler.reset()
    workload = create_workload(*task)
    workload.run_steps(1)
    torch.cuda.synchronize()
    return workload


def _release_workload() -> None:
    _get_warm_workload.cache_clear()
    gc.collect()


def _warm_up(task: Task) -> dict:
    _get_warm_workload(task).run_steps(1)
    return {}


def _compile_kernels(task: Task) -> dict:
    _get_warm_workload(task)
    _release_workload()
    torch.cuda.empty_cache()
    return {}


def _measure_task(task: Task) -> dict:
    """`peak_bytes` is what one step allocates beyond its inputs, parameters and optimizer state."""
    case, (run_steps, step_count) = task[0], _get_warm_workload(task)
    torch.cuda.reset_peak_memory_stats()
    allocated_bytes = torch.cuda.memory_allocated()
    run_steps(1)
    peak_bytes = torch.cuda.max_memory_allocated() - allocated_bytes
    function = functools.partial(run_steps, step_count)
    if PARTS[case.part].is_captured:
        function = capture_graph(function).replay
    durations = time_calls(function, LAYER_SECONDS if case.is_layer else MODEL_SECONDS)
    samples = [duration / step_count for duration in durations]
    del run_steps, function
    _release_workload()
    return {"seconds": statistics.median(samples), "samples": samples, "peak_bytes": peak_bytes}


class Worker:
    """A process that starts on demand. It is replaced after a failure, as CUDA errors persist."""

    def __init__(self) -> None:
        self._executor: ProcessPoolExecutor | None = None
        self._pid = 0

    def run_task(self, function: Callable[[Task], dict], task: Task, deadline: float) -> dict:
        """The function's result, or a dict with the "error" and its "traceback"."""
        try:
            if self._executor is None:
                context = multiprocessing.get_context("forkserver")
                context.set_forkserver_preload([__name__])
                self._executor = ProcessPoolExecutor(1, context)
                self._pid = self._executor.submit(os.getpid).result()
                self._executor.submit(_initialize_worker).result()
            return self._executor.submit(function, task).result(deadline - time.monotonic())
        except Exception as error:
            self.close()
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            return {"error": summary, "traceback": traceback.format_exc()}

    def close(self) -> None:
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        if self._executor is not None:
            self._executor.shutdown()
        self._executor, self._pid = None, 0


@contextlib.contextmanager
def _create_workers(count: int) -> Iterator[list[Worker]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(Worker())) for _ in range(count)]


def fill_kernel_cache(tasks: list[Task], job_count: int, deadline: float) -> None:
    """Run syncnorm's tasks once in `job_count` processes. Errors recur in the measurement."""
    pending: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
    for task in [task for task in tasks if task[1] in (FUSED, UNFUSED)] + [None] * job_count:
        pending.put(task)

    def run_pending_tasks(worker: Worker) -> None:
        while time.monotonic() < deadline and (task := pending.get()):
            worker.run_task(_compile_kernels, task, deadline)

    with _create_workers(job_count) as workers, ThreadPoolExecutor(job_count) as threads:
        list(threads.map(run_pending_tasks, workers))


def measure_tasks(
    tasks: list[Task], job_count: int, deadline: float
) -> Iterator[tuple[Task, dict]]:
    """Yield each task with its result, in order, until `deadline` on the monotonic clock.

    `job_count` tasks warm up in parallel, each in its own process, and are then timed serially.
    So Inductor compiles in parallel, and no model is traced twice.
    """
    failure_counts: Counter[tuple[str, str]] = Counter()

    def warm_up(worker: Worker, task: Task) -> dict:
        if failure_counts[task[0].subject, task[1]] >= MAX_CONSECUTIVE_FAILURES:
            return {"error": f"skipped after {MAX_CONSECUTIVE_FAILURES} consecutive failures"}
        return worker.run_task(_warm_up, task, deadline) if job_count > 1 else {}

    with _create_workers(job_count) as workers, ThreadPoolExecutor(job_count) as threads:
        for batch in itertools.batched(tasks, job_count):
            if time.monotonic() > deadline:
                return
            failures = list(threads.map(warm_up, workers, batch))
            for worker, task, failure in zip(workers, batch, failures, strict=False):
                # A task that is warm gets its few seconds, even if a slower one used up the time.
                result = failure or worker.run_task(_measure_task, task, deadline + 10)
                key = task[0].subject, task[1]
                failure_counts[key] = failure_counts[key] + 1 if "error" in result else 0
                yield task, result
