"""The library's exception and warning, and how names appear in their messages."""

import warnings


class SyncNormError(RuntimeError):
    """Base of every error about ranks, transports and stored state."""


class SyncNormWarning(RuntimeWarning):
    """Something works, but not as well as it could, or is taking suspiciously long."""


_warned: dict[str, object] = {}


def warn_once(message: str) -> None:
    """Warn once in this process for each `message`, whatever the warning filters repeat."""
    token = object()
    if _warned.setdefault(message, token) is token:  # atomic, so only one thread warns
        warnings.warn(message, SyncNormWarning, stacklevel=2)


def escape_unprintable(text: object) -> str:
    """`str(text)` with newlines, terminal codes and other unprintable characters escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
