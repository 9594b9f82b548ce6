"""Join the ranks' tensors along one dimension, differentiably.

The shape of the result depends on the other ranks. So the hosts first exchange their sizes, which
also shows whether all are at the same call, and only then send the tensors. Backward sends each
part of the gradient to the rank that it came from, where the parts of all ranks are summed.
"""

import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from syncnorm.errors import SyncNormError
from syncnorm.ops import reductions, validation
from syncnorm.ops.call import BACKWARD, Call, resolve_call
from syncnorm.ops.context import NormContext
from syncnorm.sync.collectives import CPU, gather_bytes, gather_numbers
from syncnorm.torch_internals.autograd import (
    is_batched_gradient,
    is_forward_ad_active,
    is_func_transform_active,
    is_jit_tracing,
)
from syncnorm.torch_internals.compiler import is_exporting
from syncnorm.transports import bulk
from syncnorm.transports.base import Transport, format_ranks

_CPU_TENSOR = torch.empty(0, device=CPU)


class Peers(NamedTuple):
    hosts: Transport  # the transport of the CPU
    call: Call


class Joined(NamedTuple):
    tensor: Tensor
    sizes: list[int]  # what each rank gave to it; 0 for a rank that repeats a batch


def run_outside_graph[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` in eager mode, also under `torch.compile`, which breaks its graph here.

    In a graph, the ranks could reorder their collectives, and the joined size would be unknown.
    """
    # Nothing can be compiling before Dynamo has been imported, and that import takes seconds.
    if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
        function = torch.compiler.disable(function)
    return function(*arguments)


def gather_tensor(context: NormContext, x: Tensor, dim: int, mask: Tensor | None) -> Tensor:
    check_joinable(context, "input", x, dim)
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != (x.shape[dim],):
            actual = (
                f"shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
            )
            problem = f"`mask` must be a tensor of shape ({x.shape[dim]},), got {actual}"
            raise ValueError(
                context.format_error(f"{problem}. For single values, gather `input[mask]`")
            )
        mask = validation.to_boolean_mask(mask, context.format_error)
        x = x.index_select(dim, mask.nonzero()[:, 0].to(x.device))
    if (peers := find_peers(context)) is None:
        return x.clone(memory_format=torch.contiguous_format)
    return join_tensors(context, peers, {"input": x}, dim)[0].tensor


def find_peers(context: NormContext) -> Peers | None:
    """Begin a call. Returns None if the call is to use only this rank's data."""
    reductions.check_not_in_replica(context)
    call = resolve_call(context, _CPU_TENSOR, pooled=True, has_running=False)
    if call.transport is None:
        return None
    if is_func_transform_active() or is_forward_ad_active() or is_jit_tracing() or is_exporting():
        raise _create_transform_error(context)
    return Peers(call.transport, call)


def check_joinable(context: NormContext, name: str, x: Tensor, dim: int) -> None:
    reductions.check_local_tensor(context, x)
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(context.format_error(f"`dim` must be an int, not {dim!r}"))
    if not -x.dim() <= dim < x.dim():
        advice = "" if x.dim() else ". To collect a scalar from each rank, pass `input[None]`"
        problem = f"{name} has shape {tuple(x.shape)}, so it cannot be joined along `dim={dim}`"
        raise IndexError(context.format_error(problem + advice))


def join_tensors(
    context: NormContext, peers: Peers, tensors: dict[str, Tensor], dim: int
) -> list[Joined]:
    """Join each of `tensors`, whose names are for errors."""
    hosts, call = peers
    description = ", ".join(_describe_tensor(name, x, dim) for name, x in tensors.items())
    local = [zlib.crc32(description.encode()), torch.is_grad_enabled(), call.excluded]
    local += [number for x in tensors.values() for number in (x.shape[dim], x.requires_grad)]
    collective_key = context.get_collective_key(
        call.direction, f"joining {len(tensors)} tensor{'s' * (len(tensors) != 1)}"
    )
    messages = gather_numbers(hosts, collective_key, *local)
    sequence_number = hosts.sequence_number
    checksums, grad_modes, are_repeats, *columns = zip(
        *(map(int, row) for row in messages), strict=True
    )
    if len(set(checksums)) > 1:
        raise _create_mismatch_error(context, hosts, description)

    # Repeated batches are excluded. If the whole group repeats, no result counts, so they stay.
    is_included = [not repeat or all(are_repeats) for repeat in are_repeats]
    no_grad_ranks = [rank for rank, has in zip(hosts.ranks, grad_modes, strict=True) if not has]
    results = []
    for index, x in enumerate(tensors.values()):
        sizes = [
            size * included for size, included in zip(columns[2 * index], is_included, strict=True)
        ]
        if any(columns[2 * index + 1]) and torch.is_grad_enabled() and not x.requires_grad:
            # This rank's loss depends on the others' tensors, so its backward must reach them.
            x = x.detach().requires_grad_()
        device_transport = context.get_group_transport(x.device) or hosts
        spec = _JoinSpec(
            context,
            hosts,
            device_transport,
            index,
            dim % x.dim(),
            sizes,
            sequence_number,
            no_grad_ranks,
        )
        results.append(Joined(spec.join_tensor(x), sizes))
    return results


@dataclass(frozen=True)
class _JoinSpec:
    """How one tensor is joined. Its gradient goes back the same way."""

    context: NormContext
    hosts: Transport
    device_transport: Transport  # the transport of the tensor's device
    index: int  # which of the call's tensors it is
    dim: int
    sizes: list[int]
    sequence_number: int  # of the exchange of sizes
    no_grad_ranks: list[int]  # they will not run backward

    def join_tensor(self, x: Tensor) -> Tensor:
        if type(x) is not Tensor:  # a subclass's metadata describes only this rank's samples
            x = x.as_subclass(Tensor)
        if x.shape[self.dim] > self.sizes[self.hosts.rank]:
            x = x.narrow(self.dim, 0, 0)
        if x.is_complex():
            return torch.view_as_complex(self.join_tensor(torch.view_as_real(x.resolve_conj())))
        joined: Tensor = _Transfer.apply(x, self, 0)
        return joined

    def transfer(self, x: Tensor, order: int) -> Tensor:
        """Order 0 is the forward pass, 1 its backward, 2 the backward of that, and so on."""
        if order:
            self._check_backward(x, order)
        with torch.autocast(x.device.type, enabled=False):  # on the CPU it would cast in `cat`
            return self._scatter_sums(x) if order % 2 else self._gather_values(x)

    def _check_backward(self, grad: Tensor, order: int) -> None:
        """Raise unless all ranks have reached the same backward, with a gradient to send."""
        if is_batched_gradient(grad):
            raise _create_transform_error(self.context)
        if self.no_grad_ranks:
            problem = (
                f"the gradient needs terms from every rank, but {format_ranks(self.no_grad_ranks)} "
                "ran this call under `no_grad`. Record a graph and run backward on all ranks"
            )
            raise SyncNormError(self.context.format_error(problem))
        direction = BACKWARD if order == 1 else f"derivative of order {order}"
        collective_key = self.context.get_collective_key(direction, f"tensor {self.index}")
        self.hosts.all_gather(
            collective_key, torch.zeros(1, device=CPU), forward_sequence_number=self.sequence_number
        )

    def _gather_values(self, x: Tensor) -> Tensor:
        x, max_size = x.resolve_neg().movedim(self.dim, 0), max(self.sizes)
        if len(x) < max_size:
            x = torch.cat([x, x.new_zeros(max_size - len(x), *x.shape[1:])])
        padded = x.new_empty(len(self.sizes) * max_size, *x.shape[1:])
        bulk.all_gather(
            self.device_transport,
            self.context.get_collective_key("joining", "values"),
            x.contiguous(),
            padded,
        )
        if self._needs_no_padding():
            return padded
        return torch.cat(self._split_padded(padded), self.dim).contiguous()

    def _scatter_sums(self, grad: Tensor) -> Tensor:
        ranks, max_size = len(self.sizes), max(self.sizes)
        trailing_shape = grad.movedim(self.dim, 0).shape[1:]
        if self._needs_no_padding():
            padded = grad.resolve_neg().contiguous()
        else:
            padded = grad.new_zeros(ranks * max_size, *trailing_shape)
            for destination, part in zip(
                self._split_padded(padded), grad.split(self.sizes, self.dim), strict=True
            ):
                destination.copy_(part)
        collective_key = self.context.get_collective_key("joining", "gradients")
        local = bulk.reduce_scatter(
            self.device_transport, collective_key, padded.view(ranks, max_size, *trailing_shape)
        )
        return local[: self.sizes[self.hosts.rank]].movedim(0, self.dim)

    def _needs_no_padding(self) -> bool:
        return self.dim == 0 and min(self.sizes) == max(self.sizes)

    def _split_padded(self, padded: Tensor) -> list[Tensor]:
        """Views of each rank's values in a buffer that gives all ranks the same length."""
        blocks = padded.tensor_split(len(self.sizes))
        return [
            block[:size].movedim(0, self.dim)
            for block, size in zip(blocks, self.sizes, strict=True)
        ]


class _Transfer(torch.autograd.Function):
    """Joining and scattering the sums are linear, and each is the backward of the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, spec: _JoinSpec, order: int) -> Tensor:
        ctx.spec, ctx.order = spec, order
        return spec.transfer(x, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Transfer.apply(grad, ctx.spec, ctx.order + 1), None, None


def _describe_tensor(name: str, x: Tensor, dim: int) -> str:
    shape = ", ".join("*" if d == dim % x.dim() else str(size) for d, size in enumerate(x.shape))
    return f"{name} is {x.dtype} of shape ({shape}) on {x.device.type}"


def _create_mismatch_error(
    context: NormContext, hosts: Transport, description: str
) -> SyncNormError:
    ranks_with: dict[bytes, list[int]] = {}
    for rank, each in zip(
        hosts.ranks, gather_bytes(hosts, context.kind, description.encode()), strict=True
    ):
        ranks_with.setdefault(each, []).append(rank)
    lines = "".join(
        f"  {format_ranks(ranks)}: {each.decode()}\n" for each, ranks in ranks_with.items()
    )
    return SyncNormError(
        context.format_error(
            f"the ranks are out of step, or their tensors cannot be joined:\n{lines}They may "
            "differ only in the dimension marked *. Pad sequences to one length on all ranks, or "
            "flatten them into that dimension. An empty tensor needs the same dtype and sizes too"
        )
    )


def _create_transform_error(context: NormContext) -> SyncNormError:
    problem = (
        "the ranks' tensors cannot be joined under `torch.func`, `vmap` (and so "
        "`is_grads_batched=True`), tracing or export"
    )
    advice = "Use plain `torch.autograd.grad`, or run alone inside `with syncnorm.local(model)`"
    return SyncNormError(context.format_error(f"{problem}. {advice}"))
