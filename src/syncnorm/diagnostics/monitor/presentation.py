"""The monitor's readings as advice, as a table and as a plot."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from syncnorm.diagnostics.findings import Block, Table, format_count
from syncnorm.diagnostics.monitor.recording import LayerReading
from syncnorm.errors import escape_unprintable
from syncnorm.training.statistics import name_layers

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# These limits are rules of thumb, in standard deviations. GAP_LIMIT is the noise in the statistics
# of 16 independent values. BIAS_LIMIT is lower because a bias does more harm than noise: the model
# learns to rely on it, and in eval mode it is gone.
GAP_LIMIT = 0.3
BIAS_LIMIT = 0.1
LAG_LIMIT = 1.0
MIN_BIAS_SAMPLES = 8  # with fewer, the confidence interval is too wide to exclude a bias
LONG_WAIT_SECONDS = 0.005  # seconds in one forward of the whole model
_DISTANCE_UNIT = "standard deviations"
_MAX_CURVES = 4
_MAX_TABLE_ROWS = 8
_MAX_PATH_LENGTH = 40
_LEGEND = (
    "In standard deviations: the gap from a rank's own statistics to the pooled ones; the bias, "
    "which is the part of the gap that stays from batch to batch; and the lag of the running "
    "statistics. The wait is this rank's, in one forward."
)


@dataclass
class Advice:
    """What follows from the monitor's numbers.

    Attributes:
        matters: Whether a rank's own statistics are too far from the pooled ones. None if there
            was one rank, or too little was recorded.
        subgroup: The fewest consecutive ranks whose statistics are close enough; 1 if
            synchronizing does not matter. None if that could not be measured.
        sentences: The advice in words: any warnings, and last the verdict.
    """

    matters: bool | None
    subgroup: int | None
    sentences: list[str]

    @property
    def verdict(self) -> str:
        """Whether synchronizing matters, in words."""
        return self.sentences[-1]


def create_advice(layers: list[LayerReading], whole_samples: list[LayerReading]) -> Advice:
    """`whole_samples` excludes the layers whose ranks share samples, and so must synchronize."""
    pooled = [layer for layer in whole_samples if layer.ranks > 1 and layer.gaps]
    warnings = list(_create_warnings(layers))
    if not pooled:
        reason = "No layer pooled finite statistics of a batch over several ranks"
        if not any(layer.samples for layer in layers):
            reason = "No layer has run in training mode while the monitor was on"
        return Advice(None, None, [*warnings, f"{reason}, so nothing was measured."])

    worst = max(pooled, key=lambda layer: get_excess(layer, 1))
    has_all_ranks = all(layer.all_ranks_seen for layer in pooled)
    owner = "a rank's" if has_all_ranks else "this rank's"
    sample_count = min(layer.samples for layer in pooled)
    pending = f"not yet measured ({sample_count} of {MIN_BIAS_SAMPLES} steps sampled)."
    if get_excess(worst, 1) <= 1:
        gap = (
            f"{owner} own statistics are within {max(layer.gaps[1] for layer in pooled):.2f} "
            f"standard deviations of the pooled ones at every layer (limit {GAP_LIMIT})"
        )
        if sample_count < MIN_BIAS_SAMPLES:
            return Advice(None, None, [*warnings, f"So far, {gap}. The bias is {pending}"])
        verdict = (
            f"Synchronizing matters little here: {gap}, and {sample_count} sampled steps show no "
            f"bias above {BIAS_LIMIT}. Plain batch norm should train about as well."
        )
        return Advice(False, 1, [*warnings, verdict])

    verdict = (
        f"Synchronizing matters here: at {name_layers([worst.path])}, {owner} own statistics are "
        f"{worst.gaps[1]:.2f} standard deviations from the pooled ones (limit {GAP_LIMIT})"
    )
    if worst.biases[1] > BIAS_LIMIT:
        verdict += (
            f", and at least {worst.biases[1]:.2f} of that stays from batch to batch (limit "
            f"{BIAS_LIMIT}). The ranks see different kinds of data, so shuffling would help too"
        )
    size, subgroups = _find_smallest_subgroup(pooled)
    if not has_all_ranks:
        size, subgroups = None, "Subgroups cannot be judged: this rank sees only merged statistics."
    elif sample_count < MIN_BIAS_SAMPLES:
        size, subgroups = None, f"Whether subgroups would do is {pending}"
    return Advice(True, size, [*warnings, f"{verdict}. {subgroups}"])


def _find_smallest_subgroup(layers: list[LayerReading]) -> tuple[int | None, str]:
    ranks = max(layer.ranks for layer in layers)
    for size in sorted({size for layer in layers for size in layer.gaps}):
        smaller = [layer for layer in layers if layer.ranks > size]
        if all(size in layer.gaps and get_excess(layer, size) <= 1 for layer in smaller):
            call = f"syncnorm.convert(model, process_group=syncnorm.subgroups({size}))"
            return size, f"Subgroups of {size} of the {ranks} ranks would do: `{call}`."
    return ranks, f"No smaller subgroup would do: keep all {ranks} ranks."


def get_excess(layer: LayerReading, size: int) -> float:
    """The gap or the bias of subgroups of `size`, as a multiple of its limit: the larger one."""
    return max(layer.gaps.get(size, 0) / GAP_LIMIT, layer.biases.get(size, 0) / BIAS_LIMIT)


def _get_measured_bias(layer: LayerReading, size: int) -> float | None:
    bias = layer.biases.get(size)
    return bias if bias or layer.samples >= MIN_BIAS_SAMPLES else None


def _create_warnings(layers: list[LayerReading]) -> Iterator[str]:
    if skipping := [layer.path for layer in layers if layer.skipped_updates]:
        yield (
            f"Updates were skipped at {name_layers(skipping)}, for input with inf or NaN. "
            "Look for its source before the first of these."
        )
    if constant := [layer for layer in layers if layer.constant_channels]:
        channels = format_count(sum(layer.constant_channels for layer in constant), "channel")
        yield (
            f"There is no variance in {channels} of {name_layers(each.path for each in constant)}. "
            "Such a channel passes on only its bias."
        )
    if lagging := [layer.path for layer in layers if (layer.lag or 0) > LAG_LIMIT]:
        yield (
            f"Running statistics lag by more than {LAG_LIMIT:g} standard deviation at "
            f"{name_layers(lagging)}, so eval mode differs from training. If that lasts, raise "
            "`momentum`, or call `syncnorm.recalibrate` before evaluating."
        )
    if (waited := sum(layer.waited or 0 for layer in layers)) > LONG_WAIT_SECONDS:
        longest = max(layers, key=lambda layer: layer.waited or 0)
        slowest = "" if longest.last_rank is None else f" for rank {longest.last_rank}"
        yield (
            f"This rank waits {1e3 * waited:.0f} ms in each forward, longest at "
            f"{name_layers([longest.path])}{slowest}. A wait at the first layer points to data "
            "loading, and waits at all layers to a slower device or a larger batch."
        )


class _Panel(NamedTuple):
    title: str
    unit: str
    curves: dict[str, list[float]]  # by legend entry, a value for each layer; NaN if unknown
    limit: float | None = None  # a panel without one shows bars


def create_layer_table(layers: list[LayerReading]) -> list[Block]:
    """A table of the layers whose gap or bias is largest, between its caption and its legend."""
    if not (layers := [layer for layer in layers if layer.samples]):
        return []
    by_excess = sorted(range(len(layers)), key=lambda index: -get_excess(layers[index], 1))
    shown = sorted(by_excess[:_MAX_TABLE_ROWS])
    worst = by_excess[0] if len(layers) > 1 and layers[by_excess[0]].ranks > 1 else None
    rows = [[str(i + 1), *_format_row(layers[i]), "<- worst" if i == worst else ""] for i in shown]
    measures = ["gap", "bias", "lag", "constant channels", "skips", "wait (ms)", "slowest rank"]
    table = Table(["#", "layer", *measures, ""], rows, (0, *range(2, 2 + len(measures))))
    caption = (
        f"{format_count(len(layers), 'layer')} on "
        f"{format_count(max(layer.ranks for layer in layers), 'rank')}, "
        f"from {format_count(max(layer.samples for layer in layers), 'sampled step')}."
    )
    if len(shown) < len(layers):
        caption += f" These {len(shown)} have the largest gap or bias."
    return [caption, table, _LEGEND]


def draw_figure(layers: list[LayerReading], advice: Advice) -> "Figure":
    """One panel for each kind of number that is not zero or unknown at every layer."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting needs Matplotlib: pip install matplotlib") from error

    layers = [layer for layer in layers if layer.samples]
    panels = [panel for panel in _create_panels(layers) if panel.curves]
    figure = Figure(figsize=(9, 0.8 + 1.8 * max(len(panels), 1)), layout="constrained")
    figure.suptitle(_format_title(advice), fontweight="bold")
    column = figure.subplots(max(len(panels), 1), sharex=True, squeeze=False)[:, 0]
    for axes, panel in zip(column, panels, strict=False):
        _draw_panel(axes, panel, layers)
    column[-1].set_xlabel("layer, numbered in the order of first calls")
    column[-1].set_xlim(0.4, len(layers) + 0.6)
    column[-1].locator_params(axis="x", integer=True, min_n_ticks=1)
    figure.align_ylabels()
    if not panels:
        column[-1].set_axis_off()
    return figure


def _format_title(advice: Advice) -> str:
    if advice.matters is None:
        return "Whether synchronizing matters was not measured"
    if not advice.matters:
        return "Synchronizing matters little here"
    title = "Synchronizing matters here"
    if advice.subgroup:
        title += f"; the smallest group that would do has {advice.subgroup} ranks"
    return title


def _format_row(layer: LayerReading) -> list[str]:
    """A cell is empty if its number is unknown, or a count of zero."""
    waited = None if layer.waited is None else 1e3 * layer.waited
    gap, bias, lag, wait = (
        "" if value is None else f"{value:.2f}"
        for value in (layer.gaps.get(1), _get_measured_bias(layer, 1), layer.lag, waited)
    )
    counts = (str(count or "") for count in (layer.constant_channels, layer.skipped_updates))
    slowest = "" if layer.last_rank is None else str(layer.last_rank)
    return [_shorten_path(layer.path), gap, bias, lag, *counts, wait, slowest]


def _shorten_path(path: str) -> str:
    """Truncate a long path at its start, since its end identifies the layer."""
    name = escape_unprintable(path) or "(the model)"
    if len(name) <= _MAX_PATH_LENGTH:
        return name
    end = name[3 - _MAX_PATH_LENGTH :]
    return "..." + (end.partition(".")[2] or end)


def _create_panels(layers: list[LayerReading]) -> list[_Panel]:
    def create_curve(values: Iterable[float | None], label: str = "") -> dict[str, list[float]]:
        known = [math.nan if value is None else value for value in values]
        return {label: known} if any(value > 0 for value in known) else {}

    gaps: dict[str, list[float]] = {}
    biases: dict[str, list[float]] = {}
    sizes = {size for layer in layers if layer.ranks > 1 for size in layer.gaps}
    for size in sorted(sizes)[:_MAX_CURVES]:
        label = "a rank alone" if size == 1 else f"subgroups of {size}"
        gaps |= create_curve((layer.gaps.get(size) for layer in layers), label)
        biases |= create_curve((_get_measured_bias(layer, size) for layer in layers), label)
    lags = create_curve(layer.lag for layer in layers)
    constant = create_curve(layer.constant_channels for layer in layers)
    skipped = create_curve(layer.skipped_updates for layer in layers)
    waits = create_curve(layer.waited and 1e3 * layer.waited for layer in layers)
    return [
        _Panel("Gap from own to pooled statistics", _DISTANCE_UNIT, gaps, GAP_LIMIT),
        _Panel("Bias: the part of the gap that stays", _DISTANCE_UNIT, biases, BIAS_LIMIT),
        _Panel("Lag of running statistics", _DISTANCE_UNIT, lags, LAG_LIMIT),
        _Panel("Channels without variance", "channels", constant),
        _Panel("Skipped updates", "updates", skipped),
        _Panel("This rank's wait for the others", "ms in a forward", waits),
    ]


def _draw_panel(axes: "Axes", panel: _Panel, layers: list[LayerReading]) -> None:
    numbers = range(1, len(layers) + 1)
    for label, values in panel.curves.items():
        if panel.limit is None:
            axes.bar(numbers, values)
        else:
            axes.plot(numbers, values, ".-", label=label)
    if panel.limit is not None:
        axes.axhline(panel.limit, color="gray", linestyle="--", linewidth=1, label="limit")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")

    values = next(iter(panel.curves.values()))
    height, number = max(pair for pair in zip(values, numbers, strict=True) if pair[0] >= 0)
    name = _shorten_path(layers[number - 1].path).replace("$", r"\$")
    axes.plot(number, height, "o", color="tab:red", fillstyle="none", markersize=10)
    axes.set_title(panel.title, loc="left", fontsize="medium")
    axes.set_title(f"worst: #{number}, '{name}'", loc="right", fontsize="small", color="tab:red")
    axes.set_ylabel(panel.unit, fontsize="small")
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.spines[["top", "right"]].set_visible(False)
