import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from tests.support.launching import TORCHRUN, run_python
from tests.support.oracle import create_random_tensor

SCRIPT = Path(__file__).with_name("train_yolo.py")


@pytest.fixture
def offline_environment(tmp_path):
    """Variables under which Ultralytics contacts no host. It would download a missing font."""
    (tmp_path / "Ultralytics").mkdir()
    (tmp_path / "Ultralytics/Arial.ttf").touch()
    return {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}


def test_installed_conv_is_fused(ranks, offline_environment):
    def get_activation(rank):
        from ultralytics.nn.modules import Conv

        return syncnorm.convert(Conv(3, 4), fuse=True).bn.activation

    assert ranks.run(1, get_activation, env=offline_environment) == ["silu"]


def test_a_split_batch_gives_the_gradients_of_the_whole(ranks, offline_environment):
    def run_training_step(part, wrap):
        from ultralytics.nn.tasks import DetectionModel

        torch.manual_seed(0)
        model = DetectionModel("yolo11n.yaml", nc=2, verbose=False).double().train()
        wrapped = wrap(model)
        output = wrapped(create_random_tensor(4, 3, 64, 64)[part])
        loss = sum(
            (output[name] * create_random_tensor(4, *output[name].shape[1:], seed=1)[part]).sum()
            for name in ("boxes", "scores")
        )
        (loss * (1 if part == slice(4) else 2)).backward()  # DDP averages
        gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        return gradients | dict(model.named_buffers())

    def run_rank(rank):
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", syncnorm.SyncNormWarning)
        with syncnorm.patch(ddp=True):
            split = run_training_step(slice(3, 4) if rank else slice(3), DistributedDataParallel)
        torch.testing.assert_close(
            split, run_training_step(slice(4), lambda m: m), rtol=1e-8, atol=1e-8
        )

    ranks.run(2, run_rank, env=offline_environment, timeout=500)


LOAD = """
import sys
sys.modules["syncnorm"] = None
import torch
from ultralytics import YOLO

model = YOLO("split/weights/last.pt")
norms = [module for module in model.model.modules() if "BatchNorm" in type(module).__name__]
assert {type(norm) for norm in norms} == {torch.nn.BatchNorm2d}
assert len(model.predict("images/0.png", imgsz=64)) == 1
"""


def test_the_trainer_pools_its_statistics_and_writes_a_portable_checkpoint(
    tmp_path, offline_environment
):
    for directory in ("images", "labels"):
        (tmp_path / directory).mkdir()
    for index in range(8):
        pixels = np.random.default_rng(index).integers(0, 30 * index + 30, (64, 64, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/{index}.png")
        (tmp_path / f"labels/{index}.txt").write_text("0 0.5 0.5 0.5 0.5")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [a]")

    def run_successfully(*arguments):
        job = run_python(*arguments, directory=tmp_path, timeout=500, **offline_environment)
        assert job.returncode == 0, job.stdout + job.stderr
        return job

    run_successfully(SCRIPT, "whole")
    job = run_successfully(
        *TORCHRUN, "-m", "syncnorm", "run", "--ddp", "--portable", SCRIPT, "split"
    )
    assert job.stderr.count("syncnorm run: synchronized 81 layers (81 through DDP).") == 1
    whole, first, second = (
        torch.load(tmp_path / f"{n}.pt") for n in ("whole-0", "split-0", "split-1")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, whole, rtol=1e-4, atol=1e-5)
    run_successfully("-c", LOAD)
