"""`PreparedNorm` as one launch for each step.

On a GPU the host's time is the step's time. So each step is one Python frame that passes addresses
to the launcher, which is why `Launch.call` is written out in all four.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, override

import torch
from torch import Tensor, float64

from syncnorm.backends.interface import NormConfig, PreparedNorm, Running, Tensors
from syncnorm.backends.operands import Operands
from syncnorm.backends.triton import forward, launches
from syncnorm.backends.triton.launches import Launch, Problem
from syncnorm.backends.triton.vectors import RENORM_ROW_COUNT
from syncnorm.messages import HEADER_SIZE
from syncnorm.torch_internals.triton import current_stream, empty_on_gpu


class TritonNorm(PreparedNorm):
    """Its state is the statistics, followed in batch renormalization by the rows of `vectors`.

    Raises:
        KernelError: If a kernel does not compile. With running statistics the backward kernels
            are compiled at their first use, so that inference needs only one kernel.
    """

    def __init__(
        self, operands: Operands, running: Running | None, config: NormConfig, **overrides: Any
    ) -> None:
        x, channel_count = operands.x, operands.channels
        renormalizes = config.uses_batch_statistics and running is not None
        limits = config.renorm_limits if renormalizes else None
        problem = launches.describe_operands(
            operands, group_size=config.group_size, renorm_limits=limits, **overrides
        )
        self._device_index, self._channel_count = problem.device_index, channel_count
        self._differentiable, self._renormalizes = config.differentiable, limits is not None
        self._saves_output = operands.activation.saves_output
        saves_residual = operands.get_saved_tensors(x)[3] is not None
        self._backward_problem: Problem = problem._replace(has_residual=saves_residual)

        message_size = HEADER_SIZE + 2 * channel_count // config.group_size
        state_size = HEADER_SIZE + (2 + RENORM_ROW_COUNT * self._renormalizes) * channel_count
        self._message_numel = message_size * (problem.sample_count or 1)
        self._allocate_message = _create_allocator(problem.sample_count, message_size)
        self._allocate_state = _create_allocator(problem.sample_count, state_size)
        self._allocate_grad_weight = _create_allocator(None, channel_count, problem.weight_dtype)
        self._allocate_grad_bias = _create_allocator(None, channel_count, problem.bias_dtype)
        self._allocate_like_x = partial(empty_on_gpu, tuple(x.shape), x.stride(), x.dtype)

        source = forward.FROM_MESSAGES if config.uses_batch_statistics else forward.FROM_RUNNING
        running_dtypes = launches.get_running_dtypes(running)
        self._normalize = launches.prepare_normalize(
            problem, source.value, config.eps, running_dtypes, config.message_count
        )
        if config.uses_batch_statistics:
            self._moments = launches.prepare_moments(problem)
            _ = self._gradient_sums, self._input_gradient

    @cached_property
    def _gradient_sums(self) -> Launch:
        return launches.prepare_gradient_sums(self._backward_problem)

    @cached_property
    def _input_gradient(self) -> Launch:
        return launches.prepare_input_gradient(self._backward_problem, self._differentiable)

    @override
    def reduce(self, tensors: Tensors, tag: int, without_grad: bool) -> Tensor:
        x, mask = tensors[0].data_ptr(), 0 if tensors[4] is None else tensors[4].data_ptr()
        if (x | mask) % 16:
            return self.reduce(align_operands(tensors), tag, without_grad)
        message = self._allocate_message()
        run, constants, default_buffers, reserve_buffers = self._moments
        stream = current_stream(self._device_index)
        buffers = (not stream and default_buffers) or reserve_buffers(stream)
        run((x, mask, message.data_ptr(), tag, int(without_grad), *buffers, *constants), stream)
        return message

    @override
    def apply(
        self,
        tensors: Tensors,
        messages: Tensor | None,
        running: Running | None,
        updates: bool,
        error_counts: Tensor | None,
        saves_state: bool,
    ) -> tuple[Tensor, int, Tensor | None]:
        operands = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if (operands[0] | operands[3] | operands[4]) % 16:
            tensors = align_operands(tensors)
            return self.apply(tensors, messages, running, updates, error_counts, saves_state)
        y, state = self._allocate_like_x(), self._allocate_state() if saves_state else None
        if running is None:
            running_arguments: tuple[object, ...] = 0, 0, 0, 0, 0.0
        else:
            mean, var, counter, momentum = running
            running_arguments = (
                mean.data_ptr(),
                var.data_ptr(),
                0 if counter is None else counter.data_ptr(),
                int(updates),
                math.nan if momentum is None else float(momentum),
            )
        run, constants, default_buffers, reserve_buffers = self._normalize
        stream = current_stream(self._device_index)
        arguments = (
            *operands,
            y.data_ptr(),
            0 if state is None else state.data_ptr(),
            0 if messages is None else messages.data_ptr(),
            0 if messages is None else messages.numel() // self._message_numel,
            *running_arguments,
            0 if error_counts is None else error_counts.data_ptr(),
            *((not stream and default_buffers) or reserve_buffers(stream)),
            *constants,
        )
        run(arguments, stream)
        return y, 0, state

    @override
    def reduce_gradients(
        self, tensors: Tensors, grad: Tensor, state: Tensor, tag: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
        operands = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        grad_address = grad.data_ptr()
        if (operands[0] | operands[3] | operands[4] | grad_address) % 16:
            return self.reduce_gradients(align_operands(tensors), align_tensor(grad), state, tag)
        message = self._allocate_message()
        grad_weight = None if tensors[1] is None else self._allocate_grad_weight()
        grad_bias = None if tensors[2] is None else self._allocate_grad_bias()
        next_grad = self._allocate_like_x() if self._saves_output else grad
        run, constants, default_buffers, reserve_buffers = self._gradient_sums
        stream = current_stream(self._device_index)
        arguments = (
            *operands,
            grad_address,
            state.data_ptr(),
            message.data_ptr(),
            0 if grad_weight is None else grad_weight.data_ptr(),
            0 if grad_bias is None else grad_bias.data_ptr(),
            next_grad.data_ptr(),
            tag,
            *((not stream and default_buffers) or reserve_buffers(stream)),
            *constants,
        )
        run(arguments, stream)
        return message, grad_weight, grad_bias, next_grad

    @override
    def compute_input_gradient(
        self,
        tensors: Tensors,
        grad: Tensor,
        state: Tensor,
        messages: Tensor | None,
        expected_tag: int,
        error_counts: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        operands = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        grad_address = grad.data_ptr()
        if (operands[0] | operands[3] | operands[4] | grad_address) % 16:
            return self.compute_input_gradient(
                align_operands(tensors),
                align_tensor(grad),
                state,
                messages,
                expected_tag,
                error_counts,
            )
        grad_x, grad_residual = self._allocate_like_x(), None
        if tensors[3] is not None:
            grad_residual = grad if self._saves_output else self._allocate_like_x()
        run, constants, _, _ = self._input_gradient
        arguments = (
            *operands,
            grad_address,
            state.data_ptr(),
            0,  # no source
            0 if messages is None else messages.data_ptr(),
            grad_x.data_ptr(),
            0 if grad_residual is None else grad_residual.data_ptr(),
            expected_tag,
            0 if error_counts is None else error_counts.data_ptr(),
            *(0, 0),  # no workspace
            *constants,
        )
        run(arguments, current_stream(self._device_index))
        return grad_x, grad_residual

    @override
    def export_state(self, state: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self._renormalizes:
            return state, None
        size = HEADER_SIZE + 2 * self._channel_count
        return state[:size], state[size:].view(RENORM_ROW_COUNT, -1)[:3]


def align_tensor(tensor: Any) -> Any:
    """The kernels load 16 bytes at once, so a slice at an unaligned address is copied."""
    return tensor if tensor is None or tensor.data_ptr() % 16 == 0 else tensor.detach().clone()


def align_operands(tensors: Tensors) -> Tensors:
    x, weight, bias, residual, mask = tensors
    return align_tensor(x), weight, bias, align_tensor(residual), align_tensor(mask)


def _create_allocator(
    row_count: int | None, size: int, dtype: torch.dtype = float64
) -> Callable[[], Tensor]:
    """A function that allocates a vector, or `row_count` of them, on the current device."""
    if row_count is None:
        return partial(empty_on_gpu, (size,), (1,), dtype)
    return partial(empty_on_gpu, (row_count, size), (size, 1), dtype)
