"""The protocol of transports that read messages on the host: desynchronized ranks get an error.

Each message is sent with a signature and its length. Only if these differ do the ranks exchange
their full headers, from which all reach the same decision (see `transports.headers`).
"""

import threading
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from syncnorm.errors import SyncNormError
from syncnorm.torch_internals.runtime import is_profiler_running
from syncnorm.transports.base import CollectiveKey, Combine, Transport, create_profiler_range
from syncnorm.transports.headers import (
    HEADER_SIGNATURE,
    Header,
    KeyRegistry,
    Signature,
    unpack_headers,
)
from syncnorm.transports.waiting import Cancelled


class CheckedTransport(Transport):
    """A subclass implements `_gather` and `describe`, and `_disconnect` if peers can be told."""

    def __init__(self, rank: int, ranks: Sequence[int]) -> None:
        self.rank, self.size, self.ranks = rank, len(ranks), ranks
        self._registry = KeyRegistry()
        self._lock = threading.RLock()
        # The lock excludes other threads. This excludes a signal handler on the same thread.
        self._active_key: CollectiveKey | None = None
        self._is_connected = False
        self._close_reason = ""
        self.notice_count = 0
        self._has_notice = False

    def all_gather(
        self,
        collective_key: CollectiveKey,
        message: Tensor,
        combine: Combine | None = None,
        forward_sequence_number: int = 0,
    ) -> Tensor:
        key = collective_key
        if not message.is_cpu or message.dtype is not torch.float64:
            rows = self.all_gather(key, message.cpu().double(), combine, forward_sequence_number)
            return rows.to(message.dtype).to(message.device)
        if message.dim() > 1:
            shape = message.shape
            flat_combine = None if combine is None else _flatten_combine(combine, shape)
            rows = self.all_gather(key, message.flatten(), flat_combine, forward_sequence_number)
            return rows.view(len(rows), *shape)
        with self._lock:
            if self._active_key is not None:
                raise self._create_reentrancy_error(key)
            try:
                self._active_key = key
                if not is_profiler_running():
                    return self._exchange(key, message, combine, forward_sequence_number)
                with create_profiler_range(key):
                    return self._exchange(key, message, combine, forward_sequence_number)
            finally:
                self._active_key = None

    def post_notice(self) -> None:
        """Increment `notice_count` on all ranks, in the next exchange that reaches all of them."""
        self._has_notice = True

    def get_checked_count(self) -> int:
        """A number that grows with each exchange that would deliver a notice."""
        return self.sequence_number

    def close(self, reason: str) -> None:
        """Reject further exchanges, and make peers that wait for this rank raise."""
        if not self._close_reason:
            self._close_reason, self._is_connected = reason, False
            self._disconnect()

    def reset_after_fork(self) -> None:
        """In a forked child: reject exchanges, and modify nothing that the parent still uses."""
        self._close_reason, self._is_connected = (
            "this process is a forked child of that rank",
            False,
        )
        self._registry, self._lock, self._active_key = KeyRegistry(), threading.RLock(), None

    def _connect(self, key: CollectiveKey) -> None:
        """Find the peers. If this fails, the next exchange tries again."""

    @abstractmethod
    def _gather(
        self, key: CollectiveKey, signature: Signature, message: Tensor, combine: Combine | None
    ) -> Tensor | None:
        """The gathered messages; or None on all ranks if their signatures or lengths differ."""

    def _disconnect(self) -> None:
        """Make peers that wait for this rank raise an error."""

    def _exchange(
        self,
        key: CollectiveKey,
        message: Tensor,
        combine: Combine | None,
        forward_sequence_number: int,
    ) -> Tensor:
        if not self._is_connected:
            self._check_open(key)
            self._connect(key)
            self._is_connected = True
        registry = self._registry
        header = registry.create_header(key, key.tag, message.numel(), forward_sequence_number)
        rows, agreed_number = self._gather_checked(registry, key, header, message, combine)
        self.sequence_number += 1
        registry.register(key, agreed_number, self.sequence_number)
        return rows

    def _gather_checked(
        self,
        registry: KeyRegistry,
        key: CollectiveKey,
        header: Header,
        message: Tensor,
        combine: Combine | None,
    ) -> tuple[Tensor, int]:
        """The gathered messages, and the key's first sequence number if any rank has one."""
        agreed_number, mismatch = header.first_sequence_number, None
        if has_notice := self._has_notice and not self._excludes_other_hosts(header.tag):
            header = header._replace(has_notice=True)
        try:
            rows = self._gather(key, header.signature, message, combine)
            if rows is None:
                headers = self._gather_headers(key, header)
                if (mismatch := registry.find_mismatch(headers)) is None:
                    agreed_number = max(each.first_sequence_number for each in headers.values())
                    has_notice = any(each.has_notice for each in headers.values())
                    rows = self._gather(key, (header.tag, 0, 0), message, combine)
        except Cancelled:
            raise
        except BaseException as error:  # a partial exchange would pair with the peers' next one
            self.close(f"an earlier exchange ended in {type(error).__name__}")
            raise
        if mismatch is not None:
            raise mismatch
        assert rows is not None, "the ranks have agreed on tag and length"
        if has_notice:
            self.notice_count, self._has_notice = self.notice_count + 1, False
        return rows, agreed_number

    def _excludes_other_hosts(self, tag: int) -> bool:
        """Whether a message with `tag` reaches only the ranks of this host, of several."""
        return False

    def _gather_headers(self, key: CollectiveKey, header: Header) -> dict[int, Header]:
        """The header of each rank, by its rank in the world."""
        return unpack_headers(self.ranks, self._gather(key, HEADER_SIGNATURE, header.pack(), None))

    def _check_open(self, key: CollectiveKey) -> None:
        if self._close_reason:
            raise SyncNormError(
                f"On rank {self.ranks[self.rank]}, {key.text} cannot use its group any more: "
                f"{self._close_reason}. Start a new process group, or go on alone "
                "`with syncnorm.local(model)`."
            )

    def _create_reentrancy_error(self, key: CollectiveKey) -> SyncNormError:
        assert self._active_key is not None
        return SyncNormError(
            f"On rank {self.ranks[self.rank]}, {key.text} was called while the same thread was "
            f"in the exchange of {self._active_key.text}, probably from a signal handler. Set a "
            "flag in the handler, and make the call from the training loop on all ranks."
        )


def _flatten_combine(combine: Combine, shape: torch.Size) -> Combine:
    """`combine` for messages of `shape` that are sent as vectors."""
    return lambda rows: combine(rows.view(len(rows), *shape)).flatten()
