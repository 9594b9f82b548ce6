"""Collectives through peer memory between the GPUs of one host, for SYNCNORM_TRANSPORT=peer.

Each is one launch of `peer_kernel`, which records a failure in host memory for a later call to
raise. The host waits for the device only at a key's first use, and before it passes a message that
the kernel cannot carry to the group's own collective.
"""

import contextlib
import copy
import itertools
import pickle
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm.errors import SyncNormError
from syncnorm.torch_internals import cuda
from syncnorm.torch_internals.runtime import get_group_timeout, is_profiler_running
from syncnorm.torch_internals.triton import Binary, current_stream, empty_on_gpu
from syncnorm.transports import peer_kernel as kernel
from syncnorm.transports.base import CollectiveKey, Combine, Transport, create_profiler_range
from syncnorm.transports.comparison import ComparingTransport
from syncnorm.transports.device import PEER_GROUP_PREFIX, DeviceTransport
from syncnorm.transports.headers import KeyRegistry, unpack_headers
from syncnorm.transports.waiting import Wait, WatchedWait, get_timeout_seconds

MAX_BYTES, NEW_KEY = kernel.CAPACITY * torch.float64.itemsize, kernel.NEW_KEY.value
VALIDATION_LENGTHS, VALIDATION_TIMEOUT_NS = (3, 515, 4099), 20 * 10**9
_SETTING, _SETUP_MESSAGE_BYTES = "SYNCNORM_TRANSPORT=peer", 4096
_UNAVAILABLE = f"Unset {_SETTING}. Peer memory is unavailable, because"
_UNKNOWN_KEY = CollectiveKey("a collective", "of compiled code or of another rank", "name unknown")

_transports_by_name = weakref.WeakValueDictionary[str, "PeerTransport"]()
_transport_indices = itertools.count()
# A peer or a CUDA graph may access a mailbox after its group is destroyed, so none is ever freed.
_mailboxes: list["Mailbox"] = []


class Mailbox:
    """Allocates on the current device, and compiles the kernel."""

    def __init__(self, rank: int, size: int) -> None:
        word_count = kernel.SLOTS.value + 2 * size * kernel.SLOT_WORDS.value
        status_count = kernel.STATUS_HEADERS.value + size * kernel.HEADER_WORDS.value
        self.words = torch.zeros(word_count, dtype=torch.int64, device="cuda")
        status = torch.zeros(status_count, dtype=torch.int64, device="cpu", pin_memory=True)
        self.status = status.numpy().data  # readable without waiting for the device
        options = {"num_warps": kernel.WARP_COUNT, "enable_fp_fusion": False}
        constants = size, 1 << (size - 1).bit_length()
        binary = Binary(kernel.exchange_messages, ["i64"] * 11, constants, options)
        self.launch_binary = binary.bind_grid(kernel.PROGRAM_COUNT.value, 1, 1)
        addresses = self.words.data_ptr(), status.data_ptr()
        self.last_arguments = rank, *addresses, *binary.trailing_arguments
        _mailboxes.append(self)

    def set_peers(self, storages: Sequence[torch.UntypedStorage]) -> None:
        """`storages` hold the `words` of all ranks, mapped for this device."""
        self._storages = storages
        addresses = torch.tensor([storage.data_ptr() for storage in storages], device="cpu")
        self.words[kernel.ADDRESSES.value :][: len(storages)].copy_(addresses)

    def launch(self, message: Tensor, output: Tensor, *arguments: int) -> None:
        """`arguments` are the kernel's, from `tag` to `timeout_ns`."""
        first = message.data_ptr(), output.data_ptr(), message.nbytes
        stream = current_stream(self.words.device.index)
        self.launch_binary((*first, *arguments, *self.last_arguments), stream)

    def read_key_numbers(self) -> tuple[int, list[int]]:
        """Wait for the stream. Returns the count of collectives and the last one's key numbers."""
        count = int(self.words[kernel.FINISHED.value]) // kernel.PROGRAM_COUNT.value
        slots = self.words[kernel.SLOTS.value :].view(2, len(self._storages), -1)[(count - 1) % 2]
        return count, [word & 0xFFFFFFFF for word in slots[:, kernel.KEY_NUMBER.value].tolist()]


class PeerTransport(DeviceTransport):
    """The first collective connects the ranks, through `host`. After a failure, all calls raise."""

    def __init__(self, group: dist.ProcessGroup, host: Transport, device: torch.device) -> None:
        super().__init__(group, None)
        self.timeout_ns = int(1e9 * get_timeout_seconds(get_group_timeout(group).total_seconds()))
        self.group_name = f"{PEER_GROUP_PREFIX}{next(_transport_indices)}"
        _transports_by_name[self.group_name] = self
        self.fallback, self._host = DeviceTransport(group, None), host
        self._device_index, self._registry = device.index, KeyRegistry(is_process_per_rank=True)
        self._keys_by_tag = weakref.WeakValueDictionary[int, CollectiveKey]()
        self._stream: torch.cuda.Stream | None = None  # of the latest launch; None until connected
        self._stream_handle, self._setup_error = -1, ""
        self._sequence_increment = 1  # 0 after a capture, since the host cannot count replays

    def all_gather(
        self,
        collective_key: CollectiveKey,
        message: Tensor,
        combine: Combine | None = None,
        forward_sequence_number: int = 0,
        sums: bool = False,
    ) -> Tensor:
        """With `sums`, this is `all_reduce_in_place`."""
        key, index, output = collective_key, self._device_index, message
        if (
            key.registry is self._registry
            and message.dtype is torch.float64
            and (byte_count := message.nbytes) <= MAX_BYTES
            and cuda.get_current_device() == index
            and (stream := current_stream(index)) == self._stream_handle
            and not (self._mailbox.status[0] or cuda.is_capturing() or is_profiler_running())
        ):
            if not sums:
                strides = byte_count // 8, *message.stride()
                output = empty_on_gpu((self.size, *message.shape), strides, torch.float64)
            self.sequence_number += self._sequence_increment
            arguments = (
                message.data_ptr(), output.data_ptr(), byte_count, key.tag, sums,
                key.first_sequence_number, forward_sequence_number, self.timeout_ns,
            )  # fmt: skip
            self._mailbox.launch_binary(arguments + self._mailbox.last_arguments, stream)
            return output
        with torch.cuda.device(index), create_profiler_range(key):
            return self.run_exchange(key, message, sums, forward_sequence_number)

    def all_reduce_in_place(self, key: CollectiveKey, message: Tensor, number: int = 0) -> None:  # type: ignore[override]
        self.all_gather(key, message, None, number, True)

    def all_reduce(self, key: CollectiveKey, message: Tensor, number: int = 0) -> Tensor:
        return self.all_gather(key, message, None, number, True)[None]

    def exclude_from_comparison(self, collective_key: CollectiveKey) -> None:
        """Connect now, since a compiled graph's first run may use a CUDA graph's memory pool."""
        self._keys_by_tag[collective_key.tag] = collective_key
        with contextlib.suppress(SyncNormError):  # The graph's collective raises it.
            self.connect()

    def describe(self) -> str:
        return "peer memory, because SYNCNORM_TRANSPORT=peer; layers are compared on the device"

    def connect(self) -> None:
        if self._setup_error:
            raise SyncNormError(self._setup_error)
        if self._stream is None:
            if cuda.is_capturing():
                raise SyncNormError("SYNCNORM_TRANSPORT=peer needs a step before a graph capture.")
            with torch.cuda.device(self._device_index), torch.inference_mode(False):
                try:
                    self._mailbox = _connect_mailboxes(self._host, self.fallback)
                except SyncNormError as error:
                    self._setup_error = str(error)
                    raise
                self._stream = torch.cuda.current_stream()

    def check_status(self) -> None:
        if self._stream is None or not self._mailbox.status[0]:
            return
        outcome, abort, *words = self._mailbox.status.tolist()
        fields, headers = list(itertools.batched(words, kernel.HEADER_WORDS.value)), {}
        keys = [self._keys_by_tag.get(high << 32 | low, _UNKNOWN_KEY) for low, high, *_ in fields]
        wait = Wait(keys[self.rank], self.rank, self.ranks, self.timeout_ns / 1e9)
        if outcome == kernel.OVERLAP.value:
            raise SyncNormError("A CUDA graph ran concurrently with a collective of its group.")
        if outcome == kernel.ABORTED.value:
            raise wait.create_lost_error([abort - 1])
        if outcome == kernel.TIMED_OUT.value:
            wait.missing_ranks = [rank for rank, header in enumerate(fields) if min(header) < 0]
            raise wait.create_timeout_error()
        for rank, key, header in zip(self.ranks, keys, fields, strict=True):
            first, forward = (0 if n == NEW_KEY else n - (n >> 31 << 32) for n in header[4:])
            tag = ~abs(hash((*header[:2], header[3])))  # negative, since the length is in bytes
            described = self._registry.create_header(key, tag, header[2], forward)
            headers[rank] = described._replace(first_sequence_number=first)
        raise self._registry.find_mismatch(headers) or wait.create_failure_error()

    def run_exchange(self, key: CollectiveKey, message: Tensor, sums: bool, number: int) -> Tensor:
        """`number` is the forward sequence number. Compiled code passes `_UNKNOWN_KEY`."""
        is_eager = key is not _UNKNOWN_KEY
        output = message if sums and is_eager else _create_output(message, self.group_name, sums)
        self.connect()
        self.check_status()
        self._wait_for_previous_stream()
        if capturing := cuda.is_capturing():
            self.sequence_number, self._sequence_increment, number = 0, 0, min(number, 0)
        self.sequence_number += self._sequence_increment
        tag, key_number = kernel.TAG_IN_MESSAGE.value, 0
        if is_eager:
            tag, self._keys_by_tag[key.tag] = key.tag, key
            is_registered = key.registry is self._registry
            key_number = key.first_sequence_number if is_registered else NEW_KEY * (not capturing)
        falls_back = message.dtype is not torch.float64 or message.nbytes > MAX_BYTES
        operation = sums | kernel.HEADER_ONLY.value * falls_back
        self._mailbox.launch(message, output, tag, operation, key_number, number, self.timeout_ns)
        # The group's collective would hang if the sizes differ, so it waits for the comparison.
        if key_number == NEW_KEY or (falls_back and not capturing):
            with WatchedWait(Wait(key, self.rank, self.ranks, self.timeout_ns / 1e9)):
                count, key_numbers = self._mailbox.read_key_numbers()
            self.check_status()
            if key_number == NEW_KEY:
                self._register_key(key, count, key_numbers)
        if falls_back and not sums:
            return self.fallback.all_gather(copy.copy(key), message)
        if falls_back:
            self.fallback.all_reduce_in_place(copy.copy(key), output.copy_(message))
        return output

    def _wait_for_previous_stream(self) -> None:
        """Launches share the mailbox, so they must not overlap."""
        if current_stream(self._device_index) != self._stream_handle:
            previous, self._stream = self._stream, torch.cuda.current_stream()
            self._stream_handle = self._stream.cuda_stream
            with torch.cuda.stream(previous):
                is_previous_capturing = cuda.is_capturing()
            if previous is not None and is_previous_capturing == cuda.is_capturing():
                self._stream.wait_stream(previous)

    def _register_key(self, key: CollectiveKey, count: int, key_numbers: list[int]) -> None:
        """Give `key` its peers' number. If it is new on all ranks, compare its origins first."""
        if set(key_numbers) == {NEW_KEY}:
            packed = self._registry.create_header(key, key.tag, 0, 0).pack()
            rows = self._host.all_gather(CollectiveKey(key.text, "first use", "header"), packed)
            if error := self._registry.find_mismatch(unpack_headers(self.ranks, rows)):
                raise error
        elif max(key_numbers) == NEW_KEY:
            return  # A peer's compiled code sent 0, so that peer would not learn the number.
        self._registry.register(key, max(n * (n > NEW_KEY) for n in key_numbers), count)


def _connect_mailboxes(host: Transport, reference: Transport) -> Mailbox:
    """Map the mailboxes and validate the kernel against `reference`, or raise on all ranks."""
    mailbox: Mailbox

    def run_on_all_ranks(stage: str, function: Callable[[], Any]) -> list[Any]:
        try:
            result = "", function()
        except Exception as error:
            result = f"rank {host.ranks[host.rank]} could not {stage}: {error}"[:800], None
        data = bytearray(pickle.dumps(result).ljust(_SETUP_MESSAGE_BYTES))
        key = CollectiveKey(_SETTING, "setup", stage)
        rows = host.all_gather(key, torch.frombuffer(data, dtype=torch.float64))
        errors, values = zip(*(pickle.loads(row.tobytes()) for row in rows.numpy()), strict=True)
        if reason := next(filter(None, errors), None):
            raise SyncNormError(f"{_UNAVAILABLE} {reason}")
        return list(values)

    def create_mailbox() -> Any:
        nonlocal mailbox
        mailbox = Mailbox(host.rank, host.size)
        return cuda.export_storage(mailbox.words.untyped_storage())

    def open_peers() -> None:
        local, pairs = mailbox.words.untyped_storage(), enumerate(handles)
        mailbox.set_peers([local if r == host.rank else cuda.open_storage(h) for r, h in pairs])

    if isinstance(host, ComparingTransport):  # A rank without the variable is in a comparison.
        host.compare_keys(CollectiveKey(_SETTING, "setup", "all ranks"), torch.empty(0), 0)
    if len(host_names := set(run_on_all_ranks("get the host name", socket.gethostname))) > 1:
        raise SyncNormError(f"{_UNAVAILABLE} the group spans {len(host_names)} hosts.")
    handles = run_on_all_ranks("create a mailbox", create_mailbox)
    run_on_all_ranks("open its peers' memory", open_peers)
    run_on_all_ranks("validate the kernel", lambda: _validate_kernel(mailbox, reference))
    return mailbox


def _validate_kernel(mailbox: Mailbox, reference: Transport) -> None:
    """`reference` runs first, since it would hang if a peer's launch had raised."""
    values = torch.arange(max(VALIDATION_LENGTHS), dtype=torch.float64, device="cuda")
    key, results = CollectiveKey(_SETTING, "setup", "validation"), []
    rows = reference.all_gather(key, values.div_(3 + reference.rank))
    for length, operation in itertools.product(VALIDATION_LENGTHS, (0, kernel.SUM.value)):
        expected = (sum(rows[1:], rows[0]) if operation else rows)[..., :length]
        output = expected.new_zeros(expected.shape)
        mailbox.launch(values[:length], output, length, operation, 0, 0, VALIDATION_TIMEOUT_NS)
        results.append((output, expected))
    if not all(itertools.starmap(torch.equal, results)):
        raise RuntimeError("its results differ from those of the group's own all-gather")


@torch.library.custom_op("syncnorm::peer_collective", mutates_args=())
def run_compiled_collective(message: Tensor, group_name: str, sums: bool) -> Tensor:
    transport = _transports_by_name[group_name]
    with torch.cuda.device(message.device):
        return transport.run_exchange(_UNKNOWN_KEY, message.contiguous(), sums, 0)


@run_compiled_collective.register_fake
def _create_output(message: Tensor, group_name: str, sums: bool) -> Tensor:
    size = _transports_by_name[group_name].size
    return message.new_empty(message.shape if sums else (size, *message.shape))
