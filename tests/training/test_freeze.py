import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import syncnorm
from syncnorm import SyncNormError, freeze, unfreeze
from tests.support.networks import (
    assert_identical,
    clone_state,
    create_images,
    create_network,
    wrap_in_ddp,
)
from tests.support.oracle import assert_close
from tests.support.threads import run_on_threads

(X,) = create_images(0, [6])


@pytest.fixture(params=["plain", "converted", "fused", "torch"])
def model(request):
    model = create_network()
    model(X)
    if request.param == "torch":
        return nn.SyncBatchNorm.convert_sync_batchnorm(model)
    plain = request.param == "plain"
    return model if plain else syncnorm.convert(model, fuse=request.param == "fused")


def condition(model):
    modules = [(type(m), m.training, sorted(vars(m))) for m in model.modules()]
    return modules, [p.requires_grad for p in model.parameters()], repr(model)


def test_train_does_not_undo_it_and_stale_gradients_move_nothing(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5)
    model(X).square().sum().backward()
    optimizer.step()
    expected = copy.deepcopy(model).eval()(X)
    assert freeze(model) is model
    before = clone_state(model)

    y = model.train()(X)
    assert_close(y, expected)
    optimizer.zero_grad(set_to_none=False)
    y.square().sum().backward()
    optimizer.step()
    moved = {name for name, now in clone_state(model).items() if not now.equal(before[name])}
    assert moved == {"0.weight", "0.bias", "4.weight", "4.bias"}


@pytest.mark.parametrize(
    "carry", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_unfreeze_restores_what_was_there(model, carry):
    model[1].bias.requires_grad_(False)
    model[5].eval()
    before, state = condition(model), clone_state(model)
    thawed = unfreeze(carry(freeze(freeze(model))))
    assert condition(thawed) == before
    assert_identical(clone_state(thawed), state)
    assert condition(unfreeze(thawed)) == before


@pytest.mark.parametrize("mode", [True, False])
def test_unfreeze_takes_the_mode_that_was_asked_for_last(model, mode):
    freeze(model.train(not mode)).train(mode)
    assert not model[1].training
    assert unfreeze(model)[1].training == mode


def test_nothing_is_exchanged():
    def work(rank, group):
        model = freeze(syncnorm.convert(create_network(), group)).train()
        if rank == 0:
            model(X).sum().backward()
        assert group.sequence_number == 0
        unfreeze(model)(X)
        assert group.sequence_number == 2

    run_on_threads(2, work)


def test_a_part_of_the_model():
    model = create_network()
    freeze(model[:3])
    model.train()(X)
    assert (model[1].num_batches_tracked, model[5].num_batches_tracked) == (0, 1)
    assert isinstance(model[1], nn.BatchNorm2d)


def test_a_model_that_is_converted_while_frozen_stays_converted():
    model = syncnorm.convert(freeze(create_network()), fuse=True).train()
    assert not model[1].training
    assert isinstance(unfreeze(model)[5], syncnorm.SyncBatchNorm)
    assert (model[1].activation, model[1].training) == ("relu", True)


def test_so_does_a_bare_layer():
    layer = unfreeze(syncnorm.convert(freeze(nn.BatchNorm1d(2))))
    assert isinstance(layer, syncnorm.SyncBatchNorm) and layer.training


@pytest.mark.parametrize("affine", [True, False])
def test_narrow_buffers_come_back_narrow(affine):
    layer = nn.BatchNorm1d(2, affine=affine).bfloat16()
    assert unfreeze(freeze(layer)).running_var.dtype == torch.bfloat16
    assert unfreeze(freeze(layer).double()).running_var.dtype == torch.float64


def test_wide_buffers_beside_narrow_parameters_are_not_rounded():
    layer = nn.BatchNorm1d(2).bfloat16()
    layer.running_mean, layer.running_var = torch.full((2,), 1.001), torch.ones(2)
    before = clone_state(layer)
    assert_identical(clone_state(unfreeze(freeze(layer))), before)


def test_shared_parametrized_and_lazy_layers():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2), nn.LazyBatchNorm1d())
    model[1].bias = model[0].bias
    parametrize.register_parametrization(model[0], "weight", nn.Softplus())
    freeze(model[1])
    freeze(model).train()(torch.eye(2))
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert model[2].num_batches_tracked == 0
    unfreeze(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert type(model[2]) is nn.BatchNorm1d
    assert not isinstance(model[0], syncnorm.SyncBatchNorm)


def test_layer_without_running_statistics_raises():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False))
    with pytest.raises(SyncNormError, match="no running statistics in '1'"):
        freeze(model)
    assert type(model[0]) is nn.BatchNorm1d and model[0].weight.requires_grad


def test_listed_module_raises():
    with pytest.raises(SyncNormError, match=r"`freeze` cannot tell.*also="):
        freeze(syncnorm.convert(nn.Identity(), also=[nn.Identity]))


def test_update_bn_keeps_frozen_statistics(model):
    freeze(model[1]).running_mean.fill_(5)
    torch.optim.swa_utils.update_bn([X, X], model)
    assert model[1].running_mean.eq(5).all() and model[5].num_batches_tracked == 2
    model[1].reset_parameters()
    assert not model[1].running_mean.any()


def test_torch_converter_keeps_a_layer_frozen():
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(freeze(nn.BatchNorm1d(2))).train()
    assert not layer.training
    assert isinstance(unfreeze(layer), syncnorm.SyncBatchNorm) and layer.weight.requires_grad


def test_an_obstacle_changes_nothing():
    model = create_network()
    model[5].forward = lambda x: x
    before = condition(model)
    with pytest.raises(SyncNormError, match=r"'5'.*replaced on the instance"):
        freeze(model)
    assert condition(model) == before


def test_ddp_is_refused_and_the_cure_works(ranks):
    def work(rank):
        wrapper = wrap_in_ddp(create_network())
        with pytest.raises(SyncNormError, match=r"syncnorm\.freeze\(ddp.module\)"):
            freeze(wrapper)
        assert type(wrapper.module[1]) is nn.BatchNorm2d
        model = freeze(wrapper.module)
        del wrapper
        wrapper = wrap_in_ddp(model).train()
        for x in create_images(rank, [3, 3]):
            wrapper(x).square().sum().backward()
        with pytest.raises(SyncNormError, match=r"syncnorm\.unfreeze\(ddp.module\)"):
            unfreeze(wrapper)
        unfreeze(model)
        with pytest.raises(SyncNormError, match="Wrap the model in DDP again"):
            wrapper(x)
        return model[0].weight.grad

    assert_identical(*ranks.run(2, work))
