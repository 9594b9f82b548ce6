"""The comparison of the ranks' keys on the host, before each collective on an accelerator.

NCCL pairs whichever collectives come next, and hangs if their sizes differ or a peer is absent.
Comparing first gives those ranks the errors that CPU ranks get, without waiting for the device. A
comparison is an exchange of empty messages with a negative tag. Unless SYNCNORM_COMPARE is "all",
it stays within a host.

A compiled or captured graph runs no Python, so it cannot compare. A rank that puts a layer in a
graph excludes that layer from comparisons, and increments its shared counter for the layer's
`bucket`. While all ranks compile the same layers, their counters are equal at every comparison.
A rank that finds a peer's counter above its own is running eagerly what that peer runs in a graph.
It sets its counter to `_EXCLUDED`, which ends comparisons for that bucket on all ranks.
"""

from collections import Counter
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm.errors import SyncNormError, escape_unprintable, warn_once
from syncnorm.torch_internals.ddp import is_training_under_ddp
from syncnorm.torch_internals.runtime import get_capture_query
from syncnorm.torch_internals.tensors import has_memory
from syncnorm.transports.base import BUCKET_BITS, CPU, Arrival, CollectiveKey
from syncnorm.transports.headers import (
    HEADER_SIGNATURE,
    Header,
    KeyRegistry,
    Signature,
    unpack_headers,
)
from syncnorm.transports.hosts import HostTransport, get_comparison_scope
from syncnorm.transports.waiting import POLL_SECONDS, Cancelled, Wait

_EMPTY_MESSAGE = torch.empty(0, dtype=torch.float64, device=CPU)
DDP_ADVICE = (
    "Eager and compiled ranks order their collectives differently relative to DDP's, which would "
    "corrupt the gradients. Compile on all ranks with `fullgraph=True`, and raise "
    "`torch.compiler.config.recompile_limit` or pass `dynamic=True`"
)
_EXCLUDED = 2**31 - 1
_DESCRIPTIONS = {
    "off": "layers are not compared",
    "host": "layers are compared within each host",
    "all": "layers are compared among all ranks",
}


class ComparingTransport(HostTransport):
    """Comparisons share the channel of host messages, so the two cannot be mistaken for a match."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self._scope = ""  # a key of `_DESCRIPTIONS`, after the first comparison
        self._comparison_registry = KeyRegistry(is_process_per_rank=True)
        self._comparison_number = 0
        self._is_capturing = get_capture_query(torch.accelerator.current_accelerator() or CPU)
        self._graph_counts = Counter[int]()  # by bucket
        self._excluded_buckets: set[int] = set()

    @property
    def is_comparing(self) -> bool:
        return self._scope != "off"

    def describe_comparison(self) -> str:
        is_one_host = len(self._hosts) == 1 and self.is_comparing
        return _DESCRIPTIONS["all" if is_one_host else self._scope or "host"]

    def compare_keys(
        self, key: CollectiveKey, message: Tensor, forward_sequence_number: int
    ) -> int:
        """Wait for the peers' host processes, and raise if they are desynchronized, late or lost.

        Returns a sequence number that is equal on all ranks, or 0 if `key` is not compared.
        """
        registry = self._comparison_registry
        if (
            self._scope == "off"
            or registry in key.origin.in_graph_of
            or key.bucket in self._excluded_buckets
        ):
            return 0
        if self._is_capturing() or (type(message) is not Tensor and not has_memory(message)):
            self.exclude_from_comparison(key)
            return 0
        byte_count = message.nbytes
        tag = ~((key.tag ^ byte_count) << BUCKET_BITS | key.bucket)
        with self._lock:
            if self._active_key is not None:
                raise self._create_reentrancy_error(key)
            try:
                self._active_key = key
                if (
                    key.registry is registry
                    and self._scope == "host"
                    and not (self._has_notice and len(self._hosts) == 1)
                    and (segment := self._segment)
                ):
                    round_number: int = segment.gather_round(
                        segment.state_address, tag, key.first_sequence_number,
                        forward_sequence_number, 0, 0, 0, 0, 0.0, POLL_SECONDS,
                    )  # fmt: skip
                    if round_number > 0:
                        return round_number
                return self._compare_headers(key, tag, byte_count, forward_sequence_number)
            except BaseException as error:
                self._active_key = None
                self._close_if_message_is_posted(error)
                raise
            finally:
                self._active_key = None

    def exclude_from_comparison(self, key: CollectiveKey) -> None:
        """Stop comparing the keys of `key.origin`, because a graph holds its collectives.

        As the group's first use, this waits for the peers in the handshake, unless it is exported.
        """
        with self._lock:
            if not (self._scope or torch.compiler.is_exporting()):
                self._start_comparing(key)
            if self._comparison_registry not in key.origin.in_graph_of:
                key.origin.in_graph_of.add(self._comparison_registry)
                self._graph_counts[key.bucket] += 1
                self._publish_count(key.bucket)

    def get_checked_count(self) -> int:
        if len(self._hosts) == 1 and self._segment is not None:
            return self._segment.round_number
        return self.sequence_number + self._comparison_number * (self._scope == "all")

    def get_comparison_arrival(self) -> Arrival:
        """The wait time and the last group rank of the latest comparison."""
        if self._scope == "host" and self._segment is not None:
            return self._segment.get_arrival()
        return self._latest_arrival if self._scope == "all" else (0.0, None)

    def reset_after_fork(self) -> None:
        super().reset_after_fork()
        self._scope, self._comparison_registry = "", KeyRegistry()

    def _compare_headers(
        self, key: CollectiveKey, tag: int, byte_count: int, forward_sequence_number: int
    ) -> int:
        """The slow path, which can connect, wait long, and explain a mismatch."""
        if not self._scope:
            self._start_comparing(key)
        if self._scope == "off":
            return 0
        self._check_open(key)
        registry = self._comparison_registry
        header = registry.create_header(key, tag, byte_count, forward_sequence_number)
        try:
            if self._segment is not None and self._is_obsolete(self._segment.index, tag):
                raise Cancelled
            _, agreed_number = self._gather_checked(registry, key, header, _EMPTY_MESSAGE, None)
        except Cancelled:
            if is_training_under_ddp():
                raise SyncNormError(
                    f"On rank {self.ranks[self.rank]}, {key.text} runs eagerly under DDP, but "
                    f"another rank runs it compiled. {DDP_ADVICE}."
                ) from None
            key.origin.in_graph_of.add(registry)
            self._excluded_buckets.add(key.bucket)
            self._publish_count(key.bucket)
            return 0
        self._comparison_number += 1
        if self._scope == "host" and self._segment is not None:
            self._comparison_number = self._segment.round_number
        registry.register(key, agreed_number, self._comparison_number)
        return self._comparison_number

    def _start_comparing(self, key: CollectiveKey) -> None:
        if (scope := get_comparison_scope()) not in _DESCRIPTIONS:
            value = escape_unprintable(scope)
            raise SyncNormError(f"SYNCNORM_COMPARE={value} is not one of host, all and off.")
        self._check_open(key)
        if not self._hosts:
            self._run_handshake(key, is_for_comparison=True)
        if "off" in self._comparison_scopes:
            self._scope = "off"
        elif self._compares_across_hosts():
            self._scope = "all"
        else:
            self._scope = "off" if self._segment is None else "host"
            for bucket in self._graph_counts:
                self._publish_count(bucket)
            if self._comparison_scopes == {"all"} and len(self._hosts) > 1:
                warn_once("SYNCNORM_COMPARE=all needs gloo, which could not connect the hosts.")
            if self._lacks_shared_memory():
                warn_once(
                    f"syncnorm cannot compare layers on this host: {self._no_segment_reason}."
                )

    def _compares_across_hosts(self) -> bool:
        if self._scope:
            return self._scope == "all"
        return self._comparison_scopes == {"all"} and self._links is not None

    def _publish_count(self, bucket: int) -> None:
        if self._scope == "host" and (segment := self._segment) is not None:
            count = _EXCLUDED if bucket in self._excluded_buckets else self._graph_counts[bucket]
            segment.graph_counts[segment.index, bucket] = count

    def _is_obsolete(self, member_index: int, tag: int) -> bool:
        """Whether that member's `tag` is of a comparison that some rank skips."""
        if tag >= 0 or self._segment is None:
            return False
        counts = self._segment.graph_counts[:, ~tag % (1 << BUCKET_BITS)]
        return bool(counts.max() > min(counts[member_index], _EXCLUDED - 1))

    def _excludes_other_hosts(self, tag: int) -> bool:
        return len(self._hosts) > 1 and tag < 0 and not self._compares_across_hosts()

    def _gather_in_host(
        self, signature: Signature, message: Tensor, create_wait: Callable[[], Wait]
    ) -> Tensor | None:
        """A round that holds an obsolete comparison is discarded, and the others repeat theirs."""
        if (segment := self._segment) is None:
            return super()._gather_in_host(signature, message, create_wait)

        def is_cancelled() -> bool:
            return self._is_obsolete(segment.index, signature[0])

        def create_cancellable_wait() -> Wait:
            wait = create_wait()
            wait.is_cancelled = is_cancelled
            return wait

        while (rows := segment.gather(signature, message, create_cancellable_wait)) is None:
            if not any(self._is_obsolete(*member) for member in enumerate(segment.get_tags())):
                return None
            if is_cancelled():
                raise Cancelled
        return rows

    def _gather_headers(self, key: CollectiveKey, header: Header) -> dict[int, Header]:
        if (segment := self._segment) is None or not self._is_mismatch_within_host():
            return super()._gather_headers(key, header)
        rows = segment.gather(HEADER_SIGNATURE, header.pack(), lambda: self._create_wait(key))
        return unpack_headers([self.ranks[member] for member in segment.members], rows)
