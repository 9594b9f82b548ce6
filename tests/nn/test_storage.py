import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncnorm
from syncnorm.nn import context as context_module
from tests.support.nets import assert_same_state, create_small_cnn
from tests.support.oracle import assert_close, create_random_tensor

STORED = Path(__file__).parent / "stored"


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}])
@pytest.mark.parametrize("other", [nn.SyncBatchNorm, nn.BatchNorm2d])
def test_state_dicts_load_strictly_both_ways(other, options):
    layer, torch_layer = syncnorm.SyncBatchNorm(3, **options), other(3, **options)
    layer(torch.randn(4, 3))
    torch_layer.load_state_dict(layer.state_dict())
    fresh = syncnorm.SyncBatchNorm(3, **options)
    fresh.load_state_dict(torch_layer.state_dict())
    assert_same_state(fresh, layer)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, save_and_load])
@pytest.mark.parametrize("own_forward", [False, True])
def test_copies_are_whole_and_independent(duplicate, own_forward):
    model = syncnorm.convert(create_small_cnn(own_forward), fuse=True, statistics="detached")
    model.append(syncnorm.SyncBatchNorm(2, activation=nn.LeakyReLU(0.3)))
    copied, x = duplicate(model), create_random_tensor(4, 3, 6, 6)
    assert repr(copied) == repr(model) and type(copied[1]) is type(model[1])
    with syncnorm.local(model):
        assert torch.equal(copied(x), model(x))
    assert (copied[1].num_batches_tracked, model[1].num_batches_tracked) == (1, 0)
    assert repr(syncnorm.revert(copied)[:-1]) == repr(create_small_cnn(own_forward))


def test_an_explicit_group_is_never_silently_exchanged_for_another(ranks):
    x = create_random_tensor(6, 3)

    def save(rank):
        group = dist.new_group([0, 1])
        if rank == 2:
            return None
        layer = syncnorm.SyncBatchNorm(3, process_group=group).double()
        assert copy.deepcopy(layer).process_group is group
        y = save_and_load(layer)(x.chunk(2)[rank])
        assert_close(y, nn.BatchNorm1d(3).double()(x).chunk(2)[rank])
        return pickle.dumps(layer)

    stored = ranks.run(3, save)[0]
    alone = save_and_load(pickle.loads(stored))
    assert_close(alone(x), nn.BatchNorm1d(3).double()(x))
    stored_again = pickle.dumps(alone)

    def load(rank):
        layer = pickle.loads(stored_again)
        with pytest.raises(syncnorm.SyncNormError, match=r"saved with .* ranks 0, 1.*convert"):
            layer(x)
        return syncnorm.convert(layer, dist.group.WORLD)(x.chunk(3)[rank]).detach()

    assert_close(torch.cat(ranks.run(3, load)), alone(x))


def test_a_destroyed_group_is_an_error(ranks):
    def run_rank(rank):
        group = dist.new_group([0, 1])
        layer = syncnorm.SyncBatchNorm(3, process_group=group)
        dist.barrier()
        dist.destroy_process_group(group)
        with pytest.raises(syncnorm.SyncNormError, match="destroyed"):
            layer(torch.randn(4, 3))

    ranks.run(2, run_rank)


def test_a_model_pickled_in_format_1():
    model, x, expected = torch.load(STORED / "model-format-1.pt", weights_only=False)
    assert (model[1].activation, model[1].statistics) == ("relu", "detached")
    assert model[1].process_group.ranks == (0, 1)
    assert_close(model(x), expected)
    assert_close(syncnorm.revert(model)(x), expected)
    assert [type(module) for module in model[1:4]] == [nn.BatchNorm2d, nn.ReLU, nn.SyncBatchNorm]


def test_a_model_pickled_in_format_2():
    model, x, expected = torch.load(STORED / "model-format-2.pt", weights_only=False)
    assert (model[1].activation, model[1].ghost_batch, model[5].max_shift) == ("gelu", 2, 0.5)
    assert_close(model(x), expected)
    reverted = syncnorm.revert(model)
    kinds = [nn.BatchNorm1d, nn.GELU, nn.GroupNorm, nn.InstanceNorm1d]
    assert [type(module) for module in reverted[1:5]] == kinds


def test_a_model_pickled_in_format_4():
    model, x, expected = torch.load(STORED / "model-format-4.pt", weights_only=False)
    assert (model[1].activation, model[1].statistics) == ("leaky_relu", "detached")
    assert_close(model(x), expected)
    assert (model.train()[1].training, model[3].training) == (True, False)  # the last is frozen
    syncnorm.unfreeze(model)
    assert_close(syncnorm.revert(model).eval()(x), expected)
    assert [type(module) for module in model[1:]] == [nn.BatchNorm2d, nn.LeakyReLU, nn.BatchNorm2d]


def test_newer_format_raises(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(context_module, "FORMAT", context_module.FORMAT + 1)
        stored = pickle.dumps(syncnorm.SyncBatchNorm(3))
    with pytest.raises(syncnorm.SyncNormError, match="Upgrade"):
        pickle.loads(stored)
