"""The context and the norm of a layer or function for one way of sharding its input."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional as F

from syncnorm import messages
from syncnorm.backends.reference import sum_checked_messages
from syncnorm.errors import SyncNormError
from syncnorm.messages import HEADER_SIZE
from syncnorm.ops.context import NormContext, look_up
from syncnorm.ops.dtensor.shards import REPLICATED, get_shard_range
from syncnorm.ops.norms import Ghost, Group, Norm, Position
from syncnorm.sync.context import SyncContext
from syncnorm.sync.modes import Modes, joined
from syncnorm.torch_internals.compiler import get_group_id
from syncnorm.transports.base import ChainedTransport, CollectiveKey, Transport
from syncnorm.transports.lookup import get_group_ranks, get_transport


@dataclass(frozen=True, eq=False)
class Sharded(Norm):
    """Pads each message to that of the whole tensor, so that `inner` need not know of shards.

    A shard with no channel gets a dummy channel for the kernels, which enters no message.
    """

    inner: Norm
    channels: Position  # the local channel count, the first index and the total
    samples: Position | None  # None if nothing depends on which samples it holds
    join: Callable[[Tensor], Tensor] | None  # fills in the channels of a forward message

    def __post_init__(self) -> None:
        for name in ("per_sample", "splits_samples", "allows_one_value", "reads_running"):
            object.__setattr__(self, name, getattr(self.inner, name))

    def locate_shards(
        self, context: SyncContext, transport: Transport | None, samples: Sequence[int], local: bool
    ) -> list[Position]:
        if self.samples is None:
            return self.inner.locate_shards(context, transport, samples, local)
        # This raises if `ghost_batch` does not divide the samples.
        self.inner.locate_shards(context, None, [self.samples.total], local)
        return [self.samples]

    def describe(self, channels: int, position: Position) -> str:
        return self.inner.describe(self.channels.total, self._get_inner_position(position))

    def merge(self, message: Tensor, position: Position) -> Tensor:
        whole = self._pad_to_whole(message, position, self.join)
        return self.inner.merge(whole, self._get_inner_position(position))

    def sum_gradients(self, message: Tensor, position: Position) -> Tensor:
        whole = self._pad_to_whole(message, position, None)
        return self.inner.sum_gradients(whole, self._get_inner_position(position))

    def expand(self, vectors: Tensor, channels: int, position: Position) -> Tensor:
        vectors = self.inner.expand(
            vectors, self.channels.total, self._get_inner_position(position)
        )
        if self._pads_samples:
            vectors = vectors.narrow(-2, position.start, position.samples)
        local = [self._select_local_channels(half) for half in messages.split_values(vectors)]
        return torch.cat([vectors[..., :HEADER_SIZE], *local], -1)

    def compute_corrections(
        self, statistics: Tensor, running: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return self.inner.compute_corrections(statistics, self._select_local_channels(running), eps)

    @property
    def _pads_samples(self) -> bool:
        """Ghost batch norm pads its messages by itself."""
        return self.samples is not None and self.splits_samples

    def _get_inner_position(self, position: Position) -> Position:
        return Position(position.total, 0, position.total) if self._pads_samples else position

    def _select_local_channels(self, values: Tensor) -> Tensor:
        local_count, start, total = self.channels
        return values.narrow(-1, min(start, total - 1), max(local_count, 1))

    def _pad_to_whole(
        self, message: Tensor, position: Position, join: Callable[[Tensor], Tensor] | None
    ) -> Tensor:
        local_count, start, total = self.channels
        padding = start, total - start - local_count
        halves = [
            F.pad(half[..., :local_count], padding) for half in messages.split_values(message)
        ]
        message = torch.cat([message[..., :HEADER_SIZE], *halves], -1)
        if join is not None and len(message):  # ranks with other channels have the same samples
            message = join(message)
        if self._pads_samples:
            after = position.total - position.start - position.samples
            message = F.pad(message, (0, 0, position.start, after))
        return message


_MAX_CONTEXTS = 32  # of one layer, whose batch size or norm may change at every step


class Layout(NamedTuple):
    """What a sharded context depends on, besides its mesh."""

    dims: tuple[int, ...]  # as in `Sharding`
    pooled: tuple[int, ...]  # the dimensions of the mesh whose ranks exchange statistics
    channels: int = 0  # of the whole input; 0 if the norm needs to know neither this nor `samples`
    samples: int = 0  # of the whole input, if it matters which of them a rank holds
    has_running: bool = False


def get_sharded_context(base: NormContext, mesh: DeviceMesh, layout: Layout) -> "ShardedContext":
    if is_compiling():
        # Taking an object's id also makes the graph depend on which object it is.
        settings = (
            id(base.norm),
            id(base.statistics_mode),
            get_group_id(base.group),
            base.ddp_reference is None,
        )
        return look_up(_find_by_id, id(base), settings, mesh, *layout)
    if joined.active and layout.pooled and not base.norm.splits_samples:
        reason = "its input is a sharded DTensor, but inside `whole_batch` nothing is pooled"
        advice = "Pass `input.full_tensor()`, or make this call outside `whole_batch`"
        raise SyncNormError(base.format_error(f"{reason}. {advice}"))
    return _get_or_create_context(base, mesh, layout)


def _get_group(base: NormContext) -> Any:
    """The layer's group, or else that of the DDP wrapper, whose ranks hold other samples."""
    ddp = None if base.ddp_reference is None else base.ddp_reference()
    return ddp.process_group if base.group is None and ddp is not None else base.group


def _find_by_id(base_id: int, settings: Any, mesh: DeviceMesh, *layout: Any) -> "ShardedContext":
    return _get_or_create_context(NormContext.find_by_id(base_id), mesh, Layout(*layout))


def _get_or_create_context(base: NormContext, mesh: DeviceMesh, layout: Layout) -> "ShardedContext":
    # Equal meshes can have different process groups.
    key = base.norm, base.statistics_mode, id(_get_group(base)), id(mesh), layout
    if (context := base.sharded_contexts.get(key)) is None:
        if len(base.sharded_contexts) >= _MAX_CONTEXTS:
            del base.sharded_contexts[next(iter(base.sharded_contexts))]
        context = base.sharded_contexts[key] = ShardedContext(base, mesh, layout)
    resolved: ShardedContext = context
    return resolved


class ShardedContext(NormContext):
    """It has the name, modes and error counts of `base`, and takes its ranks from the mesh."""

    def __init__(self, base: NormContext, mesh: DeviceMesh, layout: Layout) -> None:
        self.base, self.mesh, self.layout = base, mesh, layout
        super().__init__(base.kind, _get_group(base), base.statistics_mode)
        self.error_counts = base.error_counts
        self._chains: dict[tuple[Transport, Transport], Transport] = {}
        self._groups = [mesh.get_group(dim) for dim in layout.pooled]
        if self._pools_beyond_mesh():
            self._groups.append(self.group)
        self._channel_groups = [mesh.get_group(dim) for dim in self._get_dividing_dims(1)]
        self._splits_groups = False
        self.norm = self._create_sharded_norm() if layout.channels else base.norm
        self.whole_channels = layout.channels
        if self._splits_groups:  # the gradient of one shard then depends on the others
            self._groups += self._channel_groups

    @property
    def modes(self) -> Modes:
        return self.base.modes

    @modes.setter
    def modes(self, modes: Modes) -> None:
        """Ignore the assignment in `SyncContext.__init__`, since the modes are those of `base`."""

    def get_name(self) -> str:
        return self.base.get_name()

    def get_collective_key(self, direction: str, detail: str) -> CollectiveKey:
        dims = self.layout.dims
        placements = " ".join("Replicate" if d == REPLICATED else f"Shard({d})" for d in dims)
        return self.base.get_collective_key(direction, f"{detail}, {placements}")

    def get_group_transport(self, device: torch.device) -> Transport | None:
        return self._get_chained_transport(self._groups, device)

    def _get_dividing_dims(self, dim: int) -> list[int]:
        dims = enumerate(self.layout.dims)
        return [index for index, each in dims if each == dim and self.mesh.size(index) > 1]

    def _pools_beyond_mesh(self) -> bool:
        """Whether the layer's group has ranks outside the mesh, which hold other DTensors."""
        if self.group is None:
            return False
        in_group = set(get_group_ranks(self.group))
        in_mesh = set(self.mesh.mesh.flatten().tolist())
        if in_group <= in_mesh:
            return False
        if len(in_group & in_mesh) > 1 or isinstance(self.base.norm, Ghost):
            raise SyncNormError(
                self.format_error(
                    "its process group, or DDP's, has ranks outside the mesh of its input. Put "
                    "the input on a mesh of all ranks that share statistics. Without "
                    "`ghost_batch`, the group may also be another dimension of a larger mesh, "
                    'such as `mesh["data"]`'
                )
            )
        return True

    def _create_sharded_norm(self) -> Norm:
        inner, (_, _, channels, samples, has_running) = self.base.norm, self.layout
        if not self.statistics_mode.pools_all:
            reason = f"statistics={self.statistics_mode.name!r} is incompatible with channel shards"
            raise SyncNormError(self.format_error(f"{reason}. Use the pooled statistics"))
        if isinstance(inner, Group):
            parts = [self.mesh.size(index) for index in self._get_dividing_dims(1)]
            shards = itertools.product(*map(range, parts))
            starts = [get_shard_range(channels, parts, indices)[0] for indices in shards]
            self._splits_groups = any(start % (channels // inner.groups) for start in starts)
        return Sharded(
            inner,
            self._get_position(1, channels),
            self._get_position(0, samples) if samples else None,
            self._join_channels if self._splits_groups or has_running else None,
        )

    def _get_position(self, dim: int, total: int) -> Position:
        dividing, coordinate = self._get_dividing_dims(dim), self.mesh.get_coordinate()
        assert coordinate is not None  # `Sharding` raises for a rank outside the mesh
        parts = [self.mesh.size(index) for index in dividing]
        indices = [coordinate[index] for index in dividing]
        start, local_count = get_shard_range(total, parts, indices)
        return Position(local_count, start, total)

    def _join_channels(self, message: Tensor) -> Tensor:
        """Fill in the channels of the other shards. Each is zero on all ranks but one."""
        if self.modes.local and self._splits_groups:
            reason = "its groups span channel shards, so it cannot run inside `syncnorm.local`"
            raise SyncNormError(self.format_error(f"{reason}. Call it on all ranks"))
        transport = self._get_chained_transport(self._channel_groups, message.device)
        if transport is None or self.modes.local:
            return message
        collective_key = self.get_collective_key(
            "joining channel shards", f"width {self.whole_channels}"
        )
        sent = messages.pack(collective_key.tag, 0, 0, *messages.split_values(message))
        rows = transport.all_reduce(collective_key, sent)
        total = sum_checked_messages(
            rows, None if rows.is_cpu else self.poll_error_counts(rows.device)
        )
        if self._splits_groups and transport.rank:  # or pooling would count the values twice
            return torch.zeros_like(message)
        return torch.cat([message[..., :HEADER_SIZE], total[..., HEADER_SIZE:]], -1)

    def _get_chained_transport(self, groups: list[Any], device: torch.device) -> Transport | None:
        try:
            resolved = [get_transport(group, device) for group in groups]
        except SyncNormError as error:
            raise SyncNormError(self.format_error(str(error))) from None
        transports = [transport for transport in resolved if transport is not None]
        return functools.reduce(self._chain_transports, transports) if transports else None

    def _chain_transports(self, first: Transport, second: Transport) -> Transport:
        if (first, second) not in self._chains:
            self._chains[first, second] = ChainedTransport(first, second)
        return self._chains[first, second]
