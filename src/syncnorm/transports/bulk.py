"""All-gather and reduce-scatter for tensors of any size and dtype.

`Transport.all_gather` is made for short vectors, so a large tensor uses the collective of the
user's process group if there is one. That collective checks nothing, and hangs or aborts if the
ranks differ. So the caller must first verify, by an exchange, that all ranks have arrived with
tensors of one shape and dtype.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from syncnorm.errors import SyncNormError
from syncnorm.torch_internals.runtime import get_backend_name
from syncnorm.transports.base import CPU, CollectiveKey, Transport
from syncnorm.transports.group_collectives import select_all_gather

# Up to this many bytes from each rank, an exchange between hosts is faster.
_MAX_MESSAGE_BYTES = 64 * 1024


def all_gather(
    transport: Transport, collective_key: CollectiveKey, local: Tensor, output: Tensor
) -> None:
    """Fill `output` with each rank's `local`, in rank order. Both are contiguous."""
    if not local.numel():
        return
    # As bytes, every dtype can travel through every backend.
    # A single value is contiguous with any stride, but a view as bytes needs a stride of 1.
    local, output = (t.as_strided((t.numel(),), (1,)).view(torch.uint8) for t in (local, output))
    if (group := _select_group(transport, local)) is None:
        padded = F.pad(local.cpu(), (0, -len(local) % torch.float64.itemsize))
        rows = transport.all_gather(collective_key, padded.view(torch.float64)).view(torch.uint8)
        output.view(transport.size, -1).copy_(rows[:, : len(local)])
    else:
        _run_collective(_all_gather_over_group, output, local, group, transport, collective_key)


def reduce_scatter(transport: Transport, collective_key: CollectiveKey, rows: Tensor) -> Tensor:
    """The sum over all ranks of `rows[transport.rank]`. `rows` is contiguous and floating-point."""
    if not rows.numel():
        return rows[0].clone()
    if (group := _select_group(transport, rows[0])) is None:
        parts = transport.all_gather(
            collective_key, rows.cpu().double().view(-1), lambda gathered: gathered.sum(0)
        )
        local = parts.view(-1, *rows.shape)[:, transport.rank].sum(0)
        return local.to(rows.dtype).to(rows.device)
    # A sum of many ranks in 16 bits would round at every step.
    upcast = rows.to(torch.promote_types(rows.dtype, torch.float32))
    local = upcast.new_empty(rows.shape[1:])
    collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    _run_collective(collective, local.view(-1), upcast.view(-1), group, transport, collective_key)
    return local.to(rows.dtype)


def _all_gather_over_group(output: Tensor, input: Tensor, group: dist.ProcessGroup) -> None:
    options = dist.distributed_c10d.AllgatherOptions()
    options.asyncOp = False
    if (work := select_all_gather(group)(group, output, input, options)) is not None:
        work.wait()


def _select_group(transport: Transport, local: Tensor) -> Any:
    """The process group that should carry `local`, or None if the transport itself should."""
    group = getattr(transport, "group", None)
    if transport.on_device:
        return group
    if group is None or local.nbytes <= _MAX_MESSAGE_BYTES:
        return None
    return group if get_backend_name(group, CPU) == "gloo" else None


def _run_collective(
    collective: Callable[..., Any],
    output: Tensor,
    input: Tensor,
    group: dist.ProcessGroup,
    transport: Transport,
    collective_key: CollectiveKey,
) -> None:
    try:
        if transport.on_device or input.is_cpu:
            collective(output, input, group=group)
        else:  # gloo does not have these collectives for every device
            on_host = torch.empty_like(output, device=CPU)
            collective(on_host, input.cpu(), group=group)
            output.copy_(on_host)
    except RuntimeError as error:
        rank = transport.ranks[transport.rank]
        raise SyncNormError(
            f"On rank {rank}, {collective_key.text} could not exchange: {error}"
        ) from error
