"""Ranks that are threads of one process."""

import threading
import time
from typing import Any

import torch
from torch import Tensor

from syncnorm.transports.base import CollectiveKey, Combine
from syncnorm.transports.checked import CheckedTransport
from syncnorm.transports.headers import Signature
from syncnorm.transports.waiting import DEFAULT_TIMEOUT_SECONDS, POLL_SECONDS, Wait


class ThreadGroup:
    """An all-gather of Python objects among `size` threads."""

    def __init__(self, size: int, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.size, self._timeout = size, timeout
        self.last_rank: int | None = None  # the last to arrive at the latest finished all-gather
        self._condition = threading.Condition()
        self._items: dict[int, Any] = {}
        self._exited_ranks: list[int] = []

    def all_gather(self, collective_key: CollectiveKey, rank: int, item: Any) -> list[Any]:
        """Every thread's `item`, in rank order. `collective_key` only names the wait in errors."""
        wait = Wait(collective_key, rank, range(self.size), self._timeout)
        with self._condition:
            items = self._items
            items[rank] = item
            if len(items) == self.size:
                self._items, self.last_rank = {}, rank
                self._condition.notify_all()
            try:
                while len(items) < self.size:
                    wait.missing_ranks = [peer for peer in range(self.size) if peer not in items]
                    if self._exited_ranks:
                        raise wait.create_lost_error(self._exited_ranks[:1])
                    wait.check_deadline()
                    self._condition.wait(POLL_SECONDS)
            except BaseException:
                if len(items) < self.size:
                    del items[rank]
                raise
        return [items[peer] for peer in range(self.size)]

    def leave(self, rank: int) -> None:
        """Any thread that waits for `rank`, now or later, gets an error."""
        with self._condition:
            self._exited_ranks.append(rank)
            self._condition.notify_all()


class ThreadTransport(CheckedTransport):
    """Each thread must call backward itself, and on the CPU, where backward stays on its thread."""

    def __init__(self, group: ThreadGroup, rank: int) -> None:
        super().__init__(rank, range(group.size))
        self._group = group

    def describe(self) -> str:
        return f"{self.size} threads of one process"

    def _gather(
        self, key: CollectiveKey, signature: Signature, message: Tensor, combine: Combine | None
    ) -> Tensor | None:
        header, start = (*signature, len(message)), time.monotonic()
        gathered = self._group.all_gather(key, self.rank, (header, message.clone()))
        self._latest_arrival = time.monotonic() - start, self._group.last_rank
        if any(other != header for other, _ in gathered):
            return None
        return torch.stack([row for _, row in gathered])

    def _disconnect(self) -> None:
        self._group.leave(self.rank)
