"""What the first step adds, in new processes on two ranks, with an empty cache and a warm one."""

import os
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist


def measure_first_step_overhead(rank: int, store: str) -> float:
    """Importing syncnorm and its first step, less a later step."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3), torch.nn.BatchNorm2d(64))

    def time_step() -> float:
        start = time.perf_counter()
        model(torch.randn(4, 3, 56, 56)).square().sum().backward()
        return time.perf_counter() - start

    time_step()  # PyTorch's own first step
    start = time.perf_counter()
    import syncnorm

    syncnorm.convert(model)
    overhead = time.perf_counter() - start + time_step() - time_step()
    dist.destroy_process_group()
    return overhead


def measure_cases() -> list[dict]:
    row = {"case": "two ranks"}
    with tempfile.TemporaryDirectory() as directory:
        environment = {**os.environ, "NUMBA_CACHE_DIR": f"{directory}/cache"}
        for name in ("cold", "warm"):
            commands = [
                [sys.executable, "-m", __name__, rank, f"{directory}/{name}"] for rank in "01"
            ]
            ranks = [subprocess.Popen(c, env=environment, stdout=subprocess.PIPE) for c in commands]
            row[name] = max(float(rank.communicate()[0].split()[-1]) for rank in ranks)
    return [row]


if __name__ == "__main__":
    print(measure_first_step_overhead(int(sys.argv[1]), sys.argv[2]))
