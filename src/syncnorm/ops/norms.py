"""The norms: which values share statistics, and which corrections apply to the output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from syncnorm import messages
from syncnorm.backends.interface import NormConfig
from syncnorm.messages import COUNT, HEADER_SIZE, get_count, split_values
from syncnorm.sync.collectives import CPU, gather_numbers
from syncnorm.sync.context import SyncContext
from syncnorm.transports.base import Transport


class Position(NamedTuple):
    """A shard holds `samples` samples, from number `start` on, of the `total` that are pooled."""

    samples: int
    start: int
    total: int


@dataclass(frozen=True, eq=False)
class Norm:
    """Defines which values share statistics, and how those and the parameters give scale and shift.

    Kernels compute moments for each channel, or with `per_sample` for each sample and channel.
    `merge` joins those that share statistics, and `expand` copies the result back to each.
    In batch norm both do nothing. Vectors have the layout of `syncnorm.messages`.
    """

    per_sample: ClassVar[bool] = False
    splits_samples: ClassVar[bool] = False  # whether the ranks hold parts of the same samples
    allows_one_value: ClassVar[bool] = False
    shares_result: ClassVar[bool] = False  # whether the statistics themselves are the result
    reads_running: ClassVar[bool] = False  # whether it has `compute_corrections`

    def locate_shards(
        self, context: SyncContext, transport: Transport | None, samples: Sequence[int], local: bool
    ) -> list[Position]:
        """The positions of the shards of this process in the pooled data.

        With `local`, this rank runs alone on any number of samples.
        """
        return [Position(count, 0, count) for count in samples]

    def describe(self, channels: int, position: Position) -> str:
        """What all ranks must agree on, for the collective key."""
        return f"width {channels}"

    def configure(self, config: NormConfig, channels: int, has_running: bool) -> NormConfig | None:
        """`config` with this norm's options, or None if only a `GeneralNorm` can compute it."""
        return config if type(self) in (Norm, Instance) else None

    def has_padding(self, position: Position) -> bool:
        """Whether `merge` and `sum_gradients` may return zero vectors, which need a tag."""
        return self.per_sample

    def merge(self, message: Tensor, position: Position) -> Tensor:
        """From the forward message of the kernels to the one that the transport sends."""
        return message

    def sum_gradients(self, message: Tensor, position: Position) -> Tensor:
        """The same for a backward message. This is the transpose of `expand`."""
        return message

    def expand(self, vectors: Tensor, channels: int, position: Position) -> Tensor:
        """From pooled statistics, or stacked backward messages, to those that kernels take."""
        return vectors

    def compute_corrections(
        self, statistics: Tensor, running: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The constants r and d of `(normalized * r + d) * weight + bias`, for `reads_running`.

        `running` holds the running mean, variance and counter from before this call, as three
        float64 rows.
        """
        raise NotImplementedError


BATCH = Norm()


class Instance(Norm):
    """Each channel of each sample has separate statistics."""

    per_sample = True
    splits_samples = True

    def describe(self, channels: int, position: Position) -> str:
        return f"width {channels}, {position.samples} samples"

    def has_padding(self, position: Position) -> bool:
        return not position.samples

    def merge(self, message: Tensor, position: Position) -> Tensor:
        return _pad_empty(message)

    def sum_gradients(self, message: Tensor, position: Position) -> Tensor:
        return _pad_empty(message)

    def expand(self, vectors: Tensor, channels: int, position: Position) -> Tensor:
        return vectors if position.samples else vectors[..., :0, :]


def _pad_empty(message: Tensor) -> Tensor:
    """A batch of no samples sends one vector of count zero, which can carry a tag."""
    return message if len(message) else message.new_zeros(1, message.shape[1])


@dataclass(frozen=True, eq=False)
class Group(Instance):
    """In each sample, each of `groups` runs of neighboring channels shares statistics."""

    groups: int
    allows_one_value = True

    def describe(self, channels: int, position: Position) -> str:
        return f"{super().describe(channels, position)}, {self.groups} groups"

    def configure(self, config: NormConfig, channels: int, has_running: bool) -> NormConfig:
        return config._replace(group_size=channels // self.groups)

    def merge(self, message: Tensor, position: Position) -> Tensor:
        message = super().merge(message, position)
        means, m2 = message[:, HEADER_SIZE:].unflatten(1, (2, self.groups, -1)).unbind(1)
        # The channels of a sample have equal counts, so their means weigh the same.
        count, size = get_count(message), means.shape[2]
        if message.is_cpu:  # in the order of `backends/numba/routines.py`, which gives its bits
            mean = _sum(means) / size
            m2 = _sum(m2) + _sum((means - mean[..., None]).square()) * count
        else:
            var, mean = torch.var_mean(means, 2, correction=0)
            m2 = _sum(m2).addcmul_(var, count, value=size)
        return torch.cat([message[:, :COUNT], count * size, mean, m2], 1)

    def sum_gradients(self, message: Tensor, position: Position) -> Tensor:
        message = super().sum_gradients(message, position)
        sums = _sum(message[:, HEADER_SIZE:].unflatten(1, (2 * self.groups, -1)))
        return torch.cat([message[:, :HEADER_SIZE], sums], 1)

    def expand(self, vectors: Tensor, channels: int, position: Position) -> Tensor:
        vectors = super().expand(vectors, channels, position)
        values = vectors[..., HEADER_SIZE:, None].expand(
            *vectors.shape[:-1], -1, channels // self.groups
        )
        return torch.cat([vectors[..., :HEADER_SIZE], values.flatten(-2)], -1)


def _sum(values: Tensor) -> Tensor:
    """On the CPU from left to right, which gives the bits of `backends/numba/routines.py`."""
    return values.cumsum(2)[..., -1] if values.is_cpu else values.sum(2)


@dataclass(frozen=True, eq=False)
class Ghost(Norm):
    """Each run of `size` consecutive samples of the joined batch shares statistics.

    A message has a vector for every run. Those in which a rank has no sample have count zero.
    """

    size: int
    per_sample = True

    def locate_shards(
        self, context: SyncContext, transport: Transport | None, samples: Sequence[int], local: bool
    ) -> list[Position]:
        """Ranks exchange their batch sizes on the CPU, since tensor shapes depend on them."""
        local_part: Sequence[int] = range(len(samples))
        if transport is not None and (hosts := context.get_group_transport(CPU)) is not None:
            collective_key = context.get_collective_key(
                "counting samples", f"ghost_batch {self.size}"
            )
            samples = [int(count) for (count,) in gather_numbers(hosts, collective_key, *samples)]
            local_part = [hosts.rank]
        total = sum(samples)
        if total % self.size and not local:
            sizes = [size for size in range(1, total + 1) if total % size == 0]
            raise ValueError(
                context.format_error(
                    f"ghost_batch={self.size} does not divide the {total} samples of all ranks. "
                    f"Use one of {sizes}, or a batch that is a multiple of {self.size}"
                )
            )
        return [Position(samples[rank], sum(samples[:rank]), total) for rank in local_part]

    def describe(self, channels: int, position: Position) -> str:
        return f"width {channels}, ghost_batch {self.size}"

    def merge(self, message: Tensor, position: Position) -> Tensor:
        return self._reduce_runs(messages.merge_messages, message, position)

    def sum_gradients(self, message: Tensor, position: Position) -> Tensor:
        return self._reduce_runs(lambda rows: rows.sum(0), message, position)

    def expand(self, vectors: Tensor, channels: int, position: Position) -> Tensor:
        samples, start, _ = position
        runs = torch.arange(start, start + samples, device=vectors.device) // self.size
        # Samples that `even_batches` repeats are not counted, and may lie beyond the last run.
        return vectors.index_select(-2, runs.clamp(max=vectors.shape[-2] - 1))

    def _reduce_runs(
        self, reduce: Callable[[Tensor], Tensor], message: Tensor, position: Position
    ) -> Tensor:
        """Pad this rank's samples to whole runs, reduce each, and pad with the other runs."""
        samples, start, total = position
        runs, first = max(1, -(-total // self.size)), start // self.size
        samples = min(samples, total - start)
        if not samples:
            return message.new_zeros(runs, message.shape[1])
        padded = F.pad(message[:samples], (0, 0, start % self.size, -(start + samples) % self.size))
        local_part = reduce(padded.unflatten(0, (-1, self.size)).transpose(0, 1))
        return F.pad(local_part, (0, 0, first, runs - first - len(local_part)))


@dataclass(frozen=True, eq=False)
class Renorm(Norm):
    """Batch norm, times r and plus d: constants that move it towards the running statistics."""

    max_scale: float
    max_shift: float
    warmup_steps: int
    reads_running = True

    def configure(self, config: NormConfig, channels: int, has_running: bool) -> NormConfig:
        limits = self.max_scale, self.max_shift, self.warmup_steps
        return config._replace(renorm_limits=limits if has_running else None)

    def compute_corrections(
        self, statistics: Tensor, running: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        mean, invstd = split_values(statistics)
        running_mean, running_var, steps = running
        running_invstd = (running_var + eps).rsqrt()
        r = (running_invstd / invstd).masked_fill_(invstd == 0, 1)  # zero if there are no values
        r = r.clamp(1 / self.max_scale, self.max_scale)
        d = ((mean - running_mean) * running_invstd).clamp(-self.max_shift, self.max_shift)
        if self.warmup_steps:
            in_warmup = steps < self.warmup_steps
            r, d = r.masked_fill_(in_warmup, 1), d.masked_fill_(in_warmup, 0)
        return r, d


class Rows(Instance):
    """Input is (results, 1, values). Ranks hold different values for the same results."""

    splits_samples = False
    allows_one_value = True
    shares_result = True

    def describe(self, channels: int, position: Position) -> str:
        return f"{position.samples} results"


class WhitenedRows(Rows):
    """`whiten` returns each rank's local values, as a layer does."""

    shares_result = False


ROWS, WHITENED_ROWS = Rows(), WhitenedRows()
