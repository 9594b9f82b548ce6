"""Moments in host memory: their merge, and the encoding of their counts in buffers.

They differ from the layers' `Moments` in two ways. Counts are integers, which stay exact. The
variance replaces the sum of squares, so that saving and loading changes no bit.
"""

import decimal
import functools
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

# Values of this magnitude count as non-finite. Below it, no sum of squares can overflow.
MAX_VALUE = 1e140
MAX_MEAN = 2 * MAX_VALUE  # leaves room for rounding
MAX_COUNT = 2**63 - 1
DIGIT_COUNT = 8

_DIGIT_WEIGHTS = 256 ** np.arange(DIGIT_COUNT, dtype=np.uint64)
_FLOAT_DIGIT_WEIGHTS = _DIGIT_WEIGHTS.astype(np.float64)
# Unlike the C library's `exp`, decimal arithmetic gives the same bits on every host.
_DECIMAL_CONTEXT = decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN, traps=[])
_LOG_HALF = _DECIMAL_CONTEXT.ln(decimal.Decimal("0.5"))

type Count = Any  # an int, or a flat int64 array that has a count for each feature


@dataclass(slots=True, eq=False)
class HostMoments:
    """`mean` and `var` are flat float64 arrays. No function here changes its arguments."""

    count: Count
    skipped: Count  # samples that were excluded as non-finite
    mean: np.ndarray
    var: np.ndarray

    @property
    def per_feature(self) -> bool:
        return isinstance(self.count, np.ndarray)

    def copy(self) -> "HostMoments":
        return HostMoments(self.count, self.skipped, self.mean.copy(), self.var.copy())

    def pack_record(self) -> np.ndarray:
        """A record is one float64 vector of skipped, count, mean and variance."""
        return np.hstack([self.skipped, self.count, self.mean, self.var], dtype=np.float64)

    def compute_checksum(self) -> int:
        return zlib.crc32(self.pack_record().data)

    def is_valid(self) -> bool:
        """Whether mean and variance are in the range that accepted samples can produce."""
        is_in_range = abs(self.mean).max() <= MAX_MEAN and self.var.max() <= MAX_MEAN**2
        return bool(is_in_range and self.var.min() >= 0)


def unpack_record(record: np.ndarray, per_feature: bool) -> HostMoments:
    """The result's mean and variance are views of `record`."""
    if per_feature:
        skipped, count, mean, var = record.reshape(4, -1)
        return HostMoments(count.astype(np.int64), skipped.astype(np.int64), mean, var)
    middle = len(record) // 2 + 1
    return HostMoments(int(record.item(1)), int(record.item(0)), record[2:middle], record[middle:])


@functools.lru_cache(maxsize=32)
def get_empty_moments(width: int, per_feature: bool = False) -> HostMoments:
    """The identity of `merge_moments`. Normalizing with mean 0 and variance 1 changes nothing."""
    zero = np.zeros(width, np.int64) if per_feature else 0
    return HostMoments(zero, zero, np.zeros(width), np.ones(width))


def merge_moments(
    old: HostMoments, new: HostMoments, half_life: float | None = None
) -> HostMoments:
    """The moments of the samples of both. With a half-life, those of `old` weigh less.

    The counts of `old` may be fractional if there is no half-life.
    """
    count, skipped = old.count + new.count, old.skipped + new.skipped
    if not (isinstance(count, np.ndarray) or (old.count and new.count)):
        nonempty = new if new.count else old
        return HostMoments(count, skipped, nonempty.mean, nonempty.var)
    weights = compute_weights(old.count, new.count, half_life)
    mean, var = compute_mixture(old.mean, old.var, new.mean, new.var, *weights)
    return HostMoments(count, skipped, mean, var)


def compute_mixture(
    old_mean: Any, old_var: Any, new_mean: Any, new_var: Any, old_weight: Any, new_weight: Any
) -> tuple[Any, Any]:
    """The mean and variance of a mixture whose weights add up to 1. Numba compiles this too."""
    difference = new_mean - old_mean
    var = (old_var + difference * difference * new_weight) * old_weight + new_var * new_weight
    return old_mean + difference * new_weight, var


def compute_count_weights(old_count: Any, new_count: Any) -> tuple[Any, Any]:
    """Without any samples, the weights are 1 and 0. Numba compiles this too."""
    old_count = old_count + (old_count + new_count == 0)
    return old_count / (old_count + new_count), new_count / (old_count + new_count)


def compute_weights(old_count: Count, new_count: Count, half_life: float | None) -> tuple[Any, Any]:
    """With a half-life, a sample that n others have followed weighs 2 ** (-n / half_life).

    The new samples have no order, so they divide their total weight equally.
    """
    count = old_count + new_count
    if half_life is None or not np.any(count):
        return compute_count_weights(old_count, new_count)
    if isinstance(count, np.ndarray):
        pairs = list(zip(old_count.tolist(), new_count.tolist(), strict=True))
        weights_by_pair = {pair: compute_weights(*pair, half_life) for pair in set(pairs)}
        return tuple(np.array([weights_by_pair[pair] for pair in pairs]).T)
    with decimal.localcontext(_DECIMAL_CONTEXT):
        rate = _LOG_HALF / decimal.Decimal(half_life)
        weight = (1 - (rate * new_count).exp()) / (1 - (rate * count).exp())
        return float(1 - weight), float(weight)


def encode_count(count: Count) -> np.ndarray:
    """The digits of a count in base 256, lowest first, concatenated for several counts.

    Buffers hold counts in this form. Weight averaging truncates an integer buffer, and a cast
    rounds a large float. These digits average like the count, and even bfloat16 holds them exactly.
    """
    if isinstance(count, np.ndarray):
        return count.astype("<i8").view(np.uint8)
    return np.frombuffer(count.to_bytes(DIGIT_COUNT, "little"), np.uint8)


def decode_count(digits: np.ndarray) -> Count:
    """Invert `encode_count`, for one count or for rows. Averaged digits give a rounded count."""
    if digits.ndim == 1 and 0 <= (total := float(digits.dot(_FLOAT_DIGIT_WEIGHTS))) < 2**53:
        return round(total)
    rows = digits.reshape(-1, DIGIT_COUNT)
    if not (rows.min() >= 0 and rows.max() <= 256):
        raise ValueError("are not all between 0 and 256")
    integers = rows.astype(np.uint64)
    fractions = np.rint((rows - integers) @ _FLOAT_DIGIT_WEIGHTS).astype(np.uint64)
    counts = integers @ _DIGIT_WEIGHTS + fractions
    if rows[:, -1].max() >= 128 or counts.max() > MAX_COUNT:
        raise ValueError("encode a count that is too large")
    return int(counts[0]) if digits.ndim == 1 else counts.astype(np.int64)
