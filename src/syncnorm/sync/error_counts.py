"""Counts of invalid batches. The host reads the counts of a device without blocking."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from syncnorm.messages import COUNTED_FLAGS
from syncnorm.torch_internals.runtime import get_capture_query

WARNING_THRESHOLD = 10  # the value of `Skipping.compute_excess` at which a layer warns
COPY_INTERVAL_CALLS = 8  # calls between copies of the counts to the host; each costs an event
SKIPPED_UPDATES_MESSAGE = (
    "most of its recent batches held inf or NaN, so its running statistics have stopped "
    "following the data. One bad channel is enough"
)
SKIPPED_UPDATES_ADVICE = (
    "Find the first module whose output is not finite; a weight before this layer may be NaN"
)


class Skipping:
    """Notices that a layer skips more updates than it makes, however long it has trained before.

    Its counter, the excess, is plus one for a skipped update and minus one for a good one, and is
    never below zero.
    """

    def __init__(self) -> None:
        self.call_count = 0.0  # a good step only adds to this; the excess is computed when needed
        self._calls_seen = self._excess = 0.0
        self._skips_seen = 0
        self._warned = False

    def compute_excess(self, total_skips: int) -> float:
        """The current excess. `total_skips` counts all skipped updates so far."""
        calls = self.call_count - self._calls_seen
        skips = min(total_skips - self._skips_seen, calls)
        return max(min(skips, 1), self._excess + skips - (calls - skips))

    def add(self, skips: int) -> bool:
        """Record newly skipped updates. Returns True, once, when it is time to warn."""
        self._excess = self.compute_excess(self._skips_seen + skips)
        self._calls_seen, self._skips_seen = self.call_count, self._skips_seen + skips
        warn = self._excess >= WARNING_THRESHOLD and not self._warned
        self._warned |= warn
        return warn


class ErrorCounts:
    """The error counts of one layer in this process."""

    def __init__(self) -> None:
        self.skipping = Skipping()
        self.skipped_on_host = 0
        self.by_device: dict[torch.device, DeviceCounts] = {}

    def get_device_counts(self, device: torch.device) -> "DeviceCounts":
        return self.by_device.get(device) or self.by_device.setdefault(device, DeviceCounts(device))

    @property
    def skipped_updates(self) -> int:
        """Updates skipped for statistics that were not finite. Waits for the devices."""
        on_devices = sum(each.get_skipped_count() for each in list(self.by_device.values()))
        return self.skipped_on_host + on_devices


class DeviceCounts:
    """Kernels count skipped updates, batches of one value and desynchronized ranks in `counts`."""

    def __init__(self, device: torch.device) -> None:
        self._is_capturing = bool if device.type == "meta" else get_capture_query(device)
        # In a capture, every replay would zero the counts, and could reuse their memory.
        stream = _get_uncaptured_stream(device) if self._is_capturing() else nullcontext()
        with torch.inference_mode(False), stream:
            self.counts = torch.zeros(COUNTED_FLAGS, dtype=torch.int64, device=device)
        self.calls_until_poll = 0
        self._host_counts = [0] * COUNTED_FLAGS
        self._pending_copy: tuple[Tensor, torch.Event] | None = None

    def poll(self) -> list[int] | None:
        """How much the counts have grown, if they have and a copy has arrived. Never blocks.

        Polls alternate between starting a copy and reading it.
        """
        if self.counts.is_meta or self._is_capturing():
            return None
        if self._pending_copy is None:
            self._pending_copy = self._start_copy()
            return None
        copy, event = self._pending_copy
        if not event.query():
            return None
        previous, self._host_counts = self._host_counts, copy.tolist()
        self._pending_copy, self.calls_until_poll = None, COPY_INTERVAL_CALLS - 1
        if self._host_counts == previous:
            return None
        return [new - old for new, old in zip(self._host_counts, previous, strict=True)]

    def get_skipped_count(self) -> int:
        return 0 if self.counts.is_meta else int(self.counts[0])

    def _start_copy(self) -> tuple[Tensor, torch.Event]:
        copy = self.counts.to("cpu", non_blocking=True)  # into pinned memory
        return copy, torch.accelerator.current_stream(self.counts.device).record_event()


def _get_uncaptured_stream(device: torch.device) -> AbstractContextManager[Any]:
    """CUDA's default stream cannot be captured, and its allocator has cached the small blocks."""
    module = torch.get_device_module(device)
    stream = torch.cuda.default_stream(device) if device.type == "cuda" else module.Stream(device)
    return module.stream(stream)
