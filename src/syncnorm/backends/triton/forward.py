"""The two kernels of the forward pass. `operands` are x, weight, bias, residual and mask."""

import triton
import triton.language as tl

from syncnorm import messages as layout
from syncnorm.backends.triton.activations import activate
from syncnorm.backends.triton.tiling import (
    Sizes,
    get_channels,
    load_tile,
    locate_tile,
    store_tile,
    sum_by_channel,
)
from syncnorm.backends.triton.vectors import (
    COUNT,
    GROUP_TILE_SIZE,
    HEADER_SIZE,
    OLD_COUNTER,
    OLD_MEAN,
    OLD_VAR,
    RANKS_WITHOUT_GRAD,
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
    merge_moments,
    store_halves,
    store_header,
)
from syncnorm.backends.triton.workspace import is_last_program, load_published

# Where `normalize` takes its statistics from.
FROM_MESSAGES, FROM_RUNNING, FROM_STATE = map(tl.constexpr, range(3))

NON_FINITE = tl.constexpr(layout.NON_FINITE)
ONE_VALUE = tl.constexpr(layout.ONE_VALUE)
DESYNCHRONIZED = tl.constexpr(layout.DESYNCHRONIZED)
PEER_WITHOUT_GRAD = tl.constexpr(layout.PEER_WITHOUT_GRAD)
COUNTED_FLAGS = tl.constexpr(layout.COUNTED_FLAGS)
STAGE_TILE_SIZE, COMMIT_TILE_SIZE = tl.constexpr(256), tl.constexpr(1024)
MAX_CANCELLATION = tl.constexpr(16)  # the largest accepted ratio of the sum of squares to m2


@triton.jit
def reduce_moments(
    x: tl.tensor,
    mask: tl.tensor,
    message: tl.tensor,
    tag: tl.tensor,
    without_grad: tl.tensor,
    workspace: tl.tuple,
    sizes: Sizes,
    TILE: tl.constexpr,
    HAS_MASK: tl.constexpr,
    HAS_GROUPS: tl.constexpr,
) -> None:
    """Write the forward message of each sample."""
    semaphores, scratch = workspace
    channel, channel_count = get_channels(TILE), sizes.channel_count
    split, split_count, sample = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    count, mean, m2 = _compute_split_moments(x, mask, sizes, TILE, HAS_MASK)

    partials = get_vector(scratch, sample * split_count, channel_count)
    if HAS_GROUPS or split_count > 1:
        partial = get_vector(partials, split, channel_count)
        store_header(partial, tag, without_grad, count)  # every block stores the same values
        store_halves(partial, channel, channel_count, mean, m2)
    if HAS_GROUPS:  # a group can span blocks, so the last program of the sample merges all groups
        if is_last_program(semaphores + sample, tl.num_programs(0) * split_count):
            group_count = channel_count // sizes.group_size
            message = get_vector(message, sample, group_count)
            rows = partials, split_count, 1, group_count, sizes.group_size
            for start in range(0, group_count, GROUP_TILE_SIZE):
                group = start + tl.arange(0, GROUP_TILE_SIZE)
                group_moments = merge_moments(rows, group, GROUP_TILE_SIZE)
                store_header(message, tag, without_grad, group_moments[0])
                store_halves(message, group, group_count, group_moments[1], group_moments[2])
    elif is_last_program(semaphores + sample * tl.num_programs(0) + tl.program_id(0), split_count):
        if split_count > 1:
            rows = partials, split_count, 1, channel_count, 1
            count, mean, m2 = merge_moments(rows, channel, TILE.merge_rows)
        message = get_vector(message, sample, channel_count)
        store_halves(message, channel, channel_count, mean, m2)
        if tl.program_id(0) == 0:
            store_header(message, tag, without_grad, count)


@triton.jit
def _compute_split_moments(
    x: tl.tensor, mask: tl.tensor, sizes: Sizes, TILE: tl.constexpr, HAS_MASK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the float64 count, mean and m2 of this program's tiles.

    The sums are taken around a pivot, the mean of the first tile, so a large mean costs no digits.
    If that tile is unlike the others, a second attempt sums around the mean of the first attempt.
    """
    split = tl.program_id(1)
    first_location, first_is_real, first_counts = locate_tile(split, mask, sizes, TILE, HAS_MASK)
    first_values = tl.where(first_is_real, load_tile(x, first_location), 0.0)
    count = tl.sum(first_counts)
    # Scaled before the sum, which could otherwise overflow.
    correction = sum_by_channel(first_values * (1.0 / tl.maximum(count, 1)))
    pivot = tl.zeros_like(correction)
    total, square_total = pivot, pivot
    attempts_left = 2
    while attempts_left > 0:
        pivot += correction
        sums, squares = tl.zeros_like(first_values), tl.zeros_like(first_values)
        count_sums, center = tl.zeros_like(first_counts), pivot[None, :, None]
        # Unrolled, so that as many bytes are in flight as in the passes that load two tensors.
        for tile in tl.range(split, sizes.tile_count, tl.num_programs(1), loop_unroll_factor=2):
            location, is_real, counts = locate_tile(tile, mask, sizes, TILE, HAS_MASK)
            deviations = tl.where(is_real, load_tile(x, location) - center, 0.0)
            sums += deviations
            squares = tl.fma(deviations, deviations, squares)
            count_sums += counts
        count, total = tl.sum(count_sums), sum_by_channel(sums)
        square_total = sum_by_channel(squares)
        correction = total / tl.maximum(count, 1)
        is_accurate = (square_total - total * correction) * MAX_CANCELLATION >= square_total
        attempts_left -= 1 + tl.min(is_accurate.to(tl.int32))
    exact_count, exact_total = count.to(tl.float64), total.to(tl.float64)
    shift = exact_total * (1 / tl.maximum(exact_count, 1.0))
    m2 = square_total.to(tl.float64) - exact_total * shift
    return exact_count, pivot.to(tl.float64) + shift, tl.where(m2 < 0, 0.0, m2)


@triton.jit
def normalize(
    operands: tl.tuple,
    y: tl.tensor,
    state: tl.tensor,
    messages: tl.tensor,
    message_count: tl.tensor,
    running: tl.tuple,
    updates: tl.tensor,
    momentum: tl.tensor,
    error_counts: tl.tensor,
    workspace: tl.tuple,
    sizes: Sizes,
    slope: tl.tensor,
    eps: tl.tensor,
    renorm_limits: tl.tuple,
    TILE: tl.constexpr,
    HAS_MASK: tl.constexpr,
    HAS_GROUPS: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    SOURCE: tl.constexpr,
    MESSAGE_ROWS: tl.constexpr,
) -> None:
    """Write the output and, unless `state` is null or the `SOURCE`, the statistics.

    With FROM_MESSAGES the grid has one more split, the first. Its programs process no tile: they
    set the flags and update the running statistics. A `momentum` of NaN stands for None.
    """
    x, weight, bias, residual, mask = operands
    DTYPE: tl.constexpr = get_compute_dtype(x.dtype)
    channel, channel_count = get_channels(TILE), sizes.channel_count
    split, split_count, sample = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    group_size = sizes.group_size if HAS_GROUPS else 1
    column_count = channel_count // group_size
    first_message = get_vector(messages, sample, column_count)
    rows = first_message, message_count, tl.num_programs(2), column_count, 1
    if SOURCE == FROM_MESSAGES:
        split, split_count = split - 1, split_count - 1

    if split >= 0:
        statistics = get_vector(state, sample, channel_count)
        gamma = load_parameter(weight, channel, channel_count, 1.0)
        beta = load_parameter(bias, channel, channel_count, 0.0)
        if SOURCE == FROM_MESSAGES:
            merge_rows: tl.constexpr = min(MESSAGE_ROWS, TILE.merge_rows)
            count, mean, m2 = merge_moments(rows, channel // group_size, merge_rows)
            invstd = tl.where(count > 0, tl.rsqrt(m2 * (1 / count) + eps), 0.0)
            invstd = tl.where(m2 < float("inf"), invstd, float("nan"))
        elif SOURCE == FROM_RUNNING:
            count = 0
            mean = load_parameter(running[0], channel, channel_count, 0.0).to(tl.float64)
            var = load_parameter(running[1], channel, channel_count, 1.0).to(tl.float64)
            invstd = tl.rsqrt(var + eps)
        else:
            mean, invstd = load_halves(statistics, channel, channel_count)
        saves_state = (split == 0) & is_given(state)
        if SOURCE != FROM_STATE:  # noqa: SIM102  # only this test is made at compile time
            if saves_state:
                store_halves(statistics, channel, channel_count, mean, invstd)
                if tl.program_id(0) == 0:
                    tl.store(statistics + RANKS_WITHOUT_GRAD, 0)
                    tl.store(statistics + COUNT, count)
                    tl.store(statistics + TAG, 0, (sample > 0) | (SOURCE == FROM_RUNNING))
        if RENORMALIZES:
            r, d = _compute_corrections(
                mean, invstd, running, renorm_limits, eps, state, saves_state, channel, sizes
            )
            gamma, beta = r * gamma, d * gamma + beta
        center, scale, shift = compute_coefficients(mean, invstd, gamma, beta, DTYPE)
        # In reverse order: the tiles that the reduction read last are still in the L2 cache.
        for step in range(split, sizes.tile_count, split_count):
            tile = sizes.tile_count - 1 - step
            location, is_real, _counts = locate_tile(tile, mask, sizes, TILE, HAS_MASK)
            z = tl.fma(load_tile(x, location) - center, scale, shift)
            if HAS_RESIDUAL:
                z += load_tile(residual, location)
            output, _grad = activate(z, z, slope.to(DTYPE), ACTIVATION)
            store_tile(y, location, tl.where(is_real, output, 0.0) if HAS_MASK else output)

    if SOURCE == FROM_MESSAGES:
        UPDATE_COLUMNS: tl.constexpr = STAGE_TILE_SIZE // MESSAGE_ROWS
        updater_count = tl.minimum(tl.cdiv(channel_count, UPDATE_COLUMNS), tl.num_programs(0))
        updater_count = tl.where(updates != 0, updater_count, 1)
        participates = (split < 0) & (sample == 0) & (tl.program_id(0) < updater_count)
        if participates & (updates != 0):
            _stage_update(rows, running, workspace, MESSAGE_ROWS, UPDATE_COLUMNS)
        if RENORMALIZES:  # every split reads the running statistics, so the update follows them all
            participates |= split >= 0
            updater_count += tl.num_programs(0) * split_count
        if participates:  # noqa: SIM102  # Triton evaluates both operands of `and`
            if is_last_program(workspace[0], updater_count):
                flags, count = _merge_headers(messages, message_count, column_count, MESSAGE_ROWS)
                if updates != 0:
                    flags = _commit_update(flags, count, running, momentum, workspace, sizes)
                for index in tl.static_range(COUNTED_FLAGS):
                    if ((flags >> index) & 1 != 0) & is_given(error_counts):
                        tl.atomic_add(error_counts + index, 1, sem="relaxed")
                tl.store(state + TAG, flags, is_given(state))


@triton.jit
def _compute_corrections(
    mean: tl.tensor,
    invstd: tl.tensor,
    running: tl.tuple,
    limits: tl.tuple,
    eps: tl.tensor,
    state: tl.tensor,
    saves_state: tl.tensor,
    channel: tl.tensor,
    sizes: Sizes,
) -> tuple[tl.tensor, tl.tensor]:
    """Return r and d of batch renormalization, and save them with the old running statistics."""
    channel_count = sizes.channel_count
    max_scale, max_shift, warmup_steps = limits
    old_mean = load_parameter(running[0], channel, channel_count, 0.0).to(tl.float64)
    old_var = load_parameter(running[1], channel, channel_count, 1.0).to(tl.float64)
    step_count = tl.load(running[2], is_given(running[2]), other=0)
    old_invstd = tl.rsqrt(old_var + eps)
    r = _clamp(tl.where(invstd == 0, 1.0, old_invstd / invstd), 1 / max_scale, max_scale)
    d = _clamp((mean - old_mean) * old_invstd, -max_shift, max_shift)
    is_warm = (warmup_steps == 0) | (step_count >= warmup_steps)
    r, d = tl.where(is_warm, r, 1.0), tl.where(is_warm, d, 0.0)
    is_saved = saves_state & (channel < channel_count)
    tl.store(get_renorm_row(state, OLD_MEAN, channel_count) + channel, old_mean, is_saved)
    tl.store(get_renorm_row(state, OLD_VAR, channel_count) + channel, old_var, is_saved)
    tl.store(get_renorm_row(state, OLD_COUNTER, channel_count) + channel, step_count, is_saved)
    tl.store(get_renorm_row(state, SCALE_CORRECTION, channel_count) + channel, r, is_saved)
    tl.store(get_renorm_row(state, SHIFT_CORRECTION, channel_count) + channel, d, is_saved)
    return r, d


@triton.jit
def _clamp(values: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Like `torch.clamp`, this keeps a NaN."""
    return tl.where(values < low, low, tl.where(values > high, high, values))


@triton.jit
def _merge_headers(
    messages: tl.tensor, message_count: tl.tensor, column_count: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return all flags but NON_FINITE, and the largest count of any sample over all ranks."""
    SAMPLES: tl.constexpr = 256 // ROWS
    sample_count, tag = tl.num_programs(2), tl.load(messages + TAG)
    row_flags = tl.zeros((ROWS, SAMPLES), tl.int32)
    largest_counts = tl.zeros((SAMPLES,), tl.float64)
    for first_sample in range(0, sample_count, SAMPLES):
        sample = first_sample + tl.arange(0, SAMPLES)[None, :]
        counts = tl.zeros((ROWS, SAMPLES), tl.float64)
        for first_rank in range(0, message_count, ROWS):
            rank = first_rank + tl.arange(0, ROWS)[:, None]
            headers = get_vector(messages, rank * sample_count + sample, column_count)
            is_valid = (rank < message_count) & (sample < sample_count)
            without_grad = tl.load(headers + RANKS_WITHOUT_GRAD, is_valid, other=0.0)
            is_mismatch = is_valid & (tl.load(headers + TAG, is_valid) != tag)
            row_flags |= tl.where(without_grad > 0, PEER_WITHOUT_GRAD, 0)
            row_flags |= tl.where(is_mismatch, DESYNCHRONIZED, 0)
            counts += tl.load(headers + COUNT, is_valid, other=0.0)
        largest_counts = tl.maximum(largest_counts, tl.sum(counts, 0))
    flags, count = tl.reduce(row_flags, None, _combine_flags), tl.max(largest_counts)
    return flags | tl.where((count == 1) & (flags & DESYNCHRONIZED == 0), ONE_VALUE, 0), count


@triton.jit
def _combine_flags(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return first | second


@triton.jit
def _stage_update(
    rows: tl.tuple,
    running: tl.tuple,
    workspace: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store this program's share of the means and unbiased variances in the scratch buffer.

    It sets the second semaphore if a buffer's dtype cannot hold one of them. The tile does not
    depend on the input's shape, so all ranks add in the same order and get the same bits.
    """
    semaphores, scratch = workspace
    channel_count = rows[3]
    for start in range(tl.program_id(0) * COLUMNS, channel_count, tl.num_programs(0) * COLUMNS):
        channel = start + tl.arange(0, COLUMNS)
        count, mean, m2 = merge_moments(rows, channel, ROWS)
        var = m2 * (1 / tl.maximum(count - 1, 1.0))
        store_halves(scratch, channel, channel_count, mean, var)
        is_finite = tl.abs(mean.to(running[0].dtype.element_ty)) < float("inf")
        is_finite &= var.to(running[1].dtype.element_ty) < float("inf")
        tl.store(semaphores + 1 + 0 * channel, 1, ~is_finite & (channel < channel_count))


@triton.jit
def _commit_update(
    flags: tl.tensor,
    count: tl.tensor,
    running: tl.tuple,
    momentum: tl.tensor,
    workspace: tl.tuple,
    sizes: Sizes,
) -> tl.tensor:
    """Blend the staged values into all running statistics or none, and return the final flags."""
    semaphores, scratch = workspace
    counter, channel_count = running[2], sizes.channel_count
    is_non_finite = tl.load(semaphores + 1, cache_modifier=".cg") != 0
    batch_count = tl.load(counter, is_given(counter), other=0) + 1
    flags |= tl.where(is_non_finite & (flags & DESYNCHRONIZED == 0), NON_FINITE, 0)
    is_safe = (flags & (NON_FINITE | DESYNCHRONIZED) == 0) & (count > 1)
    factor = momentum
    if momentum != momentum:
        factor = tl.where(is_given(counter), 1 / batch_count.to(tl.float64), 0.0)
    for start in range(0, channel_count, COMMIT_TILE_SIZE):
        channel = start + tl.arange(0, COMMIT_TILE_SIZE)
        is_valid = channel < channel_count
        staged = scratch + HEADER_SIZE + channel
        mean = factor * load_published(staged, is_valid)
        var = factor * load_published(staged + channel_count, is_valid)
        mean += (1 - factor) * tl.load(running[0] + channel, is_valid).to(tl.float64)
        var += (1 - factor) * tl.load(running[1] + channel, is_valid).to(tl.float64)
        tl.store(running[0] + channel, mean, is_valid & is_safe)
        tl.store(running[1] + channel, var, is_valid & is_safe)
    tl.debug_barrier()  # every warp has read the counter and the semaphore
    tl.store(counter, batch_count, is_given(counter) & is_safe)
    tl.store(semaphores + 1, 0)
    return flags
