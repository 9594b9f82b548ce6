"""The `PreparedNorm` that supports every call, composed from the methods of a `Backend`.

It serves backends without a prepared norm, ghost batches, neighbor statistics, sharded channels,
non-dense tensors, the replicas of `DataParallel`, and calls that are excluded, deferred or
observed. It sends the same messages as any other prepared norm, so ranks need not agree on it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from syncnorm import messages
from syncnorm.backends.interface import PreparedNorm, Running, Tensors, copy_running
from syncnorm.backends.operands import Operands, match_layout
from syncnorm.backends.selection import get_backend
from syncnorm.ops import differentiable
from syncnorm.ops.call import BACKWARD, SECOND, Call
from syncnorm.ops.context import NormContext
from syncnorm.ops.norms import Norm, Position


class Shard(NamedTuple):
    """One device's part of the data. A rank has one, and `DataParallel` one for each replica."""

    position: Position
    statistics: Tensor  # normalizes the shard
    source: Tensor  # has the count and mean of the statistics that the shard's values entered

    @property
    def channels(self) -> int:
        return (self.statistics.shape[-1] - messages.HEADER_SIZE) // 2


@dataclass(frozen=True)
class Statistics:
    """The state that backward needs besides the data, as the `Backend` methods take it."""

    norm: Norm
    shards: Sequence[Shard]
    previous_running: Tensor | None = None  # `copy_running` before the call, if the norm reads it
    eps: float = 0.0

    @functools.cached_property
    def corrections(self) -> list[tuple[Tensor, Tensor]]:
        """Each shard's `Norm.compute_corrections`, or an empty list if the norm has none."""
        if (running := self.previous_running) is None:
            return []
        return [
            self.norm.compute_corrections(statistics, running.to(statistics.device), self.eps)
            for _, statistics, _ in self.shards
        ]

    def apply_corrections(self, inputs: Sequence[Operands]) -> Sequence[Operands]:
        if not self.corrections:
            return inputs
        pairs = zip(inputs, self.corrections, strict=True)
        return [differentiable.apply_corrections(operands, r, d) for operands, (r, d) in pairs]

    def pack_gradients(
        self, call: Call, local_messages: Sequence[Tensor], direction: str, tag: int
    ) -> Tensor:
        """The backward message for the transport; without one, those of all shards stacked.

        The direction SECOND is the transpose of BACKWARD: it sends values as forward sends moments.
        """
        norm, mode = self.norm, call.statistics_mode
        packed = [
            mode.pack_gradients(norm.sum_gradients(message, position), messages.get_count(source))
            for message, (position, _, source) in zip(local_messages, self.shards, strict=True)
        ]
        # A result that all ranks share also gets a gradient from an excluded rank.
        if call.excluded and (direction == SECOND or not norm.shares_result):
            packed = [_zero_values(message) for message in packed]
        if call.transport is None:
            return _stack_messages(packed, packed[0].device)
        if norm.has_padding(self.shards[0].position):
            packed[0][:, messages.TAG].fill_(tag)
        return packed[0]

    def unpack_gradients(
        self, call: Call, received: Tensor, direction: str, expected_tag: int
    ) -> list[Tensor]:
        """For each shard, the stacked backward messages whose sum is its gradient."""
        if received.dim() == self.shards[0].statistics.dim():  # the device has added them up
            tags = received[..., messages.TAG]
            tags.masked_fill_(tags != expected_tag, torch.nan)
            received = received[None]
        mode = call.statistics_mode
        select = mode.select_moments if direction == SECOND else mode.select_gradients
        results = []
        for index, shard in enumerate(self.shards):
            selected = select(received.to(shard.statistics.device), _get_rank(call, index))
            results.append(self.norm.expand(selected, shard.channels, shard.position))
        if call.excluded and (direction == BACKWARD or not self.norm.shares_result):
            return [_zero_values(each) for each in results]
        return results


class GeneralNorm(PreparedNorm):
    """It is created for one forward or backward pass, and ignores the `tensors` of its methods.

    With several shards, each output and gradient is a tuple that has a tensor for each shard.

    Args:
        call: The configuration.
        inputs: The validated operands of each shard.
        running: The running statistics. Backward needs neither these nor `eps`.
        eps: Added to the variance.
        normalizes: If false, `apply` computes only the statistics and its output is None.
    """

    def __init__(
        self,
        call: Call,
        inputs: Sequence[Operands],
        running: Running | None = None,
        eps: float = 0.0,
        normalizes: bool = True,
    ) -> None:
        # The device that merges the messages. In a replica, the buffers may be on another than x.
        self.device = inputs[0].x.device if running is None else running.mean.device
        self.call, self.eps, self.normalizes = call, eps, normalizes
        with torch.no_grad():
            self.inputs = [operands.make_dense() for operands in inputs]
        self.backends = [get_backend(each.x.device, each.x.dtype) for each in inputs]
        self.positions: list[Position] = []
        self.previous_running: Tensor | None = None  # a recomputation sets that of its forward
        self._local_messages: list[Tensor] = []

    def locate_shards(self, context: NormContext) -> str:
        """Call this before `reduce`. Returns the `detail` of the collective keys.

        For ghost batches, this exchanges the ranks' batch sizes.
        """
        call, (x, *_, mask, _, per_sample) = self.call, self.inputs[0]
        is_alone = call.transport is None and len(self.inputs) == 1
        if is_alone and mask is None and not per_sample and x.numel() == x.shape[1]:
            context.check_flags(messages.ONE_VALUE)  # known without a read from the device
        sample_counts = [0] if call.excluded else [len(each.x) for each in self.inputs]
        self.positions = call.norm.locate_shards(context, call.transport, sample_counts, call.local)
        if call.excluded:
            self.positions = [self.positions[0]._replace(samples=len(x))]
        return call.describe_message(x.shape[1], self.positions[0])

    @torch.no_grad()
    def reduce(self, tensors: Tensors, tag: int, without_grad: bool) -> Tensor:
        call = self.call
        for backend, operands, position in zip(
            self.backends, self.inputs, self.positions, strict=True
        ):
            if call.excluded:
                no_values = torch.zeros_like(operands.x[:, 0], dtype=torch.bool)
                operands = operands._replace(mask=no_values).make_dense()
            message = call.norm.merge(
                backend.compute_moments(operands, tag, without_grad), position
            )
            self._local_messages.append(message)
        if call.transport is None:
            return _stack_messages(self._local_messages, messages.get_float64_device(self.device))
        if call.norm.has_padding(position):
            message[:, messages.TAG].fill_(tag)
            message[:, messages.RANKS_WITHOUT_GRAD].fill_(without_grad)
        return message

    @torch.no_grad()
    def apply(
        self,
        tensors: Tensors,
        messages: Tensor | None,
        running: Running | None,
        updates: bool,
        error_counts: Tensor | None,
        saves_state: bool,
    ) -> tuple[Any, int, Statistics]:
        if messages is None:
            assert running is not None
            values = self.backends[0].convert_running_statistics(
                running.mean, running.var, self.eps
            )
            shard = Shard(Position(0, 0, 0), values, values)
            statistics, flags = Statistics(self.call.norm, [shard]), 0
        else:
            statistics, flags = self._merge(messages, running, updates, error_counts)
        return self.normalize(statistics), flags, statistics

    @torch.no_grad()
    def normalize(self, statistics: Statistics) -> Any:
        if not self.normalizes:
            return None
        inputs = statistics.apply_corrections(self.inputs)
        shards = zip(self.backends, inputs, statistics.shards, strict=True)
        return _unwrap(
            [backend.normalize(each, shard.statistics) for backend, each, shard in shards]
        )

    def reduce_gradients(
        self, tensors: Tensors, grad: Any, state: Statistics, tag: int
    ) -> tuple[Tensor, Any, Any, Any]:
        grads, results = self._match_layouts(grad), []
        inputs = state.apply_corrections(self.inputs)
        for index, (backend, shard) in enumerate(zip(self.backends, state.shards, strict=True)):
            message, grad_weight, grad_bias = backend.reduce_gradients(
                inputs[index], grads[index], shard.statistics, tag
            )
            if state.corrections:  # these are the gradients of the corrected weight and bias
                assert grad_weight is not None and grad_bias is not None
                r, d = state.corrections[index]
                grad_weight = r * grad_weight + d * grad_bias
            results.append((message, grad_weight, grad_bias))
        local_messages, grad_weights, grad_biases = zip(*results, strict=True)
        message = local_messages[0]
        if self.call.differentiable:
            message = state.pack_gradients(self.call, local_messages, BACKWARD, tag)
        return message, _unwrap(grad_weights), _unwrap(grad_biases), _unwrap(grads)

    def compute_input_gradient(
        self,
        tensors: Tensors,
        grad: Any,
        state: Statistics,
        messages: Tensor | None,
        expected_tag: int,
        error_counts: Tensor | None,
    ) -> tuple[Any, Any]:
        grads, inputs = self._match_layouts(grad), state.apply_corrections(self.inputs)
        received: Sequence[Tensor | None] = [None] * len(inputs)
        if messages is not None:
            received = state.unpack_gradients(self.call, messages, BACKWARD, expected_tag)
        error_counts = None if self.call.transport is None else error_counts
        results = [
            backend.compute_input_gradient(
                inputs[index], grads[index], *shard[1:], received[index], error_counts
            )
            for index, (backend, shard) in enumerate(zip(self.backends, state.shards, strict=True))
        ]
        grad_inputs, grad_residuals = zip(*results, strict=True)
        return _unwrap(grad_inputs), _unwrap(grad_residuals)

    def export_state(self, state: Statistics) -> tuple[Tensor, Tensor | None]:
        return state.shards[0].statistics, state.previous_running

    def _merge(
        self, gathered: Tensor, running: Running | None, updates: bool, error_counts: Tensor | None
    ) -> tuple[Statistics, int]:
        """Each shard's statistics, and the flags. Only the first updates and counts errors."""
        call, shards, flags = self.call, [], 0
        if self.previous_running is None and call.norm.reads_running and running is not None:
            self.previous_running = copy_running(running)
        for index, (message, position) in enumerate(
            zip(self._local_messages, self.positions, strict=True)
        ):
            backend, x = self.backends[index], self.inputs[index].x
            used = call.statistics_mode.select_moments(
                gathered.to(message.device), _get_rank(call, index)
            )
            for observe in call.observers:
                observe(message, used)
            if index:
                statistics = backend.merge_moments(used, self.eps, None, None)
            else:
                updated = running if updates and call.deferred is None else None
                statistics, flags = merge_gathered(
                    used, self.device, x.dtype, updated, self.eps, error_counts
                )
                if call.deferred is not None and not flags & _FATAL_FLAGS:
                    call.deferred.append(messages.merge_messages(used))
            statistics = call.norm.expand(statistics, x.shape[1], position)
            source = call.statistics_mode.select_source(statistics, message)
            shards.append(Shard(position, statistics, source))
        return Statistics(call.norm, shards, self.previous_running, self.eps), flags

    def _match_layouts(self, grad: Any) -> list[Tensor]:
        grads = grad if len(self.inputs) > 1 else [grad]
        return [match_layout(each.x, grad) for each, grad in zip(self.inputs, grads, strict=True)]


_FATAL_FLAGS = messages.DESYNCHRONIZED | messages.ONE_VALUE


def merge_gathered(
    gathered: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    running: Running | None,
    eps: float,
    error_counts: Tensor | None,
) -> tuple[Tensor, int]:
    """`Backend.merge_moments`, for data of `dtype` whose running statistics are on `device`.

    Returns the statistics beside `gathered`, and their flags unless `error_counts` counts them.
    """
    moved = gathered.to(messages.get_float64_device(device))
    backend = get_backend(device, dtype)
    statistics = backend.merge_moments(moved, eps, running, error_counts)
    flags = backend.read_flags(statistics) if error_counts is None else 0
    return statistics.to(gathered.device), flags


def _get_rank(call: Call, shard_index: int) -> int:
    return shard_index if call.transport is None else call.transport.rank


def _stack_messages(local_messages: Sequence[Tensor], device: torch.device) -> Tensor:
    if len(local_messages) == 1:
        return local_messages[0].to(device).unsqueeze(0)
    return torch.stack([message.to(device) for message in local_messages])


def _unwrap(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _zero_values(vectors: Tensor) -> Tensor:
    header, values = vectors[..., : messages.HEADER_SIZE], vectors[..., messages.HEADER_SIZE :]
    return torch.cat([header, torch.zeros_like(values)], -1)
