"""The immutable configuration of one call. No other module of the pipeline reads the tools' state.

`local`, `masked`, `accumulating`, `even_batches`, `monitor` and `recalibrate` each set state on a
context or a thread. `resolve_call` reads that state once, and all later steps read only its result.
A checkpoint's recomputation gets the `Call` of its forward, whichever tools are active by then.
"""

from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from syncnorm.errors import SyncNormError
from syncnorm.ops import masks
from syncnorm.ops.context import NormContext
from syncnorm.ops.norms import Norm, Position
from syncnorm.ops.recomputation import NotRecorded
from syncnorm.ops.replicas import Replica
from syncnorm.ops.statistics_modes import POOLED, StatisticsMode
from syncnorm.sync.modes import Modes, Observer, joined, repeating
from syncnorm.torch_internals.autograd import (
    Recomputation,
    get_open_checkpoints,
    get_recomputation,
    is_in_backward,
    is_near_checkpoint,
)
from syncnorm.transports.base import NEEDS_INPUT_GRADIENT, UNDER_NO_GRAD, Transport

# The directions of a collective, as error messages name them.
FORWARD, RECOMPUTED, BACKWARD, SECOND = "forward", "recomputed forward", "backward", "second order"
_get_mode_values = attrgetter(*(field.name for field in fields(Modes)))
_DEFAULT_MODE_VALUES = _get_mode_values(Modes())


class Call(NamedTuple):
    """The configuration of one call of a layer or function."""

    norm: Norm
    statistics_mode: StatisticsMode
    pooled: bool  # uses the statistics of all ranks; otherwise the running or the local ones
    uses_batch_statistics: bool  # false if it normalizes with the running statistics
    transport: Transport | None  # None if it runs no collective
    grad_mode: int = 0  # from `get_grad_mode`; sent as the forward's `forward_sequence_number`
    updates: bool = False  # whether it updates the running statistics
    # A backend's prepared norm supports none of the next three.
    excluded: bool = False  # the local values enter no statistics and no other rank's gradients
    deferred: list[Tensor] | None = None  # receives the merged message instead of an update
    observers: tuple[Observer, ...] = ()
    mask: Tensor | None = None  # of `syncnorm.masked`, for a call without a `mask` argument
    local: bool = False  # inside `syncnorm.local`, so the batch need not match those of the peers
    in_checkpoint: bool = False  # a recomputation may follow, even if no graph is recorded now
    direction: str = FORWARD  # or RECOMPUTED
    original: Recomputation | None = None  # the checkpoint that has recorded the forward call

    @property
    def differentiable(self) -> bool:
        """Whether gradients flow through the statistics."""
        return self.uses_batch_statistics and self.statistics_mode.differentiable

    def describe_message(self, channels: int, position: Position) -> str:
        """The `detail` of the collective key: all that the ranks must agree on."""
        detail, mode = self.norm.describe(channels, position), self.statistics_mode
        return detail if mode is POOLED else f"{detail}, {mode.name}"


def get_grad_mode(x: Tensor) -> int:
    """Whether a call on `x` is certainly for training, certainly not, or (0) may be either."""
    if not is_grad_enabled():
        return UNDER_NO_GRAD
    return NEEDS_INPUT_GRADIENT if x.requires_grad else 0


def resolve_call(
    context: NormContext,
    x: Tensor,
    pooled: bool,
    has_running: bool,
    grad_mode: int = 0,
    accepts_mask: bool = False,
    replica: Replica | None = None,
) -> Call:
    """The `Call` of a call that is about to run.

    Args:
        context: The layer's or the function's context.
        x: The input, which need not be validated yet.
        pooled: As in `Call`.
        has_running: Whether the call has running statistics.
        grad_mode: The result of `get_grad_mode`, which a custom operator cannot compute itself.
        accepts_mask: Whether the mask of `syncnorm.masked` applies.
        replica: The replica of `DataParallel` that makes the call.
    """
    uses_checkpoint = is_near_checkpoint()
    if not (
        uses_checkpoint
        or replica
        or repeating.active
        or joined.active
        or context.was_masked
        or _get_mode_values(context.modes) != _DEFAULT_MODE_VALUES
    ):
        mode, updates = context.statistics_mode, pooled and has_running
        transport = context.get_group_transport(x.device) if pooled else None
        grad_mode = grad_mode if updates and mode.differentiable else 0
        uses_batch = pooled or not has_running
        return Call(context.norm, mode, pooled, uses_batch, transport, grad_mode, updates)
    resolve = _resolve_in_checkpoint if uses_checkpoint else read_tools
    return resolve(context, x, pooled, has_running, grad_mode, accepts_mask, replica)


def read_tools(
    context: NormContext,
    x: Any,
    pooled: bool,
    has_running: bool,
    grad_mode: int = 0,
    accepts_mask: bool = False,
    replica: Replica | None = None,
    dry_run: bool = False,
) -> Call:
    """`resolve_call` without checkpoints. Unless `accepts_mask` is set, `x` needs only a `device`.

    With `dry_run` no call follows, so samplers do not count one and all observers are listed.
    """
    modes, norm = context.modes, context.norm
    transport, local, excluded = None, bool(modes.local), False
    updates = pooled and has_running and not (local or modes.updates_paused)
    if replica is not None:
        updates = updates and not replica.recomputing
    elif joined.active and not norm.splits_samples:
        if pooled and has_running and not local:
            context.check_group_is_joined(x.device)
    elif pooled and not (local or modes.alone):
        transport = context.get_group_transport(x.device)
    if repeating.active and not joined.active:
        # Ranks that share their samples repeat a batch together, and need its real statistics.
        excluded = transport is not None and not norm.splits_samples
        updates = updates and excluded
    observers = modes.observers if pooled else ()
    if observers and not dry_run and (replica is None or replica.rank == 0):
        observers = modes.take_next_observers()
    return Call(
        norm,
        context.statistics_mode,
        pooled,
        pooled or not has_running,
        transport,
        grad_mode if updates and context.statistics_mode.differentiable else 0,
        updates,
        excluded,
        modes.deferred if updates else None,
        observers,
        masks.get_current_mask(context, x) if accepts_mask and context.was_masked else None,
        local,
    )


def _resolve_in_checkpoint(
    context: NormContext,
    x: Tensor,
    pooled: bool,
    has_running: bool,
    grad_mode: int,
    accepts_mask: bool,
    replica: Replica | None,
) -> Call:
    """Record the call for each open checkpoint, and in a recomputation read the forward's back."""
    current, checkpoints = get_recomputation(), get_open_checkpoints()
    recomputes = current is not None or is_in_backward()
    call = None if current is None else _find_original_call(context, current)
    if call is None:
        # A reentrant checkpoint runs its forward under no_grad, which does not imply validation.
        grad_mode = 0 if checkpoints and grad_mode == UNDER_NO_GRAD else grad_mode
        accepts_mask = accepts_mask and current is None
        call = read_tools(context, x, pooled, has_running, grad_mode, accepts_mask, replica)
        if checkpoints and call.mask is not None:  # the user may overwrite it before backward
            call = call._replace(mask=call.mask.clone())
        current = None
    if recomputes:
        if not (call.uses_batch_statistics or has_running):
            raise SyncNormError(
                context.format_error(
                    "the forward call used the running statistics, but its recomputation has "
                    "none. Call `train()` only after backward"
                )
            )
        if current is None and call.norm.reads_running and call.pooled and has_running:
            raise create_missing_record_error(context)
        call = call._replace(grad_mode=0, updates=False, deferred=None, observers=())
    context.records.calls.record(call, checkpoints)
    direction = RECOMPUTED if recomputes else FORWARD
    return call._replace(in_checkpoint=bool(checkpoints), direction=direction, original=current)


def _find_original_call(context: NormContext, current: Recomputation) -> Call | None:
    if current.is_compiled:
        raise SyncNormError(
            context.format_error(
                "the compiler repeats its collective in backward, in an order that can differ "
                "between ranks. Put the checkpoint around the compiled code"
            )
        )
    try:
        call: Call | None = context.records.calls.recall(current)
    except NotRecorded:
        if context.was_masked:
            raise create_missing_record_error(context) from None
        return None
    return call


def create_missing_record_error(context: NormContext) -> SyncNormError:
    return SyncNormError(
        context.format_error(
            "it runs during backward, but the forward call that it recomputes is not on record. "
            "Use `torch.utils.checkpoint`, with a function that makes the same calls again"
        )
    )


class _RecordedResult(NamedTuple):
    shape: tuple[int, ...]
    records_graph: bool
    value: Any


def record_result(context: NormContext, x: Tensor, records_graph: bool, value: Any) -> None:
    """Store the result of a collective inside a checkpoint, for `find_original_result`."""
    result = _RecordedResult(x.shape, records_graph, value)
    context.records.results.record(result, get_open_checkpoints())


def find_original_result(context: NormContext, call: Call, x: Tensor) -> tuple[Any, bool]:
    """The value that the forward of a recomputation recorded, or None; and whether it is reusable.

    A recomputation that reuses it runs no collective. So its order relative to the backward
    collectives does not matter, which a compiler may choose by each rank's shapes.
    """
    current, results = call.original, context.records.results
    try:
        original = None if current is None else results.recall(current)
    except NotRecorded:
        return None, False
    if current is None or original is None:
        return None, False
    # A function may make some call only in its first run, which would shift the later records.
    # PyTorch detects that for calls that record a graph, by counting their saved tensors.
    recorded = results.get_forward_values(current)
    is_certain = len(recorded) == 1 or all(each.records_graph for each in recorded)
    if not (current.repeats_forward and is_certain):
        if call.transport is not None and context.key_origin.in_graph_of:
            situation = "in a reentrant checkpoint that repeats its collective"
            context.check_peers_are_eager(situation, "Pass `use_reentrant=False`")
        return original.value, False
    if (shape := tuple(original.shape)) != x.shape:
        raise SyncNormError(
            context.format_error(
                f"a checkpoint recomputes it on shape {tuple(x.shape)}, not {shape}. "
                "Make the function repeat its first run"
            )
        )
    return original.value, True
