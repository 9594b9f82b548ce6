"""What the two GPU targets do where there is no GPU. This file belongs to the ordinary run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.emulator.ranks import create_environment_or_skip
from tests.gpu.workers import NO_GPU


def run_make(target, device, arguments=""):
    variables = f"PYTHON={sys.executable}", f"DEVICE={device}", f"ARGS={arguments}"
    return subprocess.run(
        ["make", "-f", "make/gpu.mk", target, *variables],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""} if device == "cuda" else None,
        capture_output=True,
        text=True,
        timeout=600,
    )


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
def test_without_a_gpu_the_target_fails_and_says_why(target):
    run = run_make(target, "cuda")
    assert run.returncode != 0
    assert NO_GPU in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("device", "gpus"), [("emulated", 2), ("sim", 1)])
def test_on_the_emulator_the_tests_reach_the_workers(device, gpus, monkeypatch):
    create_environment_or_skip()
    monkeypatch.setenv("EMU_GPUS", str(gpus))
    run = run_make("test-gpu", device, "--part aten -k test_ddp")
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"{gpus} x EMULATED GPU" in run.stdout and "2 ranks through nccl" in run.stdout
    assert "2 passed" in run.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "arguments"),
    [
        ("triton", "--part layers layers-eager layers-compiled"),
        ("aten", "--part eager graph --models resnet50"),
        ("triton", "--part layers eager compiled tiles --contenders fused nn.SyncBatchNorm"),
    ],
)
def test_benchmark_dry_run_reports_targets(backend, arguments, tmp_path, monkeypatch):
    create_environment_or_skip()
    monkeypatch.setenv("SYNCNORM_KERNELS", backend)
    run = run_make("bench-gpu", "emulated", f"{arguments} --jobs 2 --output-directory {tmp_path}")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "DRY RUN" in run.stdout and "of 1 |" in run.stdout.partition("## Targets")[2]
    assert len(list(tmp_path.glob("gpu-*.json"))) >= 2
