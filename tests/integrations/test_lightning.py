import os
import pickle
import warnings
from unittest import mock

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback, StochasticWeightAveraging
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import DataLoader

import syncnorm
from syncnorm.integrations.lightning import SyncNorm
from tests.diagnostics.modules import CallsTheFunction
from tests.integrations.training import (
    IMAGES,
    assert_states_equal,
    create_batches,
    create_optimizer,
    get_launcher_environment,
    get_module_types,
    train_model,
    train_single_process,
)
from tests.support.nets import create_small_cnn

IGNORED_WARNINGS = [
    "ignore:.*does not have many workers",
    "ignore:`isinstance.treespec, LeafSpec.` is deprecated",
]
pytestmark = pytest.mark.filterwarnings(*IGNORED_WARNINGS)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Steps:
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, index):
        assert nn.SyncBatchNorm not in map(type, self.modules())
        return nn.functional.mse_loss(self.net(batch[0]).double(), batch[1])

    def configure_optimizers(self):
        return create_optimizer(self)

    def train_dataloader(self):
        rank = self.global_rank if self.trainer.world_size > 1 else None
        return DataLoader(create_batches(rank), batch_size=None)


class Module(Steps, lightning.LightningModule):
    pass


class ModuleOfTheOtherPackage(Steps, pytorch_lightning.LightningModule):
    pass


def create_trainer(package=lightning, **options):
    fixed = {"accelerator": "cpu", "enable_checkpointing": False, "use_distributed_sampler": False}
    chosen = {"devices": 2, "strategy": "ddp", "max_epochs": 1, "precision": "64-true"}
    return package.Trainer(**QUIET, **fixed, **{**chosen, **options})


def run_on_two_ranks(ranks, run_rank):
    def run_with_launcher_environment(rank):
        os.environ.update(get_launcher_environment(rank))
        for warning_filter in IGNORED_WARNINGS:
            warnings.filterwarnings(*warning_filter.split(":"))
        return run_rank(rank)

    return ranks.run(2, run_with_launcher_environment)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("package", "module_type"), [(lightning, Module), (pytorch_lightning, ModuleOfTheOtherPackage)]
)
def test_ddp_trains_as_one_process_and_restores_the_classes(ranks, package, module_type, fuse):
    def run_rank(rank):
        module = module_type(create_small_cnn())
        create_trainer(package, plugins=[SyncNorm(fuse=fuse)]).fit(module)
        assert get_module_types(module.net) == get_module_types(create_small_cnn())
        return module.net.state_dict()

    assert_states_equal(run_on_two_ranks(ranks, run_rank), train_single_process().state_dict())


@pytest.mark.parametrize(
    ("package", "module_type"), [(lightning, Module), (pytorch_lightning, ModuleOfTheOtherPackage)]
)
def test_lightnings_own_flag_under_a_patch(ranks, package, module_type):
    def run_rank(rank):
        module = module_type(create_small_cnn(own_forward=True))
        with syncnorm.patch():
            create_trainer(package, sync_batchnorm=True).fit(module)
        assert get_module_types(module.net) == get_module_types(create_small_cnn(own_forward=True))
        return module.net.state_dict()

    assert_states_equal(
        run_on_two_ranks(ranks, run_rank), train_single_process(own_forward=True).state_dict()
    )


def test_without_the_plugin_the_result_differs(ranks):
    def run_rank(rank):
        module = Module(create_small_cnn())
        create_trainer().fit(module)
        return module.net[4].running_var

    assert (
        run_on_two_ranks(ranks, run_rank)[0] - train_single_process()[4].running_var
    ).abs().max() > 1e-3


def test_ddp_spawn(tmp_path):
    module = Module(create_small_cnn())
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"):
        options = {"strategy": "ddp_spawn", "default_root_dir": tmp_path}
        create_trainer(plugins=[SyncNorm(fuse=True)], **options).fit(module)
    assert get_module_types(module.net) == get_module_types(create_small_cnn())
    assert_states_equal([module.net.state_dict()], train_single_process().state_dict())


@pytest.mark.parametrize("order", ["apply first", "move first"])
def test_the_model_may_reach_its_device_before_or_after(ranks, order):
    """With only CPUs, the move is from the meta device."""

    def run_rank(rank):
        plugin, model = SyncNorm(), create_small_cnn().to("meta")
        if order == "apply first":
            plugin.apply(model).to_empty(device="cpu")
        else:
            plugin.apply(model.to_empty(device="cpu"))
        model.load_state_dict(create_small_cnn().state_dict())
        train_model(nn.parallel.DistributedDataParallel(model), create_batches(rank))
        assert get_module_types(plugin.revert(model)) == get_module_types(create_small_cnn())
        return model.state_dict()

    assert_states_equal(ranks.run(2, run_rank), train_single_process().state_dict())


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_narrow_precision_keeps_float32_statistics_while_it_trains(ranks, precision):
    def run_rank(rank):
        module, seen = Module(create_small_cnn(dtype=torch.float32)), []
        module.on_before_batch_transfer = lambda batch, _: [batch[0].to(module.dtype), batch[1]]
        callback = LambdaCallback(
            on_train_end=lambda *_: seen.append(module.net[1].running_var.clone())
        )
        create_trainer(plugins=[SyncNorm()], precision=precision, callbacks=[callback]).fit(module)
        assert module.net.eval()(IMAGES[0].to(module.net[0].weight.dtype)).isfinite().all()
        return seen[0]

    first, second = run_on_two_ranks(ranks, run_rank)
    assert first.dtype == torch.float32 and torch.equal(first, second)
    torch.testing.assert_close(
        first.double(), train_single_process()[1].running_var, rtol=2**-7, atol=0
    )


def test_stochastic_weight_averaging(ranks):
    def fit_model(**options):
        module, swa = (
            Module(create_small_cnn()),
            StochasticWeightAveraging(0.05, 1, annealing_epochs=1),
        )
        create_trainer(callbacks=[swa], max_epochs=2, **options).fit(module)
        return module.net.state_dict()

    states = run_on_two_ranks(ranks, lambda rank: fit_model(plugins=[SyncNorm()]))
    assert_states_equal(states, fit_model(devices=1, strategy="auto"))


def test_groups_of_one_rank_do_not_pool(ranks):
    def run_rank(rank):
        model = SyncNorm(group_size=1).apply(create_small_cnn())
        return train_model(model, create_batches(rank)).state_dict()

    for rank, state in enumerate(ranks.run(2, run_rank)):
        assert_states_equal(
            [state], train_model(create_small_cnn(), create_batches(rank)).state_dict()
        )


def test_what_was_synchronized_before_is_as_it_was_afterwards():
    model = nn.Sequential(
        syncnorm.convert(create_small_cnn(), fuse=True, statistics="neighbor"),
        syncnorm.SyncBatchNorm(2),
        nn.ReLU(),
        nn.BatchNorm1d(2),
        nn.ReLU(),
    )
    before, plugin = (
        (get_module_types(model), repr(model)),
        SyncNorm(fuse=True, statistics="detached"),
    )
    plugin.apply(model)
    for layer in (model[0][1], model[1], model[3]):
        assert (layer.statistics, layer.activation) == ("detached", "relu")
    plugin.revert(model)
    assert (get_module_types(model), repr(model)) == before
    assert (
        get_module_types(plugin.revert(model)),
        repr(model),
    ) == before  # as after a failed setup


def test_under_a_patch_the_end_of_fit_undoes_only_what_its_start_did():
    built = (syncnorm.SyncBatchRenorm(2), syncnorm.SyncBatchNorm(2, ghost_batch=2), nn.ReLU())
    others = (syncnorm.RunningNorm(2), syncnorm.freeze(nn.BatchNorm1d(2)), CallsTheFunction(2))
    model = nn.Sequential(*built, *others, nn.BatchNorm1d(2))
    before, plugin = (get_module_types(model), repr(model)), TorchSyncBatchNorm()
    with syncnorm.patch(fuse=True, also=[CallsTheFunction]) as patch:
        assert plugin.revert(plugin.apply(model)) is model and patch.converted.total() == 2
    assert (get_module_types(model), repr(model)) == before
    assert isinstance(pickle.loads(pickle.dumps(model))[3], syncnorm.RunningNorm)
    assert type(syncnorm.unfreeze(model)[4]) is nn.BatchNorm1d


def test_a_fit_that_ends_early_and_one_that_follows(ranks):
    def run_rank(rank):
        module = Module(create_small_cnn())
        plugin = SyncNorm(fuse=True)
        for _ in range(2):
            create_trainer(plugins=[plugin], max_steps=1).fit(module)
        return module.net.state_dict()

    assert_states_equal(
        run_on_two_ranks(ranks, run_rank),
        train_model(create_small_cnn(), create_batches()[:1] * 2).state_dict(),
    )


def test_wrong_options_are_rejected_before_training():
    with pytest.raises(ValueError, match="Unknown statistics='pool'"):
        SyncNorm(statistics="pool")
    with pytest.raises(MisconfigurationException, match="Choose one or the other"):
        create_trainer(plugins=[SyncNorm()], sync_batchnorm=True)


@pytest.mark.parametrize("order", ["convert first", "set up first"])
def test_fabric(ranks, order):
    def run_rank(rank):
        fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2, precision="64-true")
        fabric.launch()
        net = (
            syncnorm.convert(create_small_cnn()) if order == "convert first" else create_small_cnn()
        )
        model, optimizer = fabric.setup(net, create_optimizer(net))
        if order == "set up first":
            syncnorm.convert(model)
        with fabric.init_module():  # outputs are cast to the default dtype, which this widens
            train_model(model, create_batches(rank), optimizer, fabric.backward)
        assert get_module_types(syncnorm.revert(model).module) == get_module_types(
            create_small_cnn()
        )
        return net.state_dict()

    assert_states_equal(run_on_two_ranks(ranks, run_rank), train_single_process().state_dict())
