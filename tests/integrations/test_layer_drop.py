import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import syncnorm
from tests.integrations.recipes import load_recipe
from tests.integrations.training import assert_states_equal, create_batches, train_model
from tests.support.nets import create_small_cnn


def create_layer_drop_model(seed):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Tanh()) for _ in range(4)]
    return nn.Sequential(load_recipe("LayerDrop")(blocks, 0.5, seed), create_small_cnn()).double()


def test_a_shared_seed_trains_as_one_process(ranks):
    def run_rank(rank):
        model = syncnorm.convert(create_layer_drop_model(seed=0))
        torch.manual_seed(rank)  # as for augmentation and dropout
        train_model(
            DistributedDataParallel(model, find_unused_parameters=True), create_batches(rank)
        )
        return model.state_dict()

    expected = train_model(create_layer_drop_model(seed=0), create_batches())
    assert len({int(block[1].num_batches_tracked) for block in expected[0]}) > 1
    assert_states_equal(ranks.run(2, run_rank), expected.state_dict())


def test_a_seed_for_each_rank_is_an_error(ranks):
    def run_rank(rank):
        with pytest.raises(syncnorm.SyncNormError, match="out of step"):
            train_model(syncnorm.convert(create_layer_drop_model(seed=rank)), create_batches(rank))

    ranks.run(2, run_rank)
