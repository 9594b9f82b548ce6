"""Exchanges for whole-model tools, which run on the CPU and outside any layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from syncnorm.messages import Moments, merge_all
from syncnorm.sync.context import SyncContext
from syncnorm.transports.base import CPU as CPU
from syncnorm.transports.base import CollectiveKey, Transport

_FLOAT64_BYTES = 8


def get_host_transport(tool: str, group: Any) -> Transport | None:
    """The CPU transport of `group`, or None without peers. Errors name `tool`."""
    return SyncContext(tool, group).get_transport(CPU)


def gather_numbers(
    transport: Transport, collective_key: CollectiveKey, *numbers: float
) -> list[list[float]]:
    """Every rank's `numbers`, in rank order."""
    message = torch.tensor(numbers, dtype=torch.float64, device=CPU)
    return transport.all_gather(collective_key, message).tolist()


def gather_bytes(transport: Transport | None, tool: str, data: bytes) -> list[bytes]:
    """Every rank's `data`, of any length, in rank order."""
    if transport is None:
        return [data]
    sizes = gather_numbers(transport, CollectiveKey(tool, "gathering", "lengths"), len(data))
    lengths = [int(length) for (length,) in sizes]
    padded = data.ljust((max(lengths) // _FLOAT64_BYTES + 1) * _FLOAT64_BYTES)
    message = torch.frombuffer(bytearray(padded), dtype=torch.float64)
    rows = transport.all_gather(CollectiveKey(tool, "gathering", "contents"), message).numpy()
    return [row.tobytes()[:length] for row, length in zip(rows, lengths, strict=True)]


def merge_moments_across_ranks(
    transport: Transport | None,
    collective_key: CollectiveKey,
    parts: Sequence[Moments],
    maxima: Sequence[int] = (),
) -> tuple[list[Moments], list[int]]:
    """In one exchange, merge each of `parts` over all ranks, and each of `maxima` by max."""
    columns = [torch.stack(torch.broadcast_tensors(*part)).to(CPU).double() for part in parts]
    table = torch.cat([torch.empty(3, 0, dtype=torch.float64, device=CPU), *columns], 1)
    split = table.numel()

    def combine(rows: Tensor) -> Tensor:
        fields = rows[:, :split].reshape(len(rows), *table.shape).unbind(1)
        return torch.cat([*merge_all(Moments(*fields)), rows[:, split:].amax(0)])

    # The last value keeps the message of a model without layers from being empty.
    message = torch.cat([table.flatten(), table.new_tensor([*maxima, 0])])
    if transport is not None:
        message = combine(transport.all_gather(collective_key, message, combine))
    merged = message[:split].view(table.shape).split([part.shape[1] for part in columns], 1)
    return [Moments(*part) for part in merged], message[split:-1].long().tolist()
