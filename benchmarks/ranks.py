"""Start the ranks of one part of the benchmark."""

import gc
import importlib
import itertools
import json
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# Each part is a module whose `measure_cases()` returns or yields rows. The number is its ranks.
PARTS = {
    "layers": 2,
    "norms": 2,
    "models": 2,
    "formats": 2,
    "moments": 2,
    "data_parallel": 1,
    "monitor": 2,
    "exchange": 2,
    "ddp": 2,
    "shapes": 2,
    "four_ranks": 4,
    "host": 1,
    "gather": 2,
    "memory": 1,
    "startup": 1,
    "scale": 1,
    "threads": 1,
    "compiled": 2,
}
OUTPUT_DIRECTORY = Path(__file__).parent / "out"


def get_results_path(part: str) -> Path:
    return OUTPUT_DIRECTORY / f"{part}.json"


def run_part(part: str, case_limit: int | None, timeout: float) -> None:
    """Write the part's rows to its file. If it raises, the file has the rows before the failure."""
    get_results_path(part).unlink(missing_ok=True)
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryDirectory() as directory:
        ranks = mp.spawn(_run_rank, (part, case_limit, directory), PARTS[part], join=False)
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it did not finish in {timeout:g} seconds")
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()


def _run_rank(rank: int, part: str, case_limit: int | None, directory: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    if PARTS[part] > 1:
        store = dist.FileStore(f"{directory}/store", PARTS[part])
        dist.init_process_group("gloo", store=store, rank=rank, world_size=PARTS[part])
    rows = []
    for row in itertools.islice(
        importlib.import_module(f"benchmarks.{part}").measure_cases(), case_limit
    ):
        rows.append(row)
        if rank == 0:
            temporary_path = OUTPUT_DIRECTORY / f"{part}.tmp"
            temporary_path.write_text(json.dumps(rows, indent=1))
            temporary_path.replace(get_results_path(part))
        if len(rows) == 1:  # the collection before each later case can skip the imported modules
            gc.collect()
            gc.freeze()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
