"""What ranks compare to decide that they are in the same collective, and the error if they are not.

A key's tag identifies layer, direction and width. Keys with equal tags are distinguished by the
sequence number of their first collective. In that first collective they have no number yet, so
ranks compare the creation order of layers and the call sites of unnamed functions instead. Layers
with equal tags are called twins.
"""

import struct
import weakref
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from syncnorm.errors import SyncNormError
from syncnorm.transports.base import (
    NEEDS_INPUT_GRADIENT,
    UNDER_NO_GRAD,
    CollectiveKey,
    format_ranks,
)

DESYNCHRONIZED_ADVICE = (
    "Every rank must reach the same layers in the same order, forward and backward. "
    "Likely causes:\n"
    "  - one rank runs an extra forward (validation, logging, tracing): "
    "use `with syncnorm.local(model)`, or for layers eval mode;\n"
    "  - loaders differ in length: iterate over `syncnorm.even_batches(loader)`;\n"
    "  - a branch depends on the data or the rank: take it on all ranks, "
    "with an empty batch where there is no data;\n"
    "  - layers are dropped at random (layer drop): draw from a generator that has the same seed "
    "on all ranks;\n"
    "  - ranks that share samples in a group or instance norm hold different numbers of samples: "
    "give each its part of every sample;\n"
    "  - two threads exchange on one group: give each a process group of its own;\n"
    "  - one rank skips backward, or its loss leaves a layer out: "
    "add `0 * output.sum()` to its loss."
)
_BACKWARD_ORDER_ADVICE = (
    "Their backward passes belong to different forward calls. When a layer runs more than once "
    "before backward, every rank must call backward on the results in the same order, or add up "
    "the losses and call it once."
)
_EVAL_ADVICE = (
    "A rank that validates must call `model.eval()` first, or use `with syncnorm.local(model)`."
)
_MODEL_ORDER_ADVICE = (
    "Several layers have this name, and the ranks first call them in different orders. Create and "
    "call the models in the same order on all ranks, or give their layers distinct paths by "
    "converting them together: `syncnorm.convert(nn.ModuleDict(...))`."
)
_CALL_SITE_ADVICE = (
    "The ranks make this call from different lines, so it may be two calls in different orders. "
    "Use one order on all ranks, and pass each logical call its own `name=`. Calls with the same "
    "`name=` may come from any line."
)
_ALREADY_MIXED = "An earlier call has already mixed their values, so discard this step."
_GRAD_MODES = {NEEDS_INPUT_GRADIENT: "training", UNDER_NO_GRAD: "under no_grad"}

# The integers that accompany every message: tag, identity of the key, forward sequence number.
type Signature = tuple[int, int, int]
HEADER_SIGNATURE = (1, 0, 0)  # of the exchange in which ranks send their packed headers

_TEXT_BYTES = 480
_PACKED_HEADER = struct.Struct(f"<9q{_TEXT_BYTES}s")
_MAX_LAYERS_PER_TAG = 64
_MAX_TAGS = 1 << 14  # bounds the memory of a program that generates a new name in every step


class Header(NamedTuple):
    """The collective that one rank is in. A sequence number of 0 is unknown, and matches any."""

    tag: int  # negative if a device is about to send the message
    length: int  # in values, or for a device in bytes
    first_sequence_number: int
    forward_sequence_number: int
    inversion_count: int  # at first use: layers with this tag that are newer but were used earlier
    twin_index: int
    twin_count: int
    call_site_hash: int
    has_notice: bool
    text: str

    @property
    def signature(self) -> Signature:
        first_use_hash = self.inversion_count ^ (self.twin_index << 8) ^ self.call_site_hash
        key_id = (self.first_sequence_number or ~first_use_hash) ^ (self.has_notice << 48)
        return self.tag, key_id, self.forward_sequence_number

    def pack(self) -> Tensor:
        """A message that has the same length on every rank."""
        text = self.text.encode()
        if len(text) > _TEXT_BYTES:
            text = b"..." + text[3 - _TEXT_BYTES :]
        packed = bytearray(_PACKED_HEADER.pack(*self[:-1], text))
        return torch.frombuffer(packed, dtype=torch.float64)


def unpack_headers(ranks: Sequence[int], rows: Tensor | None) -> dict[int, Header]:
    """The header of each of `ranks`, from the gathered results of `Header.pack`."""
    assert rows is not None, "packed headers all have one signature and one length"
    headers = {}
    for rank, row in zip(ranks, rows, strict=True):
        *numbers, text = _PACKED_HEADER.unpack(row.numpy().tobytes())
        headers[rank] = Header._make([*numbers, text.rstrip(b"\0").decode(errors="ignore")])
    return headers


class KeyRegistry:
    """Numbers the keys of one sequence of collectives, and decides whether headers match."""

    def __init__(self, is_process_per_rank: bool = False) -> None:
        self.is_process_per_rank = is_process_per_rank  # threads see each other's layers as twins
        self._layer_keys = weakref.WeakValueDictionary[int, CollectiveKey]()  # by first number
        self._creation_orders: dict[int, deque[tuple[int, ...]]] = {}  # by tag

    def create_header(
        self, key: CollectiveKey, tag: int, length: int, forward_sequence_number: int
    ) -> Header:
        first = key.first_sequence_number if key.registry is self else 0
        used_earlier = () if first else self._creation_orders.get(key.tag, ())
        inversion_count = sum(order >= key.origin.creation_order for order in used_earlier)
        numbers = tag, length, first, forward_sequence_number, inversion_count
        twin_position = key.origin.twin_position if self.is_process_per_rank else (0, 0)
        return Header(*numbers, *twin_position, key.origin.call_site_hash, False, key.text)

    def register(self, key: CollectiveKey, agreed_number: int, sequence_number: int) -> None:
        """Record a successful collective. `agreed_number` is 0 if the key was new on all ranks."""
        if key.registry is self:
            return
        key.first_sequence_number, key.registry = agreed_number or sequence_number, self
        if not key.origin.creation_order:
            return
        # A copy takes over the number of its original, which then counts as unused.
        if (replaced := self._layer_keys.get(key.first_sequence_number)) not in (None, key):
            replaced.registry = None
        self._layer_keys[key.first_sequence_number] = key
        if not agreed_number:
            if len(self._creation_orders) >= _MAX_TAGS:
                self._creation_orders.clear()
            orders = self._creation_orders.setdefault(key.tag, deque(maxlen=_MAX_LAYERS_PER_TAG))
            orders.append(key.origin.creation_order)

    def find_mismatch(self, headers: Mapping[int, Header]) -> SyncNormError | None:
        """The error for ranks with different signatures, or None if they may go on.

        They may if a rank has copied or reloaded a layer, or repeats a call from another line.
        """
        values = headers.values()
        first_numbers = {header.first_sequence_number for header in values} - {0}
        if (
            len({(header.tag, header.length) for header in values}) > 1
            or len(first_numbers) > 1
            or len({header.forward_sequence_number for header in values} - {0}) > 1
        ):
            return _describe_mismatch(headers)
        if first_numbers:
            return None
        # A rank with more twins than its peers may have built the additional ones at any time.
        twin_positions = {(header.twin_count, header.twin_index) for header in values}
        if len(twin_positions) > len({count for count, _ in twin_positions}) == 1:
            details = {
                rank: f"{header.text}, unused layer {header.twin_index + 1} of {header.twin_count}"
                for rank, header in headers.items()
            }
            return _create_error(details, _MODEL_ORDER_ADVICE)
        if len({header.inversion_count for header in values}) > 1:
            details = {
                rank: f"{header.text}, first called after {header.inversion_count} newer layers"
                for rank, header in headers.items()
            }
            return _create_error(details, f"{_MODEL_ORDER_ADVICE} {_ALREADY_MIXED}")
        if len({header.call_site_hash for header in values} - {0}) > 1:
            details = {rank: f"{header.text}, without a name" for rank, header in headers.items()}
            return _create_error(details, _CALL_SITE_ADVICE)
        return None


def _describe_mismatch(headers: Mapping[int, Header]) -> SyncNormError:
    """An error that lists each rank's collective. Where texts are equal, it adds what differs."""
    by_text = defaultdict(set)
    for header in headers.values():
        by_text[header.text].add(header)
    details, advice = {}, DESYNCHRONIZED_ADVICE
    for rank, header in headers.items():
        detail, similar = header.text, by_text[header.text]
        first, forward = header.first_sequence_number, header.forward_sequence_number
        if len({(other.length, other.tag < 0) for other in similar}) > 1:
            detail += f", sending {header.length} {'bytes' if header.tag < 0 else 'values'}"
        elif first and len({other.first_sequence_number for other in similar} - {0}) > 1:
            detail += f", the one first used in exchange {first}"
        elif forward and len({other.forward_sequence_number for other in similar} - {0}) > 1:
            detail += f", {_GRAD_MODES.get(forward, f'for the forward call of exchange {forward}')}"
            advice = _EVAL_ADVICE if forward in _GRAD_MODES else _BACKWARD_ORDER_ADVICE
        details[rank] = detail
    return _create_error(details, advice)


def _create_error(details: Mapping[int, str], advice: str) -> SyncNormError:
    ranks_by_detail = defaultdict(list)
    for rank, detail in details.items():
        ranks_by_detail[detail].append(rank)
    lines = "".join(f"  {format_ranks(ranks)}: {text}\n" for text, ranks in ranks_by_detail.items())
    return SyncNormError(
        f"Ranks are out of step, so no statistics were pooled or stored:\n{lines}{advice}"
    )
