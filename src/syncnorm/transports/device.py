"""The transport of device tensors: collectives on the user's group, which the host never reads.

A second NCCL communicator could deadlock against DDP's, unless every rank launched the work of
both in one order, and no layer can ensure that.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm.errors import SyncNormError
from syncnorm.messages import TAG
from syncnorm.torch_internals.runtime import (
    get_backend_name,
    get_live_groups,
    is_profiler_running,
)
from syncnorm.transports.base import (
    Arrival,
    CollectiveKey,
    Combine,
    Transport,
    create_profiler_range,
)
from syncnorm.transports.comparison import ComparingTransport
from syncnorm.transports.group_collectives import (
    describe_backend,
    get_member_ranks,
    select_all_gather,
)

PEER_GROUP_PREFIX = "peer:"  # of the `group_name` of the peer-memory transport


class DeviceTransport(Transport):
    """`comparer` compares the ranks' keys first. Without it, only the kernels check the tags."""

    on_device = True

    def __init__(
        self, group: dist.ProcessGroup, comparer: ComparingTransport | None = None
    ) -> None:
        self.rank, self.size, self.ranks = group.rank(), group.size(), get_member_ranks(group)
        # Functional collectives look a group up by this name, so they need a registered group.
        self.group_name = group.group_name if group in get_live_groups() else ""
        self._group, self._comparer = weakref.ref(group), comparer
        self._all_gather = select_all_gather(group)
        accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
        # NCCL accepts a stacked output. Other backends may need the messages concatenated.
        self._accepts_stacked = (get_backend_name(group, accelerator) or "").startswith("nccl")
        # Without `asyncOp`, PyTorch orders the current stream after the collective without blocking
        # the host, and keeps the tensors alive until it is done.
        self._gather_options = dist.distributed_c10d.AllgatherOptions()
        self._reduce_options = dist.AllreduceOptions()
        self._gather_options.asyncOp = self._reduce_options.asyncOp = False

    @property
    def group(self) -> Any:
        """The user's process group, or None once it is freed."""
        return self._group()

    @property
    def is_comparing(self) -> bool:
        """Whether eager calls compare their keys on the host."""
        return self._comparer is not None and self._comparer.is_comparing

    def exclude_from_comparison(self, collective_key: CollectiveKey) -> None:
        """Call this before a graph runs the collectives of the layer that owns `collective_key`."""
        if self._comparer is not None:
            self._comparer.exclude_from_comparison(collective_key)

    def all_gather(
        self,
        collective_key: CollectiveKey,
        message: Tensor,
        combine: Combine | None = None,
        forward_sequence_number: int = 0,
        is_profiled: bool = False,
    ) -> Tensor:
        key, group = collective_key, self._group()
        if not is_profiled and is_profiler_running():
            with create_profiler_range(key):
                return self.all_gather(key, message, combine, forward_sequence_number, True)
        if group is None:
            raise self._create_error(key, "its process group was destroyed")
        number = self._comparer and self._comparer.compare_keys(
            key, message, forward_sequence_number
        )
        output = rows = message.new_empty((self.size, *message.shape))
        if not self._accepts_stacked:
            output, message = rows.view(-1), message.flatten()
        try:
            if (work := self._all_gather(group, output, message, self._gather_options)) is not None:
                work.wait()
        except (RuntimeError, ValueError) as error:
            raise self._create_error(key, error) from error
        self.sequence_number = number or self.sequence_number + 1
        key.first_sequence_number = key.first_sequence_number or self.sequence_number
        return rows

    def all_reduce_in_place(
        self,
        collective_key: CollectiveKey,
        message: Tensor,
        forward_sequence_number: int = 0,
        is_profiled: bool = False,
    ) -> None:
        """Replace `message` by its sum. If all ranks' tags match, its tag is `size` times theirs.

        It repeats the steps of `all_gather`, to save one Python call per collective.
        """
        key, group = collective_key, self._group()
        if not is_profiled and is_profiler_running():
            with create_profiler_range(key):
                return self.all_reduce_in_place(key, message, forward_sequence_number, True)
        if group is None:
            raise self._create_error(key, "its process group was destroyed")
        number = self._comparer and self._comparer.compare_keys(
            key, message, forward_sequence_number
        )
        try:
            if (work := group.allreduce([message], self._reduce_options)) is not None:
                work.wait()
        except (RuntimeError, ValueError) as error:
            raise self._create_error(key, error) from error
        self.sequence_number = number or self.sequence_number + 1
        key.first_sequence_number = key.first_sequence_number or self.sequence_number
        return None

    def all_reduce(
        self, collective_key: CollectiveKey, message: Tensor, forward_sequence_number: int = 0
    ) -> Tensor:
        self.all_reduce_in_place(collective_key, message, forward_sequence_number)
        tags = message[..., TAG]
        tags.masked_fill_(tags != self.size * collective_key.tag, torch.nan)
        return message[None]

    def describe(self) -> str:
        route = f"{describe_backend(self.group)}, on the device"
        return (
            route if self._comparer is None else f"{route}; {self._comparer.describe_comparison()}"
        )

    def get_arrival(self) -> Arrival:
        return self._comparer.get_comparison_arrival() if self._comparer else self._latest_arrival

    def _create_error(self, key: CollectiveKey, reason: object) -> SyncNormError:
        rank = self.ranks[self.rank]
        return SyncNormError(f"On rank {rank}, {key.text} could not exchange: {reason}")
