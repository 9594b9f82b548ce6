"""The four steps of a prepared norm, each as one compiled function.

They call the passes by address, so that nothing is compiled twice. In each signature, the lines up
to the one with `samples` and the dtypes are fixed by `prepared.py`. A missing vector has address 0
and dtype 0.

Group norm passes the addresses of `merge_groups` and `expand_groups`; otherwise these are 0, and
`groups` is the number of channels. Batch renormalization passes `renormalize`, `corrections` and
`previous_running`, which otherwise are 0.
"""

from syncnorm.backends.numba.memory import FLOAT64, load, read_vector, write_vector
from syncnorm.backends.numba.vectors import LANES, as_doubles, clamp, sqrt, where
from syncnorm.messages import COUNT, HEADER_SIZE
from syncnorm.numba_support.compiling import inlined
from syncnorm.numba_support.machine import call, doubles, free, malloc

# The `corrections` of a renorm's call are float64: three limits, and then six rows with a value for
# each channel. `ops/norms.py` defines R and D.
MAX_SCALE, MAX_SHIFT, WARMUP_STEPS, LIMITS = range(4)
R, D, SCALE, SHIFT, GRAD_SCALE, GRAD_SHIFT = range(6)


def reduce(
    moments: int, loop: int, float64_loop: int, merge: int, groups: int,
    openmp: int, threads: int, parts: int, samples: int, outer: int, channels: int, inner: int,
    dtype: int,
    x: int, mask: int, tag: int, without_grad: int, message: int,
) -> None:  # fmt: skip
    job = openmp, threads, parts, samples, outer, channels, inner, x, dtype, mask
    by_channel = malloc(8 * samples * (HEADER_SIZE + 2 * channels)) if merge else message
    call(moments, (loop, *job, float64_loop, tag, without_grad, by_channel))
    if merge:
        call(merge, (by_channel, message, samples, channels, groups, 1))
        free(by_channel)


def apply(
    merge: int, from_running: int, normalize: int, loop: int, expand: int, groups: int,
    renormalize: int, eps: float,
    openmp: int, threads: int, parts: int, samples: int, outer: int, channels: int, inner: int,
    dtype: int, activation: int, slope: float,
    weight_dtype: int, bias_dtype: int, mean_dtype: int, var_dtype: int,
    x: int, weight: int, bias: int, residual: int, mask: int, mean: int, var: int, counter: int,
    messages: int, message_count: int, statistics: int, y: int, momentum: float, updates: int,
    corrections: int, previous_running: int,
) -> int:  # fmt: skip
    """Returns the flags."""
    job, flags = (openmp, threads, parts, samples, outer, channels, inner, x, dtype, mask), 0
    weight, bias = weight * 4 + weight_dtype, bias * 4 + bias_dtype
    mean, var = mean * 4 + mean_dtype, var * 4 + var_dtype
    if from_running:
        call(from_running, (mean, var, channels, eps, statistics))
    else:
        running = mean if updates else 0, var, counter, momentum
        flags = call(merge, (messages, message_count, samples, groups, eps, statistics, *running))
    if expand:
        call(expand, (statistics, statistics, samples, channels, groups))
    if renormalize:
        call(renormalize, (corrections, statistics, previous_running, channels, eps, weight, bias))
        weight, bias = get_row(corrections, SCALE, channels), get_row(corrections, SHIFT, channels)
    call(normalize, (loop, *job, residual, activation, slope, weight, bias, statistics, y))
    return flags


def reduce_gradients(
    gradient_sums: int, loop: int, merge: int, groups: int, renormalize: int,
    openmp: int, threads: int, parts: int, samples: int, outer: int, channels: int, inner: int,
    dtype: int, activation: int, slope: float, weight_dtype: int, bias_dtype: int,
    x: int, weight: int, bias: int, residual: int, mask: int, statistics: int, corrections: int,
    grad: int, tag: int, message: int, grad_weight: int, grad_bias: int, grad_z: int,
) -> None:  # fmt: skip
    """Unless `grad_z` is 0, the gradient before the activation is stored there."""
    job = openmp, threads, parts, samples, outer, channels, inner, x, dtype, mask
    weight, bias = weight * 4 + weight_dtype, bias * 4 + bias_dtype
    sums = gradients = grad_weight * 4 + weight_dtype, grad_bias * 4 + bias_dtype
    if renormalize:
        weight, bias = get_row(corrections, SCALE, channels), get_row(corrections, SHIFT, channels)
        sums = (
            get_row(corrections, GRAD_SCALE, channels),
            get_row(corrections, GRAD_SHIFT, channels),
        )
    formula = residual, activation, slope, weight, bias, statistics, grad
    by_channel = malloc(8 * samples * (HEADER_SIZE + 2 * channels)) if merge else message
    call(gradient_sums, (loop, *job, *formula, tag, by_channel, *sums, grad_z))
    if renormalize:
        call(renormalize, (corrections, channels, *gradients))
    if merge:
        call(merge, (by_channel, message, samples, channels, groups, 0))
        free(by_channel)


def compute_input_gradient(
    input_gradient: int, loop: int, expand: int, groups: int,
    openmp: int, threads: int, parts: int, samples: int, outer: int, channels: int, inner: int,
    dtype: int, activation: int, slope: float, weight_dtype: int, bias_dtype: int,
    x: int, weight: int, bias: int, residual: int, mask: int, statistics: int, corrections: int,
    grad: int, messages: int, message_count: int, grad_x: int, grad_residual: int,
) -> None:  # fmt: skip
    """With a `message_count` of 0, the statistics are constants."""
    job = openmp, threads, parts, samples, outer, channels, inner, x, dtype, mask
    weight, bias = weight * 4 + weight_dtype, bias * 4 + bias_dtype
    if corrections:
        weight, bias = get_row(corrections, SCALE, channels), get_row(corrections, SHIFT, channels)
    formula = residual, activation, slope, weight, bias, statistics, grad
    by_channel = messages
    if expand:
        by_channel = malloc(8 * message_count * samples * (HEADER_SIZE + 2 * channels))
        call(expand, (messages, by_channel, message_count * samples, channels, groups))
    results = statistics, by_channel, message_count, grad_x, grad_residual
    call(input_gradient, (loop, *job, *formula, *results))
    if expand:
        free(by_channel)


def merge_groups(
    source: int, target: int, vectors: int, channels: int, groups: int, is_forward: int
) -> None:
    """From channels to groups: the moments of a forward message, or the sums of a backward one.

    This is the arithmetic of `ops/norms.py`, in the same order.
    """
    size = channels // groups
    for vector in range(vectors):
        values = doubles(source + 8 * vector * (HEADER_SIZE + 2 * channels))
        out = doubles(target + 8 * vector * (HEADER_SIZE + 2 * groups))
        for word in range(HEADER_SIZE):
            out[word] = values[word]
        out[COUNT] *= size
        for group in range(groups):
            start, first, second = HEADER_SIZE + group * size, 0.0, 0.0
            for index in range(start, start + size):
                first, second = first + values[index], second + values[index + channels]
            if is_forward:
                first, between = first / size, 0.0
                for index in range(start, start + size):
                    between += (values[index] - first) * (values[index] - first)
                second += between * values[COUNT]
            out[HEADER_SIZE + group], out[HEADER_SIZE + groups + group] = first, second


def expand_groups(source: int, target: int, vectors: int, channels: int, groups: int) -> None:
    """From groups to channels. It runs backwards, so `target` may be `source`."""
    size = channels // groups
    for vector in range(vectors - 1, -1, -1):
        values = doubles(source + 8 * vector * (HEADER_SIZE + 2 * groups))
        out = doubles(target + 8 * vector * (HEADER_SIZE + 2 * channels))
        for group in range(2 * groups - 1, -1, -1):
            value = values[HEADER_SIZE + group]
            for index in range(group * size, (group + 1) * size):
                out[HEADER_SIZE + index] = value
        for word in range(HEADER_SIZE - 1, -1, -1):
            out[word] = values[word]


def compute_corrections(
    corrections: int, statistics: int, previous_running: int, channels: int, eps: float,
    weight: int, bias: int,
) -> None:  # fmt: skip
    """Fill in R, D, SCALE and SHIFT. `previous_running` is the result of `copy_running`."""
    limits, stats, running = doubles(corrections), doubles(statistics), doubles(previous_running)
    for channel in range(0, channels, LANES):
        left = channels - channel
        r, d = as_doubles(1.0), as_doubles(0.0)
        if running[2 * channels] >= limits[WARMUP_STEPS]:
            running_invstd = 1 / sqrt(load(running, channels + channel, left) + eps)
            invstd = load(stats, HEADER_SIZE + channels + channel, left)
            r = where(invstd <= 0, 1, running_invstd / invstd)
            d = (
                load(stats, HEADER_SIZE + channel, left) - load(running, channel, left)
            ) * running_invstd
            r = clamp(r, 1 / limits[MAX_SCALE], limits[MAX_SCALE])
            d = clamp(d, -limits[MAX_SHIFT], limits[MAX_SHIFT])
        scale = read_vector(weight, channel, left, 1.0)
        shift = read_vector(bias, channel, left, 0.0)
        write_vector(get_row(corrections, R, channels), channel, left, r)
        write_vector(get_row(corrections, D, channels), channel, left, d)
        write_vector(get_row(corrections, SCALE, channels), channel, left, r * scale)
        write_vector(get_row(corrections, SHIFT, channels), channel, left, d * scale + shift)


def correct_gradients(corrections: int, channels: int, grad_weight: int, grad_bias: int) -> None:
    """Write the gradients of the weight and the bias, from GRAD_SCALE and GRAD_SHIFT."""
    for channel in range(0, channels, LANES):
        left = channels - channel
        r = read_vector(get_row(corrections, R, channels), channel, left, 0.0)
        d = read_vector(get_row(corrections, D, channels), channel, left, 0.0)
        grad_scale = read_vector(get_row(corrections, GRAD_SCALE, channels), channel, left, 0.0)
        grad_shift = read_vector(get_row(corrections, GRAD_SHIFT, channels), channel, left, 0.0)
        write_vector(grad_weight, channel, left, r * grad_scale + d * grad_shift)
        write_vector(grad_bias, channel, left, grad_shift)


@inlined
def get_row(corrections: int, index: int, channels: int) -> int:
    """The typed address of one row of the corrections, for `memory.read_vector`."""
    return (corrections + 8 * (LIMITS + index * channels)) * 4 + FLOAT64
