import os
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import syncnorm
from tests.integrations.training import (
    RATE,
    assert_states_equal,
    create_batches,
    get_launcher_environment,
    train_single_process,
)
from tests.support.nets import create_small_cnn


def train_with_runner(net, data, directory, launcher, **settings):
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, images, targets, mode):
            return {"loss": nn.functional.mse_loss(self.net(images), targets)}

    runner = Runner(
        Model(),
        str(directory),
        train_dataloader=torch.utils.data.DataLoader(data, batch_size=None),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": RATE}},
        default_hooks={"checkpoint": None, "sampler_seed": None},
        launcher=launcher,
        log_level="ERROR",
        # By default mmengine passes DDP a GPU's index.
        cfg={"model_wrapper_cfg": {"device_ids": None}, **settings},
    )
    model = runner.train()
    return getattr(model, "module", model).net


def create_model_with_sync_layers():
    """As a configuration with `norm_cfg=dict(type="SyncBN")` builds it."""
    from mmengine.registry import Registry
    from mmengine.utils.dl_utils.parrots_wrapper import SyncBatchNorm

    registry = Registry("norms", scope="tests")
    registry.register_module("SyncBN", module=SyncBatchNorm)
    net = create_small_cnn()
    for index in (1, 4):
        net[index] = registry.build({"type": "SyncBN", "num_features": 4}).double()
    net.load_state_dict(create_small_cnn().state_dict())
    return net


@pytest.mark.parametrize("method", ["sync_bn", "registry", "one process"])
def test_the_runner_trains_as_one_process(ranks, tmp_path, method):
    own_forward, size = method != "registry", 1 if method == "one process" else 2

    def run_rank(rank):
        warnings.simplefilter("ignore")  # mmengine uses what PyTorch has deprecated
        warnings.simplefilter("error", syncnorm.SyncNormWarning)
        os.environ.update(get_launcher_environment(rank))
        with syncnorm.patch(), mock.patch("mmengine.runner.runner.collect_env", dict):
            if method == "sync_bn":
                net = create_small_cnn(own_forward)
                net = train_with_runner(
                    net, create_batches(rank), tmp_path, "pytorch", sync_bn="torch"
                )
            elif method == "registry":
                net = train_with_runner(
                    create_model_with_sync_layers(), create_batches(rank), tmp_path, "pytorch"
                )
            else:
                net = syncnorm.convert(create_small_cnn(own_forward))
                net = train_with_runner(net, create_batches(), tmp_path, "none")
            assert isinstance(net[1], syncnorm.SyncBatchNorm)
            assert isinstance(net[1], nn.SyncBatchNorm)
        return net.state_dict()

    states = ranks.run(size, run_rank, timeout=500)
    assert_states_equal(states, train_single_process(own_forward=own_forward).state_dict())
