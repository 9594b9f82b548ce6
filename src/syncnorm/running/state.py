"""The state of running moments on one rank, and the exchange that merges it with other ranks'.

One exchange serves any number of modules. Each has a section of the message; see `kernels.py`.
The length never depends on what a rank has to send, so every call pairs with every other.
Messages are CPU tensors whatever the module's device, since exact counts need the host anyway.
"""

import functools
import threading
from collections.abc import Sequence
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from syncnorm.errors import SyncNormError
from syncnorm.ops.recomputation import Originals
from syncnorm.running.buffers import Buffers
from syncnorm.running.host_moments import HostMoments, compute_weights, merge_moments
from syncnorm.running.kernels import CHECKSUM_MISMATCH, load_kernels
from syncnorm.sync.collectives import CPU
from syncnorm.sync.context import SyncContext
from syncnorm.sync.modes import joined
from syncnorm.transports.lookup import get_transport

type Update = tuple[RunningState, np.ndarray, float | None]  # with a batch's record and a half-life


class _Workspace:
    """The preallocated arguments of one module's kernels. The exchange lock protects them."""

    def __init__(self, empty: HostMoments) -> None:
        self.empty_record = empty.pack_record()
        length, count_width = len(self.empty_record), np.size(empty.count)
        self.section, self.merged = np.zeros(1 + 2 * length), np.zeros(1 + 3 * length)
        self.section_tensor = torch.from_numpy(self.section)
        _, self.batch, self.total = np.split(self.merged[1:], 3)
        self.counts, self.weights = np.zeros(2 * count_width), np.zeros(2 * count_width)
        self.history: list[np.ndarray] = []  # the result of `Buffers.read_arrays`


class RunningState:
    """The history, which all ranks share, is in buffers. This rank's unsent samples are not.

    While an exchange waits for peers, other threads can still read and add unsent samples.
    """

    def __init__(self, context: SyncContext, buffers: Buffers) -> None:
        self.context, self.buffers = context, buffers
        self.lock = threading.RLock()  # held briefly, for any access
        self.exchange_lock = threading.RLock()  # acquired first, to change the history
        self.is_exchanging = False
        self.workspace = _Workspace(buffers.empty_moments)
        # The mean and variance that each call of a RunningNorm inside a checkpoint has used.
        self.checkpointed_moments: Originals[tuple[Tensor, Tensor]] = Originals()
        self._unsent: HostMoments | None = None
        self._in_flight: HostMoments | None = None  # in a running exchange, or in a failed one
        # In a deep copy that inherited unsent samples: the checksum of the history at that time.
        self._checksum_at_copy: int | None = None
        # The result of the latest `export_tensors`, and the checksum of what it held then.
        self._exported: tuple[dict[str, Tensor], int] | None = None

    def copy_history(self, validate: bool = False) -> HostMoments:
        with self.lock:
            return self.read_history(validate).copy()

    def read_history(self, validate: bool = False) -> HostMoments:
        """The history without a copy of its arrays. Call this and use them under a lock."""
        if self._exported is not None:
            self._load_exported_if_changed()
        history = self.buffers.read_history(validate)
        checksum = self._checksum_at_copy
        if checksum is not None and checksum != history.compute_checksum():
            # Other code has written to the buffers of this copy, as weight averaging does. The
            # values come from the original, whose history will include the copied samples.
            self._unsent = self._checksum_at_copy = None
        return history

    def get_unsent(self) -> HostMoments | None:
        with self.lock:
            if self._checksum_at_copy is not None or self._exported is not None:
                self.read_history()
            return _merge_optional(self._in_flight, self._unsent)

    def copy_samples(self) -> tuple[HostMoments, HostMoments | None]:
        """The validated history, and the unsent samples of the same instant."""
        with self.lock:
            return self.copy_history(validate=True), self.get_unsent()

    def add_unsent(self, batch: HostMoments) -> None:
        with self.lock:
            self._load_exported_if_changed()
            # A signal handler on this thread re-enters the lock. If its `sync` has sent the unsent
            # samples during the merge, the merge is repeated.
            while True:
                merged = _merge_optional(previous := self._unsent, batch)
                if self._unsent is previous:
                    self._unsent, self._checksum_at_copy, self._exported = merged, None, None
                    return

    def copy_from(self, source: "RunningState") -> None:
        history, unsent = source.copy_samples()
        self.load_history(history)
        if unsent is not None:
            self._unsent, self._checksum_at_copy = unsent, history.compute_checksum()

    def load_history(self, history: HostMoments, keep_unsent: bool = False) -> None:
        with self.exchange_lock, self.lock:
            self._overwrite_history(history)
            if not keep_unsent:
                self._unsent = self._in_flight = None
            self._checksum_at_copy = None

    def refresh_buffers(self) -> None:
        """Make the buffers valid for normalizing. Normally this does not wait for a device."""
        self._load_exported_if_changed()
        self.buffers.refresh()

    def export_tensors(self, moments: HostMoments, device: torch.device) -> dict[str, Tensor]:
        """A state dict's tensors for `moments`, which include unsent samples.

        They cannot be the buffers. Weight averaging writes to a state dict's tensors, so until the
        next update, a write to them counts as a load.
        """
        tensors = self.buffers.encode_tensors(moments, device)
        self._exported = None if device.type == "meta" else (tensors, moments.compute_checksum())
        return dict(tensors)

    def begin_exchange(self, batch: np.ndarray) -> None:
        """Fill the workspace's section. Unsent samples stay unsent if the exchange fails."""
        workspace = self.workspace
        with self.lock:
            if self._exported is not None or self._checksum_at_copy is not None:
                self.read_history()
            if self._unsent is not None:
                self._checksum_at_copy = None
                # Inside `whole_batch` each rank updates its history alone. Unsent samples differ
                # between the ranks, so they wait for an exchange outside it.
                if not joined.active:
                    in_flight = _merge_optional(self._in_flight, self._unsent)
                    self._in_flight, self._unsent = in_flight, None
            unsent = self._in_flight.pack_record() if self._in_flight else workspace.empty_record
            history = workspace.history = self.buffers.read_arrays()
            section, counts = workspace.section, workspace.counts
            if not load_kernels().pack_section(*history, unsent, batch, section, counts):
                self.read_history(validate=True)  # raises with the cause
            section[0] = crc32(history[1], crc32(history[0], crc32(counts)))

    def finish_exchange(self, half_life: float | None) -> np.ndarray:
        """Merge the exchanged samples into the history, and return the record of the batches."""
        workspace = self.workspace
        if half_life is not None:
            old_counts = np.split(workspace.counts, 2)[1].astype(np.uint64)
            new_counts = workspace.total[len(old_counts) : 2 * len(old_counts)].astype(np.uint64)
            workspace.weights[:] = np.ravel(compute_weights(old_counts, new_counts, half_life))
        with self.lock:
            self._in_flight = self._exported = None
            load_kernels().update_history(*workspace.history, workspace.total, workspace.weights)
            self.buffers.write_arrays(workspace.history)
        batch = workspace.batch.copy()
        batch[0] = workspace.total[0]
        return batch

    def _load_exported_if_changed(self) -> None:
        if self._exported is not None:
            tensors, checksum = self._exported
            if (moments := self.buffers.decode_tensors(tensors)).compute_checksum() != checksum:
                self._unsent = self._in_flight = self._checksum_at_copy = None
                self._overwrite_history(moments)

    def _overwrite_history(self, history: HostMoments) -> None:
        self.buffers.repair()
        self._exported = None
        self.buffers.write_history(history)


def _merge_optional(first: HostMoments | None, second: HostMoments | None) -> HostMoments | None:
    return merge_moments(first, second) if first and second else first or second


def has_peers(context: SyncContext) -> bool:
    """Whether other ranks may hold samples too. This does not communicate."""
    try:
        return not context.modes.alone and get_transport(context.group, CPU) is not None
    except SyncNormError:  # its group was destroyed
        return True


def exchange_moments(updates: Sequence[Update], description: str) -> list[np.ndarray]:
    """Update every history, or none if this fails. All ranks must pass the same `description`.

    Returns:
        For each update, a new record of all ranks' batches. Its first `skipped` includes that of
        the unsent samples.
    """
    acquired: list[RunningState] = []
    try:
        for state, _, _ in updates if len(updates) == 1 else sorted(updates, key=_get_lock_order):
            state.exchange_lock.acquire()
            if state.is_exchanging:
                state.exchange_lock.release()
                reason = (
                    "an exchange was started inside another one on the same thread, probably by a "
                    "signal handler. Set a flag there, and call `sync()` from the training loop"
                )
                raise SyncNormError(state.context.format_error(reason))
            acquired.append(state)
            state.is_exchanging = True
        return _exchange_locked(updates, description)
    finally:
        for state in acquired:
            state.is_exchanging = False
            state.exchange_lock.release()


def _get_lock_order(update: Update) -> int:
    return id(update[0])


def _exchange_locked(updates: Sequence[Update], description: str) -> list[np.ndarray]:
    context, workspaces = updates[0][0].context, []
    transport = context.get_transport(CPU)
    for state, batch, _ in updates:
        state.begin_exchange(batch)
        workspaces.append(state.workspace)
    messages, message = workspaces[0].section, workspaces[0].section_tensor
    if len(workspaces) > 1:
        messages = np.concatenate([workspace.section for workspace in workspaces])
        message = torch.from_numpy(messages)
    if transport is not None:
        key = context.get_collective_key(description, "update")
        combine = functools.partial(_combine_messages, workspaces)
        messages = transport.all_gather(key, message, combine).numpy()
    _merge_messages(workspaces, messages)
    for state, _, _ in updates:
        if state.workspace.merged.item(0) == CHECKSUM_MISMATCH:
            raise _create_history_error(state)
    return [state.finish_exchange(half_life) for state, _, half_life in updates]


def _merge_messages(workspaces: Sequence[_Workspace], messages: np.ndarray) -> None:
    length, start = messages.shape[-1], 0
    for workspace in workspaces:
        load_kernels().merge_sections(
            messages.ravel(), length, start, workspace.counts, workspace.weights, workspace.merged
        )
        start += len(workspace.section)


def _combine_messages(workspaces: Sequence[_Workspace], messages: Tensor) -> Tensor:
    """Reduce messages to one, for a transport that merges on the way."""
    _merge_messages(workspaces, messages.numpy())
    sections = [workspace.merged[: len(workspace.section)] for workspace in workspaces]
    return torch.from_numpy(np.concatenate(sections))


def _create_history_error(state: RunningState) -> SyncNormError:
    count = np.max(state.copy_history().count)
    reason = (
        f"the ranks hold different histories (this one has {count} samples), so nothing was "
        "stored. Load the same state on every rank, and pass `per_rank=True` to `merge` if each "
        "rank merges its own moments. Before the group starts, update with `sync=False`"
    )
    return SyncNormError(state.context.format_error(reason))
