"""Make Opacus reject and repair our layers as it does PyTorch's.

Opacus looks up each module's exact class. It would accept a synchronized batch norm, whose batch
statistics void its privacy guarantee.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from syncnorm.conversion.import_hook import ImportHook
from syncnorm.torch_internals.modules import BatchNormBase, InstanceNormBase

_MODULE_NAME = "opacus.validators.module_validator"


class _Registry(dict[type, Any]):
    """A table by class in which a missing class has the entry of `get_equivalent(cls)`."""

    def __init__(self, entries: dict[type, Any], get_equivalent: Callable[[Any], Any]) -> None:
        super().__init__(entries)
        self._get_equivalent = get_equivalent

    def __contains__(self, cls: object) -> bool:
        return super().__contains__(cls) or super().__contains__(self._get_equivalent(cls))

    def __missing__(self, cls: type) -> Any:
        if cls not in self:
            raise KeyError(cls)
        return self[self._get_equivalent(cls)]


@functools.cache
def install_opacus_hook() -> None:
    """Extend Opacus's tables now, or else when it is imported."""
    if (module := sys.modules.get(_MODULE_NAME)) is not None:
        _extend_registries(module)
    else:
        sys.meta_path.insert(0, ImportHook({_MODULE_NAME}, _extend_registries))


def _extend_registries(module: ModuleType) -> None:
    validator = module.ModuleValidator
    validator.VALIDATORS = _Registry(validator.VALIDATORS, _get_validated_class)
    # A fixer would drop the activation of a directly built layer, so only converted ones get one.
    validator.FIXERS = _Registry(validator.FIXERS, lambda cls: getattr(cls, "_original_class", cls))


def _get_validated_class(cls: type) -> type | None:
    if not any(base.__module__.startswith("syncnorm.") for base in cls.__mro__):
        return None
    if issubclass(cls, InstanceNormBase):
        return nn.InstanceNorm2d
    return nn.SyncBatchNorm if issubclass(cls, BatchNormBase) else None
