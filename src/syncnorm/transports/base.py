"""The interface of a transport, the key that identifies a collective, and chained transports."""

import copy
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from syncnorm.errors import escape_unprintable
from syncnorm.messages import sum_messages

type Combine = Callable[[Tensor], Tensor]
type Arrival = tuple[float, int | None]  # seconds waited, and the group rank that arrived last

CPU = torch.device("cpu")

# A forward that updates running statistics passes one of these as `forward_sequence_number`, so
# that a rank that validates without `eval()` gets an error when it meets a rank that trains.
NEEDS_INPUT_GRADIENT, UNDER_NO_GRAD = -1, -2

BUCKET_BITS = 11
_MAX_CREATION_DEPTH = 8
_creation_counter = itertools.count()

WORKER_PROCESS_MESSAGE = (
    "it runs in a forked child or a DataLoader worker, which is not a rank. "
    "Use `with syncnorm.local(model)` there, or for layers eval mode"
)


@dataclass(frozen=True)
class StoredGroup:
    """An unpickled process group. It resolves to the live group that has exactly these ranks."""

    ranks: tuple[int, ...]


@dataclass(slots=True, eq=False)
class KeyOrigin:
    """The layer or function call that owns some keys. It distinguishes keys with equal text."""

    creation_order: tuple[int, ...] = ()  # of a layer, comparable within one process
    twin_position: tuple[int, int] = (0, 0)  # of an unused layer: (index, count) among its twins
    call_site_hash: int = 0  # of the file name and line of an unnamed function call
    in_graph_of: set[object] = field(default_factory=set)  # see `transports.comparison`


def create_layer_origin(original: KeyOrigin | None = None) -> KeyOrigin:
    """A copy sorts directly after its `original`, so that one rank alone may copy a model."""
    prefix = () if original is None else original.creation_order[: _MAX_CREATION_DEPTH - 1]
    return KeyOrigin((*prefix, next(_creation_counter)))


def hash_text(text: str) -> int:
    """A hash of 36 bits, so that a float64 holds the sum of 131,072 hashes exactly."""
    return int(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9], 16)


class CollectiveKey:
    """The sender, direction and width of a collective. All ranks must agree on it.

    Reuse a key for repeated calls. Layers of two models can have the same `text`, and so the same
    `tag`. Their keys differ in `first_sequence_number`, which `registry` assigns in the first
    successful collective and which is 0 before that. `bucket` is a short hash of the sender.
    """

    __slots__ = (
        "__weakref__", "bucket", "first_sequence_number", "origin", "registry", "tag", "text"
    )  # fmt: skip

    def __init__(
        self, sender: str, direction: str, detail: str, origin: KeyOrigin | None = None
    ) -> None:
        self._initialize(escape_unprintable(f"{sender} ({direction}, {detail})"), origin)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A copy or a pickle keeps only the text."""
        return None, {"text": self.text}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self._initialize(state[1]["text"], None)

    def _initialize(self, text: str, origin: KeyOrigin | None) -> None:
        self.text, self.tag, self.origin = text, hash_text(text), origin or KeyOrigin()
        self.bucket = hash_text(text.partition(" (")[0]) % (1 << BUCKET_BITS)
        self.first_sequence_number = 0
        self.registry: object = None


class Transport(ABC):
    """One rank's connection to the other ranks of a group."""

    rank: int
    size: int
    ranks: Sequence[int]  # the members' ranks in the world
    on_device = False  # whether messages stay on the accelerator, where the host cannot read them
    sequence_number = 0  # the number of the latest exchange, which is the same on all ranks
    _latest_arrival: Arrival = (0.0, None)

    @property
    def waited(self) -> float:
        """The seconds that this rank's host waited for peers in the latest exchange."""
        return self.get_arrival()[0]

    @property
    def last_rank(self) -> int | None:
        """The world rank that arrived last at the latest exchange, if that is known."""
        last = self.get_arrival()[1]
        return None if last is None else self.ranks[last]

    @abstractmethod
    def all_gather(
        self,
        collective_key: CollectiveKey,
        message: Tensor,
        combine: Combine | None = None,
        forward_sequence_number: int = 0,
    ) -> Tensor:
        """Every rank's message, stacked in rank order. All ranks get the same bits.

        Args:
            collective_key: What all ranks must agree on.
            message: A contiguous float64 vector or matrix, which is not changed. The result is on
                its device.
            combine: Reduces rows to one message. With it the transport may reduce on the way and
                return fewer rows, which the caller reduces in turn.
            forward_sequence_number: In a backward pass, `sequence_number` after its forward pass.
                Ranks must agree on it, except that 0 agrees with any value.
        """

    def all_reduce(
        self, collective_key: CollectiveKey, message: Tensor, forward_sequence_number: int = 0
    ) -> Tensor:
        """Rows whose sum is that of all ranks' messages. It may overwrite `message`.

        The message has the layout of `syncnorm.messages`. The rows keep its tag, unless the
        ranks' tags differ.
        """
        return self.all_gather(collective_key, message, sum_messages, forward_sequence_number)

    @abstractmethod
    def describe(self) -> str:
        """The route of the messages, and the reason for it."""

    def check_status(self) -> None:  # noqa: B027
        """Raise the error of a collective that failed on the device, if the transport knows it."""

    def get_arrival(self) -> Arrival:
        """The wait time and the last group rank of the latest exchange."""
        return self._latest_arrival


def create_profiler_range(collective_key: CollectiveKey) -> torch.profiler.record_function:
    """A context manager that records an exchange. Create it only while the profiler runs."""
    return torch.profiler.record_function(f"syncnorm exchange: {collective_key.text}")


def format_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 3" or "ranks 0, 2-5"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    spans = [
        f"{first}-{last}" if last > first + 1 else ", ".join(map(str, range(first, last + 1)))
        for first, last in runs
    ]
    return f"rank{'s' * (len(ordered) != 1)} {', '.join(spans)}"


class ChainedTransport(Transport):
    """Exchanges in `first`, and then exchanges the result in `second`.

    It serves two dimensions of a device mesh. A mesh has no group for both, and creating one would
    need every rank of the world.
    """

    def __init__(self, first: Transport, second: Transport) -> None:
        self.first, self.second = first, second
        self.rank, self.size = second.rank * first.size + first.rank, first.size * second.size
        self.on_device = first.on_device or second.on_device
        self._second_keys: dict[str, CollectiveKey] = {}  # each transport numbers its own keys

    @property
    def sequence_number(self) -> int:  # type: ignore[override]
        return self.first.sequence_number

    @property
    def waited(self) -> float:
        return self.first.waited + self.second.waited

    @property
    def last_rank(self) -> int | None:
        return max(self.first, self.second, key=lambda each: each.waited).last_rank

    def all_gather(
        self,
        collective_key: CollectiveKey,
        message: Tensor,
        combine: Combine | None = None,
        forward_sequence_number: int = 0,
    ) -> Tensor:
        rows = self.first.all_gather(collective_key, message, combine, forward_sequence_number)
        if collective_key.text not in self._second_keys:
            self._second_keys[collective_key.text] = copy.copy(collective_key)
        collective_key = self._second_keys[collective_key.text]
        if combine is not None:
            return self.second.all_gather(collective_key, combine(rows).contiguous(), combine)
        return self.second.all_gather(collective_key, rows.flatten()).view(
            self.size, *message.shape
        )

    def describe(self) -> str:
        return f"{self.first.describe()}; then {self.second.describe()}"
