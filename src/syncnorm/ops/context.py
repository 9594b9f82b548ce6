"""A layer's state between calls: its context and cache entries, and the lookup in compiled code."""

import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from syncnorm.backends.activations import NO_ACTIVATION
from syncnorm.backends.addresses import MetadataGuard, get_tensor_metadata, is_addressable
from syncnorm.backends.interface import PreparedNorm
from syncnorm.backends.operands import TENSORS, match_layout
from syncnorm.errors import SyncNormError
from syncnorm.messages import ONE_VALUE
from syncnorm.ops.norms import BATCH, Position
from syncnorm.ops.recomputation import Records
from syncnorm.ops.statistics_modes import POOLED, StatisticsMode
from syncnorm.sync.context import SyncContext
from syncnorm.torch_internals.compiler import (
    assume_constant_result,
    create_untraced_property,
    unwrap_dynamo_proxy,
)
from syncnorm.transports.base import CPU

_contexts: "weakref.WeakValueDictionary[int, NormContext]" = weakref.WeakValueDictionary()


class CacheEntry:
    """A backend's prepared norm, with the guards that decide whether tensors may be passed to it.

    It serves later calls whose tensor metadata equals that of a validated call.
    It holds no tensor and no transport.

    Args:
        prepared: None if the backend has none for this call. The entry then only saves validation.
        tensors: The validated, dense operands, followed by the running buffers.
        detail: The `detail` of the call's collective keys.
        eps: The call's `eps`.
    """

    def __init__(
        self, prepared: PreparedNorm | None, tensors: Sequence[Any], detail: str, eps: float
    ) -> None:
        x = tensors[0]
        self.prepared, self.detail, self.eps = prepared, detail, eps
        self.guard = MetadataGuard(tensors)
        self.position = Position(x.shape[0], 0, x.shape[0])
        self.device_index = None if x.is_cpu else x.device.index
        self.requires_grad = any(
            each is not None and each.requires_grad for each in tensors[:TENSORS]
        )
        self.saved_metadata: tuple[Any, ...] | None = None  # set by the first forward with a graph
        self.backward_guard: MetadataGuard | None = None  # for the saved tensors and the gradient
        self._has_run_backward = False

    def match_gradient(self, saved: Sequence[Any], grad: Tensor) -> Tensor | None:
        """Check a backward that `backward_guard` has not accepted. Returns `grad` laid out like x.

        Returns None if the prepared norm cannot read the tensors, as after a hook or an assignment
        to `.data` has changed their metadata.
        """
        x = saved[0]
        try:
            if tuple(map(get_tensor_metadata, saved)) != self.saved_metadata:
                return None
        except RuntimeError:
            return None
        if not (is_addressable(grad) and grad.shape == x.shape and grad.device == x.device):
            return None
        dense = match_layout(x, grad)
        # If shapes change at every step, an entry sees one backward, and a guard would not pay off.
        if dense is grad and self._has_run_backward:
            self.backward_guard = MetadataGuard((*saved, grad))
        self._has_run_backward = True
        return dense


class NormContext(SyncContext):
    def __init__(
        self, kind: str, group: Any = None, statistics_mode: StatisticsMode = POOLED, path: str = ""
    ) -> None:
        super().__init__(kind, group, path)
        self.statistics_mode = statistics_mode
        self.norm = BATCH
        self.activation = NO_ACTIVATION
        self.cache: dict[tuple[Any, ...], CacheEntry] = {}
        self.records = Records()
        self.ddp_reference: weakref.ref[Any] | None = None  # to the wrapper that runs the layer
        self.was_masked = False  # until a block of `syncnorm.masked` opens, no call looks for one
        self.was_in_graph = False  # whether a compiled graph has held its collectives
        self.pending_error: Exception | None = None  # polled in compiled code; see `graph.py`
        self.sharded_contexts: dict[Any, Any] = {}  # see `dtensor/context.py`
        # Compiled graphs take the context as a tensor, so that one graph serves many layers.
        self.key = secrets.randbits(62)
        with torch.inference_mode(False):
            self.handle = torch.tensor([self.key], device="cpu")
        _contexts[self.key] = self

    @staticmethod
    def find_by_key(key: int) -> "NormContext":
        if (context := _contexts.get(key)) is None:
            raise SyncNormError(
                "This graph was traced in training mode from a layer that no longer exists. "
                "Keep the model alive, or trace it in eval mode."
            )
        return context

    @staticmethod
    def list_instances() -> list["NormContext"]:
        return [context for reference in _contexts.valuerefs() if (context := reference())]

    @staticmethod
    def find_by_id(identity: int) -> "NormContext":
        return next(context for context in _contexts.values() if id(context) == identity)

    def check_peers_are_eager(self, situation: str, advice: str) -> None:
        """Raise unless all ranks make this eager call, where a compiled rank would not match it.

        A compiled rank runs no Python here, so it misses this exchange between the host processes.
        """
        if (hosts := self.get_group_transport(CPU)) is None:
            return
        key = self.get_collective_key("confirming that no rank runs it compiled", situation)
        try:
            hosts.all_gather(key, torch.zeros(1, dtype=torch.float64, device=CPU))
        except SyncNormError as error:
            reason = f"it runs eagerly {situation}, but not on all ranks"
            raise SyncNormError(self.format_error(f"{reason}. {advice}")) from error

    def check_flags(self, flags: int, when: str = "") -> None:
        super().check_flags(flags & ~ONE_VALUE if self.norm.allows_one_value else flags, when)

    def describe_one_value_error(self, when: str) -> str:
        if self.norm.per_sample:
            reason = f"expected more than 1 value for each mean and variance, but got 1{when}"
            return f"{reason}. Give it more positions, or a larger `ghost_batch`"
        scope = "over all ranks" if self.statistics_mode.pools_all else "on some rank"
        return (
            f"expected more than 1 value per channel when training, but got 1 {scope}{when}. "
            "Drop batches this small (`drop_last=True`), or use eval mode"
        )


class _TracedContexts:
    """Has a property for each context, so that Dynamo makes its tensors graph inputs."""


_traced = _TracedContexts()


def look_up[Context: NormContext](find: Callable[..., Context], *arguments: Any) -> Context:
    """`find(*arguments)`. A compiled graph calls it once, and is guarded on the arguments.

    PyTorch 2.11's Dynamo passes constants, groups and meshes, but no instances of our own classes.
    """
    if not is_compiling():
        return find(*arguments)
    context: Context = getattr(_traced, _register_property(find, *arguments))
    return context


@assume_constant_result
def _register_property(find: Callable[..., NormContext], *arguments: Any) -> str:
    context = find(*map(unwrap_dynamo_proxy, arguments))
    name, reference = f"context_{context.key}", weakref.ref(context)
    if name not in vars(_TracedContexts):
        setattr(_TracedContexts, name, create_untraced_property(lambda _: reference()))
        weakref.finalize(context, delattr, _TracedContexts, name)
    return name
