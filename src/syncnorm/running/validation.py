"""Validate single values of running moments: an option, or an entry of a stored state.

Each function returns plain Python or NumPy values, or raises an error that names the option or key.
"""

import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncnorm.running.host_moments import DIGIT_COUNT, MAX_COUNT, MAX_MEAN, Count, decode_count

_MAX_DIMENSIONS = 8
_MAX_HALF_LIFE = 1e18

type State = Mapping[Any, Any]


def validate_shape(shape: Any) -> tuple[int, ...]:
    sizes = list(shape) if isinstance(shape, list | tuple) else [shape]
    if len(sizes) > _MAX_DIMENSIONS or not all(_is_integer(size) and size > 0 for size in sizes):
        raise _create_option_error("shape", f"up to {_MAX_DIMENSIONS} positive integers", shape)
    return tuple(map(int, sizes))


def validate_feature_dim(feature_dim: Any, shape: tuple[int, ...]) -> int | None:
    if feature_dim is None:
        return None
    if not shape:
        raise ValueError("feature_dim needs a shape, as in `RunningMoments(3, feature_dim=1)`")
    if not _is_integer(feature_dim) or -len(shape) < feature_dim < 0 or abs(feature_dim) > 64:
        expected = f"None, or the dimension of the input at which the shape {shape} starts"
        raise _create_option_error("feature_dim", expected, feature_dim)
    return int(feature_dim)


def validate_half_life(half_life: Any) -> float | None:
    if half_life is not None and not 0 < _convert_to_float(half_life) <= _MAX_HALF_LIFE:
        expected = f"a number of samples above 0 and up to {_MAX_HALF_LIFE:g}"
        raise _create_option_error("half_life", expected, half_life)
    return None if half_life is None else float(half_life)


def validate_eps(eps: Any) -> float:
    if not 0 <= (number := _convert_to_float(eps, allow_bool=True)) < math.inf:
        raise _create_option_error("eps", "a finite number that is not negative", eps)
    return number


def validate_clip(clip: Any) -> float | None:
    if clip is None:
        return None
    if not (number := _convert_to_float(clip, allow_bool=True)) > 0:
        raise _create_option_error("clip", "None or one positive number (5 clips to [-5, 5])", clip)
    return number


def validate_flag(name: str, flag: Any) -> bool:
    if _convert_to_float(flag, allow_bool=True) not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {reprlib.repr(flag)}")
    return bool(flag)


def strip_trailing_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """(3,) for (3, 1, 1), the shape in which other libraries store the statistics of images."""
    indices = [index for index, size in enumerate(shape) if size > 1]
    return shape[: indices[-1] + 1] if indices else shape


def read_value(state: State, key: str) -> Any:
    """The value as Python numbers and lists."""
    value = _get_entry(state, key)
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def read_count(state: State, key: str, allow_fraction: bool = False) -> int:
    return _validate_count(read_value(state, key), f"'{key}' is", allow_fraction)


def read_feature_counts(state: State, key: str, shape: tuple[int, ...]) -> np.ndarray:
    counts = _read_object_array(state, key)
    if counts.shape != shape:
        raise ValueError(f"'{key}' has shape {counts.shape}, but 'mean' has shape {shape}")
    for count in set(counts.reshape(-1)):
        _validate_count(count, f"'{key}' holds", allow_fraction=False)
    return counts.reshape(-1).astype(np.int64)


def read_mean_and_dispersion(
    state: State, mean_key: str, key: str
) -> tuple[np.ndarray, np.ndarray]:
    """`key` names a standard deviation if it contains "std", and otherwise a variance."""
    mean = _read_array(state, mean_key, -MAX_MEAN, MAX_MEAN)
    dispersion = _read_array(state, key, 0, MAX_MEAN if "std" in key else MAX_MEAN**2)
    if mean.shape != dispersion.shape:
        raise ValueError(
            f"'{mean_key}' has shape {mean.shape}, but '{key}' has shape {dispersion.shape}"
        )
    return mean, dispersion


def read_digits(state: State, key: str, shape: tuple[int, ...]) -> Count:
    digits = _read_array(state, key, 0, 256)
    if digits.shape not in ((DIGIT_COUNT,), (*shape, DIGIT_COUNT)):
        raise ValueError(f"'{key}' has shape {digits.shape}, but the mean has shape {shape}")
    try:
        return decode_count(digits)
    except ValueError as error:
        raise ValueError(f"the digits of '{key}' {error}") from None


def _get_entry(state: State, key: str) -> Any:
    if key not in state:
        raise ValueError(f"the key '{key}' is missing (it has {reprlib.repr(list(state))})")
    value = state[key]
    if isinstance(value, Tensor) and value.is_meta:
        raise ValueError(f"'{key}' is on the meta device, and so has no value")
    return value


def _validate_count(value: Any, message_prefix: str, allow_fraction: bool) -> int:
    description = f"{message_prefix} {reprlib.repr(value)}"
    if not _is_real_type(type(value)):
        raise ValueError(f"{description}, which is not a number")
    if not 0 <= value <= MAX_COUNT:
        raise ValueError(f"{description}, which is {_describe_range_error(value)}")
    if not allow_fraction and value != round(value):
        raise ValueError(f"{description}, which is not a whole number")
    return round(value)


def _read_object_array(state: State, key: str) -> np.ndarray:
    """An array of Python numbers. A direct conversion to floats would accept True and "2"."""
    array = np.array(read_value(state, key), dtype=object)
    items = array.reshape(-1)
    if invalid_types := {cls for cls in set(map(type, items)) if not _is_real_type(cls)}:
        item = next(item for item in items if type(item) in invalid_types)
        if isinstance(item, list | tuple):
            raise ValueError(f"'{key}' has no shape: its lists differ in length or depth")
        raise ValueError(f"'{key}' holds {reprlib.repr(item)}, which is not a number")
    return array


def _read_array(state: State, key: str, minimum: float, maximum: float) -> np.ndarray:
    entry = _get_entry(state, key)
    if type(entry) in (Tensor, torch.nn.Parameter) and entry.is_floating_point():
        entry = entry.detach().cpu().double().resolve_neg().numpy()
    is_float_array = type(entry) is np.ndarray and entry.dtype.kind == "f"
    try:
        values = (entry if is_float_array else _read_object_array(state, key)).astype(np.float64)
    except OverflowError:
        raise ValueError(f"'{key}' holds an integer that is too large") from None
    if len(out_of_range := values[~((values >= minimum) & (values <= maximum))]):
        value = float(out_of_range[0])
        reason = _describe_range_error(abs(value) if minimum else value)
        raise ValueError(f"'{key}' holds {value}, which is {reason}")
    return values


def _describe_range_error(value: float) -> str:
    if value != value or abs(value) == math.inf:
        return "not finite"
    return "negative" if value < 0 else "too large"


def _is_real_type(cls: type) -> bool:
    return issubclass(cls, numbers.Real) and cls is not bool


def _convert_to_float(value: Any, allow_bool: bool = False) -> float:
    """NaN, which fails every comparison, if `value` is not one real number."""
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    try:
        is_number = _is_real_type(type(value)) or (allow_bool and isinstance(value, bool))
        return float(value) if is_number else math.nan
    except OverflowError:
        return math.nan


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _create_option_error(name: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}")
