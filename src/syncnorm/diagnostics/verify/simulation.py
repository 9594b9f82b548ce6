"""Simulated ranks: threads that take turns, with the collectives of `torch.distributed`."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from syncnorm.diagnostics.verify.randomness import RandomState
from syncnorm.errors import SyncNormError
from syncnorm.sync.context import thread_group_override
from syncnorm.torch_internals.world import join_simulation
from syncnorm.training.data_parallel import run_on_threads
from syncnorm.transports.base import CollectiveKey
from syncnorm.transports.threads import ThreadGroup, ThreadTransport

_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


class InconclusiveError(SyncNormError):
    """The step does something that simulated ranks cannot do. The verdict is INCONCLUSIVE."""


class SizeMismatchError(SyncNormError):
    """The ranks gave tensors of different sizes to a collective that needs equal ones."""


class _SerializedThreadGroup(ThreadGroup):
    """Only the rank that holds `run_lock` runs, so that each can have a random state of its own."""

    def __init__(self, size: int, devices: set[torch.device]) -> None:
        super().__init__(size)
        self.run_lock, self._devices = threading.Lock(), devices

    def all_gather(self, collective_key: CollectiveKey, rank: int, item: Any) -> list[Any]:
        state = RandomState(self._devices)
        self.run_lock.release()
        try:
            return super().all_gather(collective_key, rank, item)
        finally:
            self.run_lock.acquire()
            state.restore()


class Rank:
    """One simulated rank.

    syncnorm's layers exchange through its `transport`. When other code calls `torch.distributed`,
    `method` supplies what runs in place of the process group's method.
    """

    def __init__(self, threads: _SerializedThreadGroup, index: int, backend: str) -> None:
        self.index, self.world_size, self.backend = index, threads.size, backend
        self.transport = ThreadTransport(threads, index)
        self._threads, self._group = threads, _SimulatedGroup(self)

    def method(self, name: str, of_subgroup: bool) -> Callable[..., Any]:
        if of_subgroup:
            raise InconclusiveError(
                "The step communicates in a group that holds only some ranks of the job, and "
                "verify cannot tell whether those ranks hold different samples."
            )
        if not hasattr(self._group, name):
            raise InconclusiveError(
                f"The step uses `{name}` of `torch.distributed`, which verify does not simulate."
            )
        method: Callable[..., Any] = getattr(self._group, name)
        return method

    def all_gather_object(self, collective_key: CollectiveKey, item: Any = None) -> list[Any]:
        """Every rank's `item`. If the ranks come with different keys, all get an error."""
        self.transport.all_gather(collective_key, torch.zeros(1, dtype=torch.float64, device="cpu"))
        return self._threads.all_gather(collective_key, self.index, item)


def run_ranks(
    size: int, function: Callable[[Rank], None], devices: set[torch.device]
) -> tuple[int, Exception] | None:
    """Call `function` on each rank, from the same random state. Returns the first rank to raise."""
    threads, start = _SerializedThreadGroup(size, devices), RandomState(devices)
    ordered = sorted(devices, key=lambda device: (device.type == "cpu", str(device)))
    backend = "nccl" if ordered[0].type == "cuda" else "gloo"
    failures: list[tuple[int, Exception]] = []

    def run(index: int) -> None:
        rank = Rank(threads, index, backend)
        # With multithreading, backward on an accelerator would leave the thread that is the rank.
        with threads.run_lock, torch.autograd.set_multithreading_enabled(False):
            join_simulation(rank)
            thread_group_override.group = rank.transport
            start.restore()
            try:
                function(rank)
            except Exception as error:
                failures.append((index, error))

    try:
        calls = [functools.partial(run, index) for index in range(size)]
        run_on_threads(calls, [ordered[0]] * size, threads, every_device=devices)
    finally:
        start.restore()
    return failures[0] if failures else None


class _Work:
    """The handle of a collective. Simulated ones finish before they return."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class _SimulatedGroup:
    """The methods of `ProcessGroup` that the functions of `torch.distributed` call."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    def rank(self) -> int:
        return self._rank.index

    def size(self) -> int:
        return self._rank.world_size

    def name(self) -> str:
        return self._rank.backend

    def barrier(self, opts: Any = None) -> _Work:
        self._exchange("barrier", [])
        return _Work()

    def broadcast(self, tensors: list[Tensor], opts: Any) -> _Work:
        return _write_to(tensors, self._exchange("broadcast", tensors)[opts.rootRank])

    def allreduce(self, tensors: list[Tensor], opts: Any) -> _Work:
        return _write_to(tensors, self._reduce("all_reduce", tensors, opts))

    def reduce(self, tensors: list[Tensor], opts: Any) -> _Work:
        reduced = self._reduce("reduce", tensors, opts)
        return _write_to(tensors, reduced) if self.rank() == opts.rootRank else _Work()

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> _Work:
        return _write_to(outputs[0], [sent[0] for sent in self._exchange("all_gather", inputs)])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> _Work:
        parts = [sent[0].flatten() for sent in self._exchange("all_gather_single", [input])]
        _require_equal_sizes(parts)
        return _write_to([output], [torch.cat(parts)])

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> _Work:
        parts = [sent[0] for sent in self._exchange("gather", inputs)]
        return _write_to(outputs[0], parts) if self.rank() == opts.rootRank else _Work()

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> _Work:
        parts = self._exchange("scatter", inputs[0] if inputs else [])[opts.rootRank]
        return _write_to(outputs, [parts[self.rank()]])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> _Work:
        return _write_to(outputs, [self._reduce("reduce_scatter", inputs[0], opts)[self.rank()]])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> _Work:
        return self.reduce_scatter([output], [list(input.tensor_split(self.size()))], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> _Work:
        return _write_to(
            outputs, [sent[self.rank()] for sent in self._exchange("all_to_all", inputs)]
        )

    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: list[int], sent: list[int], opts: Any
    ) -> _Work:
        def split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
            return list(tensor.data.split(sizes) if sizes else tensor.tensor_split(self.size()))

        return self.alltoall(split(output, received), split(input, sent), opts)

    # Other names of the same methods, some of which only earlier versions of PyTorch call.
    _get_backend_name = name
    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def _exchange(self, collective: str, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        key = CollectiveKey(f"torch.distributed.{collective}", "collective", "simulated")
        return self._rank.all_gather_object(key, [tensor.detach().clone() for tensor in tensors])

    def _reduce(self, collective: str, tensors: Sequence[Tensor], opts: Any) -> list[Tensor]:
        name = next((n for n in _REDUCTIONS if opts.reduceOp == getattr(dist.ReduceOp, n)), None)
        if name is None:
            raise InconclusiveError(f"verify does not simulate the `op` of this `{collective}`.")
        reduced = []
        for parts in zip(*self._exchange(collective, tensors), strict=True):
            _require_equal_sizes(parts)
            total = functools.reduce(_REDUCTIONS[name], [p.reshape(parts[0].shape) for p in parts])
            reduced.append(total / len(parts) if name == "AVG" else total)
        return reduced


def _write_to(targets: Sequence[Tensor], values: Sequence[Tensor]) -> _Work:
    """Like a real collective, this writes to memory without telling autograd."""
    if len(targets) != len(values):
        raise InconclusiveError(
            f"The step expects {len(targets)} ranks in a collective, where verify simulates "
            f"{len(values)}. Let it call `get_world_size()` in each step, and not store the result."
        )
    for target, value in zip(targets, values, strict=True):
        _require_equal_sizes([target, value])
        if target.dtype != value.dtype:
            raise TypeError(f"A collective received {value.dtype} into a tensor of {target.dtype}.")
        target.data.copy_(value.reshape(target.shape))
    return _Work()


def _require_equal_sizes(tensors: Sequence[Tensor]) -> None:
    if len(sizes := sorted({tensor.numel() for tensor in tensors})) > 1:
        raise SizeMismatchError(
            f"a collective that needs equal sizes met tensors of {sizes[0]} and {sizes[-1]} values"
        )
