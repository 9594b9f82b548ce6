"""syncnorm's state on a module: name, group, options, and what tools have changed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import nn

from syncnorm.errors import SyncNormError
from syncnorm.migrations import upgrade_module_context
from syncnorm.nn.activations import get_activation_name, parse_activation
from syncnorm.ops import masks
from syncnorm.ops.context import NormContext
from syncnorm.ops.statistics_modes import POOLED, StatisticsMode, get_statistics_mode
from syncnorm.sync.paths import find_path_in_calling_model
from syncnorm.transports.base import create_layer_origin
from syncnorm.transports.lookup import StoredGroup, get_group_ranks

FORMAT = 4  # of a pickled layer

# Called for each new context. `syncnorm/__init__.py` lists those that hook into other libraries.
creation_hooks: list[Callable[[], None]] = []


@dataclass
class History:
    """What `revert` and `unfreeze` need in order to undo a change. It is pickled by value."""

    had_group: bool = False  # the original layer had a `process_group` attribute
    fusion_requested: bool = False  # by `fuse=True`, whether or not there was anything to fuse
    fused: Literal["sequence", "timm"] | None = None  # "sequence" is any parent module
    fused_activation: str | None = None  # its name at that time; calls do not depend on it
    portable: bool = False  # whether pickles hold PyTorch's class in place of ours
    frozen: dict[str, bool] | None = None  # each parameter's `requires_grad` before freezing
    training: bool = False  # the mode that a frozen layer takes when it is unfrozen
    # For a native layer that `freeze` or `recalibrate` converted: its dtypes before and after.
    temporary: list[dict[str, str]] | None = None
    # The number of dimensions of each past input; 0 for a call with a mask or a residual.
    input_dims: set[int] = field(default_factory=set)


class ModuleContext(NormContext):
    """All that syncnorm keeps on a module, under one attribute: `_sync_context`."""

    def __init__(
        self, kind: str, group: Any = None, statistics_mode: StatisticsMode = POOLED, path: str = ""
    ) -> None:
        super().__init__(kind, group, statistics_mode, path)
        self.history = History()
        self.load_count = 0  # how many state dicts the module has loaded
        for hook in creation_hooks:
            hook()

    def find_path(self) -> str:
        return find_path_in_calling_model(lambda module: get_module_context(module) is self)

    def find_twin_position(self) -> tuple[int, int]:
        """Layers that get their paths at their first call all count as twins until then."""
        if self.has_exchanged():
            return 0, 0
        orders = [
            each.key_origin.creation_order
            for each in self.list_instances()
            if each.path == self.path
            and each.kind == self.kind
            and each.group is self.group
            and not each.has_exchanged()
            and isinstance(each, ModuleContext)
        ]
        return sum(order < self.key_origin.creation_order for order in orders), len(orders)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleContext":
        copied = restore_context(self._get_state())
        copied.group, copied.norm = self.group, self.norm
        copied.key_origin = create_layer_origin(self.key_origin)
        return copied

    def copy_for_torch_replica(self, pools: bool) -> "ModuleContext":
        """The context of a replica in `torch.nn.DataParallel`, which cannot reach the others."""
        if masks.is_in_a_block(self.key) or (pools and not self.modes.local):
            raise SyncNormError(
                self.format_error(
                    "the replicas of torch.nn.DataParallel can neither pool their statistics nor "
                    "see `syncnorm.masked`. Use `syncnorm.DataParallel(model, devices)` instead"
                )
            )
        copied = self.__deepcopy__({})
        # Open blocks such as `local` apply to the replica too. Observers expect a single device.
        copied.modes = replace(self.modes, alone=True, observers=())
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_context, (self._get_state(),)

    def _get_state(self) -> dict[str, Any]:
        history = dict(vars(self.history))
        return {
            "format": FORMAT,
            "kind": self.kind,
            "path": self.path,
            "ranks": None if self.group is None else get_group_ranks(self.group),
            "statistics": self.statistics_mode.name,
            "activation": get_activation_name(self.activation),
            "slope": self.activation.slope,
            "seen": sorted(history.pop("input_dims")),
            "notes": history,
        }


def restore_context(state: dict[str, Any]) -> ModuleContext:
    """Build a context from its pickled state. Pickles name this function."""
    if state["format"] > FORMAT:
        raise SyncNormError(
            f"This model was pickled in format {state['format']}, and this syncnorm reads formats "
            f"up to {FORMAT}. Upgrade syncnorm."
        )
    state = upgrade_module_context(state)
    group = None if state["ranks"] is None else StoredGroup(tuple(state["ranks"]))
    context = ModuleContext(
        state["kind"], group, get_statistics_mode(state["statistics"]), state["path"]
    )
    context.activation = parse_activation(state["activation"])._replace(slope=state["slope"])
    context.history = History(**state["notes"], input_dims=set(state["seen"]))
    return context


def get_module_context(module: nn.Module) -> ModuleContext | None:
    """None for a module that syncnorm has not built or converted."""
    context = vars(module).get("_sync_context")
    return context if isinstance(context, ModuleContext) else None
