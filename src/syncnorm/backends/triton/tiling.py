"""How a tensor is divided into tiles, and how a kernel addresses one.

The input is a contiguous (outer, channels, inner) array; see `Operands.block`. The grid's axes are
blocks of channels, splits, and the samples that have statistics of their own. Split `j` of a block
processes tiles `j`, `j + split_count`, and so on.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl


@dataclass(frozen=True)
class Tile:
    """A tile's extent along outer, channels and inner. Each distinct tile is a compiled variant."""

    rows: int
    channels: int
    columns: int
    vector_size: int  # divides the innermost dimension, so one load takes this many values
    warp_count: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.channels, self.columns

    @property
    def merge_rows(self) -> int:
        """How many partial results of one block are loaded at once."""
        return min(64, max(1, 128 * self.warp_count // self.channels))


class Sizes(NamedTuple):
    """The sizes that a kernel gets at run time."""

    outer: int
    channel_count: int
    inner: int
    group_size: int
    tile_count: int  # of one block
    tiles_per_row: int
    multiplier: int  # `tile * multiplier >> shift` equals `tile // tiles_per_row`
    shift: int


SIZE_TYPES = Sizes._make(["i64", "i32", "i64", "i32", "i32", "i32", "u32", "i32"])
WARP_COUNT = 8


def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@lru_cache(maxsize=4096)
def choose_tile(channel_count: int, inner: int, itemsize: int, has_mask: bool = False) -> Tile:
    """The tile does not depend on the batch size, so that a new batch size compiles nothing."""
    vector_size = math.gcd(channel_count if inner == 1 else inner, 16 // itemsize)
    # Each load needs registers for its address, and narrow ones under a mask need the most.
    size = min(8192 // itemsize, (1024 if has_mask else 2048) * vector_size)
    if inner == 1:
        channels = 4 if channel_count <= 4 else 32
        return Tile(size // channels, channels, 1, vector_size, WARP_COUNT)
    # The widest tile of which at least 3/4 is inside the tensor.
    widths = (size, size // 4, 256, 64)
    columns = next((n for n in widths if 4 * inner >= 3 * n * divide_up(inner, n)), 16)
    channels = min(size // columns, 1 if channel_count < 16 else 32)
    if channel_count * inner * size >= 2**31 * columns * channels:  # offsets in a tile have 32 bits
        columns, channels = size, 1
    return Tile(size // (columns * channels), channels, columns, vector_size, WARP_COUNT)


def compute_sizes(block: tuple[int, int, int], group_size: int, tile: Tile) -> Sizes:
    outer, _, inner = block
    tiles_per_row = divide_up(inner, tile.columns)
    tile_count = divide_up(outer, tile.rows) * tiles_per_row
    # Granlund and Montgomery's division by multiplication, exact for dividends below 2**31.
    shift = 31 + (tiles_per_row - 1).bit_length()
    multiplier = divide_up(1 << shift, tiles_per_row)
    return Sizes(*block, group_size, tile_count, tiles_per_row, multiplier, shift)


@triton.jit
def get_channels(TILE: tl.constexpr) -> tl.tensor:
    """The channel indices of this program's block."""
    return tl.program_id(0) * TILE.channels + tl.arange(0, TILE.channels)


@triton.jit
def locate_tile(
    tile: tl.tensor, mask: tl.tensor, sizes: Sizes, TILE: tl.constexpr, HAS_MASK: tl.constexpr
) -> tuple[tuple[tl.tensor, tl.tensor, tl.tensor], tl.tensor, tl.tensor]:
    """Return the tile's location, which values are not padding, and counts that sum to theirs.

    A location is a 64-bit scalar base, 32-bit offsets, and which of them are inside the tensor.
    Padding is loaded and then dropped, because a load under the mask could not be vectorized.
    """
    row = tl.arange(0, TILE.rows)[:, None, None]
    channel = tl.arange(0, TILE.channels)[None, :, None]
    column = tl.arange(0, TILE.columns)[None, None, :]
    if TILE.columns == 1:
        inner, first_column, column_count = 1, 0, 1
        first_row = tile.to(tl.int64) * TILE.rows
    else:
        inner = sizes.inner
        tile_row = (tile.to(tl.int64) * sizes.multiplier >> sizes.shift).to(tl.int32)
        first_row = tile_row.to(tl.int64) * TILE.rows
        first_column = (tile - tile_row * sizes.tiles_per_row).to(tl.int64) * TILE.columns
        column_count = tl.minimum(inner - first_column, TILE.columns).to(tl.int32)
    row_count = tl.minimum(sizes.outer - first_row, TILE.rows).to(tl.int32)
    first_row += tl.program_id(2) * sizes.outer
    first_channel = tl.program_id(0) * TILE.channels

    base = (first_row * sizes.channel_count + first_channel) * inner + first_column
    offsets = (row * sizes.channel_count + channel) * tl.cast(inner, tl.int32) + column
    is_real = (row < row_count) & (column < column_count)
    is_inside = is_real & (first_channel + channel < sizes.channel_count)
    if HAS_MASK:
        mask_offsets = row * tl.cast(inner, tl.int32) + column
        is_real = tl.load(mask + first_row * inner + first_column + mask_offsets, is_real, 0) != 0
        counts = is_real.to(tl.int32)
    else:
        counts = tl.full((1, 1, 1), row_count * column_count, tl.int32)
    return (base, offsets, is_inside), is_real, counts


@triton.jit
def load_tile(tensor: tl.tensor, location: tl.tuple) -> tl.tensor:
    """Return the values in the compute dtype, with zeros outside the tensor."""
    base, offsets, is_inside = location
    return upcast(tl.load(tensor + base + offsets, is_inside, other=0.0))


@triton.jit
def store_tile(tensor: tl.tensor, location: tl.tuple, values: tl.tensor) -> None:
    base, offsets, is_inside = location
    tl.store(tensor + base + offsets, values.to(tensor.dtype.element_ty), is_inside)


@triton.jit
def upcast(values: tl.tensor) -> tl.tensor:
    """Convert to the compute dtype: float64 stays, and every other dtype becomes float32."""
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def sum_by_channel(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 2), 0)


@triton.jit
def expand_to_tile(vector: tl.tensor) -> tl.tensor:
    """Let a per-channel vector broadcast against a tile.

    The gather changes no value. It makes the compiler compute each channel in one thread and pass
    it through shared memory, instead of repeating the float64 work for all of a thread's channels.
    """
    if vector.shape[0] > 1:
        vector = tl.gather(vector, tl.arange(0, vector.shape[0]), 0)
    return vector[None, :, None]
