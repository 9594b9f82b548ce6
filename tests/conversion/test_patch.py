import copy
import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d, SyncBatchNormAct
from timm.layers import convert_sync_batchnorm as timm_converter
from torch import nn
from torch.nn import SyncBatchNorm as ImportedEarly
from torch.nn.parallel import DistributedDataParallel as DDP

import syncnorm
from tests.diagnostics.modules import CallsTheFunction
from tests.integrations.training import (
    assert_states_equal,
    create_batches,
    train_model,
    train_single_process,
)
from tests.support.nets import create_small_cnn

torch_converter = nn.SyncBatchNorm.convert_sync_batchnorm  # taken before any patch


class Clamped(nn.SyncBatchNorm):
    def __init__(self, channels):
        super().__init__(channels)
        self.limit = 1e3

    def forward(self, x):
        return super().forward(x).clamp(max=self.limit)


class WithCollectives(nn.SyncBatchNorm):
    def forward(self, x):
        dist.all_reduce(x)
        return x


def create_model_with(norm):
    model = create_small_cnn()
    state = model.state_dict()
    model[1], model[4] = norm(4).double(), norm(4).double()
    model.load_state_dict(state)
    return model


def is_synchronized(layer):
    return isinstance(layer, syncnorm.SyncBatchNorm)


CONSTRUCTORS = {
    "PyTorch's converter": lambda: nn.SyncBatchNorm.convert_sync_batchnorm(create_small_cnn()),
    "that converter, taken early": lambda: torch_converter(create_small_cnn()),
    "timm's converter, imported early": lambda: timm_converter(create_small_cnn()),
    "the class": lambda: create_model_with(nn.SyncBatchNorm),
    "the class, imported early": lambda: create_model_with(ImportedEarly),
    "timm's subclass": lambda: create_model_with(SyncBatchNormAct),
    "a subclass with a forward": lambda: create_model_with(Clamped),
}


@pytest.mark.parametrize("way", CONSTRUCTORS)
def test_two_cpu_ranks_train_as_one_process(ranks, way):
    def run_rank(rank):
        with syncnorm.patch():
            model = CONSTRUCTORS[way]()
            for layer in (model[1], model[4], copy.deepcopy(model)[1]):
                assert is_synchronized(layer) and isinstance(layer, nn.SyncBatchNorm)
            wrapped = DDP(model, forward_sync_buffers=False)
            assert not syncnorm.check(wrapped)
            train_model(wrapped, create_batches(rank))
        return model.state_dict()

    assert_states_equal(ranks.run(2, run_rank), train_single_process().state_dict())


@pytest.mark.parametrize("way", ["PyTorch's converter", "the class"])
def test_layers_stay_synchronized_after_the_patch(ranks, way):
    def run_rank(rank):
        with syncnorm.patch():
            model = CONSTRUCTORS[way]()
            stored = pickle.dumps(model)
        states = []
        for each in (model, pickle.loads(stored)):
            assert not syncnorm.check(each)
            states.append(train_model(DDP(each), create_batches(rank)).module.state_dict())
        return states

    states = [state for of_rank in ranks.run(2, run_rank) for state in of_rank]
    assert_states_equal(states, train_single_process().state_dict())


def test_ddp_converts_any_model_only_on_request(ranks):
    def run_rank(rank):
        with syncnorm.patch() as patch:
            assert not is_synchronized(DDP(create_small_cnn()).module[1]) and patch.left_plain == 2
        with syncnorm.patch(ddp=True, fuse=True) as patch:
            model = train_model(DDP(module=create_small_cnn()), create_batches(rank)).module
        assert model[1].activation == "relu" and patch.converted == {"DDP": 2}
        assert model[1].process_group is None
        return model.state_dict()

    assert_states_equal(ranks.run(2, run_rank), train_single_process().state_dict())


def test_implicitly_converted_layer_is_no_torch_sync_batch_norm(ranks):
    def is_torch_sync_batch_norm(model):
        return isinstance(model[1], nn.SyncBatchNorm)

    def run_rank(rank):
        with syncnorm.patch(ddp=True):
            model = DDP(create_small_cnn()).module
            for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                assert is_synchronized(each[1]) and not is_torch_sync_batch_norm(each)
            assert not is_torch_sync_batch_norm(syncnorm.freeze(create_small_cnn()))
            assert is_torch_sync_batch_norm(DDP(torch_converter(create_small_cnn())).module)
            assert is_torch_sync_batch_norm(torch_converter(model))
        assert type(syncnorm.revert(model)[1]) is nn.BatchNorm2d

    ranks.run(2, run_rank)


def test_a_layer_from_before_the_patch_is_converted_by_ddp_and_refused_after_it(ranks):
    def run_rank(rank):
        model, other = create_model_with(nn.SyncBatchNorm), create_model_with(nn.SyncBatchNorm)
        with syncnorm.patch():
            train_model(DDP(model), create_batches(rank))
        with pytest.raises(ValueError, match="only work with GPU"):
            DDP(other)
        return model.state_dict()

    assert_states_equal(ranks.run(2, run_rank), train_single_process().state_dict())


def test_which_group_a_layer_gets(ranks):
    def run_rank(rank):
        alone, both = dist.new_subgroups(1)[0], dist.new_group([0, 1])
        with syncnorm.patch(ddp=True):
            model = nn.Sequential(nn.BatchNorm1d(2), nn.SyncBatchNorm(2, process_group=both))
            DDP(model, process_group=alone)
            assert [layer.process_group for layer in model] == [alone, both]
        with syncnorm.patch(process_group=alone):
            assert nn.SyncBatchNorm(2).process_group is alone
            assert nn.SyncBatchNorm(2, process_group=both).process_group is both
            assert torch_converter(nn.BatchNorm1d(2)).process_group is alone
            assert timm_converter(nn.BatchNorm1d(2), process_group=both).process_group is both
        with syncnorm.patch(ddp=True, also=iter([CallsTheFunction])) as patch:
            wrapped = DDP(CallsTheFunction(2), process_group=alone)
        assert syncnorm.summary(wrapped)[0].ranks == (rank,) and patch.converted == {"DDP": 1}

    ranks.run(2, run_rank)


@pytest.mark.parametrize("converter", [torch_converter, timm_converter])
def test_converters_keep_activations_and_take_the_options(converter):
    model = nn.Sequential(
        BatchNormAct2d(2),
        syncnorm.SyncBatchNorm(2, activation="silu"),
        nn.BatchNorm2d(2),
        nn.ReLU(),
    )
    x = torch.randn(4, 2, 3, 3)
    expected = copy.deepcopy(model)(x)
    with syncnorm.patch(fuse=True, statistics="detached"):
        assert converter(model) is model
        assert converter(nn.Linear(1, 1)).in_features == 1  # and no warning
        assert all(isinstance(layer, nn.SyncBatchNorm) for layer in model[:3])
    assert (model[2].activation, model[2].statistics) == ("relu", "detached")
    torch.testing.assert_close(model(x), expected)


def test_undo_restores_all_attributes():
    def take_snapshot():
        classes = (nn.SyncBatchNorm, DDP)
        functions = (torch_converter.__func__, timm_converter)
        return (
            [dict(vars(cls)) for cls in classes],
            [(f.__code__, f.__kwdefaults__, dict(vars(f))) for f in functions],
            syncnorm.SyncBatchNorm.__mro__,
            list(sys.meta_path),
        )

    def get_signatures():
        return [inspect.signature(f) for f in (nn.SyncBatchNorm, DDP, timm_converter)]

    before, signatures_before = take_snapshot(), get_signatures()
    with pytest.raises(KeyError), syncnorm.patch(ddp=True):
        assert take_snapshot() != before and get_signatures() == signatures_before
        raise KeyError
    assert take_snapshot() == before
    assert type(torch_converter(nn.BatchNorm1d(2))) is type(nn.SyncBatchNorm(2)) is ImportedEarly


def test_patches_nest_and_end_in_any_order():
    def options():
        layer = nn.SyncBatchNorm(2)
        return (layer.statistics, layer.ghost_batch) if is_synchronized(layer) else None

    with syncnorm.patch(ghost_batch=4) as outer:
        with syncnorm.patch(ghost_batch=2):
            assert options() == ("pooled", 2)
        assert options() == ("pooled", 4)
        with syncnorm.patch(statistics="detached"):
            assert options() == ("detached", 4)
            outer.undo()
            outer.undo()
            assert options() == ("detached", None)
        assert options() is None


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"fuze": True}, TypeError, "fuze"),
        ({"statistics": "pool"}, ValueError, "Unknown statistics="),
        ({"ghost_batch": 0}, ValueError, "ghost_batch"),
        ({"process_group": "world"}, TypeError, "group"),
        ({"ddp": "no"}, TypeError, "True or False"),
    ],
)
def test_wrong_options_change_nothing(options, error, text):
    with pytest.raises(error, match=text):
        syncnorm.patch(**options)
    assert not is_synchronized(nn.SyncBatchNorm(2))


def test_patch_options_do_not_apply_to_syncnorm_constructors():
    with syncnorm.patch(ghost_batch=2) as patch:
        layer = syncnorm.SyncBatchNorm(2, bias=False, activation="relu")
        assert (layer.ghost_batch, layer.bias, layer.activation) == (None, None, "relu")
        assert syncnorm.SyncBatchRenorm(2)(torch.randn(4, 2)).shape == (4, 2)
    assert not patch.converted


def test_a_subclass_that_cannot_be_converted_is_left_with_a_warning():
    with syncnorm.patch(), pytest.warns(syncnorm.SyncNormWarning, match="collectives of its own"):
        assert type(WithCollectives(2)) is WithCollectives


def test_a_portable_file_holds_pytorchs_classes_and_loads_under_a_patch_too():
    file, x = io.BytesIO(), torch.randn(4, 3, 6, 6, dtype=torch.float64)
    with syncnorm.patch(portable=True):
        model = torch_converter(
            create_model_with(nn.SyncBatchNorm).append(nn.BatchNorm1d(2).double())
        )
        torch.save(model, file)
        patched = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert b"syncnorm" not in file.getvalue()
    plain = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert (type(plain[1]), type(plain[-1])) == (nn.SyncBatchNorm, nn.BatchNorm1d)
    assert is_synchronized(patched[1])
    for loaded in (patched, plain):
        torch.testing.assert_close(loaded(x), model(x))


def test_a_wrapper_that_another_library_adds_meanwhile_survives(monkeypatch):
    original = nn.SyncBatchNorm.__init__
    monkeypatch.setattr(nn.SyncBatchNorm, "__init__", original)
    with syncnorm.patch():
        inner = nn.SyncBatchNorm.__init__
        nn.SyncBatchNorm.__init__ = lambda self, size: inner(self, 2 * size)
    layer = nn.SyncBatchNorm(2)
    assert layer.num_features == 4 and not is_synchronized(layer)


LATE_IMPORT = """
import sys
from torch import nn
import syncnorm

assert type(nn.SyncBatchNorm(2)) is nn.SyncBatchNorm, "importing has patched"
with syncnorm.patch():
    assert not {"timm", "lightning", "mmengine"} & set(sys.modules)
    from timm.layers import norm_act

    layer = norm_act.BatchNormAct2d(2)
    assert norm_act.convert_sync_batchnorm(layer) is layer
    assert isinstance(layer, syncnorm.SyncBatchNorm)
    assert type(norm_act.__loader__).__name__ == "SourceFileLoader"
undone = norm_act.convert_sync_batchnorm(norm_act.BatchNormAct2d(2))
assert type(undone) is norm_act.SyncBatchNormAct
"""


def test_timm_may_be_imported_after_the_patch():
    subprocess.run([sys.executable, "-c", LATE_IMPORT], check=True, timeout=150)


def test_statistics_by_hand_in_a_layer_that_was_converted_as_it_was_built_are_reported():
    class Centered(Clamped):
        def forward(self, x):
            return super().forward(x) - x.mean(0)

    with syncnorm.patch():
        layer = Centered(3)
    assert [finding.code for finding in syncnorm.check(layer)] == ["own-statistics"]
    (line,) = syncnorm.summary(layer)
    assert not line.synchronized and "takes a mean" in line.reason
