"""The callbacks that log the monitor's totals, in the real trainers."""

import importlib

import pytest
import torch
from torch import nn

import syncnorm
from tests.support.oracle import create_random_tensor

SAMPLES = create_random_tensor(16, 3).float()


def network():
    return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))


def fit(package, model, **options):
    """The callback, and the step and metrics of each of its calls to the logger."""
    from syncnorm.integrations.lightning import LightningMonitor

    lightning, logged = importlib.import_module(package), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    class Logger(lightning.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            logged.append((step, metrics))

    callback = LightningMonitor(**options)
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        log_every_n_steps=2,
        logger=Logger(),
        callbacks=[callback],
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    ).fit(Module(), iter(SAMPLES.split(2)))
    return callback, logged


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_logs_the_totals_once_at_each_logging_step(package):
    model = syncnorm.convert(network())
    callback, logged = fit(package, model)
    assert [step for step, _ in logged] == [1, 3]
    assert logged[-1][1] == callback.monitor.metrics(per_layer=False)
    assert logged[-1][1]["syncnorm/max_lag"] > 0
    assert model[0]._sync_context.modes.observers == ()
    assert "syncnorm/lag/model.0" in fit(package, model, per_layer=True)[1][0][1]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_model_with_nothing_to_watch_trains_with_a_warning():
    with pytest.warns(syncnorm.SyncNormWarning, match="will log nothing.*convert"):
        assert fit("lightning.pytorch", network())[1] == []
    with pytest.raises(ValueError, match="every must be"):
        fit("lightning.pytorch", network(), every=0)


def test_trainer_of_transformers_logs_the_totals_beside_the_loss(tmp_path):
    from transformers import Trainer, TrainingArguments

    from syncnorm.integrations.transformers import TrainerMonitor

    class Model(nn.Sequential):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    options = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "logging_steps": 2}
    arguments = TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **options)
    model = syncnorm.convert(Model(*network()))
    trainer = Trainer(model, arguments, train_dataset=[{"x": x} for x in SAMPLES])
    trainer.add_callback(callback := TrainerMonitor(trainer))
    trainer.train()
    history = trainer.state.log_history
    for key in ("loss", "syncnorm/max_lag"):
        assert [entry["step"] for entry in history if key in entry] == [2, 4]
    assert callback.monitor.metrics(per_layer=False).items() < history[-2].items()
    assert model[0]._sync_context.modes.observers == ()
