"""What happens around each loop: per-channel coefficients before it, per-channel results after.

Python calls these with integers and floats only, which is the cheapest call there is. Tensors come
as addresses; weight, bias and their gradients as `address * 4 + dtype`, called typed addresses.
"""

import math
from typing import Any

from syncnorm.backends.numba import jobs
from syncnorm.backends.numba.jobs import JOB_WORDS
from syncnorm.backends.numba.memory import (
    BOOL,
    FLOAT32,
    FLOAT64,
    as_array,
    load,
    read_element,
    read_vector,
    store,
    write_vector,
)
from syncnorm.backends.numba.moments import is_synchronized
from syncnorm.backends.numba.tiles import (
    OFFSET,
    SLOPE,
    TABLE_ROWS,
    fill_affine,
    store_coefficient,
    store_deviation,
)
from syncnorm.backends.numba.vectors import LANES, absolute, all_lanes, any_lane, as_doubles, where
from syncnorm.messages import COUNT, HEADER_SIZE, RANKS_WITHOUT_GRAD, TAG
from syncnorm.numba_support.compiling import inlined, subroutine
from syncnorm.numba_support.machine import allocate_stack_words, calloc, doubles, free, malloc


def compute_moments(
    loop: int, openmp: int, threads: int, parts: int,
    samples: int, outer: int, channels: int, inner: int, x: int, dtype: int, mask: int,
    float64_loop: int, tag: int, without_grad: int, message: int,
) -> None:  # fmt: skip
    """Sum around one value of each channel. After cancellation, repeat around the mean."""
    address = allocate_stack_words(JOB_WORDS)
    job = _create_job(address, loop, openmp, threads, parts, outer, channels, inner, x, mask)
    centers = doubles(job.table)
    for sample in range(samples):
        count, first = _count_unmasked(job.mask, outer * inner)
        out = doubles(_get_sample_address(message, sample, channels))
        out[TAG], out[RANKS_WITHOUT_GRAD], out[COUNT] = tag, without_grad, count
        if count:
            _select_centers(job, dtype, first)
        for attempt in range(2):
            job.loop = float64_loop if attempt else loop
            _run_sums(address)
            accurate = True
            for channel in range(0, channels, LANES):
                left = channels - channel
                sums, squares = _sum_parts(job, channel, left)
                center, delta = load(centers, channel, left), sums / max(count, 1)
                mean = center + delta if count else delta
                m2 = squares - sums * delta
                if job.loop == float64_loop:  # narrower input leaves more digits to lose
                    accurate &= not any_lane(squares > m2 * (1e2 if dtype == FLOAT64 else 1e6))
                else:
                    accurate &= _is_float32_accurate(sums, squares, m2, count)
                store(out, HEADER_SIZE + channel, left, mean)
                store(out, HEADER_SIZE + channels + channel, left, where(m2 < 0, 0, m2))
                store(centers, channel, LANES, where(absolute(mean) < math.inf, mean, center))
            if accurate:
                break
        _advance_sample(job, dtype)
    free(job.table)


def normalize(
    loop: int, openmp: int, threads: int, parts: int,
    samples: int, outer: int, channels: int, inner: int, x: int, dtype: int, mask: int,
    residual: int, activation: int, slope: float, weight: int, bias: int, statistics: int, y: int,
) -> None:  # fmt: skip
    address = allocate_stack_words(JOB_WORDS)
    job = _create_job(address, loop, openmp, threads, parts, outer, channels, inner, x, mask)
    job.residual, job.activation, job.slope, job.out = residual, activation, slope, y
    for sample in range(samples):
        fill_affine(job, dtype, weight, bias, _get_sample_address(statistics, sample, channels))
        jobs.run_job(address)
        _advance_sample(job, dtype)
    free(job.table)


def reduce_gradients(
    loop: int, openmp: int, threads: int, parts: int,
    samples: int, outer: int, channels: int, inner: int, x: int, dtype: int, mask: int,
    residual: int, activation: int, slope: float, weight: int, bias: int, statistics: int,
    grad: int, tag: int, message: int, grad_weight: int, grad_bias: int, grad_z: int,
) -> None:  # fmt: skip
    """Unless `grad_z` is 0, the gradient before the activation is stored there."""
    address = allocate_stack_words(JOB_WORDS)
    job = _create_job(address, loop, openmp, threads, parts, outer, channels, inner, x, mask)
    job.residual, job.activation, job.slope, job.grad = residual, activation, slope, grad
    job.out = grad_z
    scratch = calloc(2 * job.padded, 8)
    for_weight, for_bias = doubles(scratch), doubles(scratch + 8 * job.padded)
    for sample in range(samples):
        fill_affine(job, dtype, weight, bias, _get_sample_address(statistics, sample, channels))
        stats = doubles(_get_sample_address(statistics, sample, channels))
        for channel in range(0, channels, LANES):
            store_deviation(job, dtype, stats, channel)
        _run_sums(address)
        out = doubles(_get_sample_address(message, sample, channels))
        out[TAG], out[RANKS_WITHOUT_GRAD], out[COUNT] = tag, 0, 0
        for channel in range(0, channels, LANES):
            left = channels - channel
            sums, products = _sum_parts(job, channel, left)
            unit, mean_error = store_deviation(job, dtype, stats, channel)
            invstd = load(stats, HEADER_SIZE + channels + channel, left)
            products = (products / unit - mean_error * sums) * invstd
            scale = invstd * read_vector(weight, channel, left, 1.0)
            store(out, HEADER_SIZE + channel, left, 0 - scale * sums)
            store(out, HEADER_SIZE + channels + channel, left, scale * invstd * products * -0.5)
            store(for_weight, channel, LANES, load(for_weight, channel, LANES) + products)
            store(for_bias, channel, LANES, load(for_bias, channel, LANES) + sums)
        _advance_sample(job, dtype)
    for channel in range(0, channels, LANES):
        write_vector(grad_weight, channel, channels - channel, load(for_weight, channel, LANES))
        write_vector(grad_bias, channel, channels - channel, load(for_bias, channel, LANES))
    free(scratch)
    free(job.table)


def compute_input_gradient(
    loop: int, openmp: int, threads: int, parts: int,
    samples: int, outer: int, channels: int, inner: int, x: int, dtype: int, mask: int,
    residual: int, activation: int, slope: float, weight: int, bias: int, statistics: int,
    grad: int, source: int, gathered: int, message_count: int, grad_x: int, grad_residual: int,
) -> int:  # fmt: skip
    """Returns whether the tags of the messages match."""
    address = allocate_stack_words(JOB_WORDS)
    job = _create_job(address, loop, openmp, threads, parts, outer, channels, inner, x, mask)
    job.residual, job.activation, job.slope, job.grad = residual, activation, slope, grad
    job.out, job.grad_residual, job.through_statistics = grad_x, grad_residual, message_count
    width = HEADER_SIZE + 2 * channels
    tags_match = is_synchronized(gathered, message_count, samples, width)
    for sample in range(samples):
        fill_affine(job, dtype, weight, bias, _get_sample_address(statistics, sample, channels))
        stats = doubles(_get_sample_address(source, sample, channels))
        per_value = 1 / max(stats[COUNT], 1.0) if tags_match else math.nan
        for channel in range(0, channels, LANES):
            left = channels - channel
            grad_mean = grad_var = as_doubles(0.0)
            for row in range(message_count):
                message = doubles(_get_sample_address(gathered, row * samples + sample, channels))
                grad_mean += load(message, HEADER_SIZE + channel, left)
                grad_var += load(message, HEADER_SIZE + channels + channel, left)
            unit, mean_error = store_deviation(job, dtype, stats, channel)
            per_deviation = grad_var * (2 * per_value)
            store_coefficient(job, dtype, SLOPE * job.padded + channel, per_deviation / unit)
            offset = grad_mean * per_value - mean_error * per_deviation
            store_coefficient(job, dtype, OFFSET * job.padded + channel, offset)
        jobs.run_job(address)
        _advance_sample(job, dtype)
    free(job.table)
    return tags_match


@subroutine
def _create_job(
    address: int, loop: int, openmp: int, threads: int, parts: int,
    outer: int, channels: int, inner: int, x: int, mask: int,
) -> Any:  # fmt: skip
    """Fill in what all jobs have. The caller frees `job.table`."""
    job = jobs.get_job(address)
    job.loop, job.openmp, job.threads, job.parts = loop, openmp, threads, parts
    job.outer, job.channels, job.inner, job.x, job.mask = outer, channels, inner, x, mask
    job.padded = (channels + LANES - 1) & -LANES
    job.table = malloc(8 * job.padded * (TABLE_ROWS + 2 * parts))
    job.sums = job.table + 8 * job.padded * TABLE_ROWS
    return job


@subroutine
def _advance_sample(job: Any, dtype: int) -> None:
    """Move the job's addresses past the sample that it has just run on."""
    positions = job.outer * job.inner
    size = positions * job.channels * (8 if dtype == FLOAT64 else 4 if dtype == FLOAT32 else 2)
    job.x += size
    job.grad += size
    job.grad_residual += size
    if job.out:
        job.out += size
    if job.residual:
        job.residual += size
    if job.mask:
        job.mask += positions


@inlined
def _get_sample_address(vectors: int, sample: int, channels: int) -> int:
    """The address of one sample's message or statistics."""
    return vectors + 8 * sample * (HEADER_SIZE + 2 * channels)


@inlined
def _count_unmasked(mask: int, positions: int) -> tuple[int, int]:
    """How many positions are unmasked, and the index of the first."""
    if not mask:
        return positions, 0
    flags = as_array(mask, BOOL)
    count = first = 0
    for position in range(positions):
        count += flags[position] != 0
    while count and not flags[first]:
        first += 1
    return count, first


@inlined
def _is_float32_accurate(sums: Any, squares: Any, m2: Any, count: int) -> bool:
    """Whether float32 sums were free of cancellation, overflow and underflow."""
    underflow = any_lane(where(absolute(sums) > 0, squares, 1) < count * 1e-30)
    return all_lanes(squares <= m2 * 1e2) and all_lanes(squares < math.inf) and not underflow


@inlined
def _select_centers(job: Any, dtype: int, position: int) -> None:
    """Take each channel's value at one position."""
    centers, inner = doubles(job.table), job.inner
    start = position // inner * job.channels * inner + position % inner
    for channel in range(job.channels):
        centers[channel] = read_element(job.x, dtype, start + channel * inner)


@subroutine
def _run_sums(address: int) -> None:
    job = jobs.get_job(address)
    sums = doubles(job.sums)
    for index in range(2 * job.parts * job.padded):
        sums[index] = 0
    jobs.run_job(address)


@inlined
def _sum_parts(job: Any, channel: int, count: int) -> tuple[Any, Any]:
    sums = doubles(job.sums)
    first = second = as_doubles(0.0)
    for part in range(job.parts):
        first += load(sums, 2 * part * job.padded + channel, count)
        second += load(sums, (2 * part + 1) * job.padded + channel, count)
    return first, second
