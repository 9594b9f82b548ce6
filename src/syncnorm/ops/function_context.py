"""The contexts of `syncnorm.functional`: one for each group, and name or call site.

Ranks compare the call site only in the first exchange of a call (see `transports.headers`), so
that a branch which one rank takes later in a run may repeat the call from another line.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.utils import checkpoint

from syncnorm.ops.context import NormContext, look_up
from syncnorm.ops.norms import BATCH, ROWS, WHITENED_ROWS
from syncnorm.sync.context import thread_group_override
from syncnorm.sync.modes import Modes
from syncnorm.torch_internals.compiler import get_group_id, get_traced_frames
from syncnorm.transports.base import KeyOrigin, hash_text
from syncnorm.transports.lookup import check_group

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_PACKAGE = os.path.dirname(os.path.dirname(checkpoint.__file__)) + os.sep
_NORMS = {"batch_norm": BATCH, "whiten": WHITENED_ROWS}  # all other functions have `ROWS`
_MAX_CONTEXTS = 4096  # bounds the memory of a program that generates a name in every step

_contexts: dict[tuple[Any, ...], "FunctionContext"] = {}
_lock = threading.RLock()


class FunctionContext(NormContext):
    """It outlives every model, so it must not keep a process group alive."""

    @property
    def group(self) -> Any:
        return None if self._group is None else self._group()

    @group.setter
    def group(self, group: Any) -> None:
        self._group = None if group is None else weakref.ref(group)

    @property
    def modes(self) -> Modes:
        return _LOCAL_MODES if _thread_state.local_depth else self._modes

    @modes.setter
    def modes(self, modes: Modes) -> None:
        self._modes = modes


class _ThreadState(threading.local):
    local_depth = 0


_thread_state = _ThreadState()
_LOCAL_MODES = Modes(local=1)


@contextlib.contextmanager
def local_functions(local: bool = True) -> Iterator[None]:
    """Whether functions exchange nothing on this thread. Blocks may end in any order."""
    step = 1 if local else -_thread_state.local_depth
    _thread_state.local_depth += step
    try:
        yield
    finally:
        _thread_state.local_depth -= step


def get_function_context(function: str, name: str | None, group: Any) -> FunctionContext:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"`name` must be a string or None, not {name!r}.")
    return look_up(_find_or_create_context, function, name, group, get_group_id(group))


def _find_or_create_context(function: str, name: str | None, group: Any, _: Any) -> FunctionContext:
    if group is not None:
        check_group(group)
        if dist.is_available() and isinstance(group, dist.DeviceMesh):
            group = group.get_group()  # `mesh["data"]` may be a new object each time
    call_site = None if name else _get_call_site()
    key = function, name or call_site, id(group), id(thread_group_override.group)
    with _lock:  # the replicas of `DataParallel` make their first calls at once, and must share one
        context = _contexts.get(key)
        if context is None or context.group is not group:  # a new group can have a dead one's id
            if len(_contexts) >= _MAX_CONTEXTS:
                del _contexts[next(iter(_contexts))]
            context = _contexts[key] = FunctionContext(
                f"functional.{function}", group, path=name or ""
            )
            context.norm = _NORMS.get(function.partition(" ")[0], ROWS)
            context.key_origin = _create_origin(*call_site) if call_site else KeyOrigin()
    return context


def _create_origin(file_name: str, line_number: int) -> KeyOrigin:
    if file_name.startswith(_TORCH_PACKAGE):  # its line depends on local state, such as hooks
        return KeyOrigin()
    location = f"{os.path.basename(file_name)}:{line_number}"  # directories differ between hosts
    return KeyOrigin(call_site_hash=hash_text(location))


def _get_call_site() -> tuple[str, int] | None:
    """The file and line of the innermost caller outside syncnorm."""
    if traced := get_traced_frames():
        lines = ((each.code.co_filename, each.line) for each in traced)
        return next((line for line in lines if not line[0].startswith(_PACKAGE)), None)
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    # Given the function itself, a checkpoint calls it from one line and recomputes it from another.
    # Both must find the same context, which holds the record of the forward.
    file_name = frame.f_code.co_filename
    return file_name, 0 if file_name == checkpoint.__file__ else frame.f_lineno
