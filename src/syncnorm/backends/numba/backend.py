"""The `numba` backend: allocate the results, and pass addresses to the compiled passes."""

import ctypes
import math
from collections.abc import Callable

import torch
from torch import Tensor

from syncnorm.backends.interface import NormConfig, PreparedNorm, Running
from syncnorm.backends.numba import allocator, loops, moments, passes
from syncnorm.backends.numba.loops import CODES, compile_loop, compile_moments_loops, select_variant
from syncnorm.backends.numba.prepared import NumbaNorm
from syncnorm.backends.numba.tiles import Loop, Variant
from syncnorm.backends.operands import Operands
from syncnorm.backends.reference import ReferenceBackend
from syncnorm.messages import COUNTED_FLAGS, HEADER_SIZE
from syncnorm.numba_support.compiling import compile_function

_allocate_doubles = torch.empty(0, dtype=torch.float64, device="cpu").new_empty
_read_double = ctypes.c_double.from_address


class NumbaBackend(ReferenceBackend):
    """A call whose weight, bias or buffers are not contiguous goes to the reference backend."""

    name = "numba"

    def compute_moments(self, operands: Operands, tag: int, without_grad: bool) -> Tensor:
        width = HEADER_SIZE + 2 * operands.channels
        message = _allocate_doubles((operands.x.shape[0], width) if operands.per_sample else width)
        variant, block = select_variant(operands)
        loop, float64_loop = compile_moments_loops(variant)
        job = loop, *block, *_get_data_arguments(operands, variant)
        compile_function(passes.compute_moments)(
            *job, float64_loop, tag, without_grad, message.data_ptr()
        )
        return message

    def prepare_moments(self, operands: Operands) -> Callable[[int, int], None]:
        """`compute_moments` without a mask, as a function of the input and message addresses."""
        run = compile_function(passes.compute_moments)
        variant, block = select_variant(operands)
        loop, float64_loop = compile_moments_loops(variant)
        return lambda x, out: run(loop, *block, x, variant.dtype, 0, float64_loop, 0, False, out)

    def merge_moments(
        self, gathered: Tensor, eps: float, running: Running | None, error_counts: Tensor | None
    ) -> Tensor:
        mean = var = counter = 0
        momentum = None
        if running is not None:
            mean, var, momentum = (
                _get_typed_address(running.mean),
                _get_typed_address(running.var),
                running.momentum,
            )
            counter = 0 if running.counter is None else running.counter.data_ptr()
            if mean < 0 or var < 0:
                return super().merge_moments(gathered, eps, running, error_counts)
        shape = gathered.shape
        samples, channels = shape[1] if len(shape) == 3 else 1, (shape[-1] - HEADER_SIZE) // 2
        statistics = _allocate_doubles(shape[1:])
        merge = gathered.data_ptr(), shape[0], samples, channels, eps, statistics.data_ptr()
        update = mean, var, counter, math.nan if momentum is None else momentum
        flags = compile_function(moments.merge_moments)(*merge, *update)
        if error_counts is not None:
            error_counts += torch.tensor([flags >> bit & 1 for bit in range(COUNTED_FLAGS)])
        return statistics

    def convert_running_statistics(self, mean: Tensor, var: Tensor, eps: float) -> Tensor:
        mean_address, var_address, channels = (
            _get_typed_address(mean),
            _get_typed_address(var),
            mean.numel(),
        )
        if mean_address < 0 or var_address < 0:
            return super().convert_running_statistics(mean, var, eps)
        statistics = _allocate_doubles(HEADER_SIZE + 2 * channels)
        compile_function(moments.convert_running_statistics)(
            mean_address, var_address, channels, eps, statistics.data_ptr()
        )
        return statistics

    def normalize(self, operands: Operands, statistics: Tensor) -> Tensor:
        formula = _get_formula_arguments(operands)
        if formula is None:
            return super().normalize(operands, statistics)
        y = allocator.get_allocator(operands.x)()
        job = _get_job_arguments(loops.create_normalize_loop, operands)
        compile_function(passes.normalize)(*job, *formula, statistics.data_ptr(), y.data_ptr())
        return y

    def reduce_gradients(
        self, operands: Operands, grad: Tensor, statistics: Tensor, tag: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        formula = _get_formula_arguments(operands)
        if formula is None:
            return super().reduce_gradients(operands, grad, statistics, tag)
        message = torch.empty_like(statistics)
        grad_weight = None if operands.weight is None else torch.empty_like(operands.weight)
        grad_bias = None if operands.bias is None else torch.empty_like(operands.bias)
        job = _get_job_arguments(loops.create_gradient_sums_loop, operands)
        arguments = *job, *formula, statistics.data_ptr(), grad.data_ptr(), tag
        results = (
            message.data_ptr(),
            _get_typed_address(grad_weight),
            _get_typed_address(grad_bias),
            0,
        )
        compile_function(passes.reduce_gradients)(*arguments, *results)
        return message, grad_weight, grad_bias

    def compute_input_gradient(
        self,
        operands: Operands,
        grad: Tensor,
        statistics: Tensor,
        source: Tensor,
        gathered: Tensor | None,
        error_counts: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        formula = _get_formula_arguments(operands)
        if formula is None:
            return super().compute_input_gradient(
                operands, grad, statistics, source, gathered, error_counts
            )
        allocate_output = allocator.get_allocator(operands.x)
        grad_x = allocate_output()
        grad_residual = None if operands.residual is None else allocate_output()
        job = _get_job_arguments(loops.create_input_gradient_loop, operands)
        arguments = *job, *formula, statistics.data_ptr(), grad.data_ptr(), source.data_ptr()
        received = (0, 0) if gathered is None else (gathered.data_ptr(), gathered.shape[0])
        results = grad_x.data_ptr(), 0 if grad_residual is None else grad_residual.data_ptr()
        is_synchronized = compile_function(passes.compute_input_gradient)(
            *arguments, *received, *results
        )
        if error_counts is not None and not is_synchronized:
            error_counts[COUNTED_FLAGS - 1] += 1
        return grad_x, grad_residual

    def read_flags(self, statistics: Tensor) -> int:
        return int(_read_double(statistics.data_ptr()).value) if statistics.numel() else 0

    def prepare(
        self, operands: Operands, running: Running | None, config: NormConfig
    ) -> PreparedNorm | None:
        vectors = operands.weight, operands.bias, *(running or ())[:2]
        if any(each is not None and each.dtype not in CODES for each in vectors):
            return None
        return NumbaNorm(operands, running, config)


_BACKEND = NumbaBackend()


def load(device: torch.device, dtype: torch.dtype) -> NumbaBackend:
    if device.type != "cpu":
        raise ValueError("the numba kernels run on the CPU only")
    if dtype not in CODES:
        raise ValueError(f"this CPU has no instructions to convert {dtype}")
    # If Numba cannot compile, this raises now and not in the middle of a step.
    compile_function(moments.merge_moments)
    return _BACKEND


def _get_data_arguments(operands: Operands, variant: Variant) -> tuple[int, int, int]:
    mask = operands.mask
    return operands.x.data_ptr(), variant.dtype, 0 if mask is None else mask.data_ptr()


def _get_job_arguments(
    create_loop: Callable[[Variant], Loop], operands: Operands
) -> tuple[int, ...]:
    """The arguments that every pass starts with."""
    variant, block = select_variant(operands)
    return compile_loop(create_loop, variant), *block, *_get_data_arguments(operands, variant)


def _get_formula_arguments(operands: Operands) -> tuple[float, ...] | None:
    """The arguments that define the output, or None if the loops cannot read them."""
    weight, bias, residual = (
        _get_typed_address(operands.weight),
        _get_typed_address(operands.bias),
        operands.residual,
    )
    if weight < 0 or bias < 0:
        return None
    return 0 if residual is None else residual.data_ptr(), *operands.activation[:2], weight, bias


def _get_typed_address(vector: Tensor | None) -> int:
    """A per-channel tensor as `memory.read_vector` takes it; negative if it cannot."""
    if vector is None:
        return 0
    code = CODES.get(vector.dtype)
    return vector.data_ptr() * 4 + code if code is not None and vector.is_contiguous() else -1
