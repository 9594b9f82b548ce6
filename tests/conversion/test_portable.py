import copy
import io
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import syncnorm
from tests.support.nets import assert_same_state, create_small_cnn
from tests.support.oracle import assert_close, create_random_tensor
from tests.support.threads import run_on_threads

X = create_random_tensor(4, 3, 6, 6)

# It may not import syncnorm, and runs each model in training mode and then in eval mode.
LOADER = """
import sys, torch
sys.modules["syncnorm"] = None
results = {}
for name, (model, x) in torch.load(sys.argv[1], weights_only=False).items():
    results[name] = model.train()(x), model.eval()(x), model.state_dict()
torch.save(results, sys.argv[2])
"""


class Own(nn.Sequential):
    pass


class Derived(syncnorm.SyncBatchNorm):
    pass


def convert_portable(model, **options):
    return syncnorm.convert(model, portable=True, fuse=True, **options)


def save_to_buffer(model):
    file = io.BytesIO()
    torch.save(model, file)
    return io.BytesIO(file.getvalue())


def run_once(model):
    model.double()(X)
    return model


def test_a_process_without_syncnorm_loads_it_and_computes_the_same(tmp_path):
    sample_norms = nn.Sequential(nn.GroupNorm(1, 3), nn.SiLU(), nn.InstanceNorm2d(3), nn.ReLU())
    (one_rank,) = run_on_threads(1, lambda rank, group: group)
    models = {
        "fused": convert_portable(run_once(create_small_cnn())),
        "a slice": convert_portable(create_small_cnn())[:3],
        "a bare layer": convert_portable(nn.BatchNorm2d(3).double()),
        "PyTorch's synchronized": convert_portable(nn.SyncBatchNorm(3).double()),
        "built": convert_portable(run_once(syncnorm.SyncBatchNorm(3))),
        "built and never run": convert_portable(syncnorm.SyncBatchNorm(3).double()),
        "own activation": convert_portable(
            run_once(syncnorm.SyncBatchNorm(3, activation=nn.LeakyReLU(0.2)))
        ),
        "built group norm": convert_portable(
            syncnorm.SyncGroupNorm(1, 3, activation="silu").double()
        ),
        "built instance norm": convert_portable(
            run_once(syncnorm.SyncInstanceNorm(3, activation="gelu"))
        ),
        "sample norms": convert_portable(sample_norms.double(), sample_group=one_rank),
        "data parallel": syncnorm.DataParallel(convert_portable(create_small_cnn()), ["cpu"] * 2),
        "half": copy.deepcopy(
            convert_portable(run_once(create_small_cnn()))
        ).half(),  # as Ultralytics saves
    }
    cases = {name: (model, X.half() if name == "half" else X) for name, model in models.items()}
    torch.save(cases, tmp_path / "models.pt")
    paths = tmp_path / "models.pt", tmp_path / "results.pt"
    subprocess.run([sys.executable, "-c", LOADER, *paths], check=True, timeout=100)

    for name, (trained, evaluated, state) in torch.load(paths[1]).items():
        model, x = cases[name]
        assert_close(trained, model.train()(x), x.dtype)
        assert_close(evaluated, model.eval()(x), x.dtype)
        assert list(state) == list(model.state_dict())
    assert models["half"][1].running_var.dtype == torch.float32


@pytest.mark.parametrize("own_forward", [False, True])
def test_pickle_loads_as_the_plain_model(own_forward):
    model, plain = (
        convert_portable(Own(*create_small_cnn(own_forward))),
        Own(*create_small_cnn(own_forward)),
    )
    assert_close(model(X), plain(X))
    assert b"syncnorm" not in pickle.dumps(model)
    loaded = torch.load(save_to_buffer(model), weights_only=False)
    for actual, expected in zip(loaded.modules(), plain.modules(), strict=True):
        assert type(actual) is type(expected) and vars(actual).keys() == vars(expected).keys()
    assert_same_state(loaded, plain)


def test_it_loads_with_weights_only_where_the_plain_model_does():
    with torch.serialization.safe_globals(
        [type(module) for module in create_small_cnn().modules()]
    ):
        loaded = torch.load(save_to_buffer(convert_portable(create_small_cnn())), weights_only=True)
    assert_close(loaded(X), create_small_cnn()(X))


def test_a_lazy_layer():
    loaded = pickle.loads(pickle.dumps(convert_portable(nn.LazyBatchNorm2d())))
    assert_close(loaded.double()(X), nn.BatchNorm2d(3).double()(X))
    assert type(loaded) is nn.BatchNorm2d


def copy_via_multiprocessing(model):
    return pickle.loads(ForkingPickler.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, copy_via_multiprocessing])
def test_copies_stay_synchronized_and_portable(duplicate):
    models = [duplicate(convert_portable(create_small_cnn())) for _ in range(2)]
    for model in models:
        assert isinstance(duplicate(model[1]), syncnorm.SyncBatchNorm)
        assert b"syncnorm" not in pickle.dumps(syncnorm.convert(model))
        assert isinstance(model[1], syncnorm.SyncBatchNorm) and type(model) is not nn.Sequential

    def run_rank(rank, group):
        return syncnorm.convert(models[rank], group)(X.chunk(2)[rank])

    assert_close(torch.cat(run_on_threads(2, run_rank)), create_small_cnn()(X))


def test_a_deepcopy_that_a_decorator_adds_to_a_subclass_is_used():
    class Shared(syncnorm.SyncBatchNorm):
        pass

    Shared.__deepcopy__ = lambda self, memo: self
    layer = Shared(3)
    assert copy.deepcopy(layer) is layer


def test_copy_is_independent_of_the_calling_module():
    model = convert_portable(create_small_cnn())
    model[1].owner = [model]
    wrapped = copy.deepcopy(checkpoint_wrapper(model))
    assert type(wrapped) is type(checkpoint_wrapper(model))
    assert isinstance(wrapped[1], syncnorm.SyncBatchNorm)
    assert wrapped[1].owner[0] is wrapped._checkpoint_wrapped_module
    pickling = eval("lambda model: dumps(model)", {"__name__": "copy", "dumps": pickle.dumps})
    assert b"syncnorm" not in pickling(model)


def test_with_a_group_and_sent_to_another_rank(ranks):
    def run_rank(rank):
        model = convert_portable(nn.SyncBatchNorm(3, process_group=dist.new_group([0, 1])).double())
        assert pickle.loads(pickle.dumps(model)).process_group is None
        dist.broadcast_object_list(sent := [convert_portable(nn.BatchNorm2d(3).double())], 0)
        return sent[0](X.chunk(2)[rank]).detach()

    assert_close(torch.cat(ranks.run(2, run_rank)), nn.BatchNorm2d(3).double()(X))


def test_saving_leaves_the_live_layer_as_it_was():
    layer = convert_portable(syncnorm.SyncBatchNorm(3, activation=nn.LeakyReLU(0.5)).double())
    before = layer(X)
    save_to_buffer(layer)
    assert torch.equal(layer(X), before)


@pytest.mark.parametrize("layer_type", [Derived, syncnorm.SyncBatchNorm])
def test_layer_without_torch_equivalent_is_pickled_with_a_warning(layer_type, monkeypatch):
    monkeypatch.setattr(syncnorm.errors, "_warned", {})
    layer = convert_portable(layer_type(3).double())
    layer(X, residual=None if layer_type is Derived else X)
    with pytest.warns(syncnorm.SyncNormWarning, match="needs syncnorm despite"):
        assert type(pickle.loads(pickle.dumps(layer))) is layer_type
