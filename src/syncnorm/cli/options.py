"""The options of `syncnorm run` that `patch` does not have. They act in the script's process."""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook

from syncnorm.conversion.convert import convert
from syncnorm.conversion.patch import Patch, patch
from syncnorm.conversion.replacing import replace_function, replace_method
from syncnorm.diagnostics.verify.fixes import call_on_whole_batch, is_loss_function
from syncnorm.errors import SyncNormError
from syncnorm.transports.subgroups import subgroups


def get_loss_function(name: str) -> Any:
    """The loss function of PyTorch with this dotted name; None for a name outside `F`."""
    module_name, _, attribute = name.rpartition(".")
    if module_name != F.__name__:
        return None
    if not is_loss_function(function := getattr(F, attribute, None)):
        raise ValueError(f"--whole-batch {name} is not a loss function with a `reduction` argument")
    return function


@contextlib.contextmanager
def apply_whole_batch(names: Sequence[str]) -> Iterator[None]:
    """Run the modules of the named classes, and the named loss functions, on the whole batch.

    A class is looked up whenever a module is built, since only the script can import it.
    """
    class_names = [name for name in names if get_loss_function(name) is None]
    unmatched = set(class_names)

    def build(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        for name in class_names:
            module_name, _, attribute = name.rpartition(".")
            cls = getattr(sys.modules.get(module_name), "__dict__", {}).get(attribute)
            if isinstance(cls, type) and isinstance(module, cls):
                convert(module, whole_batch=[cls])
                unmatched.discard(name)

    def check_matches(*args: object) -> None:
        if unmatched:
            raise SyncNormError(
                f"--whole-batch {min(unmatched)}: the script has built no module of that class. "
                "Write `package.module.Class`, or `__main__.Class` for a class in the script."
            )

    with contextlib.ExitStack() as stack:
        if class_names:
            stack.enter_context(replace_method(nn.Module, "__init__", build))
            stack.enter_context(register_optimizer_step_pre_hook(check_matches))
        module: Any = F
        for name in dict.fromkeys(x.rpartition(".")[2] for x in names if x not in class_names):
            stack.enter_context(replace_method(module, name, _call_loss_function))
        yield


@contextlib.contextmanager
def apply_group_size(size: int, base_patch: Patch) -> Iterator[None]:
    """Once the script has started its process group, convert layers for subgroups of `size`."""

    def initialize(original: Any, /, *args: Any, **kwargs: Any) -> None:
        if base_patch.converted:
            raise SyncNormError(
                "--group-size needs `init_process_group` to run before any layer is converted, "
                f"but {base_patch.converted.total()} were converted first."
            )
        original(*args, **kwargs)
        stack.enter_context(patch(process_group=subgroups(size)))

    with contextlib.ExitStack() as stack:
        stack.enter_context(replace_function(inspect.unwrap(dist.init_process_group), initialize))
        yield


def _call_loss_function(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only a mean that trains is synchronized, so that one rank can still validate alone."""
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    if torch.is_grad_enabled() and "mean" in arguments.get("reduction", "mean"):
        return call_on_whole_batch(original, *args, **kwargs)
    return original(*args, **kwargs)
