"""What tools such as `syncnorm.local` change about a layer for the length of a block."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

# Gets this rank's forward message and the gathered messages (see `syncnorm.messages`), on the
# device of the input. The latter may be merged already. It is not called for a recomputation.
Observer = Callable[[Tensor, Tensor], None]


class Sampler:
    """An observer of only some calls. The other calls may take the fast path, which skips it."""

    calls_to_skip = 0

    def __call__(self, message: Tensor, gathered: Tensor) -> None:
        if self.calls_to_skip > 0:
            self.calls_to_skip -= 1
        else:
            self.sample(message, gathered)

    def sample(self, message: Tensor, gathered: Tensor) -> None:
        raise NotImplementedError


@dataclass(slots=True)
class Modes:
    """Modes are never copied or stored with a layer."""

    local: int = 0  # open `syncnorm.local` blocks: no exchange and no running update
    alone: bool = False  # no exchange, but running updates
    updates_paused: bool = False  # exchanges, but no running update
    deferred: list[Tensor] | None = None  # receives the merged message instead of an update
    observers: tuple[Observer, ...] = ()

    def take_next_observers(self) -> tuple[Observer, ...]:
        """The observers to call. If all skip this call, count that and return none."""
        samplers = [each for each in self.observers if isinstance(each, Sampler)]
        if len(samplers) < len(self.observers) or any(s.calls_to_skip <= 0 for s in samplers):
            return self.observers
        for sampler in samplers:
            sampler.calls_to_skip -= 1
        return ()


@dataclass(slots=True)
class Repeating:
    """Active while this rank runs a batch again only to join the collectives of its peers.

    The batch then affects neither the statistics nor the gradients of other ranks.
    """

    active: bool = False
    thread_id: int = 0  # of the loop
    transport: object = None  # the host transport of the loop's group


repeating = Repeating()


class JoinedBatchState(threading.local):
    """Active while this thread runs on the joined batch of `ranks`, for `syncnorm.whole_batch`.

    Nothing is pooled over the batch again, and no batch counts as repeated.
    """

    active = False
    ranks: Sequence[int] = ()


joined = JoinedBatchState()


@contextlib.contextmanager
def enter_joined_batch(ranks: Sequence[int]) -> Iterator[None]:
    before = joined.active, joined.ranks
    joined.active, joined.ranks = True, ranks
    try:
        yield
    finally:
        joined.active, joined.ranks = before
