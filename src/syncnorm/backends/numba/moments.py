"""Merge the ranks' moments and update the running statistics, as the reference backend does."""

import math

import numpy as np

from syncnorm.backends.numba.memory import FLOAT64, load, read_vector, store, write_vector
from syncnorm.backends.numba.vectors import LANES, absolute, all_lanes, as_doubles, sqrt, where
from syncnorm.messages import (
    COUNT,
    DESYNCHRONIZED,
    FLAGS,
    HEADER_SIZE,
    NON_FINITE,
    ONE_VALUE,
    PEER_WITHOUT_GRAD,
    RANKS_WITHOUT_GRAD,
    TAG,
)
from syncnorm.numba_support.compiling import inlined, subroutine
from syncnorm.numba_support.machine import calloc, doubles, free, malloc, memcpy, words

_LARGEST_DOUBLE = float(np.finfo(np.float64).max)
_LARGEST_SINGLE = float(np.finfo(np.float32).max)


def merge_moments(
    gathered: int, message_count: int, samples: int, channels: int, eps: float, statistics: int,
    running_mean: int, running_var: int, counter: int, momentum: float,
) -> int:  # fmt: skip
    """Returns the flags. A momentum of NaN stands for None."""
    width, out = HEADER_SIZE + 2 * channels, doubles(statistics)
    _merge_all(gathered, message_count, samples, channels, statistics)
    flags, largest_count = 0, 0.0
    for sample in range(samples):
        largest_count = max(largest_count, out[sample * width + COUNT])
        if out[sample * width + RANKS_WITHOUT_GRAD] > 0:
            flags = PEER_WITHOUT_GRAD
    tags_match = is_synchronized(gathered, message_count, samples, width)
    if not tags_match:
        flags |= DESYNCHRONIZED
    elif largest_count == 1:
        flags |= ONE_VALUE
    if tags_match and running_mean:
        new = _compute_running_values(statistics, samples, channels)
        if not _fits_buffers(new, channels, running_mean, running_var):
            flags |= NON_FINITE
        elif largest_count > 1:
            _update_running(new, channels, running_mean, running_var, counter, momentum)
        free(new)
    for sample in range(samples):
        out = doubles(statistics + 8 * sample * width)
        count = out[COUNT]
        for channel in range(0, channels, LANES):
            index, left = HEADER_SIZE + channels + channel, channels - channel
            m2 = load(out, index, left)
            invstd = 1 / sqrt(m2 / count + eps) if count > 0 else as_doubles(0.0)
            invstd = (
                where(m2 <= _LARGEST_DOUBLE, invstd, math.nan)
                if tags_match
                else as_doubles(math.nan)
            )
            store(out, index, left, invstd)
        out[FLAGS], out[RANKS_WITHOUT_GRAD] = flags, 0
    return flags


def convert_running_statistics(
    mean: int, var: int, channels: int, eps: float, statistics: int
) -> None:
    out = doubles(statistics)
    out[FLAGS], out[RANKS_WITHOUT_GRAD], out[COUNT] = 0, 0, 0
    for channel in range(0, channels, LANES):
        left = channels - channel
        store(out, HEADER_SIZE + channel, left, read_vector(mean, channel, left, 0.0))
        invstd = 1 / sqrt(read_vector(var, channel, left, 1.0) + eps)
        store(out, HEADER_SIZE + channels + channel, left, invstd)


@subroutine
def is_synchronized(gathered: int, message_count: int, samples: int, width: int) -> bool:
    """Whether all rows carry the tags of the first."""
    messages = doubles(gathered)
    tags_match = True
    for row in range(message_count):
        for sample in range(samples):
            tag = sample * width + TAG
            tags_match &= messages[row * samples * width + tag] == messages[tag]
    return tags_match


@inlined
def _merge_all(gathered: int, message_count: int, samples: int, channels: int, merged: int) -> None:
    """Merge neighboring rows in pairs, until one is left."""
    message_size = 8 * (HEADER_SIZE + 2 * channels)
    size = samples * message_size
    scratch = malloc(size * ((message_count + 1) // 2))
    while message_count > 1:
        for pair in range(message_count // 2):
            for offset in range(0, size, message_size):
                first = gathered + 2 * pair * size + offset
                _merge(first, first + size, channels, scratch + pair * size + offset)
        if message_count % 2:
            memcpy(scratch + message_count // 2 * size, gathered + (message_count - 1) * size, size)
        gathered, message_count = scratch, (message_count + 1) // 2
    memcpy(merged, gathered, size)
    free(scratch)


@inlined
def _merge(first: int, second: int, channels: int, merged: int) -> None:
    a, b, out = doubles(first), doubles(second), doubles(merged)
    count = a[COUNT] + b[COUNT]
    share = b[COUNT] / count if count > 0 else 0.0
    weight = a[COUNT] * share
    out[RANKS_WITHOUT_GRAD], out[COUNT] = a[RANKS_WITHOUT_GRAD] + b[RANKS_WITHOUT_GRAD], count
    for channel in range(0, channels, LANES):
        mean, m2, left = HEADER_SIZE + channel, HEADER_SIZE + channels + channel, channels - channel
        delta = load(b, mean, left) - load(a, mean, left)
        store(out, mean, left, load(a, mean, left) + delta * share)
        store(out, m2, left, load(a, m2, left) + load(b, m2, left) + delta * (delta * weight))


@inlined
def _get_max_value(typed_address: int) -> float:
    return _LARGEST_DOUBLE if typed_address & 3 == FLOAT64 else _LARGEST_SINGLE


@inlined
def _compute_running_values(merged: int, samples: int, channels: int) -> int:
    """The means, then the unbiased variances, in memory that the caller frees.

    Those of several samples are averaged, over the samples that have two values or more.
    """
    width, address = HEADER_SIZE + 2 * channels, calloc(2 * channels, 8)
    new, counted = doubles(address), 0
    for sample in range(samples):
        counted += doubles(merged)[sample * width + COUNT] > 1
    for sample in range(samples):
        moments = doubles(merged + 8 * sample * width)
        share = 1.0 if samples == 1 else (moments[COUNT] > 1) / max(counted, 1)
        for channel in range(0, channels, LANES):
            var, left = channels + channel, channels - channel
            mean = load(moments, HEADER_SIZE + channel, left)
            unbiased = load(moments, HEADER_SIZE + var, left) / max(moments[COUNT] - 1, 1.0)
            store(new, channel, left, load(new, channel, left) + mean * share)
            store(new, var, left, load(new, var, left) + unbiased * share)
    return address


@inlined
def _fits_buffers(new: int, channels: int, running_mean: int, running_var: int) -> bool:
    fits = True
    for channel in range(0, channels, LANES):
        left = channels - channel
        fits &= all_lanes(
            absolute(load(doubles(new), channel, left)) <= _get_max_value(running_mean)
        )
        fits &= all_lanes(
            load(doubles(new), channels + channel, left) <= _get_max_value(running_var)
        )
    return fits


@inlined
def _update_running(
    new: int, channels: int, running_mean: int, running_var: int, counter: int, momentum: float
) -> None:
    if counter:
        words(counter)[0] += 1
    if momentum != momentum:
        momentum = 1 / words(counter)[0] if counter else 0.0
    for channel in range(0, channels, LANES):
        left = channels - channel
        mean, var = load(doubles(new), channel, left), load(doubles(new), channels + channel, left)
        old_mean = read_vector(running_mean, channel, left, 0.0)
        old_var = read_vector(running_var, channel, left, 0.0)
        write_vector(running_mean, channel, left, (1 - momentum) * old_mean + momentum * mean)
        write_vector(running_var, channel, left, (1 - momentum) * old_var + momentum * var)
