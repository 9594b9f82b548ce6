"""Replace parts of other libraries in a way that can be undone."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any


@contextlib.contextmanager
def replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for the length of the block."""
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


@contextlib.contextmanager
def replace_method(cls: type, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Make `cls.name(self, ...)` call `replacement(original, self, ...)`."""
    original, active = getattr(cls, name), True

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if active:
            return replacement(original, *arguments, **options)
        return original(*arguments, **options)

    setattr(cls, name, wrapper)
    try:
        yield
    finally:
        active = False
        # If another library has wrapped the method since, its wrapper stays and ours delegates.
        if getattr(cls, name) is wrapper:
            setattr(cls, name, original)


@contextlib.contextmanager
def replace_function(target: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Make `target(...)` call `replacement(original, ...)`.

    The function's code is replaced, and not its name in its module. Nothing else reaches the
    modules that have run `from ... import target` already, as timm itself has.
    """
    original = FunctionType(target.__code__, target.__globals__, None, target.__defaults__)
    original.__kwdefaults__ = target.__kwdefaults__
    defaults = {"_syncnorm_call": functools.partial(replacement, original)}
    with (
        replace_attribute(target, "__kwdefaults__", defaults),
        replace_attribute(target, "__code__", _forward_call.__code__),
        replace_attribute(
            target, "__dict__", {**vars(target), "__wrapped__": original}
        ),  # for `inspect`
    ):
        yield


def _forward_call(*arguments: Any, _syncnorm_call: Any, **options: Any) -> Any:
    """This code runs with the target's globals, so it gets the replacement as a default value."""
    return _syncnorm_call(*arguments, **options)
