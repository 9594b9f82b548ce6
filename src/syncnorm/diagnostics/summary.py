"""`summary`: which modules normalize, and whether each is synchronized."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import nn

from syncnorm.conversion.fusion import get_fusable_layers, get_fused_layers
from syncnorm.conversion.listed import WholeBatchModule
from syncnorm.diagnostics.findings import Block, Printable, Table, format_count
from syncnorm.diagnostics.inspection import (
    HARMLESS,
    detect_missing_process_group,
    find_unsynchronized,
)
from syncnorm.diagnostics.own_statistics import uses_functional
from syncnorm.nn.activations import get_activation_name
from syncnorm.nn.context import ModuleContext, get_module_context
from syncnorm.nn.layer import SyncLayer
from syncnorm.ops.norms import Ghost
from syncnorm.sync.collectives import CPU
from syncnorm.sync.paths import named_modules
from syncnorm.transports.base import format_ranks
from syncnorm.transports.lookup import get_transport, get_world_rank

_NUMBER = re.compile(r"(\d+)")
_HARMLESS_TERMS = {finding.message: term for finding, term in HARMLESS.items()}


class LayerSummary(NamedTuple):
    """One normalizing module."""

    path: str
    type: str  # the name of its class
    synchronized: bool
    reason: str  # why it is not; empty if it is
    ranks: tuple[int, ...]  # those that it pools over; only this one before a group is started
    rule: str | None  # how it pools
    fused: str | None  # the activation that runs inside it
    fusion_reason: str  # why none does, for a layer that could run one
    frozen: bool

    @property
    def needs_synchronizing(self) -> bool:
        """False for a module whose statistics are fixed or belong to single samples."""
        return self.reason not in _HARMLESS_TERMS


class Summary(Printable, list[LayerSummary]):
    """A list of `LayerSummary` that prints as a table, with repeated blocks on one line."""

    _fusion_requested = False

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Each layer's fields by its path, as plain values."""
        return {layer.path: layer._asdict() for layer in self}

    def headline(self) -> str:
        """How many of the modules that need it are synchronized, and why the rest need none."""
        if not self:
            return "No normalizing module was found. `syncnorm.verify(model, batch)` makes sure."
        needed = [layer for layer in self if layer.needs_synchronizing]
        counts = Counter(
            _HARMLESS_TERMS[layer.reason] for layer in self if not layer.needs_synchronizing
        )
        kinds = ", ".join(f"{n} {kind}" if len(counts) > 1 else kind for kind, n in counts.items())
        if not needed:
            total = format_count(len(self), "normalizing module")
            return f"Nothing needs synchronizing in {total} ({kinds})."
        synchronized = sum(layer.synchronized for layer in needed)
        text = f"Synchronized: {synchronized} of {format_count(len(needed), 'normalizing module')}."
        return f"{text} Not needed for {len(self) - len(needed)} more ({kinds})." if kinds else text

    def create_table(self, known_problems: Collection[str] = ()) -> list[Block]:
        """A row for each kind of layer, and the numbered notes to which the rows refer.

        A reason that begins with a problem in `known_problems` gets no note.
        """
        paths_by_row = defaultdict(list)
        for layer in self:
            if not self._fusion_requested:
                layer = layer._replace(fusion_reason="")
            paths_by_row[layer._replace(path=_NUMBER.sub("0", layer.path))].append(layer.path)
        notes: dict[str, int] = {}

        def annotate(answer: str, reason: str) -> str:
            if reason.startswith(tuple(known_problems)):
                return answer
            return f"{answer} [{notes.setdefault(reason, len(notes) + 1)}]" if reason else ""

        rows = [
            [
                _merge_paths(paths) or "(the model)",
                str(len(paths)),
                layer.type,
                annotate("NO" if layer.needs_synchronizing else "no need", layer.reason) or "yes",
                _describe_ranks(layer.ranks),
                layer.rule or "",
                layer.fused or annotate("no", layer.fusion_reason),
            ]
            for layer, paths in paths_by_row.items()
        ]
        header = ("layer", "count", "type", "synchronized", "ranks", "statistics", "fused")
        footnotes = [f"[{number}] {reason}" for reason, number in notes.items()]
        return [Table(header, rows, right_aligned=(1,)), *footnotes]

    def _get_blocks(self) -> list[Block]:
        return [self.headline(), *self.create_table()] if self else [self.headline()]


def summary(model: nn.Module) -> Summary:
    """List every normalizing module of `model`, whether it is synchronized, and why not.

    It neither runs the model nor exchanges anything, so one rank may call it alone. Modules that
    compute statistics by themselves are recognized from their source code, so it can miss some
    that `verify` finds.

    Returns:
        A list with a `LayerSummary` for each such module, which prints as a table.
    """
    modules = list(named_modules(model))
    findings, fusion = find_unsynchronized(model), _describe_fusion(model)
    layers = Summary()
    for path, module in modules:
        finding, context = findings.get(module), get_module_context(module)
        ranks: tuple[int, ...] = ()
        statistics_mode = None
        if finding is None and context is not None:
            transport = get_transport(context.group, CPU)
            ranks = (get_world_rank(),) if transport is None else tuple(transport.ranks)
            statistics_mode = _describe_statistics_mode(module, context)
        elif finding is None and uses_functional(module):  # Its ranks are known only in a call.
            finding, statistics_mode = detect_missing_process_group(), "syncnorm.functional"
        elif finding is None:
            continue
        activation, fusion_reason = fusion.get(module, (None, ""))
        layers.append(
            LayerSummary(
                path=path,
                type=type(module).__name__,
                synchronized=finding is None,
                reason=finding.message if finding else "",
                ranks=ranks,
                rule=statistics_mode,
                fused=activation,
                fusion_reason=fusion_reason,
                frozen=finding is not None and finding.code in ("frozen", "fixed"),
            )
        )
    histories = [context.history for layer in fusion if (context := get_module_context(layer))]
    layers._fusion_requested = any(each.fusion_requested or each.fused for each in histories)
    return layers


def _describe_statistics_mode(module: nn.Module, context: ModuleContext) -> str:
    if isinstance(module, WholeBatchModule):
        return "whole batch"
    if context.norm.splits_samples:
        return "within each sample"
    ghost_batch = f", ghost_batch={context.norm.size}" if isinstance(context.norm, Ghost) else ""
    return context.statistics_mode.name + ghost_batch


def _describe_ranks(ranks: tuple[int, ...]) -> str:
    if len(ranks) == 1 and get_transport(None, CPU) is None:
        return "no process group"
    return format_ranks(ranks).partition(" ")[2]


def _describe_fusion(model: nn.Module) -> dict[nn.Module, tuple[str | None, str]]:
    """For each layer that could run an activation: the name of the one it runs, or why none."""
    fused, fusable = get_fused_layers(model), get_fusable_layers(model)
    fusion: dict[nn.Module, tuple[str | None, str]] = {}
    for layer in model.modules():
        if isinstance(layer, SyncLayer):
            activation = fused.get(layer) or get_activation_name(layer._sync_context.activation)
            reason = "" if activation else _explain_unfused(layer, layer in fusable)
            fusion[layer] = activation, reason
    return fusion


def _explain_unfused(layer: SyncLayer, is_fusable: bool) -> str:
    if layer._sync_context.history.fused:
        return "Since fusion, a hook was added to it or to its activation, or that was replaced."
    if is_fusable:
        return "`syncnorm.convert(model, fuse=True)` would run the next activation inside it."
    return "Fusion needs a supported activation next in a Sequential or known block, and no hook."


def _merge_paths(paths: Sequence[str]) -> str:
    """One name for paths that differ only in numbers, with "*" for each number that varies."""
    pieces = zip(*map(_NUMBER.split, paths), strict=True)
    return "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)
