"""Running moments that agree on every rank."""

import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import disable, is_compiling

from syncnorm.errors import SyncNormError, SyncNormWarning, escape_unprintable
from syncnorm.nn.context import ModuleContext
from syncnorm.nn.portable import Reduced
from syncnorm.ops.replicas import get_current_replica
from syncnorm.running import formats, validation
from syncnorm.running.formats import FilePath, StoredMoments
from syncnorm.running.host_moments import (
    MAX_COUNT,
    MAX_VALUE,
    HostMoments,
    merge_moments,
    unpack_record,
)
from syncnorm.running.state import exchange_moments
from syncnorm.running.storage import TRANSIENT_ATTRIBUTES, MomentsStorage
from syncnorm.sync.collectives import CPU
from syncnorm.sync.modes import joined, repeating
from syncnorm.sync.paths import named_modules
from syncnorm.torch_internals.modules import get_tensor_tables
from syncnorm.transports.lookup import check_group


class BatchMoments(NamedTuple):
    """The moments of one batch, in float64. An empty one has mean 0 and variance 1."""

    count: Any  # an int, or with `per_feature` an int64 tensor
    mean: Tensor
    var: Tensor

    @property
    def std(self) -> Tensor:
        return self.var.sqrt()


class RunningMoments(MomentsStorage):
    """The count, mean and population variance of every sample that any rank has seen.

    Sums are float64, no square is subtracted from another, and all ranks hold the same bits.
    Only `update` and `sync` communicate. Inside `syncnorm.local` nothing is exchanged or updated.

    Args:
        shape: The shape of one sample. Trailing ones match any size, so (3, 1, 1) takes images.
        process_group: The ranks that share the moments. None is the default group at each call.
        feature_dim: The dimension of the input at which `shape` starts; 1 for (N, C, H, W) images
            with `shape=C`. By default the input ends with `shape`.
        per_feature: Exclude only a missing (non-finite) value, not its whole sample. Each
            feature then has its own count.
        half_life: A sample's weight halves whenever this many more have arrived.
        device: The device of the buffers.
    """

    __jit_ignored_attributes__: ClassVar = ["_sync_context", *TRANSIENT_ATTRIBUTES]
    __jit_unused_properties__: ClassVar = [
        "count",
        "skipped",
        "unsent",
        "mean",
        "var",
        "std",
        "process_group",
    ]

    running_mean: Tensor
    running_var: Tensor
    _portable = _warned = False

    def __init__(
        self,
        shape: int | tuple[int, ...] = (),
        process_group: Any = None,
        *,
        feature_dim: int | None = None,
        per_feature: bool = False,
        half_life: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.shape = validation.validate_shape(shape)
        self.feature_dim = validation.validate_feature_dim(feature_dim, self.shape)
        # A single feature has one count either way.
        self.per_feature = validation.validate_flag("per_feature", per_feature) and bool(self.shape)
        self.half_life = validation.validate_half_life(half_life)
        self._sync_context = ModuleContext("running moments", process_group)
        self._initialize_state(torch.empty(0, device=device).device)

    @property
    def count(self) -> Any:
        """Samples merged so far, over all ranks: an int, or with `per_feature` an int64 tensor."""
        return self._convert_count(self._state.copy_history().count)

    @property
    def skipped(self) -> Any:
        """Samples excluded as non-finite, over all ranks. Its type is that of `count`."""
        return self._convert_count(self._state.copy_history().skipped)

    @property
    def unsent(self) -> int:
        """Samples on this rank that wait for `sync`."""
        if (unsent := self._state.get_unsent()) is None:
            return 0
        return int((unsent.count + unsent.skipped)[0]) if unsent.per_feature else unsent.count

    @property
    def mean(self) -> Tensor:
        """A float64 copy on the module's device, or on the CPU if that has no float64."""
        return self._copy_mean_and_var()[0]

    @property
    def var(self) -> Tensor:
        """The population variance, returned like `mean`. It is 1 before the first sample."""
        return self._copy_mean_and_var()[1]

    @property
    def std(self) -> Tensor:
        return self.var.sqrt()

    @property
    def process_group(self) -> Any:
        """The ranks that these moments synchronize over, or None for the default group."""
        return self._sync_context.group

    @process_group.setter
    def process_group(self, group: Any) -> None:
        check_group(group)
        self._sync_context.group = group

    def update(self, x: Any, mask: Any = None, sync: bool = True) -> BatchMoments:
        """Add a batch, in train and eval mode alike, and return its moments over all ranks.

        Bad input raises on the rank that passed it, before any exchange, and changes nothing. While
        `even_batches` repeats a batch, updates count as empty, except those of other threads that
        do not exchange on the loop's group.

        Args:
            x: A tensor, array or list of samples. It may be empty.
            mask: True or 1 for valid samples, shaped like `x` without the dimensions of `shape`.
            sync: If false, keep the batch for the next exchange, and return this rank's moments.
        """
        if is_compiling():  # counts are Python integers, which no graph can hold
            return disable(RunningMoments.update)(self, x, mask, sync)
        if type(sync) is not bool:
            sync = validation.validate_flag("sync", sync)
        batch = self._add_batch(self._reducer.compute_record(x, mask, self.feature_dim), sync)
        mean, var = self._wrap_array(batch.mean), self._wrap_array(batch.var)
        return BatchMoments(self._convert_count(batch.count), mean, var)

    def sync(self) -> None:
        """Merge every rank's unsent samples. All ranks call this, with or without any."""
        self._check_not_on_joined_batch()
        self.update(())

    def merge(self, other: "RunningMoments", *, per_rank: bool = False) -> Self:
        """Add all samples of `other`, unsent ones included, and return these moments.

        This does not communicate, and does not change `other`. With a half-life, the samples of
        `other` count as the newest.

        Args:
            other: Moments of the same shape, such as those of an episode or of another data set.
            per_rank: By default all ranks merge the same moments, and they count once. Pass True
                if each rank merges its own. They then wait for the next exchange, as with
                `update(x, sync=False)`.
        """
        format_message = self._sync_context.format_error
        if not isinstance(other, RunningMoments):
            reason = (
                f"merge takes a RunningMoments, but got {type(other).__name__}. Pass the "
                "`moments` of a RunningNorm, or read stored ones with `from_dict` or `load_json`"
            )
            raise TypeError(format_message(reason))
        per_rank = validation.validate_flag("per_rank", per_rank)
        self._check_not_replica()
        state, (added, unsent) = self._state, other._state.copy_samples()
        if unsent is not None:
            added = merge_moments(added, unsent, other.half_life)
        try:
            added = state.buffers.fit_moments(other.shape, added)
        except ValueError as error:
            raise ValueError(format_message(f"cannot merge these moments: {error}")) from None
        with state.exchange_lock, state.lock:
            merged = merge_moments(state.copy_history(validate=True), added, self.half_life)
            if np.min(merged.count) < 0 or np.max(merged.count) > MAX_COUNT:
                raise ValueError(format_message("the merged count would exceed 2**63 - 1"))
            if per_rank:
                state.add_unsent(added)
            else:
                state.load_history(merged, keep_unsent=True)
        return self

    def reset_parameters(self) -> None:
        """Discard every sample. FSDP calls a method of this name after `to_empty`."""
        self._state.load_history(self._state.buffers.empty_moments)

    @classmethod
    def from_dict(
        cls,
        state: Any,
        process_group: Any = None,
        *,
        feature: str | None = None,
        library: str | None = None,
        count: int | None = None,
    ) -> Self:
        """Read `to_dict`'s result, a state dict, or the state of another library.

        Args:
            state: A mapping, or the other library's object itself.
            process_group: The ranks to synchronize over from now on.
            feature: Which moments to read, if `state` holds several.
            library: Whose keys to read, if they are ambiguous: "sb3", "gymnasium", "trl",
                "rsl_rl", "rl_games", "skrl" or "lerobot".
            count: The number of samples, if `state` has none.
        """
        source = f"the provided {type(state).__name__}"
        state = state.to_dict() if isinstance(state, RunningMoments) else state
        stored = formats.decode_moments(state, source, feature, library, count)
        return cls._create_from_stored(stored, process_group)

    def save_json(self, path: FilePath) -> None:
        """Write `to_dict` atomically. One rank may call this, or all with the same path.

        Only a regular file is replaced. A pipe, a device or a directory raises `OSError`.
        """
        formats.write_json(path, self.to_dict())

    @classmethod
    def load_json(
        cls,
        path: FilePath,
        process_group: Any = None,
        *,
        feature: str | None = None,
        library: str | None = None,
        count: int | None = None,
    ) -> Self:
        """`from_dict` for a JSON file in UTF-8, UTF-16 or UTF-32. Unknown keys are ignored."""
        state, source = formats.read_json(path), formats.quote_path(path)
        stored = formats.decode_moments(state, source, feature, library, count)
        return cls._create_from_stored(stored, process_group)

    def extra_repr(self) -> str:
        text = f"shape={self.shape}" + ", per_feature=True" * self.per_feature
        return text if self.half_life is None else f"{text}, half_life={self.half_life:g}"

    def _add_batch(self, record: np.ndarray, sync: bool) -> HostMoments:
        """Return new moments of all ranks' batches, or without `sync` a view of `record`."""
        context, state = self._sync_context, self._state
        if context.modes.local:
            return unpack_record(record, self.per_feature)
        self._check_not_replica()
        if is_joined := joined.active:
            context.check_group_is_joined(CPU)
        is_repeated = repeating.active and not is_joined and self._belongs_to_step(sync)
        if is_repeated:  # `even_batches` runs a batch again, which was counted before
            record = state.workspace.empty_record.copy()
        if not sync:
            batch = unpack_record(record, self.per_feature)
            # Inside `whole_batch` all ranks have the same samples, so only the first keeps them.
            transport = context.get_group_transport(CPU) if is_joined else None
            if not is_repeated and (transport is None or transport.rank == 0):
                state.add_unsent(batch.copy())
            return batch
        (record,) = exchange_moments([(state, record, self.half_life)], self.extra_repr())
        self._warn_of_skipped(record, stacklevel=4)
        return unpack_record(record, self.per_feature)

    def _belongs_to_step(self, sync: bool) -> bool:
        """Whether an update comes from the loop of `even_batches`, and not from a collector thread.

        A thread that exchanges on the loop's group runs in lockstep with the loop.
        """
        if threading.get_ident() == repeating.thread_id or get_current_replica() is not None:
            return True
        return sync and self._sync_context.get_transport(CPU) is repeating.transport

    def _check_not_replica(self) -> None:
        if self._owner_id != id(self):
            reason = (
                "this is a DataParallel replica, whose updates would be lost. "
                "Update or normalize outside the DataParallel wrapper"
            )
            raise SyncNormError(self._sync_context.format_error(reason))

    def _check_not_on_joined_batch(self) -> None:
        if joined.active and not self._sync_context.modes.local:
            reason = (
                "unsent samples cannot be merged inside `whole_batch`, where moments exchange "
                "nothing. Call `sync` or `sync_moments` outside it, or update with `sync=True`"
            )
            raise SyncNormError(self._sync_context.format_error(reason))

    def _warn_of_skipped(self, record: np.ndarray, stacklevel: int) -> None:
        """Call this after the update, since a warning filter may make it raise."""
        if (skipped := record.item(0)) and not (self.per_feature or self._warned):
            self._warned = True
            reason = (
                f"excluded {skipped:.0f} sample(s) that held NaN, infinity or a value beyond "
                f"{MAX_VALUE:g}. `skipped` counts them, and this warning is not repeated. To "
                "exclude only the non-finite values, pass `per_feature=True`"
            )
            warnings.warn(self._sync_context.format_error(reason), SyncNormWarning, stacklevel)

    def _copy_mean_and_var(self) -> tuple[Tensor, Tensor]:
        """No other thread's update comes between the two copies."""
        if is_compiling():
            return self.running_mean.clone(), self.running_var.clone()
        with self._state.lock:
            self._state.refresh_buffers()
            buffers = get_tensor_tables(self)[1]  # faster than attribute access
            return buffers["running_mean"].clone(), buffers["running_var"].clone()

    @classmethod
    def _create_from_stored(cls, stored: StoredMoments, process_group: Any) -> Self:
        moments = cls(
            stored.shape,
            process_group,
            feature_dim=stored.feature_dim,
            per_feature=stored.moments.per_feature,
            half_life=stored.half_life,
        )
        moments._state.load_history(stored.moments)
        return moments

    def _reduce_portable(self) -> Reduced | None:
        if not self._portable or type(self) is not RunningMoments:
            return None  # A pickle of the user's subclass needs syncnorm anyway.
        return nn.Module, (), vars(self._export_fixed_moments(nn.Module()))


def sync_moments(several: nn.Module | Mapping[Any, nn.Module] | Iterable[nn.Module]) -> None:
    """`sync` all the running moments in a model, a dict or a list, in one exchange.

    Those in a model or a dict are matched across ranks by name, and those in a list by position.
    """
    if is_compiling():
        return disable(sync_moments)(several)
    pairs = sorted(_find_named_moments(several), key=lambda pair: pair[0])
    names = {moments: name for name, moments in pairs}
    if not names:
        raise ValueError("sync_moments found no RunningMoments or RunningNorm in its argument.")
    members = [moments for moments in names if not moments._sync_context.modes.local]
    for moments in members:
        moments._check_not_replica()
        moments._check_not_on_joined_batch()
        if moments._sync_context.get_transport(CPU) is not members[0]._sync_context.get_transport(
            CPU
        ):
            raise ValueError(
                f"sync_moments got '{names[members[0]]}' and '{names[moments]}', which have "
                "different process groups. Call it once for each group."
            )
    if not members:
        return
    description = "; ".join(f"'{names[moments]}' {moments.extra_repr()}" for moments in members)
    updates = [
        (moments._state, moments._state.workspace.empty_record, moments.half_life)
        for moments in members
    ]
    for moments, record in zip(members, exchange_moments(updates, description), strict=True):
        moments._warn_of_skipped(record, stacklevel=3)


def _find_named_moments(container: Any) -> list[tuple[str, RunningMoments]]:
    if isinstance(container, nn.Module):
        roots: Iterable[tuple[Any, Any]] = [("", container)]
    else:
        roots = container.items() if isinstance(container, Mapping) else enumerate(container)
    return [
        (escape_unprintable(f"{key}.{path}".strip(".")), module)
        for key, root in roots
        for path, module in named_modules(root)
        if isinstance(module, RunningMoments)
    ]
