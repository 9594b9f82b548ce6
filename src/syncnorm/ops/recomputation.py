"""Records of the calls inside a checkpoint, which its recomputation reads back in order."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from syncnorm.torch_internals.autograd import (
    Recomputation,
    get_open_checkpoints,
    get_recomputation,
    is_near_checkpoint,
    is_reentrant,
)


class NotRecorded(LookupError):
    """A checkpoint recomputes a call of which there is no record."""


@dataclass
class _Calls[Value]:
    """The values of one checkpoint's calls, and how many its latest recomputation has read."""

    values: list[Value] = field(default_factory=list)
    run: Any = None
    read: int = 0


class Originals[Value]:
    """A value for each call inside a checkpoint, with the lifetime of the checkpoint's graph."""

    def __init__(self) -> None:
        self._calls: weakref.WeakKeyDictionary[Any, dict[bool, _Calls[Value]]]
        self._calls = weakref.WeakKeyDictionary()
        self._missed_a_call = False

    def record(self, value: Value, checkpoints: list[Any]) -> None:
        """A checkpoint of None is one that could not be recognized."""
        for checkpoint in checkpoints:
            if checkpoint is None:
                self._missed_a_call = True
            else:
                by_mode = self._calls.setdefault(checkpoint, {})
                by_mode.setdefault(_get_grad_mode_key(checkpoint), _Calls()).values.append(value)

    def recall(self, current: Recomputation) -> Value | None:
        """The value of this recomputation's next call, or None if its forward made no such calls.

        Raises:
            NotRecorded: The forward made fewer calls, or may have made some without a record.
        """
        if (calls := self._get_calls(current)) is None:
            if self._missed_a_call:
                raise NotRecorded
            return None
        if calls.run != current.run:
            calls.run, calls.read = current.run, 0
        if calls.read == len(calls.values):
            raise NotRecorded
        calls.read += 1
        return calls.values[calls.read - 1]

    def remember(self, value: Value, otherwise: Value) -> Value:
        """In an ordinary forward `value`, and in a recomputation what it was the first time.

        A recomputation whose forward made no such calls gets `otherwise`.
        """
        if not is_near_checkpoint():
            return value
        if (current := get_recomputation()) is not None:
            original = self.recall(current)
            value = otherwise if original is None else original
        self.record(value, get_open_checkpoints())
        return value

    def get_forward_values(self, current: Recomputation) -> list[Value]:
        """The values of all calls that the forward of this recomputation made."""
        calls = self._get_calls(current)
        return [] if calls is None else calls.values

    def _get_calls(self, current: Recomputation) -> _Calls[Value] | None:
        if current.checkpoint is None:
            return None
        return self._calls.get(current.checkpoint, {}).get(_get_grad_mode_key(current.checkpoint))


def _get_grad_mode_key(checkpoint: Any) -> bool:
    """Calls under `no_grad` are counted separately, since a recomputation may omit them.

    A reentrant checkpoint runs its whole forward under `no_grad`, so there the mode is ignored.
    """
    return is_reentrant(checkpoint) or torch.is_grad_enabled()


@dataclass
class Records:
    """The records of one context's calls inside checkpoints."""

    calls: Originals[Any] = field(default_factory=Originals)  # see `call.resolve_call`
    results: Originals[Any] = field(default_factory=Originals)  # see `call.find_original_result`
    masks: Originals[Any] = field(default_factory=Originals)  # where there is no `Call` to hold one
    fusions: Originals[Any] = field(default_factory=Originals)  # see `fused_forwards.py`
