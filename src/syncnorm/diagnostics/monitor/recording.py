"""Sample the statistics that one layer exchanges. Nothing is read from the device until `read`.

A distance between two sets of statistics is the root mean square difference of the outputs that
they would give: `sqrt(mean over channels of (shift of mean)^2 + (change of std)^2)`, both in units
of the standard deviation.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from syncnorm import messages
from syncnorm.sync.modes import Sampler

_WINDOW_SIZE = 16  # the latest samples, over which distances are averaged
_DEFAULT_EPS = 1e-5
_CONSTANT_VARIANCE_RATIO = (
    0.01  # a channel is constant if its variance is at most this fraction of eps
)


@dataclass
class LayerReading:
    """What the monitor knows of one layer. Distances are in standard deviations.

    Attributes:
        path: Of the layer in the model.
        samples: How many of its calls were sampled.
        ranks: How many ranks it pools over.
        gaps: By subgroup size, the distance from a subgroup's own statistics to the pooled ones.
            Size 1 is a rank alone.
        biases: By subgroup size, a lower confidence bound on the part of the gap in the means that
            stays from batch to batch.
        all_ranks_seen: If false, `gaps` and `biases` describe this rank only, and no subgroup.
        lag: The distance from the running statistics to those of the latest sampled batch.
        constant_channels: Those without variance in that batch.
        skipped_updates: Batches kept out of the running statistics for not being finite.
        waited: The mean seconds that this rank waited for the others in a forward exchange.
        last_rank: The rank that arrived last for most of that time, if that is known.
    """

    path: str
    samples: int = 0
    ranks: int = 1
    gaps: dict[int, float] = field(default_factory=dict)
    biases: dict[int, float] = field(default_factory=dict)
    all_ranks_seen: bool = True
    lag: float | None = None
    constant_channels: int = 0
    skipped_updates: int = 0
    waited: float | None = None
    last_rank: int | None = None


class _Subgroups(NamedTuple):
    """Which subgroups of the ranks a sample can judge."""

    ranks: int
    rows: int  # the ranks whose own statistics are known: all of them, or only this one
    sizes: tuple[int, ...]  # of the subgroups that are measured


class _Sample(NamedTuple):
    """What was measured at one call. The tensors stay on the layer's device."""

    subgroups: _Subgroups
    distances: Tensor  # two rows, a column for each subgroup: squared gap, and squared bias
    has_bias: bool  # false for the first sample, since a bias compares two
    lag: Tensor | None  # squared
    constant_channels: Tensor


class Recorder(Sampler):
    """The observer of one layer. At the layer's first call it appends itself to `order`."""

    def __init__(self, path: str, layer: Any, every: int, order: list["Recorder"]) -> None:
        self.path, self.layer, self._every, self._order = path, layer, every, order
        self._samples: deque[_Sample] = deque(maxlen=_WINDOW_SIZE)
        self._count, self._interval = 0, 1
        self._shifts: Tensor | None = None  # of each subgroup's mean, in the latest sample
        self._waits = 0
        self._waited_for: Counter[int | None] = Counter()  # seconds, by the rank that came last

    def sample(self, message: Tensor, rows: Tensor) -> None:
        context = self.layer._sync_context
        modes = context.modes
        if modes.local or modes.updates_paused or rows.is_meta or not self.layer.training:
            return
        transport = context.get_transport(rows.device)
        # Under `DataParallel` each replica reports the same rows. Sampled twice, a batch's noise
        # would count as a bias.
        calls_per_batch = len(rows) if transport is None else 1
        self.calls_to_skip = self._interval * calls_per_batch - 1
        # Early samples come sooner, so that a short run has several.
        self._interval = min(2 * self._interval, self._every)
        if not self._count:
            self._order.append(self)
        elif transport is not None and (transport.last_rank is not None or not transport.on_device):
            # The first wait is left out because it includes connecting and compiling.
            self._waits += 1
            self._waited_for[transport.last_rank] += transport.waited
        self._count += 1
        with torch.no_grad():
            self._measure(message, rows, len(rows) if transport is None else transport.size)

    @property
    def _eps(self) -> float:
        """The layer's `eps`, or the usual one if it has none or zero, which would give 0 / 0."""
        return float(getattr(self.layer, "eps", None) or _DEFAULT_EPS)

    def _measure(self, message: Tensor, rows: Tensor, ranks: int) -> None:
        """`message` holds this rank's statistics, and `rows` those of the ranks that it pools."""
        count, mean, m2 = messages.get_moments(rows.reshape(len(rows), -1, rows.shape[-1]))
        eps, total = self._eps, count.sum(0).clamp(min=1)
        pooled_mean = (count * mean).sum(0) / total
        table = _compute_deviation_sums(pooled_mean, count, mean, m2)
        pooled_var = messages.split_values(table)[1].sum(0) / total
        # A batch without values has no statistics, and `read` leaves out what is not finite.
        pooled_var = pooled_var.masked_fill(count.sum() == 0, math.nan)
        divisors = tuple(size for size in range(1, ranks) if ranks % size == 0)
        subgroups = _Subgroups(ranks, ranks, divisors or (1,))
        if len(rows) != ranks:  # The transport merged them on the way, or `statistics=` picked one.
            own = messages.get_moments(message.reshape(1, -1, rows.shape[-1]))
            table = _compute_deviation_sums(pooled_mean, *own)
            subgroups = _Subgroups(ranks, 1, (1,))

        # For every subgroup of every size: how far it would shift and scale the outputs,
        # weighted by its share of all values.
        groups = torch.cat([table.unflatten(0, (-1, size)).sum(1) for size in subgroups.sizes])
        values = messages.get_count(groups)
        shift, square = messages.split_values(groups / values.clamp(min=1))
        invstd = (pooled_var + eps).rsqrt()
        scale_change = ((square - shift * shift).clamp(min=0) + eps).sqrt() * invstd - 1
        weight = (values / (messages.get_count(table).sum().clamp(min=1) * shift.shape[-1])).sqrt()
        shift, scale_change = shift * invstd * weight, scale_change * weight
        # The noise of two batches is independent, so the product of their shifts averages to the
        # square of the part that they share, which is the bias.
        previous, self._shifts = self._shifts, shift
        if previous is None or (previous.shape, previous.device) != (shift.shape, shift.device):
            previous = shift
        distances = torch.stack([shift**2 + scale_change**2, shift * previous]).sum((2, 3))
        constant = (pooled_var <= _CONSTANT_VARIANCE_RATIO * eps).all(0).sum()
        lag = self._measure_lag(pooled_mean[0], pooled_var[0]) if message.dim() == 1 else None
        self._samples.append(_Sample(subgroups, distances, previous is not shift, lag, constant))

    def _measure_lag(self, mean: Tensor, var: Tensor) -> Tensor | None:
        layer = self.layer
        if getattr(layer, "running_mean", None) is None or layer.running_mean.shape != mean.shape:
            return None
        running_mean, running_var = layer.running_mean.to(mean), layer.running_var.to(mean)
        invstd = (running_var + self._eps).rsqrt()
        shift, scale_change = (mean - running_mean) * invstd, (var + self._eps).sqrt() * invstd - 1
        return (shift**2 + scale_change**2).mean()

    def read(self) -> LayerReading:
        """Average the latest samples. This makes the host wait for the layer's device."""
        reading = LayerReading(self.path, self._count)
        if context := vars(self.layer).get("_sync_context"):  # None after `revert`
            reading.skipped_updates = context.error_counts.skipped_updates
        if not (samples := list(self._samples)):
            return reading
        latest, subgroups = samples[-1], samples[-1].subgroups
        samples = [each for each in samples if each.subgroups == subgroups]
        by_size = torch.stack([each.distances for each in samples]).cpu()
        by_size = by_size.split([subgroups.rows // size for size in subgroups.sizes], 2)
        for size, distances in zip(subgroups.sizes, by_size, strict=True):
            gaps, biases = distances.sum(2).T.tolist()
            if gaps := list(filter(math.isfinite, gaps)):
                reading.gaps[size] = math.sqrt(sum(gaps) / len(gaps))
                known = zip(biases, samples, strict=True)
                reading.biases[size] = _estimate_bias(
                    [bias for bias, each in known if each.has_bias]
                )
        reading.ranks, reading.all_ranks_seen = subgroups.ranks, subgroups.rows == subgroups.ranks
        if latest.lag is not None and math.isfinite(lag := float(latest.lag)):
            reading.lag = math.sqrt(lag)
        reading.constant_channels = int(latest.constant_channels)
        if self._waits:
            reading.waited = self._waited_for.total() / self._waits
            reading.last_rank = self._waited_for.most_common(1)[0][0]
        return reading


def _compute_deviation_sums(center: Tensor, count: Tensor, mean: Tensor, m2: Tensor) -> Tensor:
    """Sums of the values' deviations from `center` and of their squares. These add over ranks."""
    deviation = mean - center
    total = count * deviation
    return torch.cat([*[count] * messages.HEADER_SIZE, total, m2 + total * deviation], -1)


def _estimate_bias(products: list[float]) -> float:
    """A lower bound: the mean of `products` less two standard errors, so that noise gives 0."""
    finite = torch.tensor(list(filter(math.isfinite, products)), dtype=torch.float64, device="cpu")
    if len(finite) < 3:
        return 0.0
    return float((finite.mean() - 2 * finite.std() / math.sqrt(len(finite))).clamp(min=0).sqrt())
