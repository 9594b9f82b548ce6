"""Shared memory between the ranks of one host, and the compiled all-gather through it. Linux only.

The memory is an anonymous file: it has no name that could be left behind, and only its owner can
open it, through /proc. Each member locks one byte of it. The kernel releases the lock when the
member dies, however it dies, and a forked child does not inherit it.

In each round, a member posts its message in a slot, waits until all have posted, and copies their
messages. It alternates between two slots. Two are enough: no member can post round r + 2 before
every member has posted r + 1, and so has finished reading r.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from syncnorm.numba_support.compiling import compile_function, inlined
from syncnorm.numba_support.machine import (
    allocate_stack_words,
    clock_gettime,
    load_acquire,
    memcpy,
    sched_yield,
    store_release,
    usleep,
    words,
)
from syncnorm.transports.base import BUCKET_BITS
from syncnorm.transports.headers import Signature
from syncnorm.transports.waiting import POLL_SECONDS, Cancelled, Wait

# A slot starts with a header of int64, on a cache line of its own. The round number is written
# last. A member that aborts the round negates it.
_POSTED_ROUND, _TAG, _KEY_ID, _FORWARD_NUMBER, _LENGTH, _ARRIVAL_TIME = range(6)
_HEADER_BYTES = 64
CAPACITY = 8192 + 504  # float64 values in a slot: enough for 4,096 channels, in whole pages
_SLOT_BYTES = _HEADER_BYTES + 8 * CAPACITY

# A member's private state, an array of int64. _ROUND is the latest round that it has finished. For
# the latest message, _WAIT_TIME is in nanoseconds, and _LAST_INDEX is the member that arrived last.
_BASE_ADDRESS, _MEMBER_COUNT, _INDEX, _ROUND, _WAIT_TIME, _LAST_INDEX, _STATE_SIZE = range(7)

_PENDING, _MISMATCH = 0, -1
_SPIN_COUNT = 256  # a few microseconds
_YIELD_SECONDS = 0.01  # the layers of one step are rarely further apart than this
_MAX_SLEEP_SECONDS = 0.005
_CLOCK_MONOTONIC = 1


def compile_gather() -> None:
    """Compile the all-gather, or load it from the cache."""
    compile_function(_gather_round)


class Segment:
    """One member's view of a segment. Members are identified by their group ranks.

    `gather_round` is `_gather_round`, compiled. A caller may try it directly, and must call
    `gather` with the same message if it does not return a round number.
    """

    capacity = CAPACITY

    def __init__(self, name: str, pid: int, descriptor: int, max_members: int, rank: int) -> None:
        """Open the segment that process `pid` created, with room for `max_members`."""
        path = f"/proc/{pid}/fd/{descriptor}"
        if not os.readlink(path).startswith(f"/memfd:{name}"):
            raise OSError("/proc shows another process under that rank's process id")
        self._file = os.open(path, os.O_RDWR)
        self.close = weakref.finalize(self, os.close, self._file)
        size = max_members * (2 * _SLOT_BYTES + (4 << BUCKET_BITS))
        os.posix_fallocate(self._file, 0, size)  # lack of memory is an error now, not SIGBUS later
        self._memory = mmap.mmap(self._file, size)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._rank = rank
        self._state = (ctypes.c_int64 * _STATE_SIZE)()
        self.state_address = ctypes.addressof(self._state)
        self.gather_round = compile_function(_gather_round)

    def set_members(self, members: Sequence[int]) -> None:
        """Call this before the first `gather`, with the ranks that have opened the segment."""
        self.members, self.index = members, members.index(self._rank)
        self._state[:_ROUND] = [self._address, len(members), self.index]
        # A row for each member, which only that member writes. See `transports.comparison`.
        shape, offset = (len(members), 1 << BUCKET_BITS), 2 * len(members) * _SLOT_BYTES
        self.graph_counts = np.ndarray(shape, np.int32, self._memory, offset)

    @property
    def round_number(self) -> int:
        """The latest round that this member has finished."""
        return int(self._state[_ROUND])

    def acquire_liveness_lock(self) -> None:
        """Show that this rank is alive. Closing any descriptor of the segment releases the lock."""
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._rank)

    def gather(
        self, signature: Signature, message: Tensor, create_wait: Callable[[], Wait]
    ) -> Tensor | None:
        """The members' messages as rows, or None if their signatures or lengths differ.

        After `Cancelled` the message stays posted, and the next call finishes that round.
        """
        length = message.numel()
        rows = message.new_empty(len(self.members), length)
        for offset in range(0, length or 1, CAPACITY):
            buffers = message.data_ptr(), length, rows.data_ptr(), offset
            arguments = self.state_address, *signature, *buffers
            result = self.gather_round(*arguments, 0.0, POLL_SECONDS)
            if result == _PENDING:
                result = self._wait_for_members(arguments, create_wait())
            if result == _MISMATCH:
                self._state[_ROUND] += 1
                return None
        return rows

    def get_arrival(self) -> tuple[float, int]:
        """The seconds waited in the latest gather, and the member that arrived last."""
        return 1e-9 * self._state[_WAIT_TIME], self.members[self._state[_LAST_INDEX]]

    def get_tags(self) -> list[int]:
        """The members' tags in the latest finished round, until this rank posts the next one."""
        return [self._get_field(member, self.round_number, _TAG).value for member in self.members]

    def withdraw_message(self) -> bool:
        """Abort an unfinished round, so that a late peer cannot use it. False if there is none."""
        round_number = self.round_number + 1
        posted_round = self._get_field(self._rank, round_number)
        if is_posted := posted_round.value == round_number:
            posted_round.value = -round_number
        return is_posted

    def _wait_for_members(self, arguments: tuple[int, ...], wait: Wait) -> int:
        result, round_number = _PENDING, self.round_number + 1
        while result == _PENDING:
            # Locks are read before rounds, because a member may post its last message and exit.
            dead = {member for member in self.members if not self._is_alive(member)}
            rounds = {each: self._get_field(each, round_number).value for each in self.members}
            missing = wait.missing_ranks = [each for each in rounds if rounds[each] != round_number]
            if lost := [each for each in missing if each in dead or rounds[each] == -round_number]:
                # A member that arrived and then aborted is less likely to be the cause.
                raise wait.create_lost_error([each for each in lost if rounds[each] >= 0] or lost)
            if missing and wait.is_cancelled is not None and wait.is_cancelled():
                raise Cancelled
            if missing:
                wait.check_deadline()
            waited = POLL_SECONDS + wait.get_elapsed_seconds()
            result = self.gather_round(*arguments, waited, POLL_SECONDS)
        return result

    def _get_field(
        self, member: int, round_number: int, field: int = _POSTED_ROUND
    ) -> ctypes.c_int64:
        """One field in the header of the slot that `member` uses in that round."""
        slot = _compute_slot_address(self._address, self.members.index(member), round_number)
        return ctypes.c_int64.from_address(slot + 8 * field)

    def _is_alive(self, member: int) -> bool:
        if member == self._rank:
            return True
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, member)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return True
            raise
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, member)
        return False


def _gather_round(
    state_address: int, tag: int, key_id: int, forward_number: int, message: int, length: int,
    rows: int, offset: int, waited_seconds: float, timeout: float,
) -> int:  # fmt: skip
    """Copy each member's message into its row: up to CAPACITY values, starting at `offset`.

    Returns the positive round number on success. After _MISMATCH, or _PENDING at the `timeout`,
    the message stays posted and the next call continues the same round.
    """
    state, byte_count = words(state_address), 8 * min(length - offset, CAPACITY)
    round_number = state[_ROUND] + 1
    local_slot = _get_slot_address(state[_BASE_ADDRESS], state[_INDEX], round_number)
    local = words(local_slot)
    if load_acquire(local_slot) != round_number:
        local[_TAG], local[_KEY_ID], local[_FORWARD_NUMBER] = tag, key_id, forward_number
        local[_LENGTH], local[_ARRIVAL_TIME] = length, _get_nanoseconds()
        memcpy(local_slot + _HEADER_BYTES, message + 8 * offset, byte_count)
        store_release(local_slot, round_number)
    start_time, result, last_index, last_arrival_time = 0, round_number, 0, 0
    for index in range(state[_MEMBER_COUNT]):
        slot, spin_count = _get_slot_address(state[_BASE_ADDRESS], index, round_number), 0
        while load_acquire(slot) != round_number:
            spin_count += 1
            if spin_count < _SPIN_COUNT:
                continue
            start_time = start_time or _get_nanoseconds()
            elapsed = 1e-9 * (_get_nanoseconds() - start_time)
            if elapsed >= timeout:
                return _PENDING
            if waited_seconds + elapsed < _YIELD_SECONDS:
                sched_yield()  # with more ranks than cores, the peer needs this core
            else:  # sleeping lengthens a wait by a few percent at most
                usleep(int(1e6 * min((waited_seconds + elapsed) / 32, _MAX_SLEEP_SECONDS)))
        header = words(slot)
        if (
            header[_TAG] == tag
            and header[_KEY_ID] == key_id
            and header[_FORWARD_NUMBER] == forward_number
            and header[_LENGTH] == length
        ):
            memcpy(rows + 8 * (index * length + offset), slot + _HEADER_BYTES, byte_count)
        else:
            result = _MISMATCH
        if header[_ARRIVAL_TIME] > last_arrival_time:
            last_index, last_arrival_time = index, header[_ARRIVAL_TIME]
    if offset == 0:
        state[_WAIT_TIME], state[_LAST_INDEX] = last_arrival_time - local[_ARRIVAL_TIME], last_index
    if result != _MISMATCH:
        state[_ROUND] = round_number
    return result


def _compute_slot_address(base_address: int, index: int, round_number: int) -> int:
    return base_address + (2 * index + (round_number & 1)) * _SLOT_BYTES


_get_slot_address = inlined(_compute_slot_address)  # the same function, for compiled code


@inlined
def _get_nanoseconds() -> int:
    timespec = allocate_stack_words(2)
    clock_gettime(_CLOCK_MONOTONIC, timespec)
    return 1_000_000_000 * words(timespec)[0] + words(timespec)[1]
