import os

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader, TensorDataset

import syncnorm
from tests.integrations.training import (
    BATCH,
    IMAGES,
    TARGETS,
    assert_states_equal,
    create_optimizer,
    get_launcher_environment,
    train_model,
    train_single_process,
)
from tests.support.nets import create_small_cnn


@pytest.mark.parametrize("order", ["convert first", "prepare first"])
def test_two_ranks_train_as_one_process(ranks, order, tmp_path):
    def run_rank(rank):
        os.environ.update(get_launcher_environment(rank))
        try:
            accelerator = Accelerator(cpu=True)
            model = (
                syncnorm.convert(create_small_cnn())
                if order == "convert first"
                else create_small_cnn()
            )
            loader = DataLoader(
                TensorDataset(IMAGES.flatten(0, 1), TARGETS.flatten(0, 1)), BATCH // 2
            )
            model, optimizer, loader = accelerator.prepare(model, create_optimizer(model), loader)
            assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
            if order == "prepare first":
                syncnorm.convert(model)
            train_model(model, loader, optimizer, accelerator.backward)

            accelerator.save_state(tmp_path)
            accelerator.wait_for_everyone()
            accelerator.unwrap_model(model)[1].reset_parameters()
            accelerator.load_state(tmp_path)
            return accelerator.get_state_dict(model)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)  # the process is used again

    assert_states_equal(ranks.run(2, run_rank), train_single_process().state_dict())
