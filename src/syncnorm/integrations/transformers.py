"""For transformers' Trainer: `trainer.add_callback(TrainerMonitor(trainer))`."""

from typing import Any

from transformers import Trainer, TrainerCallback

from syncnorm.diagnostics.monitor import Monitor, check_every, start_for_trainer


class TrainerMonitor(TrainerCallback):
    """Runs `syncnorm.monitor` during `train`, and logs its metrics whenever the loss is logged.

    Args:
        trainer: The metrics go through its `log`, so that they reach every logger and its history.
        every: As in `syncnorm.monitor`.
        per_layer: Whether to log each layer's numbers besides the totals.

    Attributes:
        monitor: The monitor of the latest `train`, which can be printed or plotted.
    """

    def __init__(self, trainer: Trainer, *, every: int = 25, per_layer: bool = False) -> None:
        check_every(every)
        self._trainer, self.every, self.per_layer = trainer, every, per_layer
        self.monitor: Monitor | None = None

    def on_train_begin(self, *arguments: object, **options: Any) -> None:
        self.on_train_end()  # The Trainer does not call it when training raises.
        self.monitor = start_for_trainer(options["model"], self.every)

    def on_log(self, *arguments: object, **options: Any) -> None:
        # Logging calls this method again, but then without a loss.
        if self.monitor is not None and "loss" in options["logs"]:
            self._trainer.log(self.monitor.metrics(per_layer=self.per_layer))

    def on_train_end(self, *arguments: object, **options: Any) -> None:
        if self.monitor is not None:
            self.monitor.stop()
