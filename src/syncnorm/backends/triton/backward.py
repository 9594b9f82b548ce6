"""The two kernels of the backward pass. `dz` is the gradient at the activation's input.

Both recompute that input from x, with the same operations as `normalize`. With SAVES_OUTPUT the
residual operand is the forward's output instead, and only `reduce_gradients` reads it.
"""

import triton
import triton.language as tl

from syncnorm import messages
from syncnorm.backends.triton.activations import IDENTITY, RELU, activate
from syncnorm.backends.triton.tiling import (
    Sizes,
    expand_to_tile,
    get_channels,
    load_tile,
    locate_tile,
    store_tile,
    sum_by_channel,
)
from syncnorm.backends.triton.vectors import (
    COUNT,
    GROUP_TILE_SIZE,
    SCALE_CORRECTION,
    SHIFT_CORRECTION,
    TAG,
    compute_coefficients,
    get_compute_dtype,
    get_renorm_row,
    get_vector,
    is_given,
    load_halves,
    load_parameter,
    load_rows,
    store_halves,
    store_header,
)
from syncnorm.backends.triton.workspace import is_last_program

DESYNCHRONIZED_INDEX = tl.constexpr(messages.DESYNCHRONIZED.bit_length() - 1)  # in `error_counts`


@triton.jit
def reduce_gradients(
    operands: tl.tuple,
    grad: tl.tensor,
    state: tl.tensor,
    message: tl.tensor,
    grad_parameters: tl.tuple,
    grad_residual: tl.tensor,
    tag: tl.tensor,
    workspace: tl.tuple,
    sizes: Sizes,
    slope: tl.tensor,
    TILE: tl.constexpr,
    HAS_MASK: tl.constexpr,
    HAS_GROUPS: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    SAVES_OUTPUT: tl.constexpr,
    PER_SAMPLE: tl.constexpr,
) -> None:
    """Write the backward message, the parameters' gradients, and with SAVES_OUTPUT `dz`."""
    x, weight, _, residual, mask = operands
    DTYPE: tl.constexpr = get_compute_dtype(x.dtype)
    channel, channel_count = get_channels(TILE), sizes.channel_count
    split, split_count, sample = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    statistics = get_vector(state, sample, channel_count)
    mean, invstd = load_halves(statistics, channel, channel_count)
    gamma, beta = _load_affine(operands, state, channel, channel_count, RENORMALIZES)
    center, scale, shift = compute_coefficients(mean, invstd, gamma, beta, DTYPE)
    unit = expand_to_tile(_compute_unit(invstd, DTYPE)[0])
    sums = tl.full(TILE.shape, 0, DTYPE)
    products = tl.zeros_like(sums)
    for tile in range(split, sizes.tile_count, split_count):
        location, is_real, _counts = locate_tile(tile, mask, sizes, TILE, HAS_MASK)
        deviations, dz = load_tile(x, location) - center, load_tile(grad, location)
        if SAVES_OUTPUT:
            dz = activate(load_tile(residual, location), dz, slope, RELU)[1]
            store_tile(grad_residual, location, dz)
        else:
            z = tl.fma(deviations, scale, shift)
            if HAS_RESIDUAL:
                z += load_tile(residual, location)
            dz = activate(z, dz, slope.to(DTYPE), ACTIVATION)[1]
        if HAS_MASK or (ACTIVATION != IDENTITY and ACTIVATION != RELU):
            dz, deviations = tl.where(is_real, dz, 0.0), tl.where(is_real, deviations, 0.0)
        sums += dz
        products = tl.fma(dz, deviations * unit, products)

    # Loading the per-channel values again keeps their registers free during the loop.
    total, product = sum_by_channel(sums).to(tl.float64), sum_by_channel(products).to(tl.float64)
    tl.debug_barrier()
    mean, invstd = load_halves(statistics, channel, channel_count)
    gamma, beta = _load_affine(operands, state, channel, channel_count, RENORMALIZES)
    remainder = mean - mean.to(DTYPE).to(tl.float64)
    product = (product * _compute_unit(invstd, tl.float64)[1] - remainder * total) * invstd

    semaphores, scratch = workspace
    block, block_count = tl.program_id(0), tl.num_programs(0)
    partials = get_vector(scratch, sample * split_count, channel_count)
    if PER_SAMPLE or split_count > 1:
        partial = get_vector(partials, split, channel_count)
        store_halves(partial, channel, channel_count, total, product)
    if PER_SAMPLE:  # the parameters' gradients are sums over all samples
        row_count = tl.num_programs(2) * split_count
        if is_last_program(semaphores + block, row_count):
            all_rows = scratch, row_count, 1, channel_count, 1
            all_sums = _sum_rows(all_rows, channel, None, TILE.merge_rows)
            _store_parameter_gradients(grad_parameters, channel, channel_count, all_sums)
        semaphores += block_count
    if HAS_GROUPS:
        if is_last_program(semaphores + sample, block_count * split_count):
            group_count = channel_count // sizes.group_size
            message = get_vector(message, sample, group_count)
            store_header(message, tag, 0, 0)
            rows = partials, split_count, 1, group_count, sizes.group_size
            for start in range(0, group_count, GROUP_TILE_SIZE):
                group = start + tl.arange(0, GROUP_TILE_SIZE)
                group_invstd = load_halves(statistics, group * sizes.group_size, channel_count)[1]
                group_sums = _sum_rows(rows, group, weight, GROUP_TILE_SIZE)
                _store_message(message, group, group_count, group_invstd, group_sums)
    elif is_last_program(semaphores + sample * block_count + block, split_count):
        if split_count > 1:
            rows = partials, split_count, 1, channel_count, 1
            total, product = _sum_rows(rows, channel, None, TILE.merge_rows)
        message = get_vector(message, sample, channel_count)
        _store_message(message, channel, channel_count, invstd, (gamma * total, gamma * product))
        if block == 0:
            store_header(message, tag, 0, 0)
        if RENORMALIZES:
            r, d = _load_corrections(state, channel, channel_count)
            product = r * product + d * total
        if not PER_SAMPLE:
            _store_parameter_gradients(grad_parameters, channel, channel_count, (total, product))


@triton.jit
def compute_input_gradient(
    operands: tl.tuple,
    grad: tl.tensor,
    state: tl.tensor,
    source: tl.tensor,
    message: tl.tensor,
    grad_x: tl.tensor,
    grad_residual: tl.tensor,
    expected_tag: tl.tensor,
    error_counts: tl.tensor,
    workspace: tl.tuple,  # unused, but all kernels are launched alike
    sizes: Sizes,
    slope: tl.tensor,
    TILE: tl.constexpr,
    HAS_MASK: tl.constexpr,
    HAS_GROUPS: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    HAS_MESSAGE: tl.constexpr,
    HAS_SOURCE: tl.constexpr,
) -> None:
    """Write the gradients of x and of the residual.

    `message` holds the gradients of the mean and variance in `source`, or without one in `state`.
    A negative `expected_tag` accepts any tag but NaN.
    """
    x, _, _, residual, mask = operands
    DTYPE: tl.constexpr = get_compute_dtype(x.dtype)
    channel, channel_count, sample = get_channels(TILE), sizes.channel_count, tl.program_id(2)
    statistics = get_vector(state, sample, channel_count)
    mean, invstd = load_halves(statistics, channel, channel_count)
    gamma, beta = _load_affine(operands, state, channel, channel_count, RENORMALIZES)
    center, scale, shift = compute_coefficients(mean, invstd, gamma, beta, DTYPE)
    if HAS_MESSAGE:
        if HAS_SOURCE:
            statistics = get_vector(source, sample, channel_count)
            mean, invstd = load_halves(statistics, channel, channel_count)
        group_size = sizes.group_size if HAS_GROUPS else 1
        message = get_vector(message, sample, channel_count // group_size)
        grad_mean, grad_var = load_halves(
            message, channel // group_size, channel_count // group_size
        )
        tag = tl.load(message + TAG)
        is_synchronized = tag == tl.where(expected_tag < 0, tag, expected_tag.to(tl.float64))
        share = 1 / tl.maximum(tl.load(statistics + COUNT), 1.0)
        share = tl.where(is_synchronized, share, float("nan"))
        is_first = tl.program_id(0) + tl.program_id(1) + sample == 0
        if is_first & ~is_synchronized & is_given(error_counts):
            tl.atomic_add(error_counts + DESYNCHRONIZED_INDEX, 1, sem="relaxed")
        remainder = mean - mean.to(DTYPE).to(tl.float64)
        source_center = expand_to_tile(mean.to(DTYPE)) if HAS_SOURCE else center
        unit = expand_to_tile(_compute_unit(invstd, DTYPE)[0])
        through_mean = expand_to_tile(((grad_mean - 2 * grad_var * remainder) * share).to(DTYPE))
        through_var = 2 * grad_var * share * _compute_unit(invstd, tl.float64)[1]
        through_var = expand_to_tile(through_var.to(DTYPE))
    # In reverse order: the tiles that the reduction read last are still in the L2 cache.
    for step in range(tl.program_id(1), sizes.tile_count, tl.num_programs(1)):
        tile = sizes.tile_count - 1 - step
        location, is_real, _counts = locate_tile(tile, mask, sizes, TILE, HAS_MASK)
        values, dz = load_tile(x, location), load_tile(grad, location)
        z = tl.fma(values - center, scale, shift)
        if HAS_RESIDUAL:
            z += load_tile(residual, location)
        dz = activate(z, dz, slope.to(DTYPE), ACTIVATION)[1]
        if HAS_RESIDUAL:
            store_tile(grad_residual, location, tl.where(is_real, dz, 0.0) if HAS_MASK else dz)
        if HAS_MESSAGE:
            dx = tl.fma((values - source_center) * unit, through_var, through_mean)
            dx = tl.fma(dz, scale, dx)
        else:
            dx = dz * scale
        store_tile(grad_x, location, tl.where(is_real, dx, 0.0) if HAS_MASK else dx)


@triton.jit
def _compute_unit(invstd: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a power of two near `invstd`, and its inverse.

    A deviation times this unit is about one, so its product with a gradient overflows or
    underflows only if the gradient does.
    """
    exponent = (invstd.to(tl.int64, bitcast=True) >> 52).to(tl.int32) - 1023
    exponent = tl.minimum(tl.maximum(exponent, -126), 126)
    unit = ((127 + exponent) << 23).to(tl.float32, bitcast=True)
    return unit.to(DTYPE), ((127 - exponent) << 23).to(tl.float32, bitcast=True).to(DTYPE)


@triton.jit
def _load_corrections(
    state: tl.tensor, channel: tl.tensor, channel_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    is_valid = channel < channel_count
    r = tl.load(get_renorm_row(state, SCALE_CORRECTION, channel_count) + channel, is_valid, 0.0)
    d = tl.load(get_renorm_row(state, SHIFT_CORRECTION, channel_count) + channel, is_valid, 0.0)
    return r, d


@triton.jit
def _load_affine(
    operands: tl.tuple,
    state: tl.tensor,
    channel: tl.tensor,
    channel_count: tl.tensor,
    RENORMALIZES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the weight and bias that `normalize` applied."""
    gamma = load_parameter(operands[1], channel, channel_count, 1.0)
    beta = load_parameter(operands[2], channel, channel_count, 0.0)
    if RENORMALIZES:
        r, d = _load_corrections(state, channel, channel_count)
        gamma, beta = r * gamma, d * gamma + beta
    return gamma, beta


@triton.jit
def _sum_rows(
    rows: tl.tuple, column: tl.tensor, weight: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Sum both halves of `rows` (see `load_rows`), each channel times its `weight` if given."""
    _, row_count, _, column_count, group_size = rows
    totals = tl.zeros((ROWS, column.shape[0]), tl.float64)
    products = tl.zeros_like(totals)
    for start in range(0, row_count * group_size, ROWS):
        index = start + tl.arange(0, ROWS)[:, None]
        _row, _has_row, channel, first, second = load_rows(rows, index, column)
        if weight is not None:
            gamma = load_parameter(weight, channel, column_count * group_size, 1.0)
            first, second = first * gamma, second * gamma
        totals += first
        products += second
    return tl.sum(totals, 0), tl.sum(products, 0)


@triton.jit
def _store_message(
    message: tl.tensor,
    column: tl.tensor,
    column_count: tl.tensor,
    invstd: tl.tensor,
    sums: tl.tuple,
) -> None:
    """`sums` are those of `weight * dz` and of `weight * dz * norm(x)`."""
    store_halves(
        message, column, column_count, -invstd * sums[0], -0.5 * invstd * (invstd * sums[1])
    )


@triton.jit
def _store_parameter_gradients(
    grad_parameters: tl.tuple,
    channel: tl.tensor,
    channel_count: tl.tensor,
    sums: tl.tuple,
) -> None:
    """`sums` are those of `dz`, for the bias, and of `dz * norm(x)`, for the weight."""
    for index in tl.static_range(2):
        gradient, values = grad_parameters[index], sums[1 - index]
        # Older GPUs convert to bfloat16 only from float32.
        values = values.to(get_compute_dtype(gradient.dtype)).to(gradient.dtype.element_ty)
        tl.store(gradient + channel, values, (channel < channel_count) & is_given(gradient))
