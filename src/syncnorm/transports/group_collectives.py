"""Host messages through the all-gather of a process group. This works on any live group.

A collective whose sizes differ between ranks hangs, returns garbage, or under gloo aborts the
process. So ranks first gather a frame of fixed size, which holds a header and the start of the
message. They gather the remainder only if all headers match.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm.torch_internals.runtime import (
    get_backend_name,
    get_group_timeout,
    get_live_groups,
)
from syncnorm.transports.base import CPU, CollectiveKey, Combine
from syncnorm.transports.checked import CheckedTransport
from syncnorm.transports.headers import Signature
from syncnorm.transports.waiting import Wait, WatchedWait

FRAME_CAPACITY = 251  # values; with its header a frame has 2 KiB


def get_member_ranks(group: dist.ProcessGroup) -> list[int]:
    """The members' world ranks; or their group ranks, if the world does not list the members."""
    ranks = list(get_live_groups().get(group, ()))
    is_current = len(ranks) == group.size()
    return ranks if is_current else list(range(group.size()))


def describe_backend(group: dist.ProcessGroup) -> str:
    name = dist.get_backend(group) if group in get_live_groups() else group.name()
    return f"the group's own backend ({name})"


def select_all_gather(group: dist.ProcessGroup) -> Callable[[Any, Tensor, Tensor, Any], Any]:
    """The all-gather that `group` implements, as a function of (group, output, input, options)."""
    for group_class in type(group).__mro__:
        for name in ("all_gather_single", "_allgather_base"):
            if name in vars(group_class) and get_backend_name(group, CPU) != "mpi":
                method: Callable[..., Any] = getattr(group_class, name)
                return method
        if "allgather" in vars(group_class):
            break
    return _all_gather_into_list


def _all_gather_into_list(group: Any, output: Tensor, input: Tensor, options: Any) -> Any:
    return group.allgather([list(output.view(group.size(), *input.shape))], [input], options)


def gather_frames(
    all_gather: Callable[[Tensor], Tensor],
    capacity: int,
    header: Sequence[int],
    metadata: Sequence[int],
    values: np.ndarray,
) -> tuple[np.ndarray | None, np.ndarray]:
    """Gather float64 `values`, whose length must follow from `header`, and integer `metadata`.

    Returns a row of values for each rank, or None if the headers differ; and a row of metadata for
    each rank. `all_gather` stacks int64 CPU vectors, since not every device has float64.
    """
    bits, start = values.view(np.int64), len(header) + len(metadata)
    end = start + min(len(bits), capacity)
    frame = np.zeros(start + capacity, np.int64)
    frame[:start], frame[start:end] = (*header, *metadata), bits[:capacity]
    frames = all_gather(torch.from_numpy(frame)).numpy()
    all_metadata = frames[:, len(header) : start]
    if (frames[:, : len(header)] != header).any():
        return None, all_metadata
    parts = [frames[:, start:end]]
    if len(bits) > capacity:
        parts.append(all_gather(torch.from_numpy(bits[capacity:])).numpy())
    return np.concatenate(parts, 1).view(np.float64), all_metadata


class GroupTransport(CheckedTransport):
    """Uses only the group's own collectives, so it follows members that change in place."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), get_member_ranks(group))
        self.device: torch.device | None = None  # the accelerator of this rank's layers, if known
        self._group = weakref.ref(group)
        self._timeout = get_group_timeout(group).total_seconds()

    @property
    def group(self) -> Any:
        """The user's process group, or None once it is freed."""
        return self._group()

    def describe(self) -> str:
        return (
            f"{describe_backend(self.group)}, because the group has no store, "
            "or is not a fixed group of torch.distributed"
        )

    def close(self, reason: str) -> None:
        """Stay open, since a fault-tolerant trainer reconfigures its group after an error."""

    def _gather(
        self, key: CollectiveKey, signature: Signature, message: Tensor, combine: Combine | None
    ) -> Tensor | None:
        wait = Wait(key, self.rank, self.ranks, self._timeout)
        rows = self._gather_over_group(signature, message, wait)
        self._latest_arrival = wait.get_elapsed_seconds(), None
        return rows

    def _gather_over_group(
        self, signature: Signature, message: Tensor, wait: Wait
    ) -> Tensor | None:
        group, device = self.group, self._select_device()
        options = dist.distributed_c10d.AllgatherOptions()
        wait.missing_ranks = ()  # a collective does not report them

        def all_gather(vector: Tensor) -> Tensor:
            vector = vector.to(device)
            output = vector.new_empty(self.size * len(vector))
            if (work := select_all_gather(group)(group, output, vector, options)) is not None:
                work.wait()
            return output.view(self.size, -1).cpu()

        header, values = (*signature, len(message)), message.detach().numpy()
        try:
            with WatchedWait(wait):
                rows, sequence_numbers = gather_frames(
                    all_gather, FRAME_CAPACITY, header, [self.sequence_number], values
                )
        except RuntimeError as error:
            raise wait.create_backend_error(error) from error
        self.sequence_number = int(sequence_numbers.max())  # a new member continues the count
        return None if rows is None else torch.from_numpy(rows)

    def _select_device(self) -> torch.device:
        """The device on which the group's collectives run."""
        group = self.group
        if get_backend_name(group, CPU) is not None:
            return CPU
        if device := group.bound_device_id or self.device:
            return torch.device(device)
        # A Python subclass need not register a backend for the devices that it serves.
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator and (get_backend_name(group, accelerator) or "nccl" in group.name().lower()):
            return torch.accelerator.current_stream().device
        return CPU
