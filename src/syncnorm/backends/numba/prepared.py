"""The prepared norm of the `numba` backend: each step is one call of a compiled routine.

The routines run the passes of `NumbaBackend` in the same order, and give the same bits.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from syncnorm.backends.activations import IDENTITY, NO_ACTIVATION
from syncnorm.backends.interface import NormConfig, PreparedNorm, Running, Tensors, copy_running
from syncnorm.backends.numba import allocator, loops, moments, passes, routines
from syncnorm.backends.numba.loops import CODES, compile_loop, compile_moments_loops, select_variant
from syncnorm.backends.operands import Operands
from syncnorm.messages import HEADER_SIZE
from syncnorm.numba_support.compiling import compile_function, get_function_address
from syncnorm.torch_internals.runtime import empty_strided_cpu

# The statistics; and for batch renormalization its corrections and `copy_running`, or None.
type State = tuple[Any, Any, Tensor | None]

_NO_RUNNING = (None, None, None, None)


class NumbaNorm(PreparedNorm):
    """The routines of backward are bound by the first backward, so that inference compiles none."""

    def __init__(self, operands: Operands, running: Running | None, config: NormConfig) -> None:
        (samples, channels), activation = operands.x.shape[:2], operands.activation
        vectors = (operands.weight, operands.bias, *(running or _NO_RUNNING)[:2])
        self._dtypes = [0 if each is None else CODES[each.dtype] for each in vectors]
        self._config, self._groups = config, channels // config.group_size
        self._sample_shape = (samples,) if operands.per_sample else ()
        width = HEADER_SIZE + 2 * self._groups
        shape, strides = ((samples, width), (width, 1)) if operands.per_sample else ((width,), (1,))
        self._message_length = math.prod(shape)
        self._allocate_message = functools.partial(empty_strided_cpu, shape, strides, torch.float64)
        self._allocate_grad_weight, self._allocate_grad_bias = (
            None
            if each is None
            else functools.partial(empty_strided_cpu, (channels,), (1,), each.dtype)
            for each in vectors[:2]
        )
        length = math.prod(self._sample_shape) * (HEADER_SIZE + 2 * channels)
        self._allocate_statistics = ctypes.c_double * length
        self._allocate_output = allocator.get_allocator(operands.x)
        self._allocate_corrections: Callable[[], Any] | None = None
        if (limits := config.renorm_limits) is not None:
            array_type = ctypes.c_double * (len(limits) + 6 * channels)
            self._allocate_corrections = functools.partial(array_type, *limits)

        variant, sizes = select_variant(operands)
        self._sizes, has_groups = (*sizes, variant.dtype), config.group_size > 1
        self._merge = get_function_address(routines.merge_groups) if has_groups else 0
        self._expand = get_function_address(routines.expand_groups) if has_groups else 0
        if config.uses_batch_statistics:
            code = (
                get_function_address(passes.compute_moments),
                *compile_moments_loops(variant),
                self._merge,
            )
            self._reduce = _bind(routines.reduce, *code, self._groups, *self._sizes)
            source = get_function_address(moments.merge_moments), 0
        else:
            source = 0, get_function_address(moments.convert_running_statistics)
        self._apply = _bind(
            routines.apply,
            *source,
            get_function_address(passes.normalize),
            compile_loop(loops.create_normalize_loop, variant),
            self._expand,
            self._groups,
            get_function_address(routines.compute_corrections) if limits else 0,
            config.eps,
            *self._sizes,
            *activation[:2],
            *self._dtypes,
        )

        # With `saves_output`, backward applies ReLU's derivative first and needs no residual.
        self._saves_output = activation.saves_output
        is_only_added = not activation.kind and operands.mask is None
        if operands.residual is not None and (activation.saves_output or is_only_added):
            operands = operands._replace(residual=None, activation=NO_ACTIVATION)
            variant = select_variant(operands)[0]
        self._backward_variant, self._backward_activation = variant, operands.activation[:2]
        self._stores_gradient = variant.can_store_gradient and config.differentiable

    @functools.cached_property
    def _reduce_gradients(self) -> Callable[..., None]:
        return _bind(
            routines.reduce_gradients,
            get_function_address(passes.reduce_gradients),
            compile_loop(loops.create_gradient_sums_loop, self._backward_variant),
            self._merge,
            self._groups,
            get_function_address(routines.correct_gradients) if self._config.renorm_limits else 0,
            *self._sizes,
            *self._backward_activation,
            *self._dtypes[:2],
        )

    @functools.cached_property
    def _compute_input_gradient(self) -> Callable[..., None]:
        variant = self._backward_variant
        if self._stores_gradient:
            variant = variant._replace(activation=IDENTITY, in_place=True)
        return _bind(
            routines.compute_input_gradient,
            get_function_address(passes.compute_input_gradient),
            compile_loop(loops.create_input_gradient_loop, variant),
            self._expand,
            self._groups,
            *self._sizes,
            *self._backward_activation,
            *self._dtypes[:2],
        )

    def reduce(self, tensors: Tensors, tag: int, without_grad: bool) -> Tensor:
        message, mask = self._allocate_message(), tensors[4]
        mask_address = 0 if mask is None else mask.data_ptr()
        self._reduce(tensors[0].data_ptr(), mask_address, tag, without_grad, message.data_ptr())
        return message

    def apply(
        self,
        tensors: Tensors,
        messages: Tensor | None,
        running: Running | None,
        updates: bool,
        error_counts: Tensor | None,
        saves_state: bool,
    ) -> tuple[Tensor, int, State]:
        x, weight, bias, residual, mask = tensors
        mean, var, counter, momentum = running or _NO_RUNNING
        statistics, y = self._allocate_statistics(), self._allocate_output()
        corrections = previous_running = None
        if self._allocate_corrections is not None and running is not None:
            corrections, previous_running = self._allocate_corrections(), copy_running(running)
        flags = self._apply(
            x.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            0 if mask is None else mask.data_ptr(),
            0 if mean is None else mean.data_ptr(),
            0 if var is None else var.data_ptr(),
            0 if counter is None else counter.data_ptr(),
            0 if messages is None else messages.data_ptr(),
            0 if messages is None else messages.numel() // self._message_length,
            ctypes.addressof(statistics),
            y.data_ptr(),
            math.nan if momentum is None else momentum,
            updates,
            0 if corrections is None else ctypes.addressof(corrections),
            0 if previous_running is None else previous_running.data_ptr(),
        )
        return y, flags, (statistics, corrections, previous_running)

    def reduce_gradients(
        self, tensors: Tensors, grad: Tensor, state: State, tag: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
        if self._saves_output:
            grad = torch.ops.aten.threshold_backward.grad_input(
                grad, tensors[3], 0, grad_input=self._allocate_output()
            )
        message = self._allocate_message()
        grad_weight = None if self._allocate_grad_weight is None else self._allocate_grad_weight()
        grad_bias = None if self._allocate_grad_bias is None else self._allocate_grad_bias()
        stored = self._allocate_output() if self._stores_gradient else None
        self._reduce_gradients(
            *self._get_backward_addresses(tensors, state),
            grad.data_ptr(),
            tag,
            message.data_ptr(),
            0 if grad_weight is None else grad_weight.data_ptr(),
            0 if grad_bias is None else grad_bias.data_ptr(),
            0 if stored is None else stored.data_ptr(),
        )
        return message, grad_weight, grad_bias, grad if stored is None else stored

    def compute_input_gradient(
        self,
        tensors: Tensors,
        grad: Tensor,
        state: State,
        messages: Tensor | None,
        expected_tag: int,
        error_counts: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        has_residual = tensors[3] is not None and not self._saves_output
        grad_x = grad if self._stores_gradient else self._allocate_output()
        grad_residual = self._allocate_output() if has_residual else None
        self._compute_input_gradient(
            *self._get_backward_addresses(tensors, state),
            grad.data_ptr(),
            0 if messages is None else messages.data_ptr(),
            0 if messages is None else messages.numel() // self._message_length,
            grad_x.data_ptr(),
            0 if grad_residual is None else grad_residual.data_ptr(),
        )
        return grad_x, grad if self._saves_output else grad_residual

    def export_state(self, state: State) -> tuple[Tensor, Tensor | None]:
        statistics = torch.frombuffer(state[0], dtype=torch.float64)
        return statistics.view(*self._sample_shape, -1), state[2]

    def _get_backward_addresses(self, tensors: Tensors, state: State) -> tuple[int, ...]:
        (x, weight, bias, residual, mask), (statistics, corrections, _) = tensors, state
        return (
            x.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if residual is None or self._saves_output else residual.data_ptr(),
            0 if mask is None else mask.data_ptr(),
            ctypes.addressof(statistics),
            0 if corrections is None else ctypes.addressof(corrections),
        )


def _bind(routine: Callable[..., Any], *arguments: float) -> Callable[..., Any]:
    return functools.partial(compile_function(routine), *arguments)
