"""The per-feature loops of an update. Numba compiles them, and without it they run in NumPy.

In NumPy, the many small operations take most of a small update's time. The bits are equal.

A section is one module's part of a message: the checksum of its history, by which ranks detect
that their histories differ; the record of its unsent samples; and the record of the batch.
`count_width` is the number of counts: 1, or the width with a count for each feature.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from syncnorm.errors import warn_once
from syncnorm.numba_support import import_numba
from syncnorm.running.host_moments import (
    DIGIT_COUNT,
    MAX_MEAN,
    MAX_VALUE,
    compute_count_weights,
    compute_mixture,
)

CHECKSUM_MISMATCH = -1


def _iterate_indices(count: int) -> Iterable[Any]:
    """One array of all indices, and in compiled code `range(count)`. So a loop may not branch."""
    return [np.arange(count)]


def _is_all(condition: Any) -> bool:
    """In compiled code, `condition` is one boolean."""
    return bool(condition.all())


def convert_m2(record: ndarray) -> int:
    """Turn a backend's sums of squares into variances. Return whether all values were finite."""
    width, is_finite = len(record) // 2 - 1, True
    for i in _iterate_indices(2 * width):
        is_finite &= _is_all(np.abs(record[2 + i]) < MAX_VALUE / 2)
    for i in _iterate_indices(width * (record[1] > 0)):
        record[2 + width + i] /= record[1]
    return is_finite


def pack_section(
    mean: ndarray, var: ndarray, count_digits: ndarray, skipped_digits: ndarray,
    unsent: ndarray, batch: ndarray, section: ndarray, counts: ndarray,
) -> int:  # fmt: skip
    """Fill `section`, and `counts` with the history's. Return whether the history is valid."""
    for i in _iterate_indices(len(batch)):
        section[1 + i], section[1 + len(batch) + i] = unsent[i], batch[i]
    count_width, is_valid = len(counts) // 2, True
    for i in _iterate_indices(len(mean)):
        is_valid &= _is_all((np.abs(mean[i]) <= MAX_MEAN) & (var[i] >= 0) & (var[i] <= MAX_MEAN**2))
    for i in _iterate_indices(count_width):
        counts[i] = _sum_digits(skipped_digits, DIGIT_COUNT * i)
        counts[count_width + i] = _sum_digits(count_digits, DIGIT_COUNT * i)
    for i in _iterate_indices(2 * count_width):
        is_valid &= _is_all((counts[i] >= 0) & (counts[i] <= 2.0**63))
    return is_valid


def merge_sections(
    messages: ndarray, message_length: int, start: int, counts: ndarray, weights: ndarray,
    merged: ndarray,
) -> None:  # fmt: skip
    """Merge the section at `start` of each message in rank order, so all ranks get the same bits.

    `merged` gets the merged section, and then the total of its two records. `weights` gets those of
    the history, whose `counts` are provided, and of that total.
    """
    length, count_width = (len(merged) - 1) // 3, len(counts) // 2
    unsent, batch = merged[1 : 1 + length], merged[1 + length : 1 + 2 * length]
    for i in _iterate_indices(1 + 2 * length):
        merged[i] = messages[start + i]
    for offset in range(start + message_length, len(messages), message_length):
        if messages[offset] != merged[0]:
            merged[0] = CHECKSUM_MISMATCH
        _merge_record(unsent, messages[offset + 1 :], weights)
        _merge_record(batch, messages[offset + 1 + length :], weights)
    total = merged[1 + 2 * length :]
    for i in _iterate_indices(length):
        total[i] = batch[i]
    _merge_record(total, unsent, weights)
    _store_weights(counts[count_width:], total[count_width:], weights)


def update_history(
    mean: ndarray, var: ndarray, count_digits: ndarray, skipped_digits: ndarray,
    record: ndarray, weights: ndarray,
) -> None:  # fmt: skip
    """Merge `record` into the history in place. As one compiled call, Ctrl-C cannot split it."""
    count_width = len(weights) // 2
    _mix_vectors(mean, var, record[2 * count_width :], weights)
    for i in _iterate_indices(count_width):
        _add_to_digits(skipped_digits, DIGIT_COUNT * i, record[i])
        _add_to_digits(count_digits, DIGIT_COUNT * i, record[count_width + i])


def _merge_record(target: ndarray, source: ndarray, weights: ndarray) -> None:
    count_width = len(weights) // 2
    if count_width > 1 or source[1] > 0:
        middle = len(target) // 2 + count_width
        _store_weights(target[count_width:], source[count_width:], weights)
        mean, var = target[2 * count_width : middle], target[middle:]
        _mix_vectors(mean, var, source[2 * count_width :], weights)
    for i in _iterate_indices(2 * count_width):
        target[i] += source[i]


def _store_weights(old_counts: ndarray, new_counts: ndarray, weights: ndarray) -> None:
    count_width = len(weights) // 2
    for i in _iterate_indices(count_width):
        weights[i], weights[count_width + i] = compute_count_weights(old_counts[i], new_counts[i])


def _mix_vectors(mean: ndarray, var: ndarray, new: ndarray, weights: ndarray) -> None:
    """`new` starts with a mean and a variance, and `weights` holds the old and the new weights."""
    width, count_width = len(mean), len(weights) // 2
    for i in _iterate_indices(width):
        index = i * (count_width > 1)
        old_weight, new_weight = weights[index], weights[count_width + index]
        old_mean = mean[i] * (old_weight > 0)  # a mean without samples must not cause rounding
        mean[i], var[i] = compute_mixture(
            old_mean, var[i], new[i], new[width + i], old_weight, new_weight
        )


def _sum_digits(digits: ndarray, start: Any) -> Any:
    total = 0.0
    for position in range(DIGIT_COUNT - 1, -1, -1):
        total = total * 256 + digits[start + position]
    return np.rint(total)


def _add_to_digits(digits: ndarray, start: Any, carry: Any) -> None:
    """Exact for any count, since each digit's sum stays below 2**53."""
    for position in range(DIGIT_COUNT):
        total = digits[start + position] + carry
        carry = np.floor(total / 256)
        digits[start + position] = total - 256 * carry


class Kernels(NamedTuple):
    convert_m2: Callable[..., int] = convert_m2
    pack_section: Callable[..., int] = pack_section
    merge_sections: Callable[..., None] = merge_sections
    update_history: Callable[..., None] = update_history


@functools.cache
def load_kernels() -> Kernels:
    """The compiled functions take only contiguous float64 vectors, and do not check that."""
    try:
        import_numba()
        from numba.extending import overload, register_jitable

        from syncnorm.numba_support.compiling import compile_function

        options = {"error_model": "numpy", "_nrt": False}
        overload(_iterate_indices, options)(lambda count: lambda count: range(count))
        overload(_is_all, options)(lambda condition: lambda condition: condition)
        helpers = _merge_record, _store_weights, _mix_vectors, _sum_digits, _add_to_digits
        for helper in (compute_mixture, compute_count_weights, *helpers):
            register_jitable(**options)(helper)
        return Kernels(*map(compile_function, Kernels()))
    except Exception as error:  # a broken installation can fail in any way
        warn_once(f"Running moments fall back to NumPy, which is slower: {error!r}.")
        return Kernels()
