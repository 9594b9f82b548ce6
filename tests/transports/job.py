"""A script for tests that need a real start and exit. Arguments: DIRECTORY HOSTS FAILURE_MODE.

A failure mode in VICTIMS kills that rank in the first attempt, and the others save a checkpoint.
"""

import json
import os
import socket
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import syncnorm
from tests.transports.clusters import get_world_transport, kill_this_process
from tests.transports.training import Trainer, get_buffer_values

STEPS, FATAL_STEP = 6, 3
VICTIMS = {"killed": 1, "killed with workers": 1, "store killed": 0}


def main(directory, hosts, failure_mode):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    if hosts != "real":
        socket.gethostname = lambda: hosts[rank]
    dist.init_process_group("gloo")
    trainer, error = Trainer(rank, size), None
    with warnings.catch_warnings(record=True) as recorded:
        warnings.simplefilter("always", syncnorm.SyncNormWarning)
        try:
            for step in DataLoader(range(STEPS), num_workers=int("workers" in failure_mode)):
                if (attempt, rank, step) == (0, VICTIMS.get(failure_mode), FATAL_STEP):
                    kill_this_process()
                trainer.step()
        except syncnorm.SyncNormError as caught:
            error = str(caught)
    torch.save(trainer.model.state_dict(), directory / f"{rank}.pt")
    report = {
        "attempt": attempt,
        "error": error,
        "updates": trainer.check_update_count(),
        "buffers": get_buffer_values(trainer.model),
        "route": get_world_transport().describe(),
        "warnings": [str(w.message) for w in recorded if w.category is syncnorm.SyncNormWarning],
        "source": syncnorm.__file__,
    }
    (directory / f"{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
