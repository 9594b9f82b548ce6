"""`monitor`: measure during training how much synchronization changes, and what it costs."""

import os
import threading
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torch import nn

from syncnorm.diagnostics.findings import Block, Printable
from syncnorm.diagnostics.inspection import (
    HARMLESS,
    find_modules_on_whole_batch,
    find_unsynchronized,
    is_norm,
)
from syncnorm.diagnostics.monitor.presentation import (
    Advice,
    create_advice,
    create_layer_table,
    draw_figure,
)
from syncnorm.diagnostics.monitor.recording import LayerReading, Recorder
from syncnorm.errors import warn_once
from syncnorm.nn.context import get_module_context
from syncnorm.running.moments import RunningMoments
from syncnorm.sync.paths import named_modules

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_observers_lock = threading.Lock()
_NEVER_STARTED = (
    "The monitor was never started. Use `with syncnorm.monitor(model) as monitor:` around the "
    "training loop, or call `monitor.start()` before it."
)


class Monitor(Printable):
    """Records between `start` and `stop`, or inside a `with` block. It can be read at any time."""

    _started = True  # the default of a pickle without this attribute

    def __init__(self, layers: dict[str, Any], every: int) -> None:
        self._started = False
        self._in_call_order: list[Recorder] = []
        self._recorders = {
            Recorder(path, layer, every, self._in_call_order): layer._sync_context
            for path, layer in layers.items()
        }

    def start(self) -> "Monitor":
        """Begin or resume recording, and return the monitor."""
        self.stop()
        self._started = True
        with _observers_lock:
            for recorder, context in self._recorders.items():
                context.modes.observers += (recorder,)
                recorder.calls_to_skip = 0
        return self

    def stop(self) -> None:
        """Stop recording. What was recorded stays."""
        with _observers_lock:
            for recorder, context in self._recorders.items():
                modes = context.modes
                modes.observers = tuple(each for each in modes.observers if each is not recorder)

    __enter__ = start

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def layers(self) -> list[LayerReading]:
        """The numbers of each layer, in the order of their first calls."""
        return [each.read() for each in dict.fromkeys([*self._in_call_order, *self._recorders])]

    def advice(self) -> Advice:
        """Whether synchronizing `matters`, the smallest `subgroup`, and both as `sentences`."""
        return self._create_advice(self.layers())

    def metrics(self, *, per_layer: bool = True) -> dict[str, float]:
        """A flat dict of finite numbers for a logger. A number that is not known has no key.

        Every key starts with "syncnorm/". The totals are "max_gap", "max_bias", "max_lag",
        "total_constant_channels", "total_skipped_updates", "total_wait_seconds" and
        "smallest_subgroup". Each layer has "gap", "bias", "lag", "constant_channels",
        "skipped_updates", "wait_seconds" and "last_rank", as in "syncnorm/gap/layer1.0.bn1".

        Args:
            per_layer: False leaves only the totals.
        """
        layers = self.layers()
        metrics: dict[str, float] = {}
        for layer in layers:
            for name, value in _get_metrics(layer).items():
                if per_layer:
                    metrics[f"syncnorm/{name}/{layer.path or 'model'}"] = float(value)
                if name in ("gap", "bias", "lag"):
                    key = f"syncnorm/max_{name}"
                    metrics[key] = max(metrics.get(key, 0.0), value)
                elif name != "last_rank":
                    key = f"syncnorm/total_{name}"
                    metrics[key] = metrics.get(key, 0.0) + value
        if (subgroup := self._create_advice(layers).subgroup) is not None:
            metrics["syncnorm/smallest_subgroup"] = float(subgroup)
        return metrics

    def to_dict(self) -> dict[str, Any]:
        """`layers` and `advice`, as plain dicts, lists, strings and numbers."""
        layers = self.layers()
        return {"layers": list(map(asdict, layers)), "advice": asdict(self._create_advice(layers))}

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the numbers by depth, save the picture to `path` if given, and return the figure."""
        layers = self.layers()
        figure = draw_figure(layers, self._create_advice(layers))
        if path is not None:
            figure.savefig(path, dpi=110)
        return figure

    def _create_advice(self, layers: list[LayerReading]) -> Advice:
        if not self._started:
            return Advice(None, None, [_NEVER_STARTED])
        split = {
            each.path for each, context in self._recorders.items() if context.norm.splits_samples
        }
        return create_advice(layers, [layer for layer in layers if layer.path not in split])

    def _get_blocks(self) -> list[Block]:
        layers = self.layers()
        *warnings, verdict = self._create_advice(layers).sentences
        return [verdict, *warnings, *create_layer_table(layers)]


def monitor(model: nn.Module, *, every: int = 25) -> Monitor:
    """Measure what synchronizing changes in `model`, and what it waits for, while it trains.

    Use the result in a `with` block around the training loop. It adds no exchange and changes no
    result, so one rank may use it alone. Only reading it waits for an accelerator.

    It watches synchronized layers and the modules of `also=` in training mode, and neither running
    moments nor calls of `syncnorm.functional`. A replayed CUDA graph runs no Python, so it is not
    sampled. On an accelerator the wait is that of the host, and is not measured if ranks do not
    compare their calls; a compiled model is compiled once more when the monitor starts, and is
    slower until it stops. For time on the device, use PyTorch's profiler, which shows each exchange
    under its layer's name. With `statistics="neighbor"`, and on the CPUs of many hosts, a rank sees
    only merged statistics, so it knows its own gap but cannot judge subgroups.

    Args:
        model: A module with synchronized layers.
        every: Sample one in this many calls of each layer. The first samples come sooner.
    """
    check_every(every)
    if layers := find_monitored_layers(model):
        return Monitor(layers, every)
    reason = "No layer pools statistics over ranks, so there is nothing to measure."
    if findings := [each for each in find_unsynchronized(model).values() if each not in HARMLESS]:
        reason = findings[0].cure
    raise ValueError(f"monitor found no synchronized layer. {reason}")


def start_for_trainer(model: nn.Module, every: int) -> Monitor | None:
    """A started monitor. A model with nothing to watch gets a warning, so that training goes on."""
    try:
        return monitor(model, every=every).start()
    except ValueError as error:
        warn_once(f"syncnorm's callback will log nothing: {error}")
        return None


def check_every(every: int) -> None:
    if isinstance(every, bool) or not isinstance(every, int) or every < 1:
        raise ValueError(f"every must be an integer of at least 1, not {every!r}.")


def find_monitored_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By path, the modules that exchange statistics. Those inside `whole_batch=` do not."""
    on_whole_batch = find_modules_on_whole_batch(model)
    return {
        path: module
        for path, module in named_modules(model)
        if is_norm(module) and get_module_context(module) is not None
        if not isinstance(module, RunningMoments) and module not in on_whole_batch
    }


def _get_metrics(layer: LayerReading) -> dict[str, float]:
    numbers = {
        "gap": layer.gaps.get(1),
        "bias": layer.biases.get(1),
        "lag": layer.lag,
        "constant_channels": layer.constant_channels,
        "skipped_updates": layer.skipped_updates,
        "wait_seconds": layer.waited,
        "last_rank": layer.last_rank,
    }
    return {name: value for name, value in numbers.items() if value is not None}
