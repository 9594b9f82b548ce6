"""Horovod's ranks. This module is imported only after the user has imported `horovod.torch`."""

import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import horovod.torch as hvd
import torch
from horovod.common.exceptions import HorovodInternalError
from torch import Tensor

from syncnorm.errors import SyncNormError
from syncnorm.transports.base import (
    WORKER_PROCESS_MESSAGE,
    CollectiveKey,
    Combine,
    StoredGroup,
    Transport,
    format_ranks,
)
from syncnorm.transports.checked import CheckedTransport
from syncnorm.transports.headers import Signature
from syncnorm.transports.waiting import DEFAULT_TIMEOUT_SECONDS, POLL_SECONDS, Wait

# Horovod pairs operations by name. With a name for each layer, desynchronized ranks would wait
# forever; with one name their messages pair up, and the headers show the difference.
_OPERATION_NAME = "syncnorm"
_MIN_SLEEP_SECONDS = 5e-5

_transports: dict[tuple[int, ...], "HorovodTransport"] = {}
_handle_map: object = None  # Horovod makes a new one in each `hvd.init`, as in an elastic reset
_lock = threading.RLock()


class HorovodFailure(SyncNormError, HorovodInternalError):
    """Also Horovod's own error, which is what makes `hvd.elastic.run` recover."""


class HorovodTransport(CheckedTransport):
    """One all-gather of flat vectors. Their lengths may differ, so a mismatch breaks nothing."""

    def __init__(self, process_set: Any) -> None:
        super().__init__(process_set.rank(), tuple(process_set.ranks))
        self._registry.is_process_per_rank = True
        self.process_set = process_set
        self.pid = os.getpid()

    def describe(self) -> str:
        return "Horovod, because it is initialized and no torch process group is"

    def _gather(
        self, key: CollectiveKey, signature: Signature, message: Tensor, combine: Combine | None
    ) -> Tensor | None:
        header = message.new_tensor([*signature, len(message)])
        local_message = torch.cat([header, message])
        wait = Wait(key, self.rank, self.ranks, DEFAULT_TIMEOUT_SECONDS)
        gathered = self._all_gather(local_message, wait)
        self._latest_arrival = wait.get_elapsed_seconds(), None
        if len(gathered) != self.size * len(local_message):
            return None
        headers, rows = gathered.view(self.size, -1).tensor_split([len(header)], dim=1)
        return rows.contiguous() if (headers == header).all() else None

    def _all_gather(self, local_message: Tensor, wait: Wait) -> Tensor:
        if self.size == 2:  # among more, Horovod does not tell who is missing
            wait.missing_ranks = [1 - self.rank]
        try:
            # Horovod's thread resizes the result, which it may not do to an inference tensor.
            with torch.inference_mode(False):
                handle = hvd.allgather_async(local_message, _OPERATION_NAME, self.process_set)
            while not hvd.poll(handle):  # `synchronize` alone has no time limit
                wait.check_deadline()
                time.sleep(min(_MIN_SLEEP_SECONDS + wait.get_elapsed_seconds() / 16, POLL_SECONDS))
            gathered: Tensor = hvd.synchronize(handle)
        except (HorovodInternalError, ValueError) as error:
            raise HorovodFailure(str(wait.create_lost_error(wait.missing_ranks))) from error
        return gathered

    def _disconnect(self) -> None:
        """Horovod cannot withdraw from one operation. Peers learn of it when this rank exits."""


def get_transport(group: Any) -> Transport | None:
    """The transport of a process set, of stored ranks, or with None of all ranks."""
    global _handle_map
    # Built without its PyTorch extension, Horovod imports all the same, and is empty.
    if not (hasattr(hvd, "is_initialized") and hvd.is_initialized()):
        if group is None or isinstance(group, StoredGroup):
            return None
        raise SyncNormError("it has a process set, but Horovod is not initialized. Call `hvd.init`")
    process_set = hvd.global_process_set if group is None else _resolve_process_set(group)
    ranks = tuple(process_set.ranks)
    if len(ranks) == 1:
        return None
    with _lock:
        if _handle_map is not hvd.mpi_ops._handle_map:
            _handle_map = hvd.mpi_ops._handle_map
            _transports.clear()
        if ranks not in _transports:
            _transports[ranks] = HorovodTransport(process_set)
        transport = _transports[ranks]
    if transport.pid != os.getpid():
        raise SyncNormError(WORKER_PROCESS_MESSAGE)
    transport.process_set = process_set  # it may have been removed and added again
    return transport


def create_process_sets(parts: Sequence[Sequence[int]]) -> Any:
    """Register a process set for each part that has none, and return the one with this rank."""
    try:
        sets = [_find_process_set(part) or hvd.add_process_set(list(part)) for part in parts]
    except ValueError as error:
        raise SyncNormError(
            f"On rank {hvd.rank()}, Horovod could not add process sets ({error}). Start it with "
            "`hvd.init(process_sets='dynamic')`."
        ) from error
    return next(process_set for process_set in sets if process_set.included())


def _resolve_process_set(group: Any) -> Any:
    suggested_fix = "Give it a process set with `syncnorm.convert(model, process_group=...)`"
    if isinstance(group, StoredGroup) and group.ranks:
        ranks, group = group.ranks, _find_process_set(group.ranks)
        if group is None:
            raise SyncNormError(
                f"it was saved with a group of {format_ranks(ranks)}, and Horovod has no such "
                f"process set. {suggested_fix}"
            )
    if not isinstance(group, hvd.ProcessSet):
        raise SyncNormError(f"its process group was destroyed. {suggested_fix}")
    if group.process_set_id is None:
        raise SyncNormError(
            "its process set is not registered. Pass it to `hvd.init` or `hvd.add_process_set`"
        )
    if not group.included():
        raise SyncNormError(
            f"its process set holds {format_ranks(group.ranks)} and not this rank. "
            "Pass each rank the set that it is in, as `syncnorm.subgroups(size)` returns it"
        )
    return group


def _find_process_set(ranks: Sequence[int]) -> Any:
    """The process set of exactly these ranks, or None. Horovod has no public list of them."""
    for number, members in hvd.mpi_ops._basics._get_process_set_ids_and_ranks().items():
        if members == list(ranks):
            process_set = hvd.ProcessSet(members)
            process_set.process_set_id = number
            return process_set
    return None
