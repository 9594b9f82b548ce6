"""Tell the layers, for the length of one training step, whether its batch is a repeated one."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from syncnorm.errors import SyncNormError
from syncnorm.sync.collectives import CPU
from syncnorm.sync.context import SyncContext
from syncnorm.sync.modes import repeating
from syncnorm.torch_internals.autograd import count_autograd_nodes
from syncnorm.transports.base import Transport

_lock = threading.RLock()  # the garbage collector may end a step while the lock is held
_open_steps: dict["Step", tuple[int, Transport | None]] = {}  # with its loop's thread and group
_validated_call_sites: set[Hashable] = set()  # of `even_batches`, whose loops do not read ahead


class Step:
    """The time from when a batch is yielded until the loop asks for the next, or is left.

    Loops can nest, as when `recalibrate` runs inside a step. The latest open step decides.
    """

    def __init__(self, is_repeat: bool) -> None:
        self.is_repeat = is_repeat

    def begin(self, transport: Transport | None) -> None:
        with _lock:
            _open_steps[self] = threading.get_ident(), transport
            _publish_latest_step()

    def end(self) -> None:
        with _lock:
            if _open_steps.pop(self, None):
                _publish_latest_step()


def _publish_latest_step() -> None:
    step, loop = next(reversed(_open_steps.items()), (None, (0, None)))
    repeating.thread_id, repeating.transport = loop
    repeating.active = step is not None and step.is_repeat


class LoopIterator[Item](Iterator[Item]):
    """An iterator that calls `on_exit` when a `for` loop over it is left.

    A generator would learn of a `break` only once nothing refers to it any more, and a variable or
    a progress bar often still does. It forwards requests for a length hint to `on_length_hint`.
    """

    def __init__(
        self, items: Iterator[Item], on_exit: Callable[[], None], on_length_hint: Callable[[], Any]
    ) -> None:
        self._items, self._on_exit, self._on_length_hint = items, on_exit, on_length_hint
        self._has_loop = False

    def __next__(self) -> Item:
        return next(self._items)

    def __iter__(self) -> Iterator[Item]:
        self._has_loop = True
        return self._iterate_items()

    def __length_hint__(self) -> Any:
        return self._on_length_hint() if self._has_loop else NotImplemented

    def _iterate_items(self) -> Iterator[Item]:
        try:
            for item in self._items:  # noqa: UP028 (`yield from` would close the items as well)
                yield item
        finally:
            self._on_exit()


class ReadAheadCheck:
    """Raises if a batch is requested before the model has run on the first one.

    `repeating` describes the batch that was yielded last, so behind a prefetcher it would describe
    the wrong one. A loop that skips its first batches cannot be told from a prefetcher. So that no
    correct program stops later, a call site is checked only until one first step has run a model.
    """

    def __init__(self, context: SyncContext, call_site: Hashable) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        transports = {context.get_transport(device) for device in (CPU, accelerator or CPU)}
        self._transports = [each for each in transports if each is not None]
        self._context, self._call_site = context, call_site
        self._has_idle_step = False

    @contextlib.contextmanager
    def observe_step(self) -> Iterator[None]:
        activity_before = self._count_activity()
        yield
        if self._call_site in _validated_call_sites:
            return
        if self._count_activity() == activity_before:
            self._has_idle_step = True
        elif not self._has_idle_step:
            _validated_call_sites.add(self._call_site)
        else:
            problem = (
                "a second batch was requested before the model ran on the first, so `repeat=True` "
                "would exclude the wrong batches from the statistics. Prefetch and skip batches "
                "inside the loader, as in `even_batches(prefetch(loader), repeat=True)`"
            )
            raise SyncNormError(self._context.format_error(problem))

    def _count_activity(self) -> int:
        """Compiled layers and those of subgroups bypass these transports, but record a graph."""
        return count_autograd_nodes() + sum(each.sequence_number for each in self._transports)
