"""Keep ranks synchronized when their loaders differ in length."""

import contextlib
import functools
import io
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import Any

import torch
from torch.serialization import default_restore_location

from syncnorm.errors import SyncNormError
from syncnorm.migrations import upgrade_even_batches
from syncnorm.ops.batches import compact_copy, count_samples, without_samples
from syncnorm.ops.sample_lists import History
from syncnorm.sync.collectives import CPU, gather_bytes, gather_numbers
from syncnorm.sync.context import SyncContext
from syncnorm.training.steps import LoopIterator, ReadAheadCheck, Step
from syncnorm.transports.base import CollectiveKey, Transport, format_ranks

_TOOL = "even_batches"
_NO_BATCH: Any = object()
_BATCH, _ERROR = b"B", b"E"  # the first byte of a serialized filler
_STORED_MESSAGE = (
    "its batches are being stored in a list, where a repeated one would count as real. "
    "Store the loader instead, as in `even_batches(list(loader), repeat=True)`"
)


class _State(IntEnum):
    """What a rank tells the others before each step."""

    HAS_BATCH = 0
    EXHAUSTED = 1
    NEEDS_FILLER = 2  # exhausted, and it has no batch to run instead
    FAILED = 3


class Filler:
    """The batch that a rank runs once its loader is exhausted.

    `create` derives it from a real batch: it returns an empty batch like that one, or a copy of it.
    A rank whose loader has no batch at all receives the filler of another rank.
    """

    def __init__(self, create: Callable[[Any], Any]) -> None:
        self.is_ready = False
        self._create = create
        self._batch: Any = None
        self._error_message = ""

    def create_from(self, batch: Any) -> None:
        """An error is deferred, because it matters only if some rank runs out."""
        try:
            self._batch, self.is_ready = self._create(batch), True
        except Exception as error:
            self._batch, self.is_ready, self._error_message = None, False, str(error)

    def copy_batch(self) -> Any:
        """A copy, since a training loop may pop a key or change a tensor in place."""
        return compact_copy(self._batch)

    def serialize(self) -> bytes:
        """The batch, or the reason why there is none, for `deserialize` on every rank."""
        if not self.is_ready:
            return _ERROR + f"has no batch to give it: {self._error_message}".encode()
        stream = io.BytesIO()
        try:
            torch.save(self._batch, stream)
        except Exception as error:
            reason = f"cannot send it a batch: {error}. Use batches that can be pickled"
            return _ERROR + reason.encode()
        return _BATCH + stream.getvalue()

    def deserialize(self, data: bytes, context: SyncContext) -> None:
        kind, contents = data[:1], data[1:]
        if kind == _ERROR:
            problem = f"a rank has run out of batches, and syncnorm {contents.decode()}"
            raise SyncNormError(context.format_error(problem))
        if not self.is_ready:
            # A pickle from another rank, as in PyTorch's object collectives.
            self._batch = torch.load(
                io.BytesIO(contents), _restore_on_local_device, weights_only=False
            )
            self.is_ready = True


def _restore_on_local_device(storage: Any, location: str) -> Any:
    """The sender's "cuda:0" means this rank's current device."""
    return default_restore_location(storage, torch.device(location).type)


class EvenBatches[Batch]:
    """What `even_batches` returns. The attributes describe the batch that was yielded last.

    Attributes:
        count: The samples in this rank's batch; 0 for a repeated one.
        total: The samples in the batches of all ranks.
        weight: Ranks divided by `total`; 0 for a repeated batch. Multiply this rank's summed loss
            by it, and the gradient that DDP averages is that of the mean loss of one process.
        repeated: Whether the batch is a repeated one.
    """

    def __init__(
        self,
        loader: Iterable[Batch],
        process_group: Any,
        count: Callable[[Batch], float],
        empty: Callable[[Batch], Batch],
        *,
        repeat: bool = False,
        call_site: tuple[str, int] | None = None,
    ) -> None:
        self.loader = loader
        self.count = self.total = self.weight = 0.0
        self._count, self._repeat, self._call_site = count, repeat, call_site
        self._filler = Filler(compact_copy if repeat else empty)
        self._step, self._is_stored = Step(is_repeat=False), False
        self._sync_context = SyncContext(_TOOL, process_group)
        # Ranks that disagree on `repeat` have different keys, and so get an error.
        self._collective_key = CollectiveKey(_TOOL, "between batches", f"repeat={repeat}")

    @property
    def repeated(self) -> bool:
        return self._step.is_repeat

    def __iter__(self) -> Iterator[Batch]:
        self._is_stored = False
        return self._wrap_for_loop(self._iterate_batches())

    def __length_hint__(self) -> Any:
        """`list` calls this after `__iter__`, whereas a progress bar calls it before."""
        self._is_stored = True
        return NotImplemented

    def weighted(self) -> Iterator[tuple[Batch, float]]:
        """Yield each batch together with its `weight`."""
        return self._wrap_for_loop((batch, self.weight) for batch in self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if upgraded := upgrade_even_batches(state):
            arguments, state = upgraded
            EvenBatches.__init__(self, **arguments)
        vars(self).update(state)

    def _wrap_for_loop[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        """With `repeat`, leaving the loop must end the step that is open at that time."""
        if not self._repeat:
            return items
        return LoopIterator(items, lambda: self._step.end(), self.__length_hint__)

    def _iterate_batches(self) -> Iterator[Batch]:
        self._step.end()  # an earlier epoch's iterator may still be open
        transport = self._sync_context.get_transport(CPU)
        local_batches = self._iterate_local_batches(has_peers=transport is not None)
        observe_step: Callable[[], Any] = contextlib.nullcontext
        if self._repeat and transport is not None:
            observe_step = ReadAheadCheck(self._sync_context, self._call_site).observe_step
        while True:
            try:
                batch, count = next(local_batches, (_NO_BATCH, 0.0))
            except Exception:
                self._gather_states(transport, _State.FAILED, 0)
                raise
            exhausted = batch is _NO_BATCH
            idle = _State.EXHAUSTED if self._filler.is_ready else _State.NEEDS_FILLER
            states, counts = self._gather_states(
                transport, idle if exhausted else _State.HAS_BATCH, count
            )
            if transport is not None and _State.FAILED in states:
                raise self._create_loader_error(transport, states)
            if _State.HAS_BATCH not in states:
                return
            if self._repeat and self._is_stored and set(states) != {_State.HAS_BATCH}:
                raise SyncNormError(self._sync_context.format_error(_STORED_MESSAGE))
            if transport is not None and _State.NEEDS_FILLER in states:
                self._send_filler(transport, states, counts)
            self._step = step = Step(is_repeat=exhausted and self._repeat)
            self.count, self.total = count, math.fsum(counts)
            self.weight = len(states) / self.total if self.total and not step.is_repeat else 0.0
            step.begin(transport)
            try:
                batch = self._filler.copy_batch() if exhausted else batch
                with observe_step():
                    yield batch
            finally:
                step.end()

    def _iterate_local_batches(self, has_peers: bool) -> Iterator[tuple[Batch, float]]:
        needs_filler = has_peers
        for batch in self.loader:
            count = self._count_batch(batch)
            if needs_filler:
                self._filler.create_from(batch)
                needs_filler = self._repeat and not count  # the batch to repeat must have samples
            yield batch, count

    def _count_batch(self, batch: Batch) -> float:
        try:
            count = float(self._count(batch))
        except TypeError as error:
            raise TypeError(self._sync_context.format_error(str(error))) from error
        if not 0 <= count < math.inf:
            problem = f"`count` gave {count} for a batch. It must be finite and not negative"
            raise ValueError(self._sync_context.format_error(problem))
        return count

    def _gather_states(
        self, transport: Transport | None, state: _State, count: float
    ) -> tuple[list[_State], list[float]]:
        """Every rank's state and count."""
        if transport is None:
            return [state], [count]
        rows = gather_numbers(transport, self._collective_key, state, count)
        return [_State(int(row[0])) for row in rows], [row[1] for row in rows]

    def _create_loader_error(self, transport: Transport, states: list[_State]) -> SyncNormError:
        pairs = zip(transport.ranks, states, strict=True)
        failed = format_ranks(rank for rank, state in pairs if state is _State.FAILED)
        problem = f"the loader of {failed} raised an error; the cause is in its log"
        return SyncNormError(self._sync_context.format_error(problem))

    def _send_filler(self, transport: Transport, states: list[_State], counts: list[float]) -> None:
        """The first rank with samples sends its filler to the ranks that have had no batch."""
        with_samples = (rank for rank, count in enumerate(counts) if count)
        sender = next(with_samples, states.index(_State.HAS_BATCH))
        data = self._filler.serialize() if transport.rank == sender else b""
        self._filler.deserialize(gather_bytes(transport, _TOOL, data)[sender], self._sync_context)


def even_batches[Batch](
    loader: Iterable[Batch],
    process_group: Any = None,
    *,
    count: Callable[[Batch], float] | None = None,
    empty: Callable[[Batch], Batch] | None = None,
    repeat: bool = False,
) -> EvenBatches[Batch]:
    """Iterate over `loader`, and then over empty batches until every rank has run out.

    All ranks must iterate; each step costs one small exchange. The result can be iterated again
    for each epoch. For the gradient of one process, weight the summed loss:

        for (x, y), weight in even_batches(loader).weighted():
            loss = F.cross_entropy(model(x), y, reduction="sum") * weight

    To accumulate gradients, add up the unweighted losses and `total` over the steps, and multiply
    the gradients by the number of ranks divided by that sum. Multiply a repeated batch's loss by 0.

    The result has no `len`, since that depends on the other ranks. If a loader raises, the others
    get a `SyncNormError` that names its rank. The empty or repeated batch is made from the first
    batch of the epoch. A rank that never had one receives it from another rank, as a pickle.

    Args:
        loader: Any iterable. It need not have a length, or any batch at all.
        process_group: The ranks that train together: DDP's group, whatever those of the layers.
            None is the default group.
        count: Gives the number of terms that a batch adds to the loss, such as its tokens. The
            default is the length of its first tensor, array, batch of PyTorch Geometric, or list
            with one item for each sample.
        empty: Makes a batch with no samples from a real one. The default gives length 0 to the
            tensors, arrays and lists of samples inside tuples, lists, mappings and
            dataclasses, and keeps scalars and None. Anything else is an error once a rank runs out.
        repeat: For models that cannot take an empty batch. An exhausted rank gets a real batch
            again, with weight 0. Until the loop asks for the next batch or is left, this process
            adds nothing to any synchronized statistic, except through threads that update running
            moments independently. So `list`, and a loop that reads ahead or skips its first batch,
            raise an error: store, prefetch and skip inside `loader`. Wrap several loaders as one,
            with `zip`; an inner `even_batches` loop counts as usual. If you call `next` yourself,
            or keep an iterator in a variable, the last step lasts until that iterator is deleted
            or the batches are iterated again.
    """
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"Expected an iterable of batches, got {type(loader).__name__}.")
    for name, function in (("count", count), ("empty", empty)):
        if function is not None and not callable(function):
            raise TypeError(f"`{name}` must be a function of a batch, not {function!r}.")
    if not isinstance(repeat, bool):
        raise TypeError(f"`repeat` must be True or False, not {repeat!r}.")
    if repeat and empty is not None:
        raise ValueError("With `repeat=True` no empty batch is made. Leave out `empty`.")
    history: History = {}
    count = count or functools.partial(count_samples, history=history)
    empty = empty or functools.partial(without_samples, history=history)
    caller = sys._getframe(1)
    call_site = caller.f_code.co_filename, caller.f_lineno
    return EvenBatches(loader, process_group, count, empty, repeat=repeat, call_site=call_site)
