"""Per-channel vectors inside kernels: those of `syncnorm.messages`, parameters and coefficients.

A vector has `column_count` values in each half. In a message of group norm, `group_size`
consecutive channels share a column. Partial results have the layout of a message too, so one
function merges splits, groups and ranks. All sums have a fixed order.
"""

import triton
import triton.language as tl

from syncnorm import messages
from syncnorm.backends.triton.tiling import expand_to_tile, upcast
from syncnorm.backends.triton.workspace import load_published

TAG = tl.constexpr(messages.TAG)
RANKS_WITHOUT_GRAD = tl.constexpr(messages.RANKS_WITHOUT_GRAD)
COUNT = tl.constexpr(messages.COUNT)
HEADER_SIZE = tl.constexpr(messages.HEADER_SIZE)
# The state of batch renormalization has these rows of one value per channel after its statistics.
OLD_MEAN, OLD_VAR, OLD_COUNTER, SCALE_CORRECTION, SHIFT_CORRECTION = map(tl.constexpr, range(5))
RENORM_ROW_COUNT = 5
GROUP_TILE_SIZE = tl.constexpr(32)  # the rows and the groups that are merged at once


@triton.jit
def is_given(pointer: tl.tensor) -> tl.tensor:
    """An optional vector is a null pointer when absent, which needs no compiled variant."""
    return pointer.to(tl.int64) != 0


@triton.jit
def get_vector(vectors: tl.tensor, index: tl.tensor, column_count: tl.tensor) -> tl.tensor:
    return vectors + index.to(tl.int64) * (HEADER_SIZE + 2 * column_count)


@triton.jit
def get_renorm_row(state: tl.tensor, ROW: tl.constexpr, channel_count: tl.tensor) -> tl.tensor:
    return state + HEADER_SIZE + (2 + ROW) * channel_count


@triton.jit
def load_halves(
    vector: tl.tensor, column: tl.tensor, column_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    pointers, is_valid = vector + HEADER_SIZE + column, column < column_count
    return tl.load(pointers, is_valid, 0.0), tl.load(pointers + column_count, is_valid, 0.0)


@triton.jit
def store_halves(
    vector: tl.tensor,
    column: tl.tensor,
    column_count: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
) -> None:
    pointers, is_valid = vector + HEADER_SIZE + column, column < column_count
    tl.store(pointers, first, is_valid)
    tl.store(pointers + column_count, second, is_valid)


@triton.jit
def store_header(
    vector: tl.tensor, tag: tl.tensor, without_grad: tl.tensor, count: tl.tensor
) -> None:
    tl.store(vector + TAG, tag)
    tl.store(vector + RANKS_WITHOUT_GRAD, without_grad)
    tl.store(vector + COUNT, count)


@triton.jit
def load_rows(rows: tl.tuple, index: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load the contributions number `index` (n, 1) to each `column` (m,).

    `rows` is (first row, row count, distance of the rows in vectors, column count, group size).
    Each column has one contribution from each row and each channel of its group.

    Returns:
        Their rows, which of those exist, their channels, and the values of both halves.
    """
    first_row, row_count, row_step, column_count, group_size = rows
    channel_count = column_count * group_size
    row = get_vector(first_row, index // group_size * row_step, channel_count)
    channel = column[None, :] * group_size + index % group_size
    has_row = index < row_count * group_size
    pointers, is_valid = row + HEADER_SIZE + channel, has_row & (column < column_count)[None, :]
    first = load_published(pointers, is_valid)
    return row, has_row, channel, first, load_published(pointers + channel_count, is_valid)


@triton.jit
def merge_moments(
    rows: tl.tuple, column: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the count, mean and m2 of forward `rows` (see `load_rows`), `ROWS` of them at a time.

    m2 is NaN if the tags differ. Each slot of the tile sums around the first mean that it meets,
    and the slots are merged around their rough mean, so no large squares are subtracted.
    """
    first_row, row_count, _, _, group_size = rows
    tag = tl.load(first_row + TAG, cache_modifier=".cg")
    counts = tl.zeros((ROWS, 1), tl.float64)
    centers = tl.zeros((ROWS, column.shape[0]), tl.float64)
    sums, squares = tl.zeros_like(centers), tl.zeros_like(centers)
    for start in range(0, row_count * group_size, ROWS):
        index = start + tl.arange(0, ROWS)[:, None]
        row, has_row, _channel, means, m2s = load_rows(rows, index, column)
        row_counts = load_published(row + COUNT, has_row)
        m2s = tl.where(has_row & (load_published(row + TAG, has_row) != tag), float("nan"), m2s)
        centers = tl.where(counts == 0, means, centers)
        weighted_shifts = row_counts * (means - centers)
        counts += row_counts
        sums += weighted_shifts
        squares += tl.fma(weighted_shifts, means - centers, m2s)
    count = tl.sum(counts)
    inverse_count = 1 / tl.maximum(count, 1.0)
    rough_mean = tl.sum(counts * centers + sums, 0) * inverse_count
    shifts = centers - rough_mean[None, :]
    total = tl.sum(counts * shifts + sums, 0)
    m2 = tl.sum(squares + shifts * (counts * shifts + 2 * sums), 0) - total * total * inverse_count
    return count, rough_mean + total * inverse_count, tl.where(m2 < 0, 0.0, m2)


@triton.jit
def load_parameter(
    parameter: tl.tensor, channel: tl.tensor, channel_count: tl.tensor, DEFAULT: tl.constexpr
) -> tl.tensor:
    is_valid = (channel < channel_count) & is_given(parameter)
    return upcast(tl.load(parameter + channel, is_valid, other=DEFAULT))


@triton.jit
def compute_coefficients(
    mean: tl.tensor, invstd: tl.tensor, weight: tl.tensor, bias: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `center, scale, shift` with `norm(x) * weight + bias == (x - center) * scale + shift`.

    They broadcast against a tile. The digits of `mean` that `center` cannot hold are in `shift`.
    """
    center = mean.to(DTYPE)
    scale = invstd.to(DTYPE) * weight.to(DTYPE)
    shift = tl.fma((center.to(tl.float64) - mean).to(DTYPE), scale, bias.to(DTYPE))
    return expand_to_tile(center), expand_to_tile(scale), expand_to_tile(shift)


@triton.constexpr_function
def get_compute_dtype(pointer_type: tl.pointer_type) -> tl.dtype:
    return tl.float64 if pointer_type.element_ty == tl.float64 else tl.float32
