"""A job on a cluster where only the device backend connects: `python -m ... DIRECTORY`."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import syncnorm
from tests import emulator
from tests.emulator import build
from tests.transports.clusters import get_world_transport


def main(directory):
    dist.init_process_group("nccl")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # as when a host's name resolves to 127.0.1.1
    rank, device = dist.get_rank(), torch.device("cuda", 0)
    layer = syncnorm.SyncBatchNorm(1, momentum=1.0).to(device)
    moments = syncnorm.RunningMoments()
    for batch in syncnorm.even_batches([torch.full((2, 1), float(rank))]):
        layer(batch.to(device)).sum().backward()
        moments.update(batch.to(device))
    report = {
        "means": [layer.running_mean.item(), float(moments.mean)],
        "route": get_world_transport().describe(),
    }
    (directory / f"{rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if not emulator.is_active():
        environment = {**build.create_environment(), "SYNCNORM_KERNELS": "aten"}
        os.execve(sys.executable, sys.orig_argv, environment)
    main(Path(sys.argv[1]))
