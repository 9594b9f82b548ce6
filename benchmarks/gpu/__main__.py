"""Time syncnorm against PyTorch's layers on one GPU, as rank 0 of a mirror group of 8 ranks.

Without --images, --layouts and --dtypes, each part runs a selection of their combinations. With
any of them, it runs every combination of the provided values and all values of the others.
"""

import argparse
import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch

from benchmarks import tile_sweep
from benchmarks.gpu import cases, report
from benchmarks.gpu.cases import CONTENDERS, COPY, IS_DRY_RUN, PARTS, Case
from benchmarks.gpu.measurement import fill_kernel_cache, measure_tasks
from tests.gpu.workers import NO_GPU, describe_machine

TILES = "tiles"  # the part that runs `tile_sweep`
METHOD = (
    "Each collective is one small kernel, so NCCL's latency, the wait for peers and syncnorm's "
    "host-side comparison of collective keys are not included. Steps run without DDP."
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--part", nargs="+", choices=[*PARTS, TILES], default=[*PARTS, TILES], dest="parts")
    models = ["basic_block"] if IS_DRY_RUN else list(cases.MODELS)
    add("--models", nargs="+", choices=cases.MODELS, default=models)
    add("--layers", nargs="+", metavar="CxHxW", default=["16x4x4"] if IS_DRY_RUN else cases.LAYERS)
    add("--images", nargs="+", type=int, metavar="N")
    add("--layouts", nargs="+", choices=cases.LAYOUTS)
    add("--dtypes", nargs="+", choices=cases.DTYPES)
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that compile")
    add("--no-precompile", action="store_true", help="use this when Triton's cache is filled")
    add("--timeout", type=float, default=280, help="seconds for each part, compilation included")
    add("--output-directory", type=Path, default=Path("benchmarks/out"), help="for gpu-PART.json")
    return parser.parse_args()


def list_cases(part: str, arguments: argparse.Namespace) -> list[Case]:
    settings = cases.list_default_settings(part)
    if arguments.images or arguments.layouts or arguments.dtypes:
        settings = itertools.product(
            arguments.images or cases.IMAGE_COUNTS,
            arguments.layouts or cases.LAYOUTS,
            arguments.dtypes or cases.DTYPES,
        )
    subjects = arguments.layers if PARTS[part].is_layer else arguments.models
    return [Case(part, subject, *setting) for setting in settings for subject in subjects]


def write_results(path: Path, results: report.Results) -> None:
    rows = [
        case._asdict() | {"input_bytes": case.input_bytes, "results": by_contender}
        for case, by_contender in results.items()
    ]
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps({"machine": describe_machine(), "cases": rows}))
    temporary_path.replace(path)


def run_part(part: str, arguments: argparse.Namespace) -> tuple[report.Results, bool]:
    """Print and store each case as it ends. Return the results, and whether all succeeded."""
    start_time, results = time.monotonic(), {}
    deadline = start_time + arguments.timeout
    part_cases = list_cases(part, arguments)
    contenders = [name for name in arguments.contenders if name != COPY or part == "layers"]
    tasks = list(itertools.product(part_cases, contenders))
    print(f"\n## {PARTS[part].title}\n", flush=True)
    if not (PARTS[part].is_compiled or arguments.no_precompile):
        fill_kernel_cache(tasks, arguments.jobs, start_time + arguments.timeout / 2)
        print(f"Kernels were compiled in {time.monotonic() - start_time:.0f} s.\n")
    report.print_case_header(contenders)
    job_count = arguments.jobs if PARTS[part].is_compiled else 1
    success_count = 0
    for (case, contender), result in measure_tasks(tasks, job_count, deadline):
        results.setdefault(case, {})[contender] = result
        success_count += "error" not in result
        if contender == contenders[-1]:
            report.print_case(case, results[case])
            write_results(arguments.output_directory / f"gpu-{part}.json", results)
    seconds = time.monotonic() - start_time
    print(f"\n{success_count} of {len(tasks)} measurements succeeded in {seconds:.0f} s.")
    report.print_failures(results)
    if sum(map(len, results.values())) < len(tasks):
        print(f"- The remaining cases did not start within --timeout={arguments.timeout:g}.")
    return results, success_count == len(tasks)


def main() -> int:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit(NO_GPU)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")  # in each of the --jobs processes
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    print(f"# {describe_machine()}\n\n{METHOD}")
    if IS_DRY_RUN:
        print("DRY RUN with tiny sizes: these figures say nothing about speed.")
    all_results, exit_code = {}, 0
    for part in arguments.parts:
        if part == TILES:
            print("\n## Tile shapes\n", flush=True)
            inputs, path = tile_sweep.list_inputs(), arguments.output_directory / "gpu-tiles.jsonl"
            exit_code |= not tile_sweep.run_sweep(inputs, arguments.jobs, arguments.timeout, path)
            continue
        results, is_complete = run_part(part, arguments)
        all_results |= results
        exit_code |= not is_complete
    print("\n## Targets\n")
    report.print_targets(all_results)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
