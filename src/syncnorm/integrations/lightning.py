"""For Lightning: `Trainer(plugins=[SyncNorm()], callbacks=[LightningMonitor()])`."""

import importlib.util
import pkgutil
from typing import Any, Literal

from torch import nn

from syncnorm.conversion.convert import convert
from syncnorm.conversion.revert import ConversionSnapshot
from syncnorm.diagnostics.monitor import Monitor, check_every, start_for_trainer
from syncnorm.ops.statistics_modes import get_statistics_mode
from syncnorm.transports.subgroups import subgroups

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _resolve_base_classes(name: str) -> tuple[type, ...]:
    """Lightning is published under two names, and each Trainer accepts only its own classes."""
    classes = tuple(
        pkgutil.resolve_name(f"{module}.{name}")
        for package, module in _PACKAGES.items()
        if importlib.util.find_spec(package) is not None
    )
    if not classes:
        raise ImportError("This module needs Lightning. Install it with `pip install lightning`.")
    return classes


class SyncNorm(*_resolve_base_classes("plugins:LayerSync")):  # type: ignore[misc]
    """Converts the model when `fit` starts, and restores the layers' classes when it ends.

    It replaces `sync_batchnorm=True`. Layers that were synchronized before `fit` follow
    the options passed here while it runs, and are as they were afterwards.

    Args:
        group_size: The number of ranks that share statistics, or "host"; see `syncnorm.subgroups`.
            None synchronizes over all ranks.
        fuse: As in `syncnorm.convert`.
        statistics: As in `syncnorm.convert`. None leaves each layer's mode unchanged.
    """

    def __init__(
        self,
        group_size: int | Literal["host"] | None = None,
        *,
        fuse: bool = False,
        statistics: str | None = None,
    ) -> None:
        if statistics is not None:
            get_statistics_mode(
                statistics
            )  # This rejects an invalid name before any process starts.
        self.group_size, self.fuse, self.statistics = group_size, fuse, statistics
        self._before: ConversionSnapshot | None = None

    def apply(self, model: nn.Module) -> nn.Module:
        """Called by the Trainer on every rank, once the process group exists."""
        self._before = ConversionSnapshot(model)
        group = None if self.group_size is None else subgroups(self.group_size)
        options: dict[str, Any] = {} if self.statistics is None else {"statistics": self.statistics}
        convert(model, group, fuse=self.fuse, warn=False, **options)
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        """Called by the Trainer when `fit` ends, even if it failed before `apply`."""
        snapshot, self._before = self._before, None
        if snapshot is not None:
            snapshot.restore(model)
        return model


class LightningMonitor(*_resolve_base_classes("callbacks:Callback")):  # type: ignore[misc]
    """Runs `syncnorm.monitor` during `fit`, and logs its metrics every `log_every_n_steps`.

    Args:
        every: As in `syncnorm.monitor`.
        per_layer: Whether to log each layer's numbers besides the totals.

    Attributes:
        monitor: The monitor of the latest `fit`, which can be printed or plotted.
    """

    def __init__(self, *, every: int = 25, per_layer: bool = False) -> None:
        check_every(every)
        self.every, self.per_layer = every, per_layer
        self.monitor: Monitor | None = None
        self._logged_step = 0

    def on_train_start(self, trainer: Any, module: nn.Module) -> None:
        self.monitor = start_for_trainer(module, self.every)
        self._logged_step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *arguments: object) -> None:
        # With gradient accumulation, several batches end at the same step.
        step, interval = trainer.global_step, trainer.log_every_n_steps
        if (
            self.monitor is None
            or not interval
            or step // interval == self._logged_step // interval
        ):
            return
        self._logged_step = step
        for logger in trainer.loggers:  # Lightning logs a step under its number from zero.
            logger.log_metrics(self.monitor.metrics(per_layer=self.per_layer), step - 1)

    def on_train_end(self, *arguments: object) -> None:
        if self.monitor is not None:
            self.monitor.stop()

    on_exception = on_train_end
