import os
import warnings

import pytest
import torch
from torch import nn

import syncnorm
from tests.integrations.training import (
    BATCH,
    RATE,
    create_batches,
    get_launcher_environment,
    train_model,
)
from tests.support.nets import create_small_cnn


def train_with_deepspeed(rank, stage, directory, dtype=torch.float32):
    warnings.simplefilter("ignore")  # DeepSpeed uses what PyTorch has deprecated
    warnings.simplefilter("error", syncnorm.SyncNormWarning)
    os.environ.update(
        get_launcher_environment(rank), DS_ACCELERATOR="cpu", TRITON_CACHE_DIR=str(directory)
    )
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles C++
    deepspeed.utils.groups._WORLD_GROUP = None  # the process is used again, with a new group
    model = syncnorm.convert(create_small_cnn(dtype=torch.float32), fuse=True)
    zero = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage": stage}
    config = {
        "train_batch_size": BATCH,
        "gradient_clipping": 0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {**zero, "stage3_param_persistence_threshold": 0},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for images, targets in create_batches(rank):
        engine.backward(nn.functional.mse_loss(engine(images.to(dtype)).float(), targets.float()))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def compute_expected_state():
    return train_model(
        create_small_cnn(dtype=torch.float32).double(), create_batches()
    ).state_dict()


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_each_zero_stage_trains_as_one_process(ranks, tmp_path, stage):
    states = ranks.run(2, lambda rank: train_with_deepspeed(rank, stage, tmp_path), timeout=500)
    torch.testing.assert_close(states[0], states[1], rtol=0, atol=0)
    torch.testing.assert_close(
        states[0], compute_expected_state(), check_dtype=False, rtol=1e-5, atol=1e-5
    )


def test_bfloat16_keeps_float32_statistics(ranks, tmp_path):
    def run_rank(rank):
        return train_with_deepspeed(rank, 2, tmp_path, torch.bfloat16)

    first, second = (state["1.running_var"] for state in ranks.run(2, run_rank, timeout=500))
    assert first.dtype == torch.float32 and torch.equal(first, second)
    torch.testing.assert_close(
        first.double(), compute_expected_state()["1.running_var"], rtol=2**-7, atol=0
    )
