"""After `revert`, a `RunningNorm` scripts, pickles as PyTorch's classes, and still trains."""

import copy
import io
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import syncnorm
from syncnorm import RunningMoments, RunningNorm
from tests.running.checks import STORED, assert_summarizes
from tests.support.oracle import assert_close, create_random_tensor

X = (create_random_tensor(6, 3, 3) * 3 + 1e3).float()
OPTIONS = {
    "default": {"shape": 3},
    "scalar": {"shape": (), "center": False, "eps": 1},
    "matrix": {"shape": (3, 3), "clip": 1},
    "channels": {"shape": 3, "feature_dim": 1, "per_feature": True},
}


def create_reverted_model(**options):
    model = nn.Sequential(RunningNorm(**options), nn.Tanh())
    model(X)
    return syncnorm.revert(model).eval()


def create_mask(norm):
    return create_random_tensor(*X.shape[: 3 - len(norm.moments.shape)]) > 0


def assert_computes_like(other, norm):
    for x in (X, X.double(), X.bfloat16(), X[:0]):
        torch.testing.assert_close(other(x), norm(x), rtol=0, atol=0)
        torch.testing.assert_close(other.inverse(x), norm.inverse(x), rtol=0, atol=0)
    torch.testing.assert_close(other(X.long()), norm(X.long()))
    for mask in (create_mask(norm), create_mask(norm).long()):
        assert torch.equal(other(X, mask), norm(X, mask))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.torchscript
def test_norm_scripts(options):
    model, file = create_reverted_model(**OPTIONS[options]), io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    assert torch.equal(scripted(X), model(X))
    assert type(model[0]) is RunningNorm
    assert_computes_like(torch.jit.script(model[0]), model[0])
    assert torch.equal(torch.jit.script(pickle.loads(pickle.dumps(model)))(X), model(X))


@pytest.mark.torchscript
def test_scripted_norm_rejects_what_it_cannot_do():
    scripted = torch.jit.script(create_reverted_model(shape=3))
    with pytest.raises(torch.jit.Error, match="has shape"):
        scripted(X[..., :1])
    with pytest.raises(torch.jit.Error, match="cannot update"):
        scripted.train()(X)


@pytest.mark.parametrize("options", OPTIONS)
def test_portable_pickle_holds_pytorchs_classes(options):
    model = create_reverted_model(**OPTIONS[options])
    pickled = pickle.dumps(model)
    assert b"syncnorm" not in pickled
    loaded = pickle.loads(pickled)
    assert not loaded[0].training
    assert_computes_like(loaded[0], model[0])
    assert_computes_like(pickle.loads(pickle.dumps(loaded))[0], model[0])
    assert torch.equal(copy.deepcopy(loaded)(X), model(X))

    # State dicts pass both ways.
    fresh = nn.Sequential(RunningNorm(**OPTIONS[options]))
    fresh.load_state_dict(loaded.state_dict())
    assert fresh[0].moments.to_dict() == model[0].moments.to_dict()
    fresh(X * 2)
    loaded.load_state_dict(fresh.state_dict())
    assert_computes_like(loaded[0], fresh[0].eval())


def negate_output(module, inputs, output):
    return -output


def test_portable_pickle_keeps_hooks_and_attributes():
    norm = create_reverted_model(shape=3, clip=2)[0]
    norm.register_forward_hook(negate_output)
    norm.register_buffer("bounds", torch.ones(2))
    loaded = pickle.loads(pickle.dumps(norm))
    assert torch.equal(loaded(X), norm(X)) and loaded.clip == 2
    assert list(loaded.state_dict()) == list(norm.state_dict())


def test_live_module_still_synchronizes(ranks):
    def run_on_rank(rank):
        model = syncnorm.revert(nn.Sequential(RunningNorm(3), RunningNorm(3, sync=False)))
        model(X.split([2, 4])[rank])
        syncnorm.sync_moments(model)
        assert_summarizes(model[0].moments, X.flatten(0, 1))
        assert model[1].moments.count == 18

    ranks.run(2, run_on_rank)


def test_portable_pickle_loads_without_syncnorm(tmp_path):
    model = nn.ModuleList([create_reverted_model(shape=3), RunningMoments(3)])
    model[1].update(X, sync=False)
    torch.save((syncnorm.revert(model), X, model[0](X)), tmp_path / "model.pt")
    program = (
        "import sys, torch; sys.modules['syncnorm'] = None\n"
        "model, x, y = torch.load(sys.argv[1], weights_only=False)\n"
        "assert torch.equal(model[0](x), y) and model[1].count == 18\n"
        "torch.testing.assert_close(model[1].mean, x.double().mean((0, 1)))"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], check=True)


def test_live_module_and_its_copies_still_update():
    model = create_reverted_model(shape=3)
    for each in (copy.deepcopy(model), nn.Sequential(copy.copy(copy.deepcopy(model[0]))), model):
        y = each.train()[0](X + 1)
        assert_summarizes(each[0].moments, torch.cat([X, X + 1]).flatten(0, 1))
        assert_close(each[0].inverse(y), X.double() + 1)


def test_copies_for_other_processes_and_of_wrappers_still_update():
    model = syncnorm.convert(nn.Sequential(RunningNorm(3)), portable=True)
    assert b"syncnorm" not in pickle.dumps(model)
    wrapper = copy.deepcopy(checkpoint_wrapper(model[0]))
    assert type(wrapper) is not RunningNorm
    for norm in (wrapper, pickle.loads(ForkingPickler.dumps(model))[0]):
        norm(X)
        assert (norm.moments.count, model[0].moments.count) == (18, 0)


def test_convert_makes_it_pickle_whole_again():
    loaded = pickle.loads(pickle.dumps(syncnorm.convert(create_reverted_model(shape=3))))
    loaded.train()(X)
    assert loaded[0].moments.count == 36


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("change", [lambda m: m, copy.deepcopy, nn.Module.half])
def test_convert_makes_loaded_moments_update_again(options, change):
    model = create_reverted_model(**OPTIONS[options], half_life=9).append(
        RunningMoments(3, feature_dim=1)
    )
    model[2].update(X)
    loaded = change(pickle.loads(pickle.dumps(syncnorm.revert(model))))
    norm = loaded[0]
    assert syncnorm.convert(loaded)[0] is norm and repr(loaded) == repr(model)
    assert torch.equal(loaded[0].train()(X + 1), model[0].train()(X + 1))
    assert torch.equal(loaded[0].inverse(X), model[0].inverse(X))
    assert loaded[0].moments.to_dict() == model[0].moments.to_dict()
    assert pickle.loads(pickle.dumps(loaded))[2].to_dict() == model[2].to_dict()


def test_convert_rejects_a_portable_pickle_without_options():
    file = STORED.parents[1] / "release" / "stored" / "0.2.0" / "portable-running-norm.pt"
    loaded, x = torch.load(file, weights_only=False), create_random_tensor(4, 3) * 3
    expected = loaded(x)
    with pytest.raises(syncnorm.SyncNormError, match=r"no `half_life`.*state_dict"):
        syncnorm.convert(loaded)
    assert torch.equal(loaded(x), expected)
    norm = RunningNorm(3)
    norm.load_state_dict(loaded.state_dict())
    norm(x)
    assert norm.moments.count == 10


def test_cast_of_loaded_moments_does_not_overflow():
    norm, x = RunningNorm(3), (X - 1e3).half() * 1000
    norm(x)
    assert norm.moments.var.min() > torch.finfo(torch.half).max
    loaded = pickle.loads(pickle.dumps(syncnorm.revert(norm).eval()))
    assert_close(loaded.half()(x), norm(x.double()))
    assert_close(loaded.float()(x), norm(x.double()))


@pytest.mark.parametrize("is_pickled_in_train_mode", [False, True])
def test_loaded_norm_raises_in_train_mode(is_pickled_in_train_mode):
    model = create_reverted_model(shape=3).train(is_pickled_in_train_mode)
    loaded = pickle.loads(pickle.dumps(model))
    if not is_pickled_in_train_mode:
        loaded.train()
    for module in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        with pytest.raises(RuntimeError, match=r"cannot update.*`eval\(\)`.*`convert`"):
            module(X)
    assert [finding.code for finding in syncnorm.check(loaded)] == ["fixed-moments"]
    assert torch.equal(loaded.eval()(X * 2), model.eval()(X * 2))


@pytest.mark.parametrize("strict", [True, False])
def test_loaded_norm_exports_and_compiles(strict):
    model = create_reverted_model(shape=3)
    loaded = pickle.loads(pickle.dumps(model))
    assert torch.equal(torch.export.export(loaded, (X,), strict=strict).module()(X), model(X))
    assert torch.equal(torch.compile(loaded, backend="aot_eager", fullgraph=True)(X), model(X))


@pytest.mark.torchscript
def test_convert_skips_torchscript_children():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(3, 3)))
    model = syncnorm.convert(nn.Sequential(scripted, nn.BatchNorm1d(3)))
    assert model[0] is scripted and isinstance(model[1], syncnorm.SyncBatchNorm)
