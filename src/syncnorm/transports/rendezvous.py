"""An all-gather of small JSON values through a group's store, with a timeout.

Each rank writes one key. Rank 0 reads them all and publishes the list, so the number of calls
grows with the number of ranks and not with its square.

A store can outlive a destroyed group or an elastic restart, and hold the keys of earlier attempts.
So rank 0 starts each attempt with a random session name, under which all other keys live. Another
rank trusts a session once the published list holds its own random token.
"""

import contextlib
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from syncnorm.errors import SyncNormError
from syncnorm.torch_internals.runtime import get_group_backend
from syncnorm.transports.waiting import POLL_SECONDS, Wait, WatchedWait, call_with_timeout

_PROBE_TAG = 0x53594E43
_FIRST_PROBE_SECONDS, _PROBE_INTERVAL_SECONDS = 0.5, 2.0
_JOIN, _WITHDRAWN = "join", "withdrawn"


def has_usable_store(group: dist.ProcessGroup) -> bool:
    """False if the group has no store, or only a placeholder, as an MPI group does."""
    try:
        store = group.get_group_store()
        return store is not None and store.check(["syncnorm"]) is not None
    except dist.DistError:  # the store exists, and the rendezvous will report its failure
        return True
    except RuntimeError:
        return False


def is_disconnected(gloo_backend: Any, peer: int) -> bool:
    """Gloo rejects a receive on a closed connection."""
    try:
        gloo_backend.recv([torch.empty(1, device="cpu")], peer, _PROBE_TAG)
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def open_rendezvous(group: dist.ProcessGroup, namespace: str, wait: Wait) -> Iterator["Rendezvous"]:
    """One attempt at a rendezvous. If the block raises, the peers get an error too."""
    rendezvous = Rendezvous(group, namespace, wait)
    try:
        with WatchedWait(wait):  # a store call blocks while the process that hosts it is stopped
            yield rendezvous
    except BaseException:
        call_with_timeout(rendezvous.withdraw, 1)
        raise


class Rendezvous:
    """Call `join` first. After that `store` is private to the session, and `gather` works."""

    def __init__(self, group: dist.ProcessGroup, namespace: str, wait: Wait) -> None:
        self._group, self._wait = group, wait
        self._rank, self._size = group.rank(), group.size()
        self._root_store = dist.PrefixStore(f"syncnorm/{namespace}", group.get_group_store())
        self.store: Any = None
        self._session = ""
        self._is_stale = False  # whether the session has failed or gone on without this attempt
        self._tokens: list[str] = []
        self._arrived_keys: set[str] = set()  # the keys that rank 0 has found
        self._lost_ranks: Sequence[int] = [self._rank]
        self._next_probe_time = _FIRST_PROBE_SECONDS

    def join(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order."""
        record = [secrets.token_hex(6), value]

        def follow_latest_session() -> list[Any] | None:
            # The latest name is read first: rank 0 may finish this session and start another.
            latest = _read_json(self._root_store, "session")
            records = self._fetch_values(_JOIN) if self._session else None
            if records is not None:
                if len(records) == self._size and records[self._rank][0] == record[0]:
                    return records
                self._is_stale = True
            if latest and latest != self._session:
                self._enter_session(latest, record)
            elif self._session and not self._is_stale:
                self._raise_if_failed()
            return None

        with self._translate_store_errors():
            if self._rank == 0:
                self._enter_session(secrets.token_hex(8), record)
                self._root_store.set("session", json.dumps(self._session))
                self._wait.missing_ranks = range(1, self._size)
                records = self._poll_until_complete(lambda: self._collect_values(_JOIN))
            else:
                self._wait.missing_ranks = [0]
                records = self._poll_until_complete(follow_latest_session)
        self._tokens = [token for token, _ in records]
        return [value for _, value in records]

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order. Each `topic` can be used once."""
        with self._translate_store_errors():
            self.store.set(f"{topic}/{self._rank}", json.dumps(value))
            return self._poll_until_complete(
                lambda: self._fetch_values(topic) if self._rank else self._collect_values(topic)
            )

    def withdraw(self) -> None:
        if self._session and self._rank == 0:
            self.store.set("lost", json.dumps(self._lost_ranks))
        elif self._session:
            self.store.set(f"{_JOIN}/{self._rank}", json.dumps(_WITHDRAWN))

    def _enter_session(self, session: str, record: list[Any]) -> None:
        self._session, self.store = session, dist.PrefixStore(session, self._root_store)
        self._is_stale = self.store.check(["lost"])
        self.store.set(f"{_JOIN}/{self._rank}", json.dumps(record))

    def _collect_values(self, topic: str) -> list[Any] | None:
        """On rank 0: publish all values if they are there, or else which ranks are missing."""
        keys = [f"{topic}/{rank}" for rank in range(self._size)]
        if self.store.check(keys):
            self._arrived_keys.update(keys)
        elif self._wait.get_elapsed_seconds() > min(POLL_SECONDS, self._wait.timeout / 2):
            self._arrived_keys.update(
                [k for k in set(keys) - self._arrived_keys if self.store.check([k])]
            )
        else:
            return None
        present = [key for key in keys if key in self._arrived_keys]
        stored = dict(zip(present, map(json.loads, self.store.multi_get(present)), strict=True))
        values = [stored.get(key) for key in keys]
        absent = [rank for rank, key in enumerate(keys) if key not in stored]
        # A rank that came and gave up waiting for an absent one is not the cause.
        missing = absent or [rank for rank, value in enumerate(values) if value == _WITHDRAWN]
        self._wait.missing_ranks = missing
        self.store.set(topic, json.dumps({"missing": missing} if missing else {"values": values}))
        return None if missing else values

    def _fetch_values(self, topic: str) -> list[Any] | None:
        """On other ranks: the values, if rank 0 has published them."""
        published = _read_json(self.store, topic) or {}
        missing = [] if self._is_stale else published.get("missing", [])
        self._wait.missing_ranks = [rank for rank in missing if rank != self._rank] or [0]
        values: list[Any] | None = published.get("values")
        return values

    def _poll_until_complete(self, get_values: Callable[[], list[Any] | None]) -> list[Any]:
        start, max_sleep = (
            time.monotonic(),
            POLL_SECONDS * max(1, self._size / 32),
        )  # limits the store's load
        while (values := get_values()) is None:
            self._wait.check_deadline()
            if self._wait.get_elapsed_seconds() >= self._next_probe_time:
                self._next_probe_time = self._wait.get_elapsed_seconds() + _PROBE_INTERVAL_SECONDS
                self._probe_peers()
            time.sleep(min(0.001 + (time.monotonic() - start) / 8, max_sleep))
        self._wait.missing_ranks = ()
        return values

    @contextlib.contextmanager
    def _translate_store_errors(self) -> Iterator[None]:
        try:
            yield
        except SyncNormError:
            raise
        except RuntimeError as error:  # the process that hosts the store has died or stopped
            raise self._wait.create_failure_error() from error

    def _probe_peers(self) -> None:
        """Raise if a peer has given up or died."""
        if self._tokens and self._rank == 0:
            texts = self.store.multi_get([f"{_JOIN}/{rank}" for rank in range(self._size)])
            if withdrawn := [
                r for r, text in enumerate(texts) if self._tokens[r] not in text.decode()
            ]:
                raise self._record_lost_ranks(withdrawn)
        elif self._tokens:
            self._raise_if_failed()
        backend = get_group_backend(self._group, torch.device("cpu"))
        # A debugging wrapper would complain that ranks have made different numbers of calls.
        if not issubclass(type(backend), dist.ProcessGroupGloo):
            return
        if os.environ.get("TORCH_GLOO_LAZY_INIT", "0") != "0":  # a receive would wait to connect
            return
        for peer in {0, *self._wait.missing_ranks} - {self._rank}:
            if is_disconnected(backend, peer):
                raise self._record_lost_ranks([peer])

    def _raise_if_failed(self) -> None:
        if lost := _read_json(self.store, "lost"):
            raise self._record_lost_ranks(lost)

    def _record_lost_ranks(self, peers: Sequence[int]) -> SyncNormError:
        self._lost_ranks = peers
        return self._wait.create_lost_error(peers)


def _read_json(store: "dist.Store", key: str) -> Any:
    """The JSON value of `key`, or None. A plain `get` would block until the key exists."""
    return json.loads(store.get(key)) if store.check([key]) else None
