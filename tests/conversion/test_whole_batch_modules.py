"""`convert(whole_batch=...)`: modules that run on the joined batch."""

import contextlib
import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import syncnorm
from syncnorm import SyncNormError
from syncnorm.conversion.revert import ConversionSnapshot
from tests.support.nets import assert_same_state
from tests.support.oracle import assert_close, create_random_tensor, to_float64_leaf
from tests.support.threads import run_on_threads

X, GRAD, SIZES = create_random_tensor(6, 3), create_random_tensor(6, 3, seed=1), (2, 4)


class Standardizing(nn.Module):
    """It mixes samples in both modes, and takes a buffer, a parameter and a flag from its data."""

    def __init__(self):
        super().__init__()
        self.scale, self.norm = nn.Parameter(torch.ones(3)), nn.BatchNorm1d(3)
        self.register_buffer("largest", torch.zeros(3))
        self.started = False

    def forward(self, x):
        if self.training:
            self.largest.copy_(x.detach().amax(0))
            if not self.started:
                self.scale.data.copy_(1 / x.detach().std(0))
                self.started = True
        return self.norm((x - x.mean(0)).tanh() * self.scale) + x * self.scale


class ByHand(nn.BatchNorm1d):
    def forward(self, x):
        return (x - x.mean(0)) * self.weight


class WithMean(nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True), x.mean(1)


def create_model():
    return nn.Sequential(Standardizing(), nn.BatchNorm1d(3)).double()


def run_step(model, x, grad):
    x = to_float64_leaf(x)
    y = model(x)
    y.backward(grad)
    return y.detach(), x.grad


@pytest.mark.parametrize("method", ["convert", "copy", "pickle", "patch"])
def test_two_uneven_ranks_take_the_step_of_one_process(ranks, method):
    def run_rank(rank):
        if method == "patch":
            with syncnorm.patch(whole_batch=iter([Standardizing])):
                model = nn.SyncBatchNorm.convert_sync_batchnorm(create_model())
        else:
            model = syncnorm.convert(create_model(), whole_batch=[Standardizing])
        model = copy.deepcopy(model) if method == "copy" else model
        model = pickle.loads(pickle.dumps(model)) if method == "pickle" else model
        wrapped = DDP(model)
        results = run_step(wrapped, X.split(SIZES)[rank], 2 * GRAD.split(SIZES)[rank])
        return *results, model.state_dict(), model[0].scale.grad

    ys, grads, states, scale_grads = zip(*ranks.run(2, run_rank), strict=True)
    y, grad = run_step(plain := create_model(), X, GRAD)
    assert_close(torch.cat(ys), y)
    assert_close(torch.cat(grads) / 2, grad)
    for state, scale_grad in zip(states, scale_grads, strict=True):
        assert_close(scale_grad, plain[0].scale.grad)
        for name, expected in plain.state_dict().items():
            assert_close(state[name], expected, torch.float64)


@pytest.mark.parametrize("sync_in_eval", [False, True])
def test_eval_mode_is_local_unless_asked(sync_in_eval):
    def run_rank(rank, group):
        options = {"whole_batch": [Standardizing], "sync_in_eval": sync_in_eval}
        return syncnorm.convert(create_model(), group, **options).eval()(X.split(SIZES)[rank])

    parts = [X] if sync_in_eval else X.split(SIZES)
    assert_close(
        torch.cat(run_on_threads(2, run_rank)), torch.cat([create_model().eval()(x) for x in parts])
    )


@pytest.mark.parametrize("sync_in_eval", [False, True])
def test_recalibrate_gives_the_statistics_of_one_process(sync_in_eval):
    def run_rank(rank, group):
        model = syncnorm.convert(
            create_model(), group, whole_batch=[Standardizing], sync_in_eval=sync_in_eval
        )
        syncnorm.recalibrate(model, [X.split(SIZES)[rank]], progress=False)
        assert model[0]._sync_in_eval == sync_in_eval
        return model

    whole = syncnorm.recalibrate(create_model(), [X], progress=False)
    assert_close(whole[0].norm.running_var, (X - X.mean(0)).tanh().var(0))
    for model in run_on_threads(2, run_rank):
        assert_same_state(model, whole)


@pytest.mark.parametrize(
    "block", [syncnorm.accumulating, lambda m: syncnorm.masked(m, X[:, 0] > 0)]
)
def test_context_manager_raises_for_a_whole_batch_norm(block):
    model = syncnorm.convert(nn.Sequential(nn.BatchNorm1d(3)), whole_batch=[nn.BatchNorm1d])
    with pytest.raises(SyncNormError, match=r"cannot reach '0'.*whole_batch="), block(model):
        pass


def test_inside_local_it_exchanges_nothing_and_keeps_its_state():
    def run_rank(rank, group):
        model = syncnorm.convert(create_model(), group, whole_batch=[Standardizing])
        if rank == 0:
            with syncnorm.local(model):
                return run_step(model, X, GRAD), model

    (results, model), _ = run_on_threads(2, run_rank)
    for actual, expected in zip(results, run_step(plain := create_model(), X, GRAD), strict=True):
        assert_close(actual, expected)
    assert_close(model[0].scale.grad, plain[0].scale.grad)
    assert_same_state(model, create_model())
    assert not model[0].started


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("local_pass", ["forward", "backward"])
def test_a_checkpoint_recomputes_it_in_the_mode_of_its_forward(local_pass, reentrant):
    def run_rank(rank, group):
        model = syncnorm.convert(nn.Sequential(ByHand(3)).double(), group, whole_batch=[ByHand])
        x = to_float64_leaf(X.split(SIZES)[rank])
        blocks = {local_pass: syncnorm.local(model)}
        with blocks.get("forward", contextlib.nullcontext()):
            y = checkpoint(model, x, use_reentrant=reentrant)
        with blocks.get("backward", contextlib.nullcontext()):
            y.backward(GRAD.split(SIZES)[rank])
        return x.grad

    parts = GRAD.split(SIZES) if local_pass == "forward" else [GRAD]
    assert_close(torch.cat(run_on_threads(2, run_rank)), torch.cat([g - g.mean(0) for g in parts]))


@pytest.mark.parametrize("listed", [ByHand, nn.Sequential])
def test_whole_batch_accepts_an_unconvertible_norm(listed):
    models = [nn.Sequential(ByHand(3)).double() for _ in range(2)]
    with pytest.raises(SyncNormError, match="whole_batch="):
        syncnorm.convert(models[0])
    for model in models:
        syncnorm.convert(model, whole_batch=[listed])

    def run_rank(rank, group):
        return syncnorm.convert(models[rank], group)(X.split(SIZES)[rank])

    assert_close(torch.cat(run_on_threads(2, run_rank)), X - X.mean(0))


def test_class_options_survive_another_conversion():
    def run_rank(rank, group):
        model = syncnorm.convert(WithMean(), whole_batch={WithMean: {"dim": 1, "keep": [1]}})
        return syncnorm.convert(model, group, whole_batch=[WithMean])(X.T.split(SIZES, 1)[rank])

    subtract_mean, mean = run_on_threads(2, run_rank)[1]
    assert_close(subtract_mean, (X - X.mean(0))[2:].T)
    assert_close(mean, X.mean(0))


def test_whole_batch_module_keeps_its_interface_and_reverts():
    def create_converted(**options):
        model = Standardizing()
        before = ConversionSnapshot(model)
        return syncnorm.convert(model, whole_batch=[Standardizing], **options), before

    model, before = create_converted()
    assert isinstance(model, Standardizing) and type(model).__name__ == "Standardizing"
    assert list(model.state_dict()) == list(Standardizing().state_dict())
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    before.restore(model)
    stored = pickle.dumps(create_converted(portable=True)[0])
    assert b"syncnorm" not in stored
    for each in (model, pickle.loads(stored), syncnorm.revert(create_converted()[0])):
        assert type(each) is Standardizing and vars(each).keys() == vars(Standardizing()).keys()


@pytest.mark.parametrize(
    ("provided", "error", "text"),
    [
        ([Standardizing()], TypeError, "takes subclasses of torch"),
        ({Standardizing: {"axis": 1}}, TypeError, "'dim', 'keep', 'shared' and"),
        ({Standardizing: {"dim": "1"}}, TypeError, "`dim` must be an int"),
        (
            [Standardizing, syncnorm.SyncBatchNorm],
            SyncNormError,
            "'2'.*converted it in another way",
        ),
    ],
)
def test_bad_lists_change_nothing(provided, error, text):
    model = create_model().append(syncnorm.SyncBatchNorm(3))
    with pytest.raises(error, match=text):
        syncnorm.convert(model, whole_batch=provided)
    assert [type(module) for module in model[:2]] == [Standardizing, nn.BatchNorm1d]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")
@pytest.mark.parametrize("is_fused", [False, True])
def test_weight_observers_do_not_join_weights(is_fused):
    from torch.ao import quantization

    def build_quantized():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3).eval())
        model = quantization.fuse_modules_qat(model.train(), ["0", "1"]) if is_fused else model[:1]
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    models, x = [build_quantized() for _ in range(3)], create_random_tensor(6, 3, 2, 2).float()

    def run_rank(rank, group):
        listed = [quantization.FusedMovingAvgObsFakeQuantize]
        syncnorm.convert(models[rank], group, whole_batch=listed)(x.split(SIZES)[rank])
        return models[rank].state_dict()

    models[2](x)
    torch.testing.assert_close(run_on_threads(2, run_rank), [models[2].state_dict()] * 2)
    assert models[0].eval()(x).shape == x.shape
