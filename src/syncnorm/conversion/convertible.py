"""Which modules `convert` can synchronize, and why it cannot others. Nothing here changes one."""

import copy
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from syncnorm.conversion.converted import (
    Interceptor,
    NormCall,
    get_converted_class,
    has_own_forward,
)
from syncnorm.conversion.listed import (
    ListedModule,
    WholeBatchModule,
    get_listed_class,
    get_whole_batch_class,
)
from syncnorm.errors import SyncNormError, escape_unprintable
from syncnorm.nn.batch_norm import SyncBatchNorm
from syncnorm.nn.classes import ClassFactory, get_module_class
from syncnorm.nn.layer import SyncLayer
from syncnorm.ops.whole_batch import Options
from syncnorm.torch_internals.modules import BatchNormBase, InstanceNormBase

_COLLECTIVES = re.compile(r"all_?reduce|all_?gather|get_world_size", re.IGNORECASE)
_USE_FUNCTIONAL = (
    "Normalize with `super().forward(x)` or `F.batch_norm`, or list its class in `whole_batch=`"
)
_SCRIPTED = "it is a TorchScript module. Convert the original model instead"
# Operators below `F.batch_norm`, as in a graph after `run_decompositions`. None is intercepted.
_LOW_LEVEL = re.compile(r"(native|cudnn|miopen)_batch_norm(?!_legit_no_training)|norm_with_update")

Modules = Iterable[tuple[str, nn.Module]]


def check_convertible(modules: Modules, samples: bool = False) -> None:
    """Raise one error that names every norm which cannot be synchronized."""
    _raise_if_unsupported("layers", modules, lambda module: get_unsupported_reason(module, samples))


def find_listed_modules(modules: Modules, also: object) -> set[nn.Module]:
    """The instances of the classes in `also`, and those that an earlier call has converted."""
    classes = (*_parse_classes("also", also, "ConditionalBatchNorm"), ListedModule)
    found = [
        (path, module)
        for path, module in modules
        if isinstance(module, classes) and not isinstance(module, BatchNormBase)
    ]
    _raise_if_unsupported("modules in `also`", found, _get_also_error)
    return {module for _, module in found}


def find_whole_batch_modules(modules: Modules, provided: object) -> dict[nn.Module, Options | None]:
    """Like `find_listed_modules` for `whole_batch`, with the options of each module's class."""
    classes = _parse_classes("whole_batch", provided, "VectorQuantizer")
    options = (
        {cls: _parse_options(provided[cls]) for cls in classes}
        if isinstance(provided, Mapping)
        else {}
    )
    found = [(path, m) for path, m in modules if isinstance(m, (*classes, WholeBatchModule))]
    _raise_if_unsupported("modules in `whole_batch`", found, _get_whole_batch_error)
    return {
        module: next((options[cls] for cls in type(module).__mro__ if cls in options), None)
        for _, module in found
    }


def _parse_options(provided: object) -> Options:
    if not isinstance(provided, Mapping) or not set(provided) <= set(vars(Options())):
        raise TypeError(
            "In `whole_batch={Class: options}`, the options are a dict with any of the keys "
            f"'dim', 'keep', 'shared' and 'sample_lists', not {provided!r}."
        )
    return Options(**provided)


def _parse_classes(argument: str, provided: Any, example: str) -> tuple[type[nn.Module], ...]:
    classes = tuple(provided) if isinstance(provided, Iterable) else (provided,)
    for cls in classes:
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)) or cls is nn.Module:
            visited = cls if isinstance(cls, type | str) else f"an instance of {type(cls).__name__}"
            raise TypeError(
                f"`{argument}` takes subclasses of torch.nn.Module, as in "
                f"`{argument}=[{example}]`, and not {visited}."
            )
    return classes


def _raise_if_unsupported(
    what: str, modules: Modules, get_reason: Callable[[nn.Module], str | None]
) -> None:
    lines = [
        f"  '{escape_unprintable(path)}' ({type(module).__name__}): {reason}."
        for path, module in modules
        if (reason := get_reason(module))
    ]
    if lines:
        heading = f"These {what} cannot be synchronized, so none was changed:"
        raise SyncNormError("\n".join([heading, *lines]))


def _get_also_error(module: nn.Module) -> str | None:
    if isinstance(module, ListedModule):
        return None
    if is_sample_norm(module):
        return "it is a group or an instance norm. Those are converted with `sample_group=`"
    if low_level := sorted(filter(_LOW_LEVEL.search, _find_reachable_names(type(module)))):
        return (
            f"it calls `{low_level[0]}`, which cannot be intercepted. Call `F.batch_norm`, export "
            "without `run_decompositions`, or list the class in `whole_batch=`"
        )
    return _get_listing_error(module, get_listed_class)


def _get_whole_batch_error(module: nn.Module) -> str | None:
    if isinstance(module, WholeBatchModule):
        return None
    return _get_listing_error(module, get_whole_batch_class)


def _get_listing_error(module: nn.Module, factory: ClassFactory) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return _SCRIPTED
    if hasattr(module, "_sync_context"):
        return "syncnorm has converted it in another way. Revert it first"
    if getattr(module, "cls_to_become", None) is not None:
        return "it is lazy, and will change its class. Run one forward first"
    return _get_subclassing_error(module, factory)


def _get_subclassing_error(module: nn.Module, factory: ClassFactory) -> str | None:
    if "forward" in vars(module):
        return "`forward` is replaced on the instance. Convert first, or move it into a subclass"
    try:
        factory(get_module_class(module))
    except TypeError as error:
        return f"its class cannot be extended ({error})"
    return None


def is_sample_norm(module: nn.Module) -> bool:
    """Whether it is a group or an instance norm, whose statistics belong to single samples."""
    return isinstance(module, nn.GroupNorm | InstanceNormBase)


def get_unsupported_reason(module: nn.Module, samples: bool = False) -> str | None:
    """Why `module` is a norm that `convert` cannot synchronize, with a suggested fix.

    Group and instance norms count only with `samples`.
    """
    if isinstance(module, torch.jit.ScriptModule):
        scripted = re.fullmatch(r"BatchNorm\dd", getattr(module, "original_name", ""))
        return _SCRIPTED if scripted else None
    is_norm = isinstance(module, BatchNormBase) or (samples and is_sample_norm(module))
    if not is_norm or isinstance(module, SyncLayer):
        return None
    if isinstance(module, WholeBatchModule):
        return "it was converted with `whole_batch=`, and not as a layer. Revert it first"
    if reason := _get_subclassing_error(module, get_converted_class):
        return reason
    if not has_own_forward(type(module)):
        return None

    names = _find_reachable_names(type(module))
    if any(_COLLECTIVES.search(name) for name in names):
        return "it runs collectives of its own. Replace it with a plain batch norm first"
    if is_sample_norm(module):
        function = "group_norm" if isinstance(module, nn.GroupNorm) else "instance_norm"
        if names & {function, "forward"}:
            return None
        return f"its forward calls neither `super().forward(x)` nor `F.{function}`. Use one"
    mixes = _mixes_samples(module)
    if mixes:
        return f"its forward computes batch statistics by hand. {_USE_FUNCTIONAL}"
    if mixes is None and not names & {"batch_norm", "forward"}:
        return f"no call to batch norm was found in its forward. {_USE_FUNCTIONAL}"
    return None


def _normalize_with_fixed_statistics(call: NormCall) -> Tensor:
    x = call.input
    return F.batch_norm(x, x.new_zeros(x.shape[1]), x.new_ones(x.shape[1]))


def _mixes_samples(layer: Any) -> bool | None:
    """Whether a sample affects another, or a buffer, while batch norm uses fixed statistics.

    None if the layer cannot be run on a guessed input.
    """
    for spatial_dims in (2, 1, 0, 3):
        try:
            first, second = (_run_copy(layer, spatial_dims, scale) for scale in (1.0, 3.0))
        except Exception:  # it may need another shape, or more arguments
            continue
        pairs = zip(first, second, strict=True)
        return not all(torch.allclose(a, b, 1e-4, 1e-5, equal_nan=True) for a, b in pairs)
    return None


def _run_copy(layer: Any, spatial_dims: int, scale: float) -> list[Tensor]:
    """Run a copy on a batch whose first sample is always the same."""
    clone = copy.deepcopy(layer).to_empty(device="cpu").float().train()
    for child in clone.modules():
        if child is not clone and isinstance(child, SyncBatchNorm):
            child.eval()  # converted earlier, and must not exchange now
    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)  # for a forward that draws random numbers
        for tensor in (*clone.parameters(), *clone.buffers()):
            tensor.fill_(1)  # trained values might hide the effect: a weight of zero would
        shape = (8, clone.num_features, *[3] * spatial_dims)
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        x[1:] = x[1:] * scale + scale
        with Interceptor("batch norm", _normalize_with_fixed_statistics):
            y = clone.forward(x)
    return [y[0], *clone.buffers()]


def find_reachable_functions(
    module_type: type, start: Callable[..., Any] | None = None
) -> Iterator[FunctionType]:
    """`forward`, and the methods and the functions of the same file that it names, and so on.

    PyTorch's own layers and syncnorm's are excluded. `start` replaces `forward`.
    """
    skipped = ("torch.nn.", "syncnorm.")
    classes = [cls for cls in module_type.__mro__ if not cls.__module__.startswith(skipped)]
    pending = [vars(cls).get("forward") for cls in classes] if start is None else [start]
    visited = set()
    while pending:
        function = inspect.unwrap(pending.pop() or object)
        if not inspect.isfunction(function) or function in visited:
            continue
        visited.add(function)
        yield function
        for name in get_referenced_names(function.__code__):
            members = [vars(cls).get(name) for cls in classes]
            pending += [each for each in members if isinstance(each, FunctionType | staticmethod)]
            named = function.__globals__.get(name)
            if inspect.isfunction(named) and named.__module__ == function.__module__:
                pending.append(named)


def _find_reachable_names(module_type: type) -> set[str]:
    return {
        name
        for each in find_reachable_functions(module_type)
        for name in get_referenced_names(each.__code__)
    }


def get_referenced_names(code: CodeType) -> Iterator[str]:
    """The attributes and globals that a function names, in its inner functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from get_referenced_names(constant)
