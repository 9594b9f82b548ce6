"""The buffers of running moments, which are the only storage of their history.

Other code may write to them at any time, and the next read sees that. It may also replace or cast
them, which shows in their addresses. Writes are in place, since captured graphs hold the addresses.
"""

import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from syncnorm.backends.addresses import fits_storage
from syncnorm.errors import SyncNormError
from syncnorm.running.formats import decode_moments
from syncnorm.running.host_moments import (
    DIGIT_COUNT,
    HostMoments,
    decode_count,
    encode_count,
    get_empty_moments,
)
from syncnorm.running.validation import strip_trailing_ones
from syncnorm.sync.context import SyncContext
from syncnorm.torch_internals.modules import get_tensor_tables
from syncnorm.torch_internals.tensors import has_memory

# `group_tag` is always negative, which distinguishes the buffers from uninitialized memory.
BUFFER_NAMES = ("running_mean", "running_var", "count_digits", "skipped_digits", "group_tag")
_GROUP_TAG = -1
_NARROW_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_select_buffers = operator.itemgetter(*BUFFER_NAMES)


class Buffers:
    """Reads and writes the buffers of one module. `RunningState` locks around it."""

    def __init__(
        self, module: nn.Module, context: SyncContext, shape: tuple[int, ...], per_feature: bool
    ) -> None:
        self._module, self._context = weakref.ref(module), context
        self.shape, self.per_feature = shape, per_feature
        self.empty_moments = get_empty_moments(math.prod(shape), per_feature)
        digits_shape = (*shape, DIGIT_COUNT) if per_feature else (DIGIT_COUNT,)
        self._shapes = shape, shape, digits_shape, digits_shape, ()
        # Aliases of the buffers' memory. They keep the float64 values while the module holds
        # something else: buffers that were cast, or that are on the meta device.
        self._memory = list(self.encode_tensors(self.empty_moments, torch.device("cpu")).values())
        self._registered = list(self._memory)  # the module's own tensors over that memory
        self._addresses: list[int] = []
        self._arrays: list[np.ndarray] | None = None  # flat views of that memory, on the CPU
        self.is_on_cpu = False
        # The memory from before the buffers were replaced, until the new values are checked.
        self._replaced: list[Tensor] | None = None

    def fit_moments(self, shape: tuple[int, ...], moments: HostMoments) -> HostMoments:
        """`moments` of `shape` with this module's kind of count. A mismatch is a ValueError."""
        has_same_shape = strip_trailing_ones(shape) == strip_trailing_ones(self.shape)
        if not has_same_shape or moments.per_feature > self.per_feature:
            counts = " and a count for each feature (`per_feature=True`)" * moments.per_feature
            raise ValueError(f"they have shape {shape}{counts}, and the module has {self.shape}")
        zero = self.empty_moments.count  # adding it gives each feature the common count
        return HostMoments(zero + moments.count, zero + moments.skipped, moments.mean, moments.var)

    def move_to(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            moved = [memory.to(device) for memory in self._memory]
        self._get_table().update(zip(BUFFER_NAMES, moved, strict=True))
        self._track_buffers()

    def read_arrays(self) -> list[np.ndarray]:
        """All buffers but `group_tag` as flat arrays: views on the CPU, and otherwise copies."""
        self.adopt_replacements()
        if self._replaced is not None:
            self._check_replacements()
        if self._arrays is not None:
            return self._arrays
        parts = [memory.reshape(-1).to(self._memory[0].device) for memory in self._memory[:-1]]
        return [part.numpy() for part in torch.cat(parts).cpu().split(list(map(len, parts)))]

    def write_arrays(self, arrays: Sequence[np.ndarray]) -> None:
        """Write in place. Call `read_arrays` or `repair` first, which detect replaced buffers."""
        if arrays is not self._arrays:
            pairs = zip(arrays, self._shapes, strict=False)
            sources = [torch.from_numpy(np.array(array).reshape(shape)) for array, shape in pairs]
            # `map` makes all four writes without running Python code, so Ctrl-C cannot split them.
            list(map(Tensor.copy_, self._memory, sources))
        increment_version(self._registered[:2])  # a compiled graph may have saved them for backward

    def read_history(self, validate: bool) -> HostMoments:
        """On the CPU, the result's arrays are the buffers' memory.

        With `validate`, a mean or variance that other code has corrupted raises.
        """
        mean, var, count, skipped = self.read_arrays()
        if self.per_feature:
            count, skipped = count.reshape(-1, DIGIT_COUNT), skipped.reshape(-1, DIGIT_COUNT)
        try:
            history = HostMoments(decode_count(count), decode_count(skipped), mean, var)
        except ValueError as error:
            raise self._create_error(f"the digits of a count in its buffers {error}.") from None
        if validate and not history.is_valid():
            self.decode_tensors(self.encode_tensors(history, torch.device("cpu")))  # raises
        return history

    def write_history(self, history: HostMoments) -> None:
        digits = encode_count(history.count), encode_count(history.skipped)
        self.write_arrays([history.mean, history.var, *digits])

    def refresh(self) -> None:
        """Make the buffers usable. This waits for a device only after they were replaced."""
        self.adopt_replacements()
        self._check_replacements()

    def _check_replacements(self) -> None:
        if self._replaced is None or _is_capturing():
            return
        previous, self._replaced = self._replaced, None
        # transformers assigns `torch.empty` to the buffers that a checkpoint lacks. `group_tag`
        # shows that, and the previous values are kept.
        if not -(2**31) < self._memory[-1].item() < -0.5:
            for memory, values in zip(self._memory, previous, strict=True):
                memory.copy_(values)

    def repair(self) -> None:
        """Like `refresh`, but where that would raise, restore the buffers' previous memory."""
        try:
            self.adopt_replacements()
        except SyncNormError:
            for index in range(len(BUFFER_NAMES)):
                self._restore_buffer(index)
            self._track_buffers()
        self.refresh()

    def adopt_replacements(self) -> None:
        """Adopt tensors that other code has assigned to the buffers, and undo a cast."""
        table = self._get_table()
        try:
            if list(map(Tensor.data_ptr, _select_buffers(table))) == self._addresses:
                return
        except (KeyError, TypeError, RuntimeError):
            pass
        for name, shape in zip(BUFFER_NAMES, self._shapes, strict=True):
            if getattr(table.get(name), "shape", None) != shape:
                reason = f"its buffer '{name}' must be a tensor of shape {shape}"
                raise SyncNormError(self._context.format_error(reason))
        for index, name in enumerate(BUFFER_NAMES):
            if _has_values(table[name]):
                self._undo_cast(index, table[name])
        previous = list(self._memory)
        self._track_buffers()
        if self._replaced is None and any(map(operator.is_not, previous, self._memory)):
            self._replaced = previous

    def encode_tensors(self, moments: HostMoments, device: torch.device) -> dict[str, Tensor]:
        """New tensors with the values that the buffers would have for `moments`."""
        counts = encode_count(moments.count), encode_count(moments.skipped)
        arrays = moments.mean, moments.var, *counts, np.array(_GROUP_TAG)
        with torch.inference_mode(False):
            return {
                name: torch.tensor(np.reshape(values, shape), dtype=torch.float64, device=device)
                for name, values, shape in zip(BUFFER_NAMES, arrays, self._shapes, strict=True)
            }

    def decode_tensors(self, tensors: dict[str, Tensor]) -> HostMoments:
        try:
            return decode_moments(tensors, "its buffers").moments
        except SyncNormError as error:
            raise self._create_error(str(error)) from None

    def _create_error(self, reason: str) -> SyncNormError:
        suggested_fix = "Load a state dict, or call `reset_parameters()`"
        return SyncNormError(self._context.format_error(f"{reason} {suggested_fix}"))

    def _get_table(self) -> dict[str, Any]:
        return get_tensor_tables(self._module())[1]  # type: ignore[arg-type]

    def _undo_cast(self, index: int, buffer: Tensor) -> None:
        """Restore a buffer whose new values are only a rounding of its previous ones.

        FSDP's mixed precision assigns narrower values to `.data`, and may upcast them again.
        """
        is_narrow = buffer.dtype != torch.float64
        if not (is_narrow or buffer is self._registered[index]):
            return
        values, previous = buffer.detach().cpu(), self._memory[index].cpu()
        if not is_narrow and torch.equal(values, previous):
            return
        if is_rounded(values, previous):
            self._restore_buffer(index)
        elif is_narrow:
            reason = (
                f"its buffer '{BUFFER_NAMES[index]}' was cast to {buffer.dtype} and then modified, "
                "so the float64 values are lost. Load them with `load_state_dict`, and exclude "
                "them from the cast (FSDP: `MixedPrecision(buffer_dtype=None)`)"
            )
            raise SyncNormError(self._context.format_error(reason))

    def _restore_buffer(self, index: int) -> None:
        """Restore a buffer's float64 values, on the device that it now has."""
        table, memory = self._get_table(), self._memory[index]
        buffer = table.get(BUFFER_NAMES[index])
        with torch.inference_mode(False):
            if isinstance(buffer, Tensor) and _has_values(buffer):
                memory = memory.to(buffer.device)
            if buffer is self._registered[index]:
                buffer.data = memory
            else:
                table[BUFFER_NAMES[index]] = memory.detach()

    def _track_buffers(self) -> None:
        """Take the tensors that the module now holds as the history, if they have values."""
        table, all_have_values = self._get_table(), True
        for index, name in enumerate(BUFFER_NAMES):
            # Meta, fake and wrapped tensors may be temporary, so the last real ones are kept.
            if not _has_values(buffer := table[name]):
                all_have_values = False
                continue
            with torch.inference_mode(False):
                if not buffer.is_contiguous() or buffer.is_inference() or buffer.is_neg():
                    table[name] = buffer.detach().clone(memory_format=torch.contiguous_format)
                self._registered[index], self._memory[index] = table[name], table[name].data
        self._addresses = list(map(Tensor.data_ptr, self._memory)) if all_have_values else []
        is_on_host = all(_has_values(memory) and memory.is_cpu for memory in self._memory)
        arrays = (memory.numpy().reshape(-1) for memory in self._memory[:-1])
        self._arrays = list(arrays) if is_on_host else None
        self.is_on_cpu = all_have_values and is_on_host


def is_rounded(values: Tensor, exact: Tensor) -> bool:
    """Whether `values` are the result of casting `exact` to a narrower dtype."""
    return any(torch.equal(exact.to(dtype).to(values), values) for dtype in _NARROW_DTYPES)


def _has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and has_memory(tensor) and fits_storage(tensor)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
