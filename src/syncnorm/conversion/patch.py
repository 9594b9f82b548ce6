"""`patch`, and the options of the patches that are in effect."""

import contextlib
import multiprocessing
import pickle
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from syncnorm.conversion.convert import convert
from syncnorm.conversion.converted import get_converted_class, get_implicitly_converted_class
from syncnorm.conversion.convertible import get_unsupported_reason
from syncnorm.conversion.listed import ListedModuleBase
from syncnorm.conversion.patched_libraries import patch_libraries
from syncnorm.errors import SyncNormError
from syncnorm.nn.batch_norm import SyncBatchNormBase
from syncnorm.nn.classes import (
    ClassFactory,
    get_module_class,
    get_original_class,
    is_generated,
    set_module_class,
)
from syncnorm.nn.layer import SyncLayer
from syncnorm.torch_internals.modules import BatchNormBase
from syncnorm.torch_internals.runtime import get_default_group
from syncnorm.transports.lookup import StoredGroup, get_group_ranks


def patch(*, ddp: bool | None = None, **convert_options: Any) -> "Patch":
    """Make code that asks for `nn.SyncBatchNorm` get syncnorm's layers, from now on.

    The converters of PyTorch, timm and mmengine call `convert`. A layer that is built as
    `nn.SyncBatchNorm`, or as a subclass, is converted at once. syncnorm's batch norms are instances
    of `nn.SyncBatchNorm`, except for plain layers that only `ddp=True` or `freeze` has converted.
    DDP accepts them on the CPU.

    It holds for all threads, and for the processes that `multiprocessing` starts while it is in
    effect. Those need picklable options, and take the group that has the ranks of `process_group`.
    The libraries may be imported before or after it. Lightning's `sync_batchnorm=True` converts for
    the length of `fit`, and mmengine's `revert_sync_batchnorm` leaves syncnorm's layers alone.

    When the patch is undone, converted layers stay synchronized and their pickles need no patch.
    Only subclasses of `nn.SyncBatchNorm` remain instances of it, so on the CPU wrap a model that
    holds those in DDP first.

    Args:
        ddp: Also convert every model that is handed to `DistributedDataParallel`.
        **convert_options: As for `convert`. `process_group` is for layers that are given none.
            Options that are left out are those of the earlier patches that are still in effect.
            `fuse` and `sample_group` need the model, so they do not act on a layer built alone.

    Returns:
        An object that undoes the patch, by `undo()` or as a context manager.
    """
    if not isinstance(ddp, bool | None):
        raise TypeError(f"`ddp` must be True or False, not {ddp!r}.")
    for name in ("also", "whole_batch"):
        if isinstance(convert_options.get(name), Iterator):  # every conversion reads it again
            convert_options[name] = tuple(convert_options[name])
    return _active_patches.add(Patch(ddp, convert_options))


class Patch:
    """What `patch` returns.

    Attributes:
        converted: How many layers it has converted, by what asked for it.
        left_plain: How many batch norm layers went into DDP unsynchronized.
    """

    def __init__(self, ddp: bool | None, options: dict[str, Any]) -> None:
        self._ddp, self._options = ddp, options
        self._error_message = ""  # set if a child process could not inherit the options
        self.converted: Counter[str] = Counter()
        self.left_plain = 0
        self.on_change: Callable[[], None] = lambda: None

    def undo(self) -> None:
        """End this patch, in any order with others. Converted layers stay synchronized."""
        _active_patches.remove(self)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


class _ActivePatches:
    """The libraries are changed once, for as long as there is any patch.

    `multiprocessing` pickles a process's configuration for each child that it does not fork. This
    object is an entry of it, and applies its patches when the child unpickles it.
    """

    def __init__(self) -> None:
        self._patches: tuple[Patch, ...] = ()
        self._libraries = contextlib.ExitStack()
        self._lock = threading.RLock()

    def add(self, new: Patch) -> Patch:
        with self._lock:
            # Wrong options raise here, before anything is patched.
            convert(nn.BatchNorm1d(1, device="meta"), **self._merge_options() | new._options)
            if not self._patches:
                self._libraries.enter_context(patch_libraries(self))
                _get_process_config()[__name__] = self
            self._patches += (new,)
        return new

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit_patches, ([(each._ddp, _pickle_options(each)) for each in self._patches],)

    def remove(self, old: Patch) -> None:
        with self._lock:
            self._patches = tuple(other for other in self._patches if other is not old)
            if not self._patches:
                self._libraries.close()
                _get_process_config().pop(__name__, None)

    def convert(
        self, model: nn.Module, process_group: Any, cause: str, default: Any = None
    ) -> nn.Module:
        """Newly converted layers that have no group get that of the patch, or else `default`."""
        for each in self._patches:
            if each._error_message:
                raise SyncNormError(each._error_message)
        options = self._merge_options()
        if (chosen := options.pop("process_group", None)) is not None:
            default = chosen
        before = _find_synchronized(model)
        convert(model, process_group, **options)
        new = _find_synchronized(model) - before
        for layer in new:
            if not layer._sync_context.norm.splits_samples and layer._sync_context.group is None:
                layer._sync_context.group = default
        # Code may act on whether a layer is an `nn.SyncBatchNorm`. It must get the answer that it
        # would get without the patch: yes after a converter, and no for what only DDP has seen.
        if cause == "DDP":
            _set_classes(new, get_implicitly_converted_class)
        else:
            _set_classes(before, get_converted_class)
        if new:
            for each in self._patches:
                each.converted[cause] += len(new)
                each.on_change()
        return model

    def convert_for_ddp(self, model: nn.Module, ddp_group: Any) -> None:
        choices = [each._ddp for each in self._patches if each._ddp is not None]
        if choices and choices[-1]:
            # Ranks outside DDP's group hold other models, such as other stages of a pipeline.
            self.convert(
                model, None, "DDP", None if ddp_group is get_default_group() else ddp_group
            )
            return
        for layer in _find_unconverted(model):
            # Such a layer was built before the patch, or unpickled.
            if isinstance(layer, nn.SyncBatchNorm) and not get_unsupported_reason(layer):
                self.convert(layer, None, "DDP")
        if plain := sum(
            not isinstance(layer, nn.SyncBatchNorm) for layer in _find_unconverted(model)
        ):
            for each in self._patches:
                each.left_plain += plain
                each.on_change()

    def _merge_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"warn": False}  # other converters accept any model in silence
        for each in self._patches:
            options |= each._options
        return options


def _get_process_config() -> dict[str, Any]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined]


def _pickle_options(patch: Patch) -> bytes:
    """Empty if that fails. An error would also stop children that convert nothing."""
    with contextlib.suppress(
        pickle.PicklingError, AttributeError, TypeError, ValueError, SyncNormError
    ):
        groups = {
            name: StoredGroup(get_group_ranks(group))
            for name in ("process_group", "sample_group")
            if (group := patch._options.get(name)) is not None
        }
        return b"" if patch._error_message else pickle.dumps(patch._options | groups)
    return b""


def _inherit_patches(patches: list[tuple[bool | None, bytes]]) -> _ActivePatches:
    """Apply the parent's patches, except those that the import of `__main__` has applied again."""
    existing = [(each._ddp, each._options) for each in _active_patches._patches]
    for ddp, data in patches:
        try:
            inherited = Patch(ddp, pickle.loads(data))
        except (EOFError, AttributeError, ImportError):
            inherited = Patch(ddp, {})
            inherited._error_message = (
                "This process could not inherit the options of `syncnorm.patch`. Define the "
                "classes in `also=` and `whole_batch=` at module level."
            )
        if inherited._error_message or (ddp, inherited._options) not in existing:
            _active_patches.add(inherited)
    return _active_patches


def _find_synchronized(model: nn.Module) -> set[SyncLayer | ListedModuleBase]:
    return {
        module for module in model.modules() if isinstance(module, SyncLayer | ListedModuleBase)
    }


def _set_classes(modules: Iterable[nn.Module], factory: ClassFactory) -> None:
    for layer in modules:
        if isinstance(layer, SyncBatchNormBase) and is_generated(get_module_class(layer)):
            original = get_original_class(layer)
            if not issubclass(original, nn.SyncBatchNorm):
                set_module_class(layer, factory(original))


def _find_unconverted(model: nn.Module) -> list[nn.Module]:
    norms = (module for module in model.modules() if isinstance(module, BatchNormBase))
    return [layer for layer in norms if not isinstance(layer, SyncLayer | ListedModuleBase)]


_active_patches = _ActivePatches()
