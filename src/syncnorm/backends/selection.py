"""Select the backend for a device. Backends are imported on first use."""

import importlib
import os
from collections.abc import Callable
from typing import NoReturn

import torch

from syncnorm.backends.interface import Backend
from syncnorm.backends.reference import ReferenceBackend
from syncnorm.errors import SyncNormError, warn_once
from syncnorm.torch_internals.runtime import get_environment_value

VARIABLE = "SYNCNORM_KERNELS"
REFERENCE = ReferenceBackend()

# Each module has `load(device, dtype) -> Backend`, which raises if they are unsupported. Triton's
# also takes a function to call if a kernel fails later, when it is first needed.
_MODULES = {
    "numba": "syncnorm.backends.numba.backend",
    "aten": "syncnorm.backends.aten",
    "triton": "syncnorm.backends.triton.backend",
}
_TRITON_ADVICE = (
    "Install the version of Triton that your PyTorch requires, a C compiler such as gcc and "
    "Python's headers, and delete Triton's cache (by default ~/.triton/cache)"
)
_chosen: dict[tuple[object, torch.device, torch.dtype], tuple[Backend, str]] = {}
_triton_failures: list[str] = []  # after the first, `aten` is this process's default on CUDA


def get_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    """The backend for input of this device and dtype, under the current environment."""
    choice = _chosen.get((get_environment_value(VARIABLE), device, dtype))
    return (choice or select_backend(device, dtype))[0]


def select_backend(device: torch.device, dtype: torch.dtype) -> tuple[Backend, str]:
    """The backend, and the reason for that choice."""
    key = (get_environment_value(VARIABLE), device, dtype)
    if key not in _chosen:
        forced = os.environ.get(VARIABLE, "").strip().lower()
        choice = _load_forced(forced, device, dtype) if forced else _load_default(device, dtype)
        _chosen.setdefault(key, choice)  # of threads that choose at once, the first decides
    return _chosen[key]


def load(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """The backend called `name`. Raises whatever prevents loading it."""
    if name == REFERENCE.name:
        return REFERENCE
    if name == "triton":
        return _load_triton(device, dtype, _raise_triton_error)
    backend: Backend = importlib.import_module(_MODULES[name]).load(device, dtype)
    return backend


def _load_forced(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Backend, str]:
    names = [REFERENCE.name, *_MODULES]
    if name not in names:
        raise SyncNormError(f"{VARIABLE}={name} names no backend. Use one of {names}.")
    try:
        return load(name, device, dtype), f"forced by {VARIABLE}"
    except Exception as error:
        raise SyncNormError(
            f"{VARIABLE}={name} cannot serve {dtype} on {device}: {error}. "
            f"Unset {VARIABLE} to let syncnorm choose."
        ) from error


def _load_default(device: torch.device, dtype: torch.dtype) -> tuple[Backend, str]:
    name = "numba" if device.type == "cpu" else "aten"
    # A program that debugs its Triton kernels would also run syncnorm's in the slow interpreter.
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type == "cuda" and not (torch.version.hip or interpreted):
        if not _triton_failures:
            try:
                return _load_triton(device, dtype, _fall_back_to_aten), "the default on cuda"
            except Exception as error:  # a broken install can fail in any way
                _fall_back_to_aten(f"Triton is unavailable ({type(error).__name__}: {error})")
        return load(name, device, dtype), _triton_failures[0]
    try:
        if name == "aten" and not importlib.import_module(_MODULES[name]).supports_device(device):
            return REFERENCE, f"the default on {device.type}, which the aten kernels cannot serve"
        return load(name, device, dtype), f"the default on {device.type}"
    except Exception as error:  # a broken install can fail in any way
        reason = f"the {name} kernels are unavailable ({type(error).__name__}: {error})"
    warn_once(f"syncnorm falls back to its slower reference kernels: {reason}.")
    return REFERENCE, reason


def _load_triton(
    device: torch.device, dtype: torch.dtype, on_failure: Callable[[str], None]
) -> Backend:
    backend: Backend = importlib.import_module(_MODULES["triton"]).load(device, dtype, on_failure)
    return backend


def _fall_back_to_aten(reason: str) -> None:
    """All backends send the same messages, so the other ranks need not know."""
    if not _triton_failures:
        _triton_failures.append(reason)
        _chosen.clear()
    warn_once(
        "syncnorm falls back to its slower aten kernels in this process, which are as exact: "
        f"{_triton_failures[0]}. {_TRITON_ADVICE}, or set {VARIABLE}=aten to accept this."
    )


def _raise_triton_error(reason: str) -> NoReturn:
    raise SyncNormError(
        f"The triton kernels were asked for, but {reason}. {_TRITON_ADVICE}, or unset {VARIABLE} "
        "to let syncnorm fall back."
    )
