"""How running moments are moved, saved, loaded, copied and pickled."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from syncnorm.errors import SyncNormError, escape_unprintable
from syncnorm.messages import get_float64_device
from syncnorm.migrations import select_moments_entries
from syncnorm.nn.context import ModuleContext
from syncnorm.nn.portable import Portable
from syncnorm.running.batch import BatchReducer
from syncnorm.running.buffers import BUFFER_NAMES, Buffers
from syncnorm.running.formats import StoredMoments, decode_moments, encode_moments
from syncnorm.running.host_moments import Count, HostMoments, merge_moments
from syncnorm.running.state import RunningState, has_peers
from syncnorm.transports.lookup import get_group_ranks

TRANSIENT_ATTRIBUTES = ("_state", "_reducer", "_owner_id")  # `_initialize_state` builds them


class MomentsStorage(Portable):
    """The base class of `RunningMoments`, with the methods of `nn.Module` that it overrides.

    PyTorch's own would round the float64 buffers in a cast, load values unchecked, and lose the
    samples that have not been sent yet.
    """

    shape: tuple[int, ...]
    feature_dim: int | None
    per_feature: bool
    half_life: float | None
    running_mean: Tensor
    _sync_context: ModuleContext
    _in_shared_memory = False

    def to_dict(self) -> dict[str, Any]:
        """The state as plain numbers and lists."""
        moments = self._collect_saved_moments()
        return encode_moments(StoredMoments(self.shape, moments, self.half_life, self.feature_dim))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        if name in BUFFER_NAMES and not is_compiling():
            with self._state.lock:  # now, before a cast can round what a loader has assigned
                self._state.buffers.adopt_replacements()

    def _initialize_state(self, device: torch.device) -> None:
        """Build the state and the buffers, with no samples."""
        buffers = Buffers(self, self._sync_context, self.shape, self.per_feature)
        self._state = RunningState(self._sync_context, buffers)
        self._reducer = BatchReducer(self._sync_context, self.shape, self.per_feature)
        self._owner_id = id(self)  # DataParallel's replicas copy it, which identifies them
        buffers.move_to(get_float64_device(device))

    def _convert_count(self, count: Count) -> Any:
        return self._wrap_array(count.copy()) if self.per_feature else count

    def _wrap_array(self, array: np.ndarray) -> Tensor:
        """A tensor on the module's device, which may share the memory of `array`."""
        tensor = torch.from_numpy(array.reshape(self.shape))
        return tensor if self._state.buffers.is_on_cpu else tensor.to(self.running_mean.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The buffers must follow a move but not a cast, so `fn` is first applied to a probe."""
        with self._state.exchange_lock, self._state.lock:
            probe = fn(torch.zeros(1, dtype=torch.float32, device=self.running_mean.device))
            self._move_buffers(probe.device)
            buffers = {self.get_buffer(name) for name in BUFFER_NAMES}
            if probe.is_cpu and probe.is_shared():
                self._in_shared_memory = True
                for buffer in buffers:
                    buffer.share_memory_()
            return super()._apply(lambda value: value if value in buffers else fn(value), recurse)

    def _move_buffers(self, device: torch.device) -> None:
        with self._state.exchange_lock, self._state.lock:
            self._state.refresh_buffers()
            if (target := get_float64_device(device)) != self.running_mean.device:
                self._state.buffers.move_to(target)

    def _collect_saved_moments(self) -> HostMoments:
        """The history, merged with the unsent samples.

        If those were saved separately, every rank that loads the state would send them.
        """
        history, unsent = self._state.copy_samples()
        if unsent is None:
            return history
        if not self._sync_context.modes.local and has_peers(self._sync_context):
            reason = (
                "it was updated with `sync=False`, so a saved state would lack the unsent samples "
                "of the other ranks. Call `sync()` or `syncnorm.sync_moments(model)` on every rank "
                "first. To save only this rank's, do so inside `with syncnorm.local(model)`"
            )
            raise SyncNormError(self._sync_context.format_error(reason))
        return merge_moments(history, unsent, self.half_life)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        state = self._state
        with state.lock:
            state.refresh_buffers()
            super()._save_to_state_dict(destination, prefix, keep_vars)
            if state.get_unsent() is not None:
                moments = self._collect_saved_moments()
                tensors = state.export_tensors(moments, self.running_mean.device)
                destination.update({prefix + name: tensor for name, tensor in tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Unlike PyTorch's loader, this validates the values, and loads all of them or none."""
        entries, consumed_names, missing_names = select_moments_entries(
            state_dict, prefix, BUFFER_NAMES
        )
        consumed_keys = {prefix + name for name in consumed_names}
        other_entries = {
            key: value for key, value in state_dict.items() if key not in consumed_keys
        }
        other_missing: list[str] = []
        super()._load_from_state_dict(
            other_entries,
            prefix,
            local_metadata,
            strict,
            other_missing,
            unexpected_keys,
            error_msgs,
        )
        missing_keys += [key for key in other_missing if key not in consumed_keys]
        missing_keys += [prefix + name for name in missing_names]
        mean = entries.get("mean", entries.get("running_mean"))
        is_meta = self.running_mean.is_meta and getattr(mean, "is_meta", False)
        if is_meta or entries.keys() <= {"skipped"}:
            return
        try:
            stored = decode_moments(entries, f"'{prefix}*' of the state dict")
            self._state.load_history(self._state.buffers.fit_moments(stored.shape, stored.moments))
        except SyncNormError as error:
            error_msgs.append(str(error))
            return
        except ValueError as error:
            error_msgs.append(
                f"size mismatch for the moments '{escape_unprintable(prefix)}*': {error}."
            )
            return
        if local_metadata.get("assign_to_params_buffers") and isinstance(mean, Tensor):
            self._move_buffers(mean.device)

    def _get_persistent_attributes(self) -> dict[str, Any]:
        """What a copy or a pickle inherits unchanged."""
        state = {k: v for k, v in super().__getstate__().items() if k not in TRANSIENT_ATTRIBUTES}
        # The names keep their order, since weight averaging pairs buffers by position.
        buffers = state["_buffers"].items()
        state["_buffers"] = {name: None if name in BUFFER_NAMES else v for name, v in buffers}
        state.pop("_in_shared_memory", None)
        return state

    def _export_fixed_moments[T: nn.Module](self, module: T) -> T:
        """Give one of PyTorch's modules this state dict, with values and options as attributes."""
        moments, group = self._collect_saved_moments(), self._sync_context.group
        tensors = self._state.buffers.encode_tensors(moments, self.running_mean.device)
        for name, tensor in tensors.items():
            module.register_buffer(name, tensor)
        vars(module).update(
            count=self._convert_count(moments.count),
            mean=tensors["running_mean"].clone(),
            var=tensors["running_var"].clone(),
            std=tensors["running_var"].sqrt(),
            half_life=self.half_life,
            feature_dim=self.feature_dim,
            group_ranks=None if group is None else get_group_ranks(group),
        )
        return module.train(self.training)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a copy stays on its rank, so its unsent samples stay unsent."""
        copied = memo[id(self)] = type(self).__new__(type(self))
        vars(copied).update(copy.deepcopy(self._get_persistent_attributes(), memo))
        copied._initialize_state(self.running_mean.device)
        copied._state.copy_from(self._state)
        return copied

    def __copy__(self) -> Self:
        """A deep copy, since two modules that shared buffers would count each other's samples."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        """Store plain numbers, since `multiprocessing` would share tensors with the receiver."""
        # The device is stored as a tensor, so that `map_location` can change it.
        anchor = torch.empty(0, dtype=torch.float32, device=self.running_mean.device)
        state = {**self._get_persistent_attributes(), "_stored": self.to_dict(), "_anchor": anchor}
        if self._in_shared_memory and self._state.get_unsent() is None:
            state["_shared"] = {name: self.get_buffer(name) for name in BUFFER_NAMES}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        stored, anchor = decode_moments(state.pop("_stored"), "a pickle"), state.pop("_anchor")
        shared_buffers = state.pop("_shared", {})
        super().__setstate__(state)
        self.shape, self.per_feature = stored.shape, stored.moments.per_feature
        self.half_life, self.feature_dim = stored.half_life, stored.feature_dim
        self._initialize_state(anchor.device)
        self._state.load_history(stored.moments)
        for name, buffer in shared_buffers.items():
            self.register_buffer(name, buffer)
