"""The synchronization state of one layer, function call or tool."""

import threading
import warnings
from typing import Any

import torch
from torch import Tensor

from syncnorm.errors import SyncNormError, SyncNormWarning, escape_unprintable
from syncnorm.messages import DESYNCHRONIZED, NON_FINITE, ONE_VALUE
from syncnorm.sync.error_counts import SKIPPED_UPDATES_ADVICE, SKIPPED_UPDATES_MESSAGE, ErrorCounts
from syncnorm.sync.modes import Modes, joined
from syncnorm.transports.base import CollectiveKey, Transport, create_layer_origin, format_ranks
from syncnorm.transports.headers import DESYNCHRONIZED_ADVICE
from syncnorm.transports.lookup import check_group, get_transport, get_world_rank


class _GroupOverride(threading.local):
    """Lets threads simulate ranks: once it is set, every context uses this group."""

    group: Any = None


thread_group_override = _GroupOverride()


class SyncContext:
    """`kind` is the type of its owner ("batch norm"), and `path` the module path, if known."""

    whole_channels = 0  # the running statistics' channels, if the input holds only some of them

    def __init__(self, kind: str, group: Any = None, path: str = "") -> None:
        check_group(group)
        self.kind, self.group, self.path = kind, group, path
        self.modes = Modes()
        self.key_origin = create_layer_origin()
        self.error_counts = ErrorCounts()
        self._collective_keys: dict[tuple[str, str], CollectiveKey] = {}
        self._key_name = ""

    def get_name(self) -> str:
        """The kind and the path. The name stays fixed once an exchange has succeeded with it."""
        if self.has_exchanged():
            return self._key_name
        path = self.path or self.find_path()
        return f"{self.kind} '{escape_unprintable(path)}'" if path else self.kind

    def has_exchanged(self) -> bool:
        return any(key.first_sequence_number for key in list(self._collective_keys.values()))

    def find_twin_position(self) -> tuple[int, int]:
        """See `KeyOrigin.twin_position`. (0, 0) if the twins cannot be identified."""
        return 0, 0

    def find_path(self) -> str:
        """Search for the module path if `path` is empty. Returns "" if the search fails."""
        return ""

    def format_error(self, error_message: str) -> str:
        """An error message that names the rank and this context."""
        return f"On rank {get_world_rank(self.group)}, {self.get_name()}: {error_message}."

    def get_transport(self, device: torch.device) -> Transport | None:
        """None if there are no other ranks to exchange with."""
        if self.modes.local or self.modes.alone or joined.active:
            return None
        return self.get_group_transport(device)

    def get_group_transport(self, device: torch.device) -> Transport | None:
        """Like `get_transport`, but it ignores modes such as that of `syncnorm.local`."""
        try:
            return get_transport(thread_group_override.group or self.group, device)
        except SyncNormError as error:
            raise SyncNormError(self.format_error(str(error))) from None

    def check_group_is_joined(self, device: torch.device) -> None:
        """Inside `whole_batch`, running statistics would silently miss the ranks outside it."""
        transport = None if self.modes.alone else self.get_group_transport(device)
        if transport is not None and (missing := set(transport.ranks) - set(joined.ranks)):
            error_message = (
                f"its statistics are to pool with {format_ranks(sorted(missing))}, but it runs "
                "inside a `whole_batch` whose group lacks them"
            )
            raise SyncNormError(
                self.format_error(f"{error_message}. Give both the same `process_group`")
            )

    def get_collective_key(self, direction: str, detail: str) -> CollectiveKey:
        """The key of a collective. Until one succeeds, it is rebuilt with the current name."""
        collective_key = self._collective_keys.get((direction, detail))
        if collective_key is None or not collective_key.first_sequence_number:
            self._key_name = self.get_name()
            self.key_origin.twin_position = self.find_twin_position()
            collective_key = self._collective_keys[direction, detail] = CollectiveKey(
                self._key_name, direction, detail, self.key_origin
            )
        return collective_key

    def check_flags(self, flags: int, when: str = "") -> None:
        """Count a skipped update, or raise, as the flags of merged statistics ask."""
        self.error_counts.skipped_on_host += bool(flags & NON_FINITE)
        if flags & DESYNCHRONIZED:
            error_message = f"another rank was at a different layer{when}, so nothing was stored"
            raise SyncNormError(f"{self.format_error(error_message)} {DESYNCHRONIZED_ADVICE}")
        if flags & ONE_VALUE:
            raise ValueError(self.format_error(self.describe_one_value_error(when)))
        if flags & NON_FINITE:
            self._record_skipped_updates(1)

    def _record_skipped_updates(self, skip_count: int) -> None:
        if self.error_counts.skipping.add(skip_count):
            warnings.warn(
                self.format_error(f"{SKIPPED_UPDATES_MESSAGE}. {SKIPPED_UPDATES_ADVICE}"),
                SyncNormWarning,
                stacklevel=2,
            )

    def describe_one_value_error(self, when: str) -> str:
        return f"expected more than 1 value, but got 1{when}"

    def poll_error_counts(self, device: torch.device) -> Tensor:
        """The tensor in which kernels on `device` count errors. Earlier errors raise here."""
        error_counts = self.error_counts
        device_counts = error_counts.by_device.get(device) or error_counts.get_device_counts(device)
        error_counts.skipping.call_count += 1
        device_counts.calls_until_poll -= 1
        if device_counts.calls_until_poll <= 0 and (increments := device_counts.poll()):
            skip_count, one_value_count, desynchronized_count = increments
            self._record_skipped_updates(skip_count)
            if desynchronized_count and (transport := self.get_group_transport(device)):
                transport.check_status()
            flags = ONE_VALUE * bool(one_value_count) | DESYNCHRONIZED * bool(desynchronized_count)
            self.check_flags(flags, " in an earlier step")
        return device_counts.counts
