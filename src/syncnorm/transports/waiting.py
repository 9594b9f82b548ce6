"""How long to wait for peers, and the warnings and errors of a wait."""

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from syncnorm.errors import SyncNormError, SyncNormWarning, escape_unprintable
from syncnorm.transports.base import CollectiveKey, format_ranks

WARNING_DELAY_SECONDS = 60.0
DEFAULT_TIMEOUT_SECONDS = 1800.0  # for ranks that have no process group to take a timeout from
POLL_SECONDS = 0.1  # seconds between checks of the clock, of signals and of dead peers
_MAX_TIMEOUT_SECONDS = 1e8  # three years; more would overflow PyTorch's clocks

_TIMEOUT_ADVICE = (
    "If one rank runs the model alone (validation, logging, tracing), use "
    "`with syncnorm.local(model)`; eval mode stops only layers, not `functional` or `whole_batch`. "
    "If loaders differ in length, use `syncnorm.even_batches`. "
    "If one rank runs backward, all must. If ranks hold different layers, as pipeline stages do, "
    "pass `process_group=` with only the ranks that hold this one."
)


class Cancelled(Exception):
    """A comparison did not take place, because a peer runs that layer in a graph."""


def get_timeout_seconds(default: float) -> float:
    """The value of SYNCNORM_TIMEOUT, or `default` if it is not set."""
    text = os.environ.get("SYNCNORM_TIMEOUT", "").strip()
    if not text:
        return min(default, _MAX_TIMEOUT_SECONDS)
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return min(float(text), _MAX_TIMEOUT_SECONDS)
    raise SyncNormError(
        f"SYNCNORM_TIMEOUT={escape_unprintable(text)} is not a positive number of seconds."
    )


class WaitingRanks:
    """Waiting ranks register in the store, so that missing ones can be named.

    Gloo's collectives do not report which rank they are waiting for.
    """

    def __init__(self, store: "dist.Store", rank: int, size: int) -> None:
        self._store, self._rank = store, rank
        self._keys = [f"waiting/{member}" for member in range(size)]
        self._registered_number = 0
        store.set(self._keys[rank], "0")

    def register(self, exchange_number: int) -> None:
        if exchange_number > self._registered_number:
            self._registered_number = exchange_number
            call_with_timeout(
                lambda: self._store.set(self._keys[self._rank], str(exchange_number)), 0.2
            )

    def find_missing(self, exchange_number: int) -> list[int]:
        """The ranks that have not reached that exchange, or none if the store does not answer."""
        latest = call_with_timeout(lambda: self._store.multi_get(self._keys), 3) or []
        return [
            r
            for r, number in enumerate(latest)
            if int(number) < exchange_number and r != self._rank
        ]


class Wait:
    """One rank's wait in one exchange. The code that waits keeps `missing_ranks` up to date.

    `missing_ranks` holds ranks in the group, and `ranks` translates those to ranks in the world.
    """

    def __init__(
        self,
        collective_key: CollectiveKey,
        rank: int,
        ranks: Sequence[int],
        timeout: float,
        exchange_number: int = 0,
        waiting_ranks: WaitingRanks | None = None,
    ) -> None:
        self.missing_ranks: Sequence[int] = ()
        self.is_cancelled: Callable[[], bool] | None = None  # polled in shared memory only
        self.timeout = get_timeout_seconds(timeout)
        self._key, self._rank, self._ranks = collective_key, rank, ranks
        self._exchange_number, self._waiting_ranks = exchange_number, waiting_ranks
        self._start_time = time.monotonic()
        self._warned = threading.Lock()  # acquired once, by the waiting thread or by the watcher

    def get_elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def check_deadline(self) -> None:
        """Warn after WARNING_DELAY_SECONDS, and raise after the timeout."""
        self.warn_if_due()
        if self.get_elapsed_seconds() >= self.timeout:
            raise self.create_timeout_error()

    def warn_if_due(self) -> None:
        elapsed = self.get_elapsed_seconds()
        if self._waiting_ranks and elapsed > min(WARNING_DELAY_SECONDS, self.timeout) / 4:
            self._waiting_ranks.register(self._exchange_number)
        if elapsed >= WARNING_DELAY_SECONDS and self._warned.acquire(blocking=False):
            warnings.warn(
                f"{self.subject} has waited {elapsed:.0f} s for {self._format_missing_ranks()}, "
                f"and will give up after {self.timeout:g} s. {_TIMEOUT_ADVICE}",
                SyncNormWarning,
                stacklevel=2,
            )

    def create_timeout_error(self) -> SyncNormError:
        return SyncNormError(
            f"{self.subject} timed out after {self.timeout:g} s of waiting for "
            f"{self._format_missing_ranks()}. {_TIMEOUT_ADVICE} If a rank is only slow, raise "
            "SYNCNORM_TIMEOUT. The running statistics are intact."
        )

    def create_lost_error(self, peers: Sequence[int]) -> SyncNormError:
        return SyncNormError(
            f"{self.subject} lost {self._format_peers(peers)}, which exited, was killed or gave "
            "up on this group; the first error in its log is the cause. The running statistics are "
            "intact: save a checkpoint and exit, or start a new process group."
        )

    def create_failure_error(self) -> SyncNormError:
        """For an error from a backend or a store, which may mean a timeout or a lost peer."""
        return (
            self.create_timeout_error()
            if self.get_elapsed_seconds() >= self.timeout
            else self.create_lost_error(self.missing_ranks)
        )

    def create_backend_error(self, error: Exception) -> SyncNormError:
        return SyncNormError(
            f"{self.subject} failed after {self.get_elapsed_seconds():.0f} s in a collective of "
            f"its process group: {error}\n{_TIMEOUT_ADVICE} The running statistics are intact."
        )

    @property
    def subject(self) -> str:
        return f"On rank {self._ranks[self._rank]}, {self._key.text}"

    def _format_missing_ranks(self) -> str:
        unregistered = (
            self._waiting_ranks.find_missing(self._exchange_number) if self._waiting_ranks else []
        )
        return self._format_peers(unregistered or self.missing_ranks)

    def _format_peers(self, peers: Sequence[int]) -> str:
        return format_ranks(self._ranks[peer] for peer in peers) if peers else "its peers"


class WatchedWait:
    """A block that waits in C++, and so cannot check its deadline. A thread warns instead."""

    def __init__(self, wait: Wait) -> None:
        self._wait = wait

    def __enter__(self) -> None:
        if _watcher_started.acquire(blocking=False):
            threading.Thread(target=_run_watcher, name="syncnorm-watcher", daemon=True).start()
        _watched_waits.add(self._wait)

    def __exit__(self, *error: object) -> None:
        _watched_waits.discard(self._wait)


_watched_waits: set[Wait] = set()
_watcher_started = threading.Lock()  # acquired once, by whoever starts the thread


def _run_watcher() -> None:
    while True:
        time.sleep(2.5 * POLL_SECONDS)
        _warn_about_long_waits()


def _warn_about_long_waits() -> None:
    """In `_run_watcher`, the loop variable would keep a wait and its group alive."""
    for wait in _watched_waits.copy():
        try:
            wait.warn_if_due()
        except SyncNormWarning as warning:  # a filter made it an error; nobody can catch it
            warnings.showwarning(warning, SyncNormWarning, __file__, 0)


def _reset_watcher() -> None:
    """A forked child has none of its parent's threads."""
    global _watcher_started
    _watcher_started = threading.Lock()
    _watched_waits.clear()


def call_with_timeout(store_call: Callable[[], Any], timeout: float) -> Any:
    """The result, or None on an error or after `timeout` seconds. The store's host may be dead."""
    results = []

    def call_store() -> None:
        with contextlib.suppress(RuntimeError):
            results.append(store_call())

    thread = threading.Thread(target=call_store, daemon=True)
    thread.start()
    thread.join(timeout)
    return results[0] if results else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_watcher)
