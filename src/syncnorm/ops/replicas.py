"""The replica of `syncnorm.DataParallel` that the current thread runs."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from syncnorm.backends.operands import Operands
from syncnorm.errors import SyncNormError
from syncnorm.ops.context import NormContext
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.threads import ThreadGroup

_create_key = functools.lru_cache(1024)(CollectiveKey)  # cached, since hashing the text is slow


class Replica(NamedTuple):
    """A replica's rank, and the group of threads that it shares with the others."""

    thread_group: ThreadGroup
    rank: int
    recomputing: bool  # whether the call of `DataParallel` runs during a backward

    def run(self, model: Callable[..., Any], arguments: Any, options: Any) -> Any:
        """Call the model, on a thread that ends afterwards."""
        _thread.replica = self
        return model(*arguments, **options)

    def run_on_all_shards(
        self,
        context: NormContext,
        operands: Operands,
        normalize: Callable[[Sequence[Operands]], Any],
    ) -> Tensor:
        """Replica 0 calls `normalize` on the operands of all replicas. Each gets its own output."""
        key = _create_key(context.get_name(), "forward", f"width {operands.channels}")
        gathered = self.thread_group.all_gather(key, self.rank, (context, operands))
        contexts, inputs = zip(*gathered, strict=True)
        if any(other is not context for other in contexts):
            layers = ", ".join(
                f"{rank} at {other.get_name()}" for rank, other in enumerate(contexts)
            )
            raise SyncNormError(
                f"Replicas are desynchronized: {layers}. Every replica must take the same branches."
            )
        outputs = None
        if self.rank == 0:
            outputs = normalize(inputs) if len(inputs) > 1 else (normalize(inputs),)
        y: Tensor = self.thread_group.all_gather(key, self.rank, outputs)[0][self.rank]
        return y


class _ThreadState(threading.local):
    replica: Replica | None = None


_thread = _ThreadState()


def get_current_replica() -> Replica | None:
    """The replica that this thread runs, for calls that have no layer to hold it."""
    return _thread.replica
