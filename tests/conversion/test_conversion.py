import abc
import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d, SplitBatchNorm2d
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

import syncnorm
from syncnorm.conversion.converted import Interceptor
from tests.support.nets import NormThenTanh, assert_same_state, create_small_cnn
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.threads import run_on_threads

X = create_random_tensor(6, 3, 4, 4) + torch.arange(6.0).view(6, 1, 1, 1)


def assert_shards_match_full_batch(build, *extra):
    whole, copies = build().double(), [build().double() for _ in range(2)]

    def run_rank(rank, group):
        return syncnorm.convert(copies[rank], group)(X.chunk(2)[rank], *extra)

    assert_close(torch.cat(run_on_threads(2, run_rank)), whole(X, *extra))
    assert_same_state(copies[0], whole)
    assert_close(copies[0].eval()(X, *extra), whole.eval()(X, *extra))
    assert type(syncnorm.revert(copies[0])) is type(whole)
    assert_close(copies[0](X, *extra), whole(X, *extra))


def test_convert_preserves_identity_attributes_and_hooks():
    shared, calls = nn.BatchNorm2d(3).eval().requires_grad_(False), []
    shared.activation = shared.note = "mine"
    shared.register_forward_hook(lambda *arguments: calls.append(1))
    model = nn.Sequential(shared, nn.InstanceNorm2d(3), shared)
    tensors, before = [*model.parameters(), *model.buffers()], dict(vars(shared))

    assert syncnorm.convert(syncnorm.convert(model)) is model
    assert model[0] is model[2] is shared and type(model[1]) is nn.InstanceNorm2d
    assert isinstance(shared, nn.BatchNorm2d) and isinstance(shared, syncnorm.SyncBatchNorm)
    assert type(shared).__name__ == "SyncBatchNorm2d"
    assert all(
        a is b for a, b in zip([*model.parameters(), *model.buffers()], tensors, strict=True)
    )
    assert not shared.training and not shared.weight.requires_grad
    assert shared.activation == shared.note == "mine"
    model(X.float())
    assert len(calls) == 2

    assert syncnorm.revert(syncnorm.revert(model)) is model
    assert type(shared) is nn.BatchNorm2d and vars(shared) == before


class EndsInReLU(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class CallsTheBuiltin(nn.BatchNorm2d):
    def forward(self, x):
        tensors = self.weight, self.bias, self.running_mean, self.running_var
        return torch.batch_norm(x, *tensors, self.training, 0.2, self.eps, False) * 2


class Conditional(nn.BatchNorm2d):
    def forward(self, x, gain):
        return self.normalize(x) * gain

    def normalize(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, training=self.training)


class WithChildren(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.activation, self.second = nn.Tanh(), nn.BatchNorm2d(channels)

    def forward(self, x):
        return self.second(self.activation(nn.BatchNorm2d.forward(self, x)))


class AlwaysFrozen(nn.BatchNorm2d):
    def forward(self, x):
        return x * (self.weight / self.running_var.sqrt()).view(-1, 1, 1)


class NoForwardOfItsOwn(nn.BatchNorm2d):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.constant_(self.weight, 0.5)


class OverTorchs(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize(
    "layer",
    [
        EndsInReLU,
        NormThenTanh,
        CallsTheBuiltin,
        WithChildren,
        AlwaysFrozen,
        NoForwardOfItsOwn,
        OverTorchs,
        nn.SyncBatchNorm,
    ],
)
def test_subclasses_keep_their_behaviour_and_are_synchronized(layer):
    assert_shards_match_full_batch(lambda: layer(3))


def test_a_subclass_with_more_arguments():
    assert_shards_match_full_batch(lambda: Conditional(3), 3.0)


class GroupOperator(nn.GroupNorm):
    def forward(self, x):
        return torch.ops.aten.group_norm(x, self.num_groups)


class InstanceOperator(nn.InstanceNorm2d):
    def forward(self, x):
        return torch.ops.aten.instance_norm(x, None, None, None, None, True, 0.1, self.eps, False)


@pytest.mark.parametrize("build", [lambda: GroupOperator(1, 3), lambda: InstanceOperator(3)])
def test_a_subclass_that_calls_the_operator_pools_its_samples(build):
    def run_rank(rank, group):
        return syncnorm.convert(build(), sample_group=group)(X.chunk(2, 2)[rank])

    assert_close(torch.cat(run_on_threads(2, run_rank), 2), build()(X))


class ByHand(nn.BatchNorm2d):
    def forward(self, x):
        return (x - x.mean((0, 2, 3), keepdim=True)) * self.weight.view(-1, 1, 1)


class PartlyByHand(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * x.std((0, 2, 3), keepdim=True)


class ByHandWithArguments(nn.BatchNorm2d):
    def forward(self, x, gain):
        return gain * (x - x.mean(0))


class SynchronizesItself(nn.BatchNorm2d):
    def forward(self, x):
        if dist.is_initialized():
            dist.all_reduce(x)
        return super().forward(x)


def test_unsupported_layers_raise_before_any_change():
    patched = nn.BatchNorm2d(3)
    patched.forward = lambda x: x
    bad = {
        cls.__name__.lower(): cls(3)
        for cls in (ByHand, PartlyByHand, ByHandWithArguments, SynchronizesItself)
    }
    bad |= {"patched": patched}
    nn.init.zeros_(bad["byhand"].weight)
    model = nn.ModuleDict({"fine": nn.BatchNorm2d(3), **bad})
    random_state = torch.get_rng_state()
    with pytest.raises(syncnorm.SyncNormError) as caught:
        syncnorm.convert(model)
    assert all(f"'{name}'" in str(caught.value) for name in bad) and "'fine'" not in str(
        caught.value
    )
    assert not any(isinstance(module, syncnorm.SyncBatchNorm) for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_same_state(model["partlybyhand"], nn.BatchNorm2d(3))


@pytest.mark.torchscript
def test_scripted_layer_raises():
    with pytest.raises(syncnorm.SyncNormError, match="TorchScript module"):
        syncnorm.convert(nn.Sequential(torch.jit.script(nn.BatchNorm2d(3))))


def test_error_in_subclass_forward_restores_the_counter():
    layer = syncnorm.convert(NormThenTanh(3))
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(torch.ones(1, 3, 1, 1))
    assert layer.num_batches_tracked == 0


def test_lazy_layer_infers_num_features():
    layers = [pickle.loads(pickle.dumps(syncnorm.convert(nn.LazyBatchNorm2d()))) for _ in range(2)]
    assert isinstance(layers[0], nn.LazyBatchNorm2d)
    assert type(syncnorm.revert(syncnorm.convert(nn.LazyBatchNorm2d()))) is nn.LazyBatchNorm2d

    def run_rank(rank, group):
        x = X.chunk(2)[rank]
        return syncnorm.convert(layers[rank], group)(x, mask=x[:, 0].isfinite())

    assert_close(torch.cat(run_on_threads(2, run_rank)), nn.BatchNorm2d(3).double()(X))
    assert type(syncnorm.revert(layers[0])) is nn.BatchNorm2d and layers[0].num_features == 3


def test_a_lazy_layer_may_be_cast_and_loaded():
    layer = syncnorm.convert(nn.LazyBatchNorm2d()).half()
    layer.load_state_dict(nn.BatchNorm2d(3).state_dict())
    assert layer(X.half()).dtype == layer.weight.dtype == torch.float16
    assert layer.running_mean.dtype == torch.float32


@pytest.mark.parametrize("convert_first", [True, False])
def test_parametrized_layers(convert_first):
    layer = syncnorm.convert(nn.BatchNorm2d(3)) if convert_first else nn.BatchNorm2d(3)
    parametrize.register_parametrization(layer.double(), "weight", nn.Sigmoid())
    expected = nn.BatchNorm2d(3).double()(X) * torch.tensor(1.0).double().sigmoid()
    assert_close(copy.deepcopy(syncnorm.convert(layer))(X), expected)
    parametrize.remove_parametrizations(syncnorm.convert(syncnorm.revert(layer)), "weight")
    assert isinstance(layer, syncnorm.SyncBatchNorm)
    assert_close(layer(X), expected)


def test_torch_sync_batch_norm_keeps_its_group_under_cpu_ddp(ranks):
    def run_rank(rank):
        group = dist.new_group([0, 1])
        layer = syncnorm.convert(nn.SyncBatchNorm(3, process_group=group).double())
        assert layer.process_group is group
        y = nn.parallel.DistributedDataParallel(layer)(X.chunk(2)[rank])
        assert syncnorm.revert(layer).process_group is group
        return y.detach()

    assert_close(torch.cat(ranks.run(2, run_rank)), nn.BatchNorm2d(3).double()(X))


@pytest.mark.parametrize("own_forward", [False, True])
def test_converting_before_or_after_a_move(own_forward):
    def load_weights(model):
        model.to_empty(device="cpu").load_state_dict(create_small_cnn().state_dict())
        return model

    before = load_weights(syncnorm.convert(create_small_cnn(own_forward).to("meta")))
    after = syncnorm.convert(load_weights(create_small_cnn(own_forward).to("meta")))
    assert torch.equal(before(X), after(X))
    assert all(tensor.is_meta for tensor in before.to("meta").state_dict().values())
    assert before(X.to("meta")).is_meta


def test_converting_again_changes_only_what_is_given():
    layer = syncnorm.convert(syncnorm.SyncBatchNorm(3, statistics="neighbor"))
    assert layer.statistics == "neighbor"
    assert syncnorm.convert(layer, statistics="pooled").statistics == "pooled"


@pytest.mark.parametrize("cls", [nn.BatchNorm2d, EndsInReLU, BatchNormAct2d])
def test_sync_in_eval_holds_for_a_layer_that_loses_its_running_statistics_later(cls):
    def remove_running_statistics(layer):  # as test-time adaptation does
        layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
        return layer.double().eval()

    def run_rank(rank, group):
        return remove_running_statistics(syncnorm.convert(layers[rank], group, sync_in_eval=True))(
            X.chunk(2)[rank]
        )

    layers = [cls(3) for _ in range(2)]
    assert_close(torch.cat(run_on_threads(2, run_rank)), remove_running_statistics(cls(3))(X))


def test_subclasses_with_a_second_base_or_a_metaclass():
    class Meta(abc.ABCMeta):
        pass

    class Both(syncnorm.SyncBatchNorm, nn.BatchNorm2d, metaclass=Meta):
        pass

    class OtherMeta(type):
        pass

    class Plain(nn.BatchNorm2d, metaclass=OtherMeta):
        pass

    assert_close(copy.deepcopy(Both(3)).double()(X), nn.BatchNorm2d(3).double()(X))
    assert_shards_match_full_batch(lambda: Plain(3))


def test_known_timm_forward_is_not_intercepted(monkeypatch):
    monkeypatch.setattr(Interceptor, "__enter__", None)
    assert_shards_match_full_batch(lambda: BatchNormAct2d(3, momentum=None, act_layer=nn.PReLU))


def test_internal_call_is_not_intercepted_on_an_accelerator(device_ranks):
    def run_rank(rank, device):
        layer = syncnorm.convert(SplitBatchNorm2d(3).to(device))
        syncnorm.recalibrate(layer, [X.float()], progress=False)
        measured = layer.running_mean.cpu()
        with syncnorm.accumulating(layer):
            layer(X.float().to(device))
        return measured, layer.aux_bn[0].num_batches_tracked.item()

    ((mean, count),) = device_ranks.run(1, run_rank, backend=None, env={"SYNCNORM_KERNELS": "aten"})
    assert_close(mean, X[:3].mean((0, 2, 3)))
    assert count == 1


def test_bad_arguments_change_nothing():
    layer = nn.BatchNorm2d(3)
    with pytest.raises(TypeError, match="`sample_group` must be"):
        syncnorm.convert(layer, sample_group=True)
    with pytest.raises(ValueError, match="detached"):
        syncnorm.convert(layer, statistics="shuffled")
    with pytest.raises(TypeError, match="Module"):
        syncnorm.convert([layer])
    assert type(layer) is nn.BatchNorm2d


def test_bfloat16_model_runs_after_revert():
    model = syncnorm.revert(syncnorm.convert(create_small_cnn()).bfloat16())
    assert model(X.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("previous", "shape", "expected"),
    [
        (nn.Conv2d(3, 3, 1), None, nn.BatchNorm2d),
        (nn.ConvTranspose3d(3, 3, 1), None, nn.BatchNorm3d),
        (nn.Linear(3, 3), None, nn.BatchNorm1d),
        (nn.Identity(), (2, 3, 4, 4), nn.BatchNorm2d),
    ],
)
def test_a_layer_built_directly_reverts_to_pytorchs(previous, shape, expected):
    model = nn.Sequential(previous, syncnorm.SyncBatchNorm(3))
    if shape:
        model(torch.randn(shape))
    assert type(syncnorm.revert(model)[1]) is expected


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=pytest.mark.torchscript)])
def test_plain_class_matches_the_synchronized_layer(momentum, scripted):
    layer = syncnorm.SyncBatchNorm(3, momentum=momentum, activation=nn.LeakyReLU(0.2)).double()
    plain = syncnorm.revert(copy.deepcopy(layer))
    plain = torch.jit.script(plain) if scripted else plain
    for training in (True, False):
        for arguments in ([X], [X, None, X.cos()], [X, X[:, :1] > 1, X.cos()]):
            assert_close(plain.train(training)(*arguments), layer.train(training)(*arguments))
    assert_same_state(plain, layer)


def test_it_warns_when_there_is_nothing_to_convert():
    with pytest.warns(syncnorm.SyncNormWarning, match="nothing to convert.*verify") as caught:
        syncnorm.convert(nn.Linear(1, 1))
    assert caught[0].filename == __file__
    with pytest.warns(syncnorm.SyncNormWarning, match="group or instance norms.*sample_group="):
        syncnorm.convert(nn.Sequential(nn.GroupNorm(1, 2)))
    syncnorm.convert(nn.Linear(1, 1), warn=False)
    syncnorm.convert(syncnorm.RunningNorm(2))
    syncnorm.DataParallel(nn.Linear(1, 1), ["cpu"])
    run_on_threads(1, lambda rank, group: syncnorm.convert(nn.GroupNorm(1, 2), sample_group=group))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (syncnorm.SyncGroupNorm(1, 3), nn.GroupNorm),
        (syncnorm.SyncInstanceNorm(3), nn.InstanceNorm2d),
        (syncnorm.SyncBatchRenorm(3, max_scale=2.0), nn.BatchNorm2d),
        (syncnorm.SyncBatchNorm(3, ghost_batch=2), nn.BatchNorm2d),
    ],
)
def test_other_norms_revert_to_torch_classes(layer, expected):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), layer).double().eval()
    y = model(X)
    assert type(syncnorm.revert(model)[1]) is expected
    assert vars(layer).keys() == vars(expected(3, 3)).keys()
    assert_close(model(X), y)


def test_revert_is_complete_and_atomic(ranks):
    def save(rank):
        layer = nn.SyncBatchNorm(3, process_group=dist.new_group([0, 1]))
        model = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), layer)
        stored = pickle.dumps(syncnorm.convert(model, fuse=True))
        group = syncnorm.revert(pickle.loads(stored))[2].process_group
        assert dist.get_process_group_ranks(group) == [0, 1]
        return stored

    stored = ranks.run(2, save)[0]
    assert b"syncnorm" not in pickle.dumps(syncnorm.revert(pickle.loads(stored)))

    def load(rank):
        model = pickle.loads(stored)
        with pytest.raises(syncnorm.SyncNormError, match=r"process group of ranks \[0, 1\]"):
            syncnorm.revert(model)
        assert repr(model) == repr(pickle.loads(stored))

    ranks.run(3, load)


@pytest.mark.parametrize("base", [nn.BatchNorm2d, nn.SyncBatchNorm])
def test_converted_class_is_constructible(base):
    class Own(base):
        pass

    rebuilt = type(syncnorm.convert(Own(5)))(3).double()
    assert_close(rebuilt(X), nn.BatchNorm2d(3).double()(X))


def test_names_are_escaped_in_the_messages_of_tools():
    model = nn.ModuleDict({"a\n\x1b": nn.BatchNorm2d(3, track_running_stats=False)})
    escaped = r"'a\\n\\x1b'"
    with pytest.raises(syncnorm.SyncNormError, match=escaped):
        syncnorm.freeze(model)
    for module, also in ((nn.BatchNorm2d(3), []), (nn.Tanh(), [nn.Tanh])):
        module.forward, model["a\n\x1b"] = print, module
        with pytest.raises(syncnorm.SyncNormError, match=escaped):
            syncnorm.convert(model, also=also)
