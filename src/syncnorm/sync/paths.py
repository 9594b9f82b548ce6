"""The path of a module inside a model, the same on every rank however the model is wrapped."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType

from torch import nn

from syncnorm.torch_internals.modules import MODULE_CALL

# Children through which wrappers hold a model. One rank may wrap where another does not.
_WRAPPER_ATTRIBUTES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARALLEL_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, with a path that omits the wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got {type(model).__name__}.")
    wrapped_paths = set()
    for path, module in model.named_modules():
        parts = path.split(".")
        if isinstance(module, _PARALLEL_WRAPPERS) or vars(module).get("_wraps_module"):
            wrapped_paths.add(f"{path}.module".lstrip("."))
        if wrapped_paths:
            parts = [
                p for i, p in enumerate(parts) if ".".join(parts[: i + 1]) not in wrapped_paths
            ]
        yield ".".join(part for part in parts if part not in _WRAPPER_ATTRIBUTES), module


def find_path_in_calling_model(predicate: Callable[[nn.Module], bool]) -> str:
    """The path of a module under the outermost module that this thread is calling, or ""."""
    for caller in reversed(list(_iterate_calling_modules())):
        for path, module in named_modules(caller):
            if path and predicate(module):
                return path
    return ""


def _iterate_calling_modules() -> Iterator[nn.Module]:
    """The modules that this thread is calling, innermost first.

    Reading a frame's locals keeps them alive, so only the frames of `Module.__call__` are read.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back
