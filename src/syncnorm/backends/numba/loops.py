"""The four loops over the data: two write a result like `x`, and two sum for each channel.

Each variant of a loop is compiled when a call first selects it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from syncnorm.backends.activations import IDENTITY
from syncnorm.backends.numba.activations import ANY, DEFINITIONS, get_activation_function
from syncnorm.backends.numba.jobs import get_job, get_part_ranges, get_threading
from syncnorm.backends.numba.memory import (
    BFLOAT16,
    CONVERTS_FLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    as_array,
    load,
    prefetch,
    store,
)
from syncnorm.backends.numba.tiles import (
    OFFSET,
    SLOPE,
    Loop,
    Variant,
    count_active_lanes,
    get_first_prefetch,
    get_next_prefetch,
    get_tile_rows,
    get_vector_start,
    get_writing_tile_rows,
    load_affine,
    load_coefficient,
    load_deviation,
    load_mask,
)
from syncnorm.backends.numba.vectors import (
    LANES,
    as_doubles,
    as_singles,
    fma,
    mask_first_lanes,
    sum_lanes,
    where,
    zeros_like,
)
from syncnorm.backends.operands import Operands
from syncnorm.numba_support.compiling import compile_callback, inlined, once
from syncnorm.numba_support.machine import doubles, unlikely

# Where terms are added in float32, it is this many at a time. Those sums are added in float64.
_BLOCK = 16
CODES = {
    torch.float64: FLOAT64,
    torch.float32: FLOAT32,
    torch.bfloat16: BFLOAT16,
    **({torch.float16: FLOAT16} if CONVERTS_FLOAT16 else {}),
}
# Smaller tensors gain about a microsecond from a specialized loop, which takes long to compile.
MIN_SPECIALIZED_ELEMENTS = 4096


def select_variant(operands: Operands) -> tuple[Variant, tuple[int, ...]]:
    """The variant of the loops, and the threads and sizes that passes and routines take."""
    x, (outer, channels, inner) = operands.x, operands.block
    samples, values = x.shape[0] if operands.per_sample else 1, outer * channels * inner
    general = (
        channels if inner == 1 else inner
    ) < LANES or samples * values < MIN_SPECIALIZED_ELEMENTS
    options = operands.activation.kind, operands.residual is not None, operands.mask is not None
    variant = _create_variant(x.dtype, inner == 1, general, *options)
    return variant, (*get_threading(values), samples, outer, channels, inner)


@functools.cache
def _create_variant(
    dtype: torch.dtype, channels_last: bool, general: bool, kind: int, adds: bool, masked: bool
) -> Variant:
    if kind != IDENTITY and kind not in DEFINITIONS:
        raise KeyError(f"the numba kernels have no activation of kind {kind}")
    if general:  # one such loop serves all options
        return Variant(CODES[dtype], channels_last, True, ANY if kind else IDENTITY)
    return Variant(CODES[dtype], channels_last, False, kind, adds, masked)


@once
def compile_loop(create_loop: Callable[[Variant], Loop], variant: Variant) -> int:
    return compile_callback(create_loop(variant), "_".join(str(int(field)) for field in variant))


@once
def compile_moments_loops(variant: Variant) -> tuple[int, ...]:
    """The loop to try first, and one that sums in float64. They may be the same."""
    first = second = variant._replace(activation=IDENTITY, adds=False)
    if _sums_moments_in_float32(variant):
        second = first._replace(general=True, masked=True)
    return tuple(compile_loop(create_moments_loop, each) for each in (first, second))


def _sums_moments_in_float32(variant: Variant) -> bool:
    """16-bit values leave float32 with digits to spare, and widening them twice is slow."""
    return variant.dtype in (BFLOAT16, FLOAT16) and not variant.general


def create_moments_loop(variant: Variant) -> Loop:
    """Sum `x - CENTER` and its square. This pass's table is float64."""
    dtype, channels_last, general, _, _, masked, _ = variant
    in_blocks = _sums_moments_in_float32(variant)
    as_working = as_singles if in_blocks else as_doubles

    def run_moments_loop(address: int, part: int) -> None:
        job = get_job(address)
        x, mask, table = as_array(job.x, dtype), job.mask, doubles(job.table)
        # Conversions and subtractions keep the adders busy. A factor that LLVM cannot see to be one
        # moves the sum to the multipliers, which takes a quarter off this pass on AVX2.
        one = job.parts / job.parts
        channels, inner = job.channels, 1 if channels_last else job.inner
        first_row, end_row, first_channel, end_channel = get_part_ranges(job, part)
        tile_rows = get_tile_rows(job, channels_last)
        for first_tile_row in range(first_row, end_row, tile_rows):
            prefetch_index = get_first_prefetch(first_tile_row, tile_rows, channels)
            for new_channel in range(first_channel, end_channel, LANES if channels_last else 1):
                channel = get_vector_start(new_channel, channels, channels_last and not general)
                center = as_working(load_coefficient(table, channel, channels_last))
                sums = squares = as_doubles(0.0)
                block_sums = block_squares = zeros_like(center)
                terms = 0
                for row in range(first_tile_row, min(first_tile_row + tile_rows, end_row)):
                    for new_i in range(0, inner, LANES):
                        i = get_vector_start(new_i, inner, not channels_last and not general)
                        count = count_active_lanes(
                            channels - channel, inner - i, channels_last, general
                        )
                        index = (row * channels + channel) * inner + i
                        prefetch_index = get_next_prefetch(prefetch_index, index, channels_last)
                        prefetch(x, prefetch_index)
                        delta = load(x, index, count) - center
                        if masked and (mask or not general):
                            is_unmasked = load_mask(mask, row * inner + i, count, channels_last)
                            delta = where(is_unmasked, delta, 0)
                        if not channels_last and unlikely(inner - new_i < LANES):
                            delta = _zero_overlap(delta, inner - new_i, general)
                        block_sums = fma(delta, one, block_sums)
                        block_squares = fma(delta, delta, block_squares)
                        terms += 1
                        if in_blocks and unlikely(terms % _BLOCK == 0):
                            sums, squares = sums + block_sums, squares + block_squares
                            block_sums = block_squares = zeros_like(center)
                if in_blocks:
                    sums, squares = sums + block_sums, squares + block_squares
                else:
                    sums, squares = block_sums, block_squares
                _accumulate(job, part, channel, new_channel, sums, squares, channels_last)

    return run_moments_loop


def create_gradient_sums_loop(variant: Variant) -> Loop:
    """Sum the gradient before the activation, and its product with the deviation."""
    dtype, channels_last, general, kind, adds, masked, _ = variant
    compute_dtype, activate = variant.compute_dtype, get_activation_function(kind)
    can_store = variant.can_store_gradient

    def run_gradient_sums_loop(address: int, part: int) -> None:
        job = get_job(address)
        x, grad, out = as_array(job.x, dtype), as_array(job.grad, dtype), job.out
        table, padded = as_array(job.table, compute_dtype), job.padded
        residual, mask = job.residual, job.mask
        activation, slope = job.activation if kind == ANY else kind, job.slope
        channels, inner = job.channels, 1 if channels_last else job.inner
        first_row, end_row, first_channel, end_channel = get_part_ranges(job, part)
        tile_rows = get_tile_rows(job, channels_last)
        for first_tile_row in range(first_row, end_row, tile_rows):
            prefetch_index = get_first_prefetch(first_tile_row, tile_rows, channels)
            for new_channel in range(first_channel, end_channel, LANES if channels_last else 1):
                channel = get_vector_start(new_channel, channels, channels_last and not general)
                center, scale, shift = load_affine(table, padded, channel, channels_last)
                unit, origin = load_deviation(table, padded, channel, channels_last)
                sums = products = as_doubles(0.0)
                block_sums = block_products = zeros_like(center)
                terms = 0
                for row in range(first_tile_row, min(first_tile_row + tile_rows, end_row)):
                    for new_i in range(0, inner, LANES):
                        i = get_vector_start(new_i, inner, not channels_last and not general)
                        count = count_active_lanes(
                            channels - channel, inner - i, channels_last, general
                        )
                        index = (row * channels + channel) * inner + i
                        prefetch_index = get_next_prefetch(prefetch_index, index, channels_last)
                        prefetch(x, prefetch_index)
                        prefetch(grad, prefetch_index)
                        value, g = load(x, index, count), load(grad, index, count)
                        deviation = fma(value, unit, origin)
                        if kind:
                            z = fma(value - center, scale, shift)
                            if adds and (residual or not general):
                                z += load(as_array(residual, dtype), index, count)
                            g = activate(activation, z, g, slope)[1]
                        if masked and (mask or not general):
                            is_unmasked = load_mask(mask, row * inner + i, count, channels_last)
                            deviation, g = (
                                where(is_unmasked, deviation, 0),
                                where(is_unmasked, g, 0),
                            )
                        if can_store and out:
                            prefetch(as_array(out, dtype), prefetch_index)
                            store(as_array(out, dtype), index, count, g)
                        if not channels_last and unlikely(inner - new_i < LANES):
                            deviation = _zero_overlap(deviation, inner - new_i, general)
                            g = _zero_overlap(g, inner - new_i, general)
                        block_sums += g
                        block_products = fma(g, deviation, block_products)
                        terms += 1
                        if unlikely(terms % _BLOCK == 0):
                            sums, products = sums + block_sums, products + block_products
                            block_sums = block_products = zeros_like(center)
                sums, products = sums + block_sums, products + block_products
                _accumulate(job, part, channel, new_channel, sums, products, channels_last)

    return run_gradient_sums_loop


def create_normalize_loop(variant: Variant) -> Loop:
    dtype, channels_last, general, kind, adds, masked, _ = variant
    compute_dtype, activate = variant.compute_dtype, get_activation_function(kind)

    def run_normalize_loop(address: int, part: int) -> None:
        job = get_job(address)
        x, y, table = (
            as_array(job.x, dtype),
            as_array(job.out, dtype),
            as_array(job.table, compute_dtype),
        )
        residual, mask, padded = job.residual, job.mask, job.padded
        activation, slope = job.activation if kind == ANY else kind, job.slope
        channels, inner = job.channels, 1 if channels_last else job.inner
        first_row, end_row, first_channel, end_channel = get_part_ranges(job, part)
        tile_rows = get_writing_tile_rows(job, channels_last, dtype)
        for first_tile_row in range(first_row, end_row, tile_rows):
            prefetch_index = get_first_prefetch(first_tile_row, tile_rows, channels)
            for new_channel in range(first_channel, end_channel, LANES if channels_last else 1):
                channel = get_vector_start(new_channel, channels, channels_last and not general)
                center, scale, shift = load_affine(table, padded, channel, channels_last)
                for row in range(first_tile_row, min(first_tile_row + tile_rows, end_row)):
                    for new_i in range(0, inner, LANES):
                        i = get_vector_start(new_i, inner, not channels_last and not general)
                        count = count_active_lanes(
                            channels - channel, inner - i, channels_last, general
                        )
                        index = (row * channels + channel) * inner + i
                        prefetch_index = get_next_prefetch(prefetch_index, index, channels_last)
                        prefetch(x, prefetch_index)
                        prefetch(y, prefetch_index)
                        z = fma(load(x, index, count) - center, scale, shift)
                        if adds and (residual or not general):
                            z += load(as_array(residual, dtype), index, count)
                        if kind:
                            z = activate(activation, z, z, slope)[0]
                        if masked and (mask or not general):
                            z = where(load_mask(mask, row * inner + i, count, channels_last), z, 0)
                        store(y, index, count, z)

    return run_normalize_loop


def create_input_gradient_loop(variant: Variant) -> Loop:
    dtype, channels_last, general, kind, adds, masked, in_place = variant
    compute_dtype, activate = variant.compute_dtype, get_activation_function(kind)

    def run_input_gradient_loop(address: int, part: int) -> None:
        job = get_job(address)
        x, grad, out = as_array(job.x, dtype), as_array(job.grad, dtype), as_array(job.out, dtype)
        residual, grad_residual, mask = job.residual, as_array(job.grad_residual, dtype), job.mask
        table, padded, through = (
            as_array(job.table, compute_dtype),
            job.padded,
            job.through_statistics,
        )
        activation, slope = job.activation if kind == ANY else kind, job.slope
        channels, inner = job.channels, 1 if channels_last else job.inner
        first_row, end_row, first_channel, end_channel = get_part_ranges(job, part)
        tile_rows = get_writing_tile_rows(job, channels_last, dtype)
        for first_tile_row in range(first_row, end_row, tile_rows):
            prefetch_index = get_first_prefetch(first_tile_row, tile_rows, channels)
            for new_channel in range(first_channel, end_channel, LANES if channels_last else 1):
                channel = get_vector_start(new_channel, channels, channels_last and not general)
                center, scale, shift = load_affine(table, padded, channel, channels_last)
                unit, origin = load_deviation(table, padded, channel, channels_last)
                per_deviation = load_coefficient(table, SLOPE * padded + channel, channels_last)
                offset = load_coefficient(table, OFFSET * padded + channel, channels_last)
                for row in range(first_tile_row, min(first_tile_row + tile_rows, end_row)):
                    for new_i in range(0, inner, LANES):
                        i = get_vector_start(new_i, inner, not channels_last and not general)
                        count = count_active_lanes(
                            channels - channel, inner - i, channels_last, general
                        )
                        index = (row * channels + channel) * inner + i
                        prefetch_index = get_next_prefetch(prefetch_index, index, channels_last)
                        prefetch(x, prefetch_index)
                        prefetch(grad, prefetch_index)
                        prefetch(out, prefetch_index)
                        value, g = load(x, index, count), load(grad, index, count)
                        if kind:
                            z = fma(value - center, scale, shift)
                            if adds and (residual or not general):
                                z += load(as_array(residual, dtype), index, count)
                            g = activate(activation, z, g, slope)[1]
                        if through:
                            deviation = fma(value, unit, origin)
                            result = fma(g, scale, fma(deviation, per_deviation, offset))
                        else:
                            result = g * scale
                        overlap = new_channel - channel + new_i - i
                        if in_place and unlikely(overlap > 0):  # those lanes hold results already
                            result = where(mask_first_lanes(overlap), g, result)
                        if masked and (mask or not general):
                            is_unmasked = load_mask(mask, row * inner + i, count, channels_last)
                            result, g = where(is_unmasked, result, 0), where(is_unmasked, g, 0)
                        store(out, index, count, result)
                        if adds and (residual or not general):
                            store(grad_residual, index, count, g)

    return run_input_gradient_loop


@inlined
def _zero_overlap(vector: Any, count: int, general: bool) -> Any:
    """The last vector of a run, with zeros in all but the `count` lanes that are to be summed."""
    if general:
        return where(mask_first_lanes(count), vector, 0)
    return where(mask_first_lanes(LANES - count), 0, vector)


@inlined
def _accumulate(
    job: Any,
    part: int,
    channel: int,
    new_channel: int,
    first: Any,
    second: Any,
    channels_last: bool,
) -> None:
    """Add a tile's sums to its part's."""
    sums, index = doubles(job.sums), 2 * part * job.padded + channel
    if channels_last:
        if channel != new_channel:
            overlap = mask_first_lanes(new_channel - channel)
            first, second = where(overlap, 0, first), where(overlap, 0, second)
        store(sums, index, LANES, load(sums, index, LANES) + first)
        store(sums, index + job.padded, LANES, load(sums, index + job.padded, LANES) + second)
    else:
        sums[index] += sum_lanes(first)
        sums[index + job.padded] += sum_lanes(second)
