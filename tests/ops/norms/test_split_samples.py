"""Group and instance norm on samples that are split over ranks."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from timm.layers import GroupNormAct
from torch import nn
from torch.nn import functional as F

import syncnorm
from syncnorm.ops import pipeline
from tests.support.nets import assert_same_state
from tests.support.norms import create_norm_case
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.split import randomize_parameters
from tests.support.threads import collect_thread_outcomes, run_on_threads

X = create_random_tensor(3, 6, 8, 5) + torch.arange(8.0)[:, None]


class InstanceThenTanh(nn.InstanceNorm2d):
    def forward(self, x):
        return F.instance_norm(x, weight=self.weight, bias=self.bias).tanh()


class WidenedGroupNorm(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.double()).type_as(x)


LAYERS = {
    "group": lambda: nn.GroupNorm(3, 6),
    "one group without parameters": lambda: nn.GroupNorm(1, 6, affine=False),
    "instance": lambda: nn.InstanceNorm2d(6),
    "tracking instance": lambda: nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
    "timm": lambda: GroupNormAct(6, 2),
    "own instance": lambda: InstanceThenTanh(6, affine=True),
    "own group": lambda: WidenedGroupNorm(2, 6),
}


@pytest.mark.parametrize("name", LAYERS)
def test_converted_layers_equal_pytorchs_in_both_modes(name):
    plain = nn.Sequential(randomize_parameters(LAYERS[name]().double()))

    def run_rank(rank, group):
        model, x = copy.deepcopy(plain), X.split([3, 5], 2)[rank]
        syncnorm.convert(model, sample_group=group)
        assert isinstance(model[0], type(plain[0]))
        return model(x), model.eval()(x * 2), model

    results = run_on_threads(2, run_rank)
    assert_close(torch.cat([result[0] for result in results], 2), plain(X))
    assert_close(torch.cat([result[1] for result in results], 2), plain.eval()(X * 2))
    model = syncnorm.revert(results[0][2])
    assert type(model[0]) is type(plain[0]) and b"syncnorm" not in pickle.dumps(model)
    assert_same_state(model, plain)


def test_without_a_sample_group_they_stay():
    model = syncnorm.convert(nn.Sequential(nn.BatchNorm2d(6), *(m() for m in LAYERS.values())))
    assert [type(layer) for layer in model[1:]] == [type(make()) for make in LAYERS.values()]


def test_batch_norm_pools_over_one_group_and_these_over_another(ranks):
    plain = nn.Sequential(nn.BatchNorm2d(6), nn.GroupNorm(2, 6), nn.InstanceNorm2d(6)).double()

    def run_rank(rank):
        model = syncnorm.convert(copy.deepcopy(plain), sample_group=syncnorm.subgroups(2))
        return model(X.split([1, 2])[rank // 2].split([3, 5], 2)[rank % 2]).detach()

    parts = ranks.run(4, run_rank)
    assert_close(torch.cat([torch.cat(parts[:2], 2), torch.cat(parts[2:], 2)]), plain(X))


@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("name", ["group", "instance"])
def test_ranks_that_disagree_on_the_number_of_samples(name, samples):
    def run_rank(rank, group):
        syncnorm.convert(LAYERS[name]().double(), sample_group=group)(X[:samples] if rank else X)

    for outcome in collect_thread_outcomes(2, run_rank):
        assert isinstance(outcome, syncnorm.SyncNormError)
        assert "3 samples" in str(outcome) and f"{samples} samples" in str(outcome)


@pytest.mark.parametrize("name", ["group", "tracking instance"])
def test_no_samples_on_any_rank(kernels, name):
    def run_rank(rank, group):
        layer = syncnorm.convert(LAYERS[name]().double(), sample_group=group)
        x = X[:0].clone().requires_grad_()
        layer(x).sum().backward()
        assert x.grad.shape == x.shape and not layer.weight.grad.any()
        assert_same_state(layer, LAYERS[name]())

    run_on_threads(2, run_rank)


def test_shapes_that_pytorch_takes_or_rejects():
    def run_rank(rank, group):
        single = syncnorm.convert(nn.InstanceNorm2d(6), sample_group=group)
        assert_close(single(X[0]), nn.InstanceNorm2d(6)(X[0]))
        with pytest.raises(ValueError, match="more than 1 value"):
            single(X[..., :1, :1])

    run_on_threads(1, run_rank)
    flat = X[:, :, 0, 0]
    for groups in (2, 6):
        assert_close(syncnorm.SyncGroupNorm(groups, 6).double()(flat), F.group_norm(flat, groups))
    with pytest.raises(ValueError, match="4 groups do not divide"):
        syncnorm.SyncGroupNorm(4, 8, affine=False)(X)
    with pytest.raises(ValueError, match="further dimension"):
        syncnorm.SyncInstanceNorm(6)(flat)


def test_a_changed_number_of_groups_takes_effect():
    layer = syncnorm.SyncGroupNorm(2, 6).double()
    layer(X)
    layer.num_groups = 3
    assert_close(layer(X), F.group_norm(X, 3))


def test_a_forward_with_statistics_of_its_own_is_rejected():
    class ByHand(nn.GroupNorm):
        def forward(self, x):
            return x - x.mean((1, 2, 3), keepdim=True)

    with pytest.raises(syncnorm.SyncNormError, match=r"F\.group_norm"):
        run_on_threads(1, lambda _, group: syncnorm.convert(ByHand(1, 6), sample_group=group))


@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=pytest.mark.torchscript)])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["group", "instance", "tracking instance"])
def test_directly_built_layers_revert_and_script(name, fused, scripted):
    case = create_norm_case(name, fused=fused)
    arguments = (case.x, case.mask, case.residual) if fused else (case.x,)
    expected = case.layer(*arguments)
    plain = syncnorm.revert(case.layer)
    assert type(plain).__module__.startswith("torch.") != fused
    assert_close((torch.jit.script(plain) if scripted else plain)(*arguments), expected)


@pytest.mark.parametrize("sync_in_eval", [False, True])
def test_batch_norm_without_running_statistics_in_eval_mode(sync_in_eval):
    plain = nn.BatchNorm2d(6, track_running_stats=False).double().eval()

    def run_rank(rank, group):
        layer = syncnorm.convert(copy.deepcopy(plain), group, sync_in_eval=sync_in_eval)
        return layer(X.split([1, 2])[rank])

    expected = plain(X) if sync_in_eval else torch.cat([plain(x) for x in X.split([1, 2])])
    assert_close(torch.cat(run_on_threads(2, run_rank)), expected)
    with pytest.raises(ValueError, match="track_running_stats=False"):
        syncnorm.SyncBatchNorm(6, sync_in_eval=True)


@pytest.mark.parametrize("name", ["group", "tracking instance"])
def test_prepared_norm_gives_the_bits_of_general_norm_on_any_mix_of_ranks(ranks, route, name):
    case = create_norm_case(name, (5, 7), fused=True)

    def run_rank(rank):
        actual = []
        for general in (False, rank == 0, True):
            layer = copy.deepcopy(case.layer)
            prepare = mock.Mock(return_value=None) if general else pipeline._prepare
            with mock.patch.object(pipeline, "_prepare", prepare):
                for _ in range(2):  # the second call hits the cache
                    parts = (case.x, case.mask, case.residual, case.weights)
                    results = case.run_step(
                        layer, layer, *(case.get_local_part(t, rank).clone() for t in parts)
                    )
            assert any(entry.prepared for entry in layer._sync_context.cache.values()) != general
            actual.append(results)
        torch.testing.assert_close(actual[1:], actual[:-1], rtol=0, atol=0)

    ranks.run(2, run_rank, env=route)
