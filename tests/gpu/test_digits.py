"""The main job from end to end: the digits example under DDP and NCCL, with the default kernels."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import torch

from tests import emulator

EXAMPLES = Path(__file__).parents[2] / "examples"
IMAGES, EPOCHS = 48, 2


def test_two_gpus_reach_the_weights_of_one_cpu_process(device_ranks):
    def run_rank(rank, device):
        with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
            digits = importlib.import_module("digits")

        def train(method, shards, device):
            training, test = digits.load_data(device)
            data = [each[:IMAGES] for each in training], [each[:8] for each in test]
            return digits.train(method, shards, data, EPOCHS).weights

        with emulator.count_calls() as counts:
            synchronized = train("syncnorm", "class-sorted", device)
        per_rank = train("per-rank batch norm", "class-sorted", device)
        return counts, synchronized, per_rank, train("one process", None, "cpu")

    (counts, synchronized, per_rank, expected), _ = device_ranks.run(
        2, run_rank, env={"SYNCNORM_KERNELS": ""}
    )
    assert len(expected) == EPOCHS
    torch.testing.assert_close(synchronized, expected, rtol=1e-10, atol=1e-10)
    assert (per_rank[-1] - expected[-1]).abs().max() > 1e-3  # Plain batch norm would not pass.
    # The names of PyTorch's kernels are mangled C++, or those of operators. The rest are Triton's.
    in_triton = sum(n for name, n in counts.launches.items() if not name.startswith(("_Z", "aten")))
    layers, steps = 3, EPOCHS * IMAGES // 16
    assert in_triton >= 4 * layers * steps
