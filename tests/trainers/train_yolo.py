"""An Ultralytics training that does not know of syncnorm: one step, on all eight images.

Ultralytics runs several ranks on GPUs only. `OnCpuRanks` lifts that.
"""

import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from ultralytics.models.yolo.detect import DetectionTrainer

AUGMENTATIONS = ["hsv_h", "hsv_s", "hsv_v", "translate", "scale", "fliplr", "mosaic"]


class OnCpuRanks(DetectionTrainer):
    def _setup_ddp(self):
        dist.init_process_group("gloo")

    def _setup_train(self):
        with mock.patch(
            "torch.nn.parallel.DistributedDataParallel.__init__", initialize_ddp_on_cpu
        ):
            super()._setup_train()

    def final_eval(self):
        with mock.patch.object(self, "validator", return_value={}):  # it would ask for a GPU
            super().final_eval()


def initialize_ddp_on_cpu(
    ddp, module, device_ids, initialize=DistributedDataParallel.__init__, **options
):
    initialize(ddp, module, **options)


def save_buffers(trainer):
    model = getattr(trainer.model, "module", trainer.model)
    torch.save(dict(model.named_buffers()), f"{sys.argv[1]}-{os.environ.get('RANK', 0)}.pt")


if __name__ == "__main__":
    settings = {"model": "yolo11n.yaml", "data": "data.yaml", "imgsz": 64, "batch": 8, "epochs": 1}
    settings |= {"device": "cpu", "amp": False, "plots": False, "pretrained": False}
    settings |= {"project": os.getcwd(), "name": sys.argv[1], **dict.fromkeys(AUGMENTATIONS, 0.0)}
    settings["seed"] = 0 if "RANK" in os.environ else 1  # it adds 1 on rank 0, and 0 when alone
    trainer = OnCpuRanks(overrides=settings)
    trainer.world_size = int(os.environ.get("WORLD_SIZE", 0))
    trainer.add_callback("on_train_epoch_end", save_buffers)
    trainer.train()
