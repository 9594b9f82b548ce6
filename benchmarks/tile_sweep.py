"""Time each Triton kernel under many tiles and split counts, to tune `backends/triton/tiling.py`.

For each input and kernel it prints the device time of the default and of the fastest candidate.
A kernel is replayed on the same tensors in a CUDA graph, so small inputs stay in the L2 cache.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

import torch

from syncnorm.backends.activations import RELU, Activation
from syncnorm.backends.triton import forward, launches
from syncnorm.backends.triton.launches import Launch, Problem
from syncnorm.backends.triton.tiling import Tile, choose_tile, compute_sizes, divide_up
from syncnorm.messages import COUNT, HEADER_SIZE
from tests import emulator
from tests.gpu.workers import NO_GPU, describe_machine

IS_DRY_RUN = emulator.is_active()
SHAPES = (
    *("2x128x28x28", "2x64x112x112", "2x2048x7x7", "8x256x56x56", "8x1024x14x14", "32x128x28x28"),
    *("32x256x56x56", "128x64x112x112", "128x1024x14x14", "128x2048x7x7", "8x256x65x65"),
)
RANK_COUNT = 8
TILE_BYTES_AND_WARPS = (4096, 4), (8192, 4), (8192, 8), (16384, 8)
PROGRAMS_PER_MULTIPROCESSOR = 0, 0.5, 1, 2, 3, 4, 6, 8, 16  # 0 stands for a single split
KERNELS: dict[str, Callable[[Problem], Launch]] = {
    "reduce_moments": launches.prepare_moments,
    "normalize": lambda problem: launches.prepare_normalize(
        problem, forward.FROM_MESSAGES.value, 1e-5, message_count=RANK_COUNT
    ),
    "reduce_gradients": launches.prepare_gradient_sums,
    "compute_input_gradient": lambda problem: launches.prepare_input_gradient(problem, True),
}


class Input(NamedTuple):
    shape: str
    dtype: str
    layout: str

    def describe_problem(self) -> Problem:
        samples, channels, *spatial = map(int, self.shape.split("x"))
        block = samples, channels, math.prod(spatial)
        if self.layout == "channels_last":
            block = samples * block[2], channels, 1
        return Problem(0, block, getattr(torch, self.dtype), activation=Activation(RELU))


def list_tiles(problem: Problem) -> list[Tile]:
    """The default tile first."""
    _, channel_count, inner = problem.block
    default = choose_tile(channel_count, inner, problem.dtype.itemsize)
    tiles = [default]
    for tile_bytes, warp_count in TILE_BYTES_AND_WARPS[: 1 if IS_DRY_RUN else None]:
        size = tile_bytes // max(problem.dtype.itemsize, 4 // default.vector_size)
        if inner == 1:
            extents = [(channels, 1) for channels in (8, 16, 32, 64)]
        else:
            columns = min(default.columns, size)
            extents = [(1, columns), (size // columns, columns), (1, min(columns, 256))]
        for channels, columns in extents[: 1 if IS_DRY_RUN else None]:
            rows = size // (channels * columns)
            tiles.append(Tile(rows, channels, columns, default.vector_size, warp_count))
    return list(dict.fromkeys(tiles))


def list_candidates(problem: Problem) -> Iterator[Problem]:
    """The default first."""
    yield problem
    multiprocessor_count = torch.cuda.get_device_properties(0).multi_processor_count
    for tile in list_tiles(problem):
        tile_count = compute_sizes(problem.block, 1, tile).tile_count
        block_count = divide_up(problem.block[1], tile.channels)
        split_counts = {
            max(1, min(tile_count, int(programs * multiprocessor_count) // block_count))
            for programs in PROGRAMS_PER_MULTIPROCESSOR
            if programs or tile_count <= 32 or block_count >= multiprocessor_count
        }
        yield from (problem._replace(tile=tile, split_count=n) for n in sorted(split_counts))


def compile_variant(kernel: str, problem: Problem) -> None:
    KERNELS[kernel](problem)


def create_arguments(problem: Problem) -> dict[str, tuple[object, ...]]:
    """The arguments of `Launch.call` for each kernel."""
    channel_count, float64 = problem.block[1], torch.float64
    x, grad, result = (
        torch.randn(problem.block, device="cuda").to(problem.dtype) for _ in range(3)
    )
    weight, bias, mean, var, *gradients = (torch.ones(channel_count).cuda() for _ in range(6))
    messages = torch.ones(RANK_COUNT + 2, HEADER_SIZE + 2 * channel_count, dtype=float64).cuda()
    messages[:, COUNT] = 100
    state, message = messages[RANK_COUNT:]
    operands = x, weight, bias, None, None
    running = mean, var, torch.zeros(1, dtype=torch.int64).cuda(), 1, 0.1
    return {
        "reduce_moments": (x, None, message, 1, 0),
        "normalize": (*operands, result, state, messages, RANK_COUNT, *running, None),
        "reduce_gradients": (*operands, grad, state, message, *gradients, None, 1),
        "compute_input_gradient": (*operands, grad, state, None, messages, result, None, 1, None),
    }


def time_launch(launch: Launch, arguments: tuple[object, ...], repeat_count: int) -> float:
    """The microseconds of one launch."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream().cuda_stream
    buffers = launch.reserve_buffers(stream)  # the graph only ever runs on this stream
    graph.capture_begin()
    for _ in range(repeat_count):
        launch.run((*arguments, *buffers, *launch.constants), stream)
    graph.capture_end()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for event in start, end:
        graph.replay()
        event.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / repeat_count


def sweep_input(case: Input) -> Iterator[dict[str, object]]:
    problem = case.describe_problem()
    repeat_count = 1 if IS_DRY_RUN else 4 if math.prod(problem.block) > 2**24 else 16
    for kernel, arguments in create_arguments(problem).items():
        records = []
        for candidate in list_candidates(problem):
            microseconds = time_launch(KERNELS[kernel](candidate), arguments, repeat_count)
            tile = candidate.tile and astuple(candidate.tile)
            records.append({"tile": tile, "splits": candidate.split_count, "us": microseconds})
        best = min(records, key=lambda record: record["us"])
        print(
            f"| {' | '.join(case)} | {kernel} | {records[0]['us']:.1f} | {best['us']:.1f} "
            f"| {best['tile']} | {best['splits']} |",
            flush=True,
        )
        yield case._asdict() | {"kernel": kernel, "candidates": records}


def run_sweep(inputs: Sequence[Input], job_count: int, timeout: float, path: Path) -> bool:
    """Write a line of JSON for each input and kernel. Return whether all ran within `timeout`."""
    deadline = time.monotonic() + timeout
    problems = [case.describe_problem() for case in inputs]
    variants = {
        (kernel, problem.dtype, tile): (kernel, problem._replace(tile=tile))
        for problem in problems
        for kernel, tile in itertools.product(KERNELS, list_tiles(problem))
    }
    with ProcessPoolExecutor(job_count, multiprocessing.get_context("spawn")) as executor:
        list(executor.map(compile_variant, *zip(*variants.values(), strict=True)))
    print("| Shape | dtype | Layout | Kernel | Default, µs | Best, µs | Tile | Splits |")
    print("|---" * 8 + "|")
    with torch.cuda.stream(torch.cuda.Stream()), path.open("w") as file:
        for case in inputs:
            if time.monotonic() > deadline:
                print(f"\nThe remaining inputs did not start within --timeout={timeout:g}.")
                return False
            file.writelines(json.dumps(record) + "\n" for record in sweep_input(case))
            file.flush()
    return True


def list_inputs(
    shapes: Sequence[str] = ("2x16x4x4",) if IS_DRY_RUN else SHAPES,
    dtypes: Sequence[str] = ("bfloat16",),
) -> list[Input]:
    layouts = "channels_last", "contiguous"
    return [Input(*case) for case in itertools.product(shapes, dtypes, layouts)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", metavar="NxCxHxW", default=SHAPES)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"])
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--timeout", type=float, default=280, help="in seconds")
    parser.add_argument("--output", type=Path, default=Path("gpu-tiles.jsonl"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(NO_GPU)
    print(f"# {describe_machine()}\n")
    inputs = list_inputs(arguments.shapes, arguments.dtypes)
    return int(not run_sweep(inputs, arguments.jobs, arguments.timeout, arguments.output))


if __name__ == "__main__":
    sys.exit(main())
