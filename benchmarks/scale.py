"""Many ranks (simulated, each a host of its own) and large tensors."""

import torch
from torch import nn

from benchmarks.cases import create_forward_backward
from benchmarks.simulated_hosts import SimulatedHosts
from benchmarks.timing import time_contenders
from syncnorm import SyncBatchNorm

CHANNELS = 2048


def measure_many_ranks(size: int) -> dict:
    """Nothing goes over a network, so the time is this rank's own work."""
    hosts = SimulatedHosts(0, size)
    layer, x = SyncBatchNorm(CHANNELS, process_group=hosts), torch.randn(2, CHANNELS, 7, 7)
    layer(x)
    received = hosts.backend.bytes_received
    seconds = time_contenders({"step": create_forward_backward(layer, x)}, 0.5)["step"]
    return {"case": f"{size} ranks", "seconds": seconds, "received": received}


def measure_large_tensor(images: int) -> dict:
    x = torch.randn(images, 64, 112, 112)
    contender = create_forward_backward(SyncBatchNorm(64), x)
    contender()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    before = read_peak_memory()
    contender()
    extra = read_peak_memory() - before
    times = time_contenders(
        {"syncnorm": contender, "torch": create_forward_backward(nn.BatchNorm2d(64), x)}
    )
    return {"case": str(tuple(x.shape)), "bytes": x.nbytes, "extra memory": extra} | times


def read_peak_memory() -> int:
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def measure_cases() -> list[dict]:
    return [*map(measure_many_ranks, (8, 32, 128, 1024)), measure_large_tensor(80)]
