"""`convert` changes a module by giving it a subclass of its class. This makes and assigns those."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsIndex

from torch import nn
from torch.nn.utils import parametrize

from syncnorm.nn.portable import Portable, register_copiers

ClassFactory = Callable[[type], Any]


class ClassParts(NamedTuple):
    """The arguments of `type`. One of the bases must derive from `Portable`."""

    name: str
    bases: tuple[type, ...]
    namespace: dict[str, Any]
    instance_of: Any = None  # a further class for `isinstance`, if it is not among the bases


def make_class_factory(describe: Callable[[Any], ClassParts]) -> ClassFactory:
    """A decorator. The result makes the described class, once for each original class.

    Pickles name the decorated function, so it must keep its name and its module.
    """

    @functools.cache
    @functools.wraps(describe)
    def factory(original: Any) -> Any:
        def reduce_synchronized(module: nn.Module, protocol: SupportsIndex = 4) -> Any:
            if type(module) is not generated:  # someone has derived a class from ours
                return object.__reduce_ex__(module, protocol)
            return create_uninitialized, (factory, original), module.__getstate__()

        name, bases, namespace, instance_of = describe(original)
        common = {
            "__module__": describe.__module__,
            "__reduce_ex__": Portable.__reduce_ex__,
            "_reduce_synchronized": reduce_synchronized,
            "_original_class": original,
        }
        generated = type(original)(name, bases, common | namespace)
        register_copiers(generated)  # the original's `__init_subclass__` may not have called ours
        if instance_of is not None and not issubclass(generated, instance_of):
            instance_of.register(generated)
        return generated

    return factory


def create_uninitialized(factory: ClassFactory, original: type) -> Any:
    """Pickles name this function, since a generated class cannot be found by its name."""
    return object.__new__(factory(original))


def get_module_class(module: nn.Module) -> Any:
    """The class of `module`, without what parametrization and `fully_shard` put on top."""
    cls = parametrize.type_before_parametrizations(module)
    return cls.__bases__[1] if _is_sharded(cls) else cls


def get_original_class(module: nn.Module) -> Any:
    """The class that a module had before `convert` changed it, or None."""
    return getattr(type(module), "_original_class", None)


def is_generated(cls: type) -> bool:
    """Whether a factory made this class. False for a class that someone derived from such a one."""
    return "_original_class" in vars(cls)


def set_module_class(module: nn.Module, target: type) -> None:
    """Make `get_module_class(module)` be `target`.

    Parametrization and `fully_shard` each expect to find their class on top, so it is rebuilt.
    """
    current = parametrize.type_before_parametrizations(module)
    if _is_sharded(current):
        mixin, inner = current.__bases__
        name = current.__name__.removesuffix(inner.__name__) + target.__name__
        target = type(name, (mixin, target), _copy_namespace(current))
    if parametrize.is_parametrized(module):
        target = type(f"Parametrized{target.__name__}", (target,), _copy_namespace(type(module)))
    module.__class__ = target


def hide_from_fx(module: nn.Module) -> None:
    """Make `torch.fx` keep a module whole. Traced through, it would be fixed in its present mode.

    The tracer has no hook for this. It keeps the modules that seem to come from `torch.nn`, and it
    asks the instance for `__module__`.
    """
    module.__module__ = nn.BatchNorm2d.__module__


def _is_sharded(cls: type) -> bool:
    """`fully_shard` and `replicate` derive a class from their mixin and the module's class."""
    return len(cls.__bases__) == 2 and cls.__bases__[0].__module__.startswith("torch.distributed.")


def _copy_namespace(cls: type) -> dict[str, Any]:
    return {name: value for name, value in vars(cls).items() if not name.startswith("_abc_")}
