"""The stored formats of running moments, syncnorm's and other libraries', and their JSON files."""

import contextlib
import errno
import json
import os
import reprlib
import secrets
import shutil
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from syncnorm.errors import SyncNormError, escape_unprintable
from syncnorm.migrations import is_legacy_moments_state
from syncnorm.running.host_moments import HostMoments
from syncnorm.running.validation import (
    State,
    read_count,
    read_digits,
    read_feature_counts,
    read_mean_and_dispersion,
    read_value,
    validate_feature_dim,
    validate_half_life,
    validate_shape,
)

type FilePath = str | os.PathLike[str]

FORMAT = 1
FORMAT_KEY = "syncnorm_format"
MAX_FILE_BYTES = 32 * 2**20

# The keys of the mean, of the variance or standard deviation, and of the count.
_KEYS_BY_LIBRARY = {
    "sb3": ("mean", "var", "count"),
    "gymnasium": ("mean", "var", "count"),
    "trl": ("mean", "var", "count"),
    "rsl_rl": ("_mean", "_var", "count"),
    "rl_games": ("running_mean", "running_var", "count"),
    "skrl": ("running_mean", "running_variance", "current_count"),
    "lerobot": ("mean", "std", "count"),
}
_MEAN_KEYS = {keys[0] for keys in _KEYS_BY_LIBRARY.values()}
_MAX_FEATURE_DEPTH, _MAX_NAME_LENGTH, _MAX_LISTED_NAMES = 4, 256, 20


class StoredMoments(NamedTuple):
    shape: tuple[int, ...]
    moments: HostMoments
    half_life: float | None = None
    feature_dim: int | None = None


def encode_moments(stored: StoredMoments) -> dict[str, Any]:
    shape, moments, half_life, feature_dim = stored
    options = {"half_life": half_life, "feature_dim": feature_dim}

    def convert_to_list(value: Any) -> Any:
        return value.reshape(shape).tolist() if isinstance(value, np.ndarray) else value

    return {
        FORMAT_KEY: FORMAT,
        "shape": list(shape),
        "count": convert_to_list(moments.count),
        "skipped": convert_to_list(moments.skipped),
        **{name: value for name, value in options.items() if value is not None},
        "mean": convert_to_list(moments.mean),
        "var": convert_to_list(moments.var),
    }


def decode_moments(
    value: Any,
    source: str,
    feature: str | None = None,
    library: str | None = None,
    count: int | None = None,
) -> StoredMoments:
    """Read any known format. `source` names it in errors; see `RunningMoments.from_dict`."""
    if library not in (None, *_KEYS_BY_LIBRARY):
        raise ValueError(f"library must be one of {list(_KEYS_BY_LIBRARY)}, not {library!r}")
    try:
        if (state := _convert_to_mapping(value)) is None:
            raise ValueError(f"it holds a {type(value).__name__}, not keys and values")
        name, state = _select_feature(state, feature)
        source = f"{name!r} of {source}" if name else source
        if count is not None and state.keys() & {"count", "current_count", "count_digits"}:
            raise ValueError("it has a count of its own, so do not pass `count`")
        if FORMAT_KEY in state:
            return _decode_dict(state)
        if "count_digits" in state:
            return _decode_buffers(state)
        return _decode_library_state(state, library or _infer_library(state), count)
    except ValueError as error:
        raise create_load_error(source, str(error)) from None


def create_load_error(source: str, reason: str) -> SyncNormError:
    return SyncNormError(
        escape_unprintable(f"Cannot load running moments from {source}: {reason}.")
    )


def _convert_to_mapping(value: Any) -> State | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, nn.Module):
        return value.state_dict()
    if hasattr(value, "mean") and hasattr(value, "count"):
        keys = "count", "skipped", "mean", "var"
        return {key: getattr(value, key) for key in keys if hasattr(value, key)}
    return None


def _select_feature(state: State, feature: str | None) -> tuple[str, State]:
    """The name and the entries of the one set of moments to read."""
    if feature is None and (FORMAT_KEY in state or _has_mean(state)):
        return "", state
    groups: dict[str, dict[str, Any]] = {}
    for path, value in _iterate_leaves(state, "", _MAX_FEATURE_DEPTH):
        separator_index = max(path.rfind("."), path.rfind("/"))
        group = groups.setdefault(path[: max(separator_index, 0)], {})
        if group.setdefault(path[separator_index + 1 :], value) is not value:
            raise ValueError(f"the key {path!r} appears twice")
    names = [name for name, group in groups.items() if _has_mean(group)]
    if feature in names or (feature is None and len(names) == 1):
        name = names[0] if feature is None else feature
        return name, groups[name]
    if feature is None and not names:
        return "", state  # decoding it reports the missing key
    listing = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    listing += ", ..." * (len(names) > _MAX_LISTED_NAMES)
    if feature is None:
        raise ValueError(f"it holds several features: {listing}. Choose one with `feature=`")
    suggested_fix = f"Its features are {listing}" if any(names) else "Omit `feature=`"
    raise ValueError(f"it has no feature {reprlib.repr(feature)}. {suggested_fix}")


def _has_mean(state: State) -> bool:
    is_batch_norm = "num_batches_tracked" in state
    means = (state[key] for key in _MEAN_KEYS if key in state)
    return not is_batch_norm and any(not isinstance(mean, Mapping) for mean in means)


def _iterate_leaves(state: State, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """The values of nested mappings, with their keys joined by dots."""
    for key, value in state.items():
        if not isinstance(key, str) or len(prefix) + len(key) > _MAX_NAME_LENGTH:
            continue
        if depth and (inner := _convert_to_mapping(value)) is not None:
            yield from _iterate_leaves(inner, f"{prefix}{key}.", depth - 1)
        else:
            yield prefix + key, value


def _decode_dict(state: State) -> StoredMoments:
    version = read_count(state, FORMAT_KEY)
    if version > FORMAT:
        raise ValueError(
            f"it is in format {version}, and this syncnorm reads formats up to {FORMAT}. "
            "Upgrade syncnorm"
        )
    if not version:
        raise ValueError(f"'{FORMAT_KEY}' is 0, and formats start at 1")
    shape = read_value(state, "shape")
    mean, var = read_mean_and_dispersion(state, "mean", "var")
    if not isinstance(shape, list | tuple) or tuple(shape) != mean.shape:
        raise ValueError(f"'mean' has shape {mean.shape}, but 'shape' is {reprlib.repr(shape)}")
    shape, per_feature = validate_shape(mean.shape), _is_list(state, "count")
    count, skipped = (
        read_feature_counts(state, key, shape) if per_feature else read_count(state, key)
        for key in ("count", "skipped")
    )
    feature_dim = state.get("feature_dim")
    if isinstance(feature_dim, float) and feature_dim.is_integer():  # some tools write 1 as 1.0
        feature_dim = int(feature_dim)
    return StoredMoments(
        shape,
        HostMoments(count, skipped, mean.ravel(), var.ravel()),
        validate_half_life(state.get("half_life")),
        validate_feature_dim(feature_dim, shape),
    )


def _decode_buffers(state: State) -> StoredMoments:
    mean, var = read_mean_and_dispersion(state, "running_mean", "running_var")
    shape = validate_shape(mean.shape)
    count, skipped = (read_digits(state, key, shape) for key in ("count_digits", "skipped_digits"))
    if type(count) is not type(skipped):
        raise ValueError("'count_digits' and 'skipped_digits' differ in shape")
    return StoredMoments(shape, HostMoments(count, skipped, mean.ravel(), var.ravel()))


def _decode_library_state(state: State, library: str, provided_count: int | None) -> StoredMoments:
    mean_key, dispersion_key, count_key = _KEYS_BY_LIBRARY[library]
    if library == "trl" and "var" not in state:
        dispersion_key = "std"
    mean, dispersion = read_mean_and_dispersion(state, mean_key, dispersion_key)
    count = _read_library_count(state, count_key, provided_count)
    var = dispersion**2 if dispersion_key == "std" else dispersion
    if library == "trl" and dispersion_key == "std":  # it is the unbiased one
        var = var * (max(count - 1, 0) / max(count, 1))
    # A deviation beside the variance is not used, but an invalid one shows corruption. TRL's is not
    # finite after one sample.
    std_key = dispersion_key.replace("var", "std")
    if std_key in state and count > 1:
        read_mean_and_dispersion(state, mean_key, std_key)
    if library == "rsl_rl" and mean.shape[:1] != (1,):
        raise ValueError(f"'_mean' has shape {mean.shape}, but rsl_rl's starts with 1")
    shape = validate_shape(mean.shape[1:] if library == "rsl_rl" else mean.shape)
    skipped = read_count(state, "skipped") if is_legacy_moments_state(state) else 0
    return StoredMoments(shape, HostMoments(count, skipped, mean.ravel(), np.ravel(var)))


def _infer_library(state: State) -> str:
    matches = [
        library
        for library, (mean_key, dispersion_key, _) in _KEYS_BY_LIBRARY.items()
        if mean_key in state and dispersion_key in state
        if library not in ("gymnasium", "trl")  # with these keys, they are read like "sb3"
    ]
    if "sb3" in matches and "lerobot" in matches:  # TRL writes both `var` and `std`
        matches.remove("lerobot")
    if len(matches) > 1:
        raise ValueError(f"it has the keys of {sorted(matches)}. Choose one with `library=`")
    if matches == ["lerobot"] and "count" in state and not _is_list(state, "count"):
        raise ValueError(
            "the key 'var' is missing, and 'std' has two meanings. Pass `library='lerobot'` if it "
            "is the population's, or `library='trl'` if it is the unbiased one"
        )
    # With no match, decoding with the closest library's keys reports the missing one.
    closest = (library for library, keys in _KEYS_BY_LIBRARY.items() if keys[0] in state)
    return matches[0] if matches else next(closest, "sb3")


def _read_library_count(state: State, key: str, provided_count: int | None) -> int:
    if provided_count is not None:
        return read_count({"count=": provided_count}, "count=")
    if key not in state:
        raise ValueError(f"the key '{key}' is missing. Pass the number of samples as `count=`")
    value = read_value(state, key)
    if isinstance(value, list) and len(value) == 1:  # as LeRobot writes it
        value = value[0]
    return read_count({key: value}, key, allow_fraction=True)


def _is_list(state: State, key: str) -> bool:
    return isinstance(read_value(state, key), list)


def write_json(path: FilePath, state: dict[str, Any]) -> None:
    """Each writer fills a temporary file and renames it, so any number may share `path`."""
    lines = (f'  "{key}": {json.dumps(value, allow_nan=False)}' for key, value in state.items())
    content = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    if len(content) > MAX_FILE_BYTES:
        raise SyncNormError(
            f"Cannot save running moments to {quote_path(path)}: the file would exceed the limit "
            f"of {MAX_FILE_BYTES >> 20} MiB, and so would not load. Save the `state_dict` instead."
        )
    target = os.path.realpath(os.fsdecode(path))  # write through a link rather than replace it
    temporary = os.path.join(os.path.dirname(target), f".syncnorm-{secrets.token_hex(8)}.tmp")
    try:
        _check_replaceable(os.fsdecode(path))
        with open(temporary, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # no earlier file, or a file system without modes
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:  # name the user's file, not the temporary one
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def read_json(path: FilePath) -> Any:
    with open(path, "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        text = content.decode(json.detect_encoding(content), errors="replace")
        return json.loads(text, object_pairs_hook=_create_unambiguous_dict)
    except json.JSONDecodeError as error:
        reason = f"it is truncated or not valid JSON ({error})"
    except RecursionError:
        reason = "it is nested too deeply"
    except MemoryError:
        reason = "its lists or objects do not fit in memory"
    except ValueError as error:
        reason = str(error)
    raise create_load_error(quote_path(path), reason)


def quote_path(path: FilePath) -> str:
    return f"'{escape_unprintable(os.fsdecode(path))}'"


def _check_replaceable(path: str) -> None:
    if os.path.isdir(path) or os.path.basename(path) in ("", ".", ".."):
        raise OSError(errno.EISDIR, "Expected the name of a file, not of a directory")
    if os.path.exists(path) and not os.path.isfile(path):
        reason = "Not a regular file. For a pipe or a device, use `json.dump(moments.to_dict())`"
        raise OSError(errno.EINVAL, reason)


def _create_unambiguous_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"the key {key[:40]!r} appears twice, with different values")
        result[key] = value
    return result
