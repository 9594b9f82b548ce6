"""Objects whose pickles can load without syncnorm, while their copies stay synchronized.

Python makes both pickles and copies through `__reduce_ex__`. Here that method serves pickles, and
each way of copying gets a separate hook.
"""

import copy
import copyreg
import inspect
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex

from torch import nn

from syncnorm.migrations import rename_attributes

Reduced = tuple[Any, ...]  # what `__reduce__` returns: a function, its arguments, and a state

# A method `__deepcopy__` would not do. Wrappers such as that of `torch.compile` pass unknown
# attributes on to their module, so a copy of the wrapper would be a copy of the module alone.
_DEEP_COPIERS = copy._deepcopy_dispatch  # type: ignore[attr-defined]

# `broadcast_object_list` and its relatives use the standard pickler, which offers no hook. Only the
# caller tells that the model is going to another rank, and not into a file.
_SENDERS = ["torch.distributed.distributed_c10d"]

# `torch.load(weights_only=True)` calls the classes that it is told to trust, and nothing else.
# So PyTorch's classes are built by their constructors, before the state replaces all attributes.
_ANY_ARGUMENTS: dict[type, tuple[int, ...]] = {
    nn.Sequential: (),
    nn.GroupNorm: (1, 1),
    **dict.fromkeys([nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm], (1,)),
    **dict.fromkeys([nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d], (1,)),
}


class PortableObject:
    """A mixin for an object that is pickled by `_reduce_portable`, and copied as it is."""

    def _reduce_portable(self) -> Reduced | None:
        """What a pickle holds instead of this object. None stores it as it is."""
        return None

    def _reduce_synchronized(self, protocol: SupportsIndex = 4) -> Any:
        return object.__reduce_ex__(self, protocol)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        caller = getattr(inspect.currentframe(), "f_back", None)
        is_sent = caller is not None and caller.f_globals.get("__name__") in _SENDERS
        return (not is_sent and self._reduce_portable()) or self._reduce_synchronized(protocol)

    def __copy__(self) -> Any:
        return _copy_synchronized(self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        register_copiers(cls)


def register_copiers(cls: Any) -> None:
    """`copy.deepcopy` and `multiprocessing` look up their hooks by the exact class."""
    if "__deepcopy__" in vars(cls) or cls.__reduce_ex__ is not PortableObject.__reduce_ex__:
        return  # the class defines its copying, as a parametrized or sharded module's does
    ForkingPickler.register(cls, cls._reduce_synchronized)
    _DEEP_COPIERS[cls] = _deep_copy


def _deep_copy(original: PortableObject, memo: dict[int, Any]) -> Any:
    """`copy` prefers this hook to a `__deepcopy__`, which a class may inherit or be given later."""
    custom_copier = getattr(original, "__deepcopy__", None)
    return _copy_synchronized(original, memo) if custom_copier is None else custom_copier(memo)


def _copy_synchronized(original: PortableObject, memo: dict[int, Any] | None = None) -> Any:
    """Copy the synchronized form as the `copy` module would. With `memo`, the copy is deep."""
    rebuild, arguments, *rest = original._reduce_synchronized()
    state = rest[0] if rest else None
    if memo is None:
        copied = rebuild(*arguments)
    else:
        copied = memo[id(original)] = rebuild(*copy.deepcopy(arguments, memo))
        state = copy.deepcopy(state, memo)
    if state is not None:
        getattr(copied, "__setstate__", vars(copied).update)(state)
    return copied


class Portable(PortableObject, nn.Module):
    """A module that is pickled by `_reduce_portable`, and copied as it is."""

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        if (context := vars(self).get("_sync_context")) is not None:
            context.load_count += 1
        super()._load_from_state_dict(*arguments, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rename_attributes(self, state))


def reduce_as(cls: type, module: nn.Module) -> Reduced:
    """A portable form that loads as a `cls` with the attributes of `module`."""
    state = module.__getstate__()
    if cls in _ANY_ARGUMENTS:
        return cls, _ANY_ARGUMENTS[cls], state
    # This function of the pickle protocol makes an instance without calling `__init__`.
    return copyreg._reconstructor, (cls, object, None), state  # type: ignore[attr-defined]
