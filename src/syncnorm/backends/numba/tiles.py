"""Tiles and per-channel coefficients, which all loops of `loops.py` share.

A loop sees a tensor as (rows, channels, inner) and moves along it in vectors. A *run* is what lies
side by side in memory and is cut into vectors: the positions of one channel, or the channels of
one position when channels are last. A *tile* is a block of rows of one channel, or of one vector
of channels when channels are last. Its per-channel values stay in registers until it ends.

Those values come from the job's *table*, which has the precision that the loop works in. It has one
row for each of these coefficients:

    z = (x - CENTER) * SCALE + SHIFT
    deviation = x * UNIT + ORIGIN, which is x less its mean, in units that make it about one
    grad_x = grad_z * SCALE + deviation * SLOPE + OFFSET
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from syncnorm.backends.numba.activations import ANY, COSTLY
from syncnorm.backends.numba.memory import (
    BOOL,
    FLOAT32,
    FLOAT64,
    as_array,
    broadcast,
    canonicalize_nan,
    load,
    read_vector,
    store,
)
from syncnorm.backends.numba.vectors import (
    LANES,
    absolute,
    as_doubles,
    clamp,
    floor_to_power_of_two,
    where,
)
from syncnorm.messages import HEADER_SIZE
from syncnorm.numba_support.compiling import inlined, subroutine
from syncnorm.numba_support.machine import doubles

Loop = Callable[[int, int], None]  # of the job's address and the part to run

CENTER, SCALE, SHIFT, UNIT, ORIGIN, SLOPE, OFFSET, TABLE_ROWS = range(8)

_PREFETCH_DISTANCE = 256  # how many elements ahead to prefetch
# A tile should be long enough to pay for its set-up, yet have few rows: each is a stream of
# memory that the prefetcher has to follow.
_TILE_ELEMENTS = 1024
_MIN_ROWS_CHANNELS_LAST = 8
_PREFETCH_DISTANCE_CHANNELS_LAST = 4096
_CACHE_CAPACITY = 2**19  # elements


class Variant(NamedTuple):
    """What is constant in a compiled loop. The compiler removes the tests of these fields.

    A specialized loop has no branch on its options, and moves whole vectors only, so its runs must
    hold at least one. A general loop takes any run, and reads from the job which of the options
    that are on here apply.
    """

    dtype: int
    channels_last: bool
    general: bool = True
    activation: int = ANY
    adds: bool = True
    masked: bool = True
    in_place: bool = False  # the input's gradient overwrites the gradient that it is made from

    @property
    def compute_dtype(self) -> int:
        return FLOAT64 if self.dtype == FLOAT64 else FLOAT32

    @property
    def can_store_gradient(self) -> bool:
        """Whether backward's first pass can store the gradient before the activation.

        The second pass then need not compute it again. A 16-bit dtype would round it.
        """
        exact = self.dtype == self.compute_dtype
        return self.activation in COSTLY and exact and not self.adds


@inlined
def get_tile_rows(job: Any, channels_last: bool) -> int:
    if channels_last:
        return max(_MIN_ROWS_CHANNELS_LAST, _TILE_ELEMENTS // job.padded)
    return max(1, _TILE_ELEMENTS // job.inner)


@inlined
def get_writing_tile_rows(job: Any, channels_last: bool, dtype: int) -> int:
    """A loop that writes a large result is limited by memory, and is faster with fewer rows."""
    if channels_last and dtype <= FLOAT32 and job.outer * job.channels >= _CACHE_CAPACITY:
        return max(_MIN_ROWS_CHANNELS_LAST // 2, _TILE_ELEMENTS // 4 // job.padded)
    return get_tile_rows(job, channels_last)


@inlined
def get_first_prefetch(first_tile_row: int, tile_rows: int, channels: int) -> int:
    """A channels-last tile jumps between rows, so it prefetches a later block in memory order."""
    return first_tile_row * channels + max(tile_rows * channels, _PREFETCH_DISTANCE_CHANNELS_LAST)


@inlined
def get_next_prefetch(previous: int, index: int, channels_last: bool) -> int:
    return previous + LANES if channels_last else index + _PREFETCH_DISTANCE


@inlined
def get_vector_start(index: int, run: int, whole: bool) -> int:
    """Where a vector starts. To stay `whole`, the last of a run overlaps the one before."""
    return min(index, run - LANES) if whole else index


@inlined
def count_active_lanes(
    channels_left: int, inner_left: int, channels_last: bool, general: bool
) -> int:
    if not general:
        return LANES
    return channels_left if channels_last else inner_left


@inlined
def load_coefficient(table: Any, index: int, channels_last: bool) -> Any:
    return load(table, index, LANES) if channels_last else broadcast(table, index)


@inlined
def load_affine(table: Any, padded: int, channel: int, channels_last: bool) -> tuple[Any, Any, Any]:
    return (
        load_coefficient(table, CENTER * padded + channel, channels_last),
        load_coefficient(table, SCALE * padded + channel, channels_last),
        load_coefficient(table, SHIFT * padded + channel, channels_last),
    )


@inlined
def load_deviation(table: Any, padded: int, channel: int, channels_last: bool) -> tuple[Any, Any]:
    return (
        load_coefficient(table, UNIT * padded + channel, channels_last),
        load_coefficient(table, ORIGIN * padded + channel, channels_last),
    )


@inlined
def load_mask(mask: int, position: int, count: int, channels_last: bool) -> Any:
    flags = as_array(mask, BOOL)
    return broadcast(flags, position) if channels_last else load(flags, position, count)


@subroutine
def fill_affine(job: Any, dtype: int, weight: int, bias: int, statistics: int) -> None:
    """Fill in CENTER, SCALE and SHIFT."""
    stats, channels = doubles(statistics), job.channels
    for channel in range(0, channels, LANES):
        left = channels - channel
        mean = load(stats, HEADER_SIZE + channel, left)
        # What rounding takes off the mean goes into the shift.
        mean_error = mean - store_coefficient(job, dtype, CENTER * job.padded + channel, mean)
        invstd = load(stats, HEADER_SIZE + channels + channel, left)
        scale = invstd * read_vector(weight, channel, left, 1.0)
        store_coefficient(job, dtype, SCALE * job.padded + channel, scale)
        shift = read_vector(bias, channel, left, 0.0) - mean_error * scale
        store_coefficient(job, dtype, SHIFT * job.padded + channel, shift)


@subroutine
def store_deviation(job: Any, dtype: int, stats: Any, channel: int) -> tuple[Any, Any]:
    """Fill in UNIT and ORIGIN. Returns the unit, and what rounding took off the mean.

    Measured in this unit, a deviation times a gradient overflows or underflows only if the
    gradient does. It is a power of two, so that scaling by it rounds nothing.
    """
    left = job.channels - channel
    mean = load(stats, HEADER_SIZE + channel, left)
    invstd = load(stats, HEADER_SIZE + job.channels + channel, left)
    unit = where(invstd > 0, invstd, 1)
    # The two bounds keep ORIGIN and UNIT themselves within float32.
    unit = where(absolute(mean) * unit > 2.0**100, 2.0**100 / absolute(mean), unit)
    unit = floor_to_power_of_two(clamp(unit, 2.0**-126, 2.0**126))
    store_coefficient(job, dtype, UNIT * job.padded + channel, unit)
    return unit, mean + store_coefficient(
        job, dtype, ORIGIN * job.padded + channel, 0 - mean * unit
    ) / unit


@subroutine
def store_coefficient(job: Any, dtype: int, index: int, values: Any) -> Any:
    """Store one vector of a row. Returns what was stored, which may be rounded."""
    if dtype == FLOAT64:
        store(doubles(job.table), index, LANES, values)
        return values
    singles = as_array(job.table, FLOAT32)
    store(singles, index, LANES, canonicalize_nan(values))
    return as_doubles(load(singles, index, LANES))
