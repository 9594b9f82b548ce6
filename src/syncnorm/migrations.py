"""Reads what earlier releases stored. No other module knows their formats or their names.

A pickle holds the module and name of each class and function, and the attribute names of each
instance. To change one of those, add a line to `MOVED_NAMES` or `RENAMED_ATTRIBUTES`. To change the
content of a state, add a function here that turns the old state into the current one.

This module imports no other part of syncnorm except `errors`, so every package can use it.
"""

import functools
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

type State = dict[str, Any]

_LEGACY = "migrations:LegacyObject"

# Old "module:name" -> current "module:name", both below `syncnorm`. Only pickled names belong here,
# and the classes that the manual has shown under their modules.
MOVED_NAMES = {
    # Layers and converted models
    "models.data_parallel:DataParallel": "training.data_parallel:DataParallel",
    "models.fusion:Fused": "migrations:_FusedActivation",
    "models.local:_forward": "training.context_managers:_run_wrapper",
    "nn.batch_renorm:SyncBatchRenorm": "nn.batch_norm:SyncBatchRenorm",
    "nn.classes:blank": "nn.classes:create_uninitialized",
    "nn.converted:blank": "migrations:_create_converted_layer",
    "nn.converted:converted_class": "conversion.converted:get_converted_class",
    "nn.converted:inconspicuous_class": "conversion.converted:get_implicitly_converted_class",
    "nn.fusion:blank": "migrations:_create_fusing_module",
    "nn.fusion:fusing_class": "conversion.fusion:get_fusing_class",
    "nn.group_norm:SyncGroupNorm": "nn.sample_norms:SyncGroupNorm",
    "nn.instance_norm:SyncInstanceNorm": "nn.sample_norms:SyncInstanceNorm",
    "nn.listed:blank": "migrations:_create_listed_module",
    "nn.listed:listed_class": "conversion.listed:get_listed_class",
    "nn.listed:whole_batch_class": "conversion.listed:get_whole_batch_class",
    "nn.plain:PlainBatchNorm": "nn.unsynchronized:PlainBatchNorm",
    "nn.plain:PlainGroupNorm": "nn.unsynchronized:PlainGroupNorm",
    "nn.plain:PlainInstanceNorm": "nn.unsynchronized:PlainInstanceNorm",
    "nn.site:restore": "nn.context:restore_context",
    "patching.patches:Patch": "conversion.patch:Patch",
    "transports.groups:StoredGroup": "transports.lookup:StoredGroup",
    # Running moments
    "nn.running_moments:BatchMoments": "running.moments:BatchMoments",
    "nn.running_moments:RunningMoments": "running.moments:RunningMoments",
    "nn.running_norm:RunningNorm": "running.norm:RunningNorm",
    "ops.whole_batch:_call": "ops.whole_batch:_call_function",
    # `even_batches`
    "data.batch_structure:compact_copy": "ops.batches:compact_copy",
    "data.batch_structure:count_samples": "ops.batches:count_samples",
    "data.batch_structure:without_samples": "ops.batches:without_samples",
    "data.even_batches:EvenBatches": "training.even_batches:EvenBatches",
    "data.even_batches:Filler": _LEGACY,
    "data.filler:Filler": _LEGACY,
    "data.steps:Step": _LEGACY,
    "ops.batch_structure:count_samples": "ops.batches:count_samples",
    "ops.batch_structure:without_samples": "ops.batches:without_samples",
    "ops.even_batches:EvenBatches": "training.even_batches:EvenBatches",
    "ops.rules:Rule": _LEGACY,
    "ops.site:Site": _LEGACY,
    "sync.faults:Faults": _LEGACY,
    "sync.faults:Skipping": _LEGACY,
    "sync.site:Site": _LEGACY,
    "sync.skipping:Skipping": _LEGACY,
    "transports.base:Label": _LEGACY,
    # Diagnostics
    "diagnosis.findings:Finding": "diagnostics.findings:Finding",
    "diagnosis.findings:Findings": "diagnostics.findings:Findings",
    "diagnosis.monitoring.advice:Advice": "diagnostics.monitor.presentation:Advice",
    "diagnosis.monitoring.recording:LayerReading": "diagnostics.monitor.recording:LayerReading",
    "diagnosis.monitoring.recording:Recorder": "diagnostics.monitor.recording:Recorder",
    "diagnosis.monitoring.recording:_Layout": "diagnostics.monitor.recording:_Subgroups",
    "diagnosis.monitoring.recording:_Sample": "diagnostics.monitor.recording:_Sample",
    "diagnosis.monitoring.recording:_Subgroups": "diagnostics.monitor.recording:_Subgroups",
    "diagnosis.monitoring.reporting:Monitor": "diagnostics.monitor:Monitor",
    "diagnosis.summarizing:LayerSummary": "diagnostics.summary:LayerSummary",
    "diagnosis.summarizing:Summary": "diagnostics.summary:Summary",
    "diagnosis.verification.result:Comparison": "diagnostics.verify.result:Comparison",
    "diagnosis.verification.result:Verification": "diagnostics.verify.result:Verification",
    "models.findings:Finding": "diagnostics.findings:Finding",
    "models.findings:Findings": "diagnostics.findings:Findings",
}

# (current name of the class or of one of its bases, old attribute) -> current attribute.
# The class's `__setstate__` applies these through `rename_attributes`.
RENAMED_ATTRIBUTES = {
    ("Module", "_site"): "_sync_context",
}


def rename_attributes(instance: object, state: State) -> State:
    """The pickled `state` of `instance`, with the current attribute names in the same order."""
    class_names = {cls.__name__ for cls in type(instance).__mro__}
    new_names = {
        old_name: new_name
        for (class_name, old_name), new_name in RENAMED_ATTRIBUTES.items()
        # If both names are present, the old one is an attribute of the user's subclass.
        if class_name in class_names and new_name not in state
    }
    return {new_names.get(name, name): value for name, value in state.items()}


class LegacyObject:
    """Holds the attributes of an instance whose class is gone, for a function below to read."""

    def __new__(cls, *fields: object) -> "LegacyObject":
        return super().__new__(cls)  # a named tuple is unpickled with its fields as arguments

    def __setstate__(self, state: State | tuple[None, State]) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)  # a tuple has slots


def upgrade_module_context(state: State) -> State:
    """The pickled state of a `ModuleContext`, with the entries of the current format."""
    if state["format"] > 1:
        return state
    history = dict(state["notes"])
    temporary = history.pop("borrowed", None)
    history["temporary"] = None if state["path"] else temporary  # `convert` had set the path
    if history.get("fused"):  # format 1 stored a fused activation as the layer's own
        history["fused_activation"] = state["activation"]
        return {**state, "notes": history, "activation": None, "slope": 0.0}
    return {**state, "notes": history}


def _create_generated_module(factory_name: str, original: type) -> object:
    """Releases 0.1.0 and 0.2.0 pickled one function like this for each class factory."""
    return object.__new__(pkgutil.resolve_name(f"syncnorm.{MOVED_NAMES[factory_name]}")(original))


_create_converted_layer = functools.partial(
    _create_generated_module, "nn.converted:converted_class"
)
_create_fusing_module = functools.partial(_create_generated_module, "nn.fusion:fusing_class")
_create_listed_module = functools.partial(_create_generated_module, "nn.listed:listed_class")


class _FusedActivation(nn.Identity):
    """Release 0.1.0 pickled this in place of a fused activation. It loads as the activation."""

    def __setstate__(self, state: State) -> None:
        _, activation = state["parts"]
        attributes = {key: state[key] for key in state.keys() - {"parts", "seat", "__module__"}}
        super().__setstate__({**vars(activation), **attributes})
        self.__class__ = type(activation)


# The keys in a state dict of running moments of release 0.1, and the buffers that replaced them.
LEGACY_MOMENTS_KEYS = {
    "count": "count_digits",
    "skipped": "skipped_digits",
    "mean": "running_mean",
    "var": "running_var",
}


def select_moments_entries(
    state_dict: Mapping[str, Any], prefix: str, buffer_names: Sequence[str]
) -> tuple[State, Sequence[str], list[str]]:
    """The entries of running moments to load, the names that this accounts for, and missing names.

    The keys of release 0.1 are read if all are present, or if no current key is. A loader may have
    laid them over a current state dict.
    """
    legacy, current = (
        {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        for names in (LEGACY_MOMENTS_KEYS, buffer_names)
    )
    if len(legacy) == len(LEGACY_MOMENTS_KEYS) or (legacy and not current):
        missing_names = [name for name in LEGACY_MOMENTS_KEYS if name not in legacy]
        return legacy, [*LEGACY_MOMENTS_KEYS, *buffer_names], missing_names
    return current, buffer_names, [name for name in buffer_names if name not in current]


def is_legacy_moments_state(state: Mapping[Any, Any]) -> bool:
    """Whether "skipped" is release 0.1's count. Its other keys are those of Stable-Baselines3."""
    return hasattr(state.get("skipped"), "dtype") or state.keys() == LEGACY_MOMENTS_KEYS.keys()


def upgrade_running_norm(state: State) -> State:
    """Release 0.1 stored the options as they were passed, and TorchScript needs exact types."""
    clip = None if state["clip"] is None else float(state["clip"])
    return state | {"eps": float(state["eps"]), "center": bool(state["center"]), "clip": clip}


def upgrade_even_batches(state: State) -> tuple[State, State] | None:
    """The constructor arguments and public attributes of an `EvenBatches` of 0.3.0 or earlier.

    Returns None if `state` is of a later release.
    """
    if "_site" not in state:
        return None
    arguments = {
        "loader": state["loader"],
        "process_group": state["_site"].group,
        "count": state["_count"],
        "empty": state["_empty"] if "_empty" in state else state["_filler"]._make,
        "repeat": state.get("_repeat", False),
    }
    return arguments, {name: value for name, value in state.items() if not name.startswith("_")}


_OLD_MODULES = {f"syncnorm.{old_name.partition(':')[0]}" for old_name in MOVED_NAMES}
_OLD_PACKAGES = {
    module.rsplit(".", depth)[0] for module in _OLD_MODULES for depth in range(1, module.count("."))
}


def _resolve_moved_name(module_name: str, name: str) -> object:
    location = MOVED_NAMES.get(f"{module_name.removeprefix('syncnorm.')}:{name}")
    if location is None:
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"syncnorm.{location}")


def _add_moved_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = functools.partial(_resolve_moved_name, module.__name__)


class _MovedNameLoader(Loader):
    """Adds the moved names to a module, and then runs its source file if it still has one."""

    def __init__(self, source_loader: Loader | None) -> None:
        self._source_loader = source_loader

    def exec_module(self, module: Any) -> None:
        _add_moved_names(module)
        if self._source_loader is not None:
            module.__loader__ = module.__spec__.loader = self._source_loader
            self._source_loader.exec_module(module)


class _MovedNameFinder(MetaPathFinder):
    """Keeps the old modules of `MOVED_NAMES` importable, whether or not their files still exist."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _OLD_MODULES and name not in _OLD_PACKAGES:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later_finders)
        spec = next(filter(None, specs), ModuleSpec(name, None, is_package=name in _OLD_PACKAGES))
        spec.loader = _MovedNameLoader(spec.loader)
        return spec


# Loading a pickle that names any of our modules imports `syncnorm`, which imports this module.
sys.meta_path.insert(0, _MovedNameFinder())
for _module_name in _OLD_MODULES & sys.modules.keys():
    _add_moved_names(sys.modules[_module_name])
