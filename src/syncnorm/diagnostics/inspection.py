"""The findings of one rank about its own model. Nothing here runs it or communicates."""

import os
import re
from collections.abc import Iterator

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from syncnorm.conversion.convertible import get_unsupported_reason, is_sample_norm
from syncnorm.conversion.ddp import get_broadcast_buffers
from syncnorm.conversion.listed import WholeBatchModule
from syncnorm.diagnostics.findings import Finding
from syncnorm.diagnostics.own_statistics import detect_own_statistics, find_layers_called_on_chunks
from syncnorm.errors import SyncNormError
from syncnorm.nn.context import ModuleContext, get_module_context
from syncnorm.nn.layer import SyncLayer
from syncnorm.running.portable import has_fixed_moments
from syncnorm.sync.collectives import CPU
from syncnorm.sync.error_counts import SKIPPED_UPDATES_ADVICE, SKIPPED_UPDATES_MESSAGE
from syncnorm.sync.paths import named_modules
from syncnorm.torch_internals.modules import BatchNormBase
from syncnorm.training.statistics import get_mean_and_var, is_frozen
from syncnorm.transports.lookup import get_transport

type Paths = dict[nn.Module, str]

_PER_SAMPLE_NAME = re.compile(r"(Layer|RMS|Rms|Group|Instance|Response|Pixel)Norm")
_FROZEN_NAME = re.compile(r"Frozen\w*BatchNorm")
# The variables in which torchrun, Open MPI, other MPIs and srun give the number of processes.
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_MIN_EXCESS_SKIPS = 3  # a layer is reported once it has skipped this many more updates than made

CONVERT_FIX = "Call `syncnorm.convert(model)`."
_SYNC_IN_EVAL_FIX = (
    "Call `syncnorm.convert(model, sync_in_eval=True)` if all ranks evaluate together."
)
# The problem and the cure of each code whose text does not depend on the module.
_TEXTS = {
    "frozen": ("It is frozen, so its statistics are fixed.", "`syncnorm.unfreeze` undoes that."),
    "fixed": ("Its statistics are fixed, so there is nothing to synchronize.", ""),
    "eval-mode": ("It is in eval mode, although the model is in training mode.", ""),
    "per-sample": ("It normalizes each sample by itself, so there is nothing to synchronize.", ""),
    "whole-samples": (
        "It normalizes each sample by itself, which needs no synchronization unless ranks hold "
        "parts of the same samples.",
        "Then pass `sample_group=` to `convert`.",
    ),
    "local": ("It is inside `syncnorm.local`.", ""),
    "no-running-statistics": (
        "It has no running statistics, so in eval mode it uses each rank's own batch.",
        _SYNC_IN_EVAL_FIX,
    ),
    "whole-batch-in-eval": (
        "It is in eval mode, in which it runs on each rank's own batch.",
        _SYNC_IN_EVAL_FIX,
    ),
    "own-running-statistics": (
        "Its running statistics follow each rank's own samples, which matters only in eval mode.",
        "Pass `track_running_stats=False`.",
    ),
    "plain-batch-norm": (
        "It is not converted, so it trains on each rank's own batch.",
        CONVERT_FIX,
    ),
    "fixed-moments": (
        "These running moments came from a reverted or portable pickle, and never update.",
        CONVERT_FIX,
    ),
    "torch-sync-batch-norm": (
        "It is PyTorch's SyncBatchNorm, which synchronizes by itself, on accelerators only.",
        "Remove the call to `convert_sync_batchnorm` (or the trainer option that makes it), and "
        "call `syncnorm.convert(model)` instead.",
    ),
    "torch-data-parallel": (
        "Inside torch.nn.DataParallel, each replica normalizes its own slice.",
        "Use `syncnorm.DataParallel(model, devices)` instead.",
    ),
    "called-on-chunks": (
        "The batch norm is called on each chunk of the batch. Converting it pools every rank's "
        "first chunk, then every second one, which one process would not do.",
        "Call it once on the whole input, and pass the size of a chunk to "
        "`syncnorm.convert(model, ghost_batch=...)`.",
    ),
}
FINDINGS = {code: Finding(code, "", *texts) for code, texts in _TEXTS.items()}
# The findings of modules that need no synchronization, each with its term in `summary`.
HARMLESS = {
    FINDINGS["frozen"]: "frozen",
    FINDINGS["fixed"]: "frozen",
    FINDINGS["eval-mode"]: "in eval mode",
    FINDINGS["per-sample"]: "per sample",
    FINDINGS["whole-samples"]: "per sample",
}
_ERROR_CODES = ("torch-sync-batch-norm", "unusable-group")  # problems in eval mode too
_TRAINING_CODES = ("own-statistics", "fixed-moments", "called-on-chunks", "torch-data-parallel")


def inspect_model(model: nn.Module, world_size: int) -> Iterator[Finding]:
    """This rank's contribution to `check`."""
    paths = {module: path for path, module in named_modules(model)}
    if world_size == 1 and (finding := detect_missing_process_group()):
        yield finding
    training_codes = _TRAINING_CODES + ("plain-batch-norm",) * (world_size > 1)
    for module, finding in find_unsynchronized(model).items():
        if finding.code in _ERROR_CODES or (module.training and finding.code in training_codes):
            yield finding._replace(layer=paths[module])
    yield from _check_devices(paths)
    for module, path in paths.items():
        if isinstance(module, DistributedDataParallel):
            yield from _check_buffer_broadcast(module, paths)
        yield from _check_running_statistics(module, path)


def find_unsynchronized(model: nn.Module) -> dict[nn.Module, Finding]:
    """For each normalizing module of `model` that is not synchronized now, the reason."""
    findings = {}
    for module in model.modules():
        finding = inspect_class(module)
        if finding is None and (context := get_module_context(module)) is not None:
            finding = _inspect_state(module, context, model.training)
        if finding is not None:
            findings[module] = finding

    # Converting a layer does not fix the way in which its parent calls it.
    chunks = FINDINGS["called-on-chunks"]
    for parent in model.modules():
        if isinstance(parent, nn.DataParallel) and len(parent.device_ids) > 1:
            for layer in filter(is_norm, parent.modules()):
                if findings.get(layer) not in HARMLESS:
                    findings[layer] = FINDINGS["torch-data-parallel"]
        for layer in find_layers_called_on_chunks(parent):
            # The chunks are only a heuristic, so any other finding keeps its code.
            if (finding := findings.setdefault(layer, chunks)) not in (*HARMLESS, chunks):
                findings[layer] = finding._replace(cure=f"{finding.cure} {chunks.message}")

    exempt = find_modules_on_whole_batch(model)
    return {m: each for m, each in findings.items() if each in HARMLESS or m not in exempt}


def find_modules_on_whole_batch(model: nn.Module) -> set[nn.Module]:
    """The modules that get the whole batch because an ancestor is listed in `whole_batch=`."""
    listed = (module for module in model.modules() if isinstance(module, WholeBatchModule))
    return {inner for outer in listed for inner in outer.modules() if inner is not outer}


def detect_missing_process_group() -> Finding | None:
    """A finding if a launcher started several processes, which have no process group."""
    if get_transport(None, CPU) is not None:
        return None
    for name in _WORLD_SIZE_VARIABLES:
        if (size := os.environ.get(name, "")).isdecimal() and int(size) > 1:
            return Finding(
                "no-process-group",
                "",
                f"A launcher started {size} processes ({name}={size}), but there is no process "
                "group, so nothing is synchronized.",
                "Call `torch.distributed.init_process_group()` before training. If a trainer does "
                "that for you, check again once it has.",
            )
    return None


def is_norm(module: nn.Module) -> bool:
    """Whether it is a batch norm layer of any library, or a norm that syncnorm synchronizes."""
    if isinstance(module, WholeBatchModule):
        return False
    return get_module_context(module) is not None or isinstance(module, BatchNormBase)


def get_synchronized_ranks(layer: nn.Module) -> tuple[int, ...] | None:
    """The ranks on which training keeps the statistics of `layer` equal.

    Empty if there are none but this one, and None for a layer that is not synchronized.
    """
    context = get_module_context(layer)
    if context is None or context.history.temporary:
        return None
    try:
        transport = get_transport(context.group, CPU)
    except SyncNormError:
        return ()
    return tuple(transport.ranks) if transport and context.statistics_mode.pools_all else ()


def inspect_class(module: nn.Module) -> Finding | None:
    """The finding that follows from the class of `module` and its source code."""
    if isinstance(module, WholeBatchModule):
        return None
    if has_fixed_moments(module):
        return FINDINGS["fixed-moments"]
    is_converted = get_module_context(module) is not None
    if isinstance(module, nn.SyncBatchNorm) and not is_converted:
        return FINDINGS["torch-sync-batch-norm"]
    if reason := get_unsupported_reason(module):
        cure = f"It cannot be converted as it is: {reason}."
        return FINDINGS["plain-batch-norm"]._replace(cure=cure)
    if isinstance(module, BatchNormBase) and not is_converted:
        return FINDINGS["plain-batch-norm"]
    if (finding := detect_own_statistics(module)) or is_converted:
        return finding
    if is_sample_norm(module):
        return FINDINGS["whole-samples"]
    # Other libraries' norms are known only by name. A block is often named after its norm too, as
    # `Wav2Vec2NoLayerNormConvLayer` is, and differs from a norm in having children with weights.
    has_children_with_weights = any(list(child.parameters()) for child in module.children())
    if isinstance(module, nn.LayerNorm) or not has_children_with_weights:
        names = " ".join(cls.__name__ for cls in type(module).__mro__)
        if _FROZEN_NAME.search(names):
            return FINDINGS["fixed"]
        if _PER_SAMPLE_NAME.search(names):
            return FINDINGS["per-sample"]
    return None


def _inspect_state(module: nn.Module, context: ModuleContext, training: bool) -> Finding | None:
    """Why a converted module currently synchronizes with no other rank."""
    if is_frozen(module):
        return FINDINGS["frozen"]
    try:
        get_transport(context.group, CPU)
    except SyncNormError as error:
        problem, _, cure = str(error).partition(". ")
        return Finding("unusable-group", "", f"It cannot exchange: {problem}.", f"{cure}.")
    if context.modes.local:
        return FINDINGS["local"]
    if training and not module.training:
        if isinstance(module, WholeBatchModule) and not module._sync_in_eval:
            return FINDINGS["whole-batch-in-eval"]
        if isinstance(module, SyncLayer) and not context.norm.splits_samples:
            if module.running_mean is not None:
                return FINDINGS["eval-mode"]
            if not getattr(module, "sync_in_eval", False):
                return FINDINGS["no-running-statistics"]
    return detect_missing_process_group() if context.group is None else None


def _check_running_statistics(module: nn.Module, path: str) -> Iterator[Finding]:
    if (statistics := get_mean_and_var(module)) is not None:
        mean, var = statistics
        if not (mean.isfinite().all() and var.isfinite().all() and (var >= 0).all()):
            cure = "Load an earlier checkpoint"
            if isinstance(module, BatchNormBase):
                cure += ", or call `syncnorm.recalibrate(model, batches)`"
            problem = "Its running statistics hold inf, NaN or a negative variance."
            yield Finding("non-finite-statistics", path, problem, f"{cure}.")
    if (context := get_module_context(module)) is not None:
        counts = context.error_counts
        if counts.skipping.compute_excess(counts.skipped_updates) >= _MIN_EXCESS_SKIPS:
            problem = SKIPPED_UPDATES_MESSAGE[0].upper() + SKIPPED_UPDATES_MESSAGE[1:]
            yield Finding("updates-skipped", path, f"{problem}.", f"{SKIPPED_UPDATES_ADVICE}.")


def _check_devices(paths: Paths) -> Iterator[Finding]:
    """A model may span devices, so a layer need only agree with the module before or after it."""
    placements = []
    for module in paths:
        tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if devices := {str(tensor.device) for tensor in tensors}:
            placements.append((module, devices))
    others = {i: devices for i, (module, devices) in enumerate(placements) if not is_norm(module)}
    for index, (module, devices) in enumerate(placements):
        if index in others:
            continue
        before = max((i for i in others if i < index), default=-1)
        after = min((i for i in others if i > index), default=-1)
        adjacent = others.get(before, set()) | others.get(after, set())
        names, adjacent_names = (" and ".join(sorted(each)) for each in (devices, adjacent))
        if len(devices) > 1:
            problem = f"Its parameters and buffers are spread over {names}."
        elif adjacent and not devices & adjacent:
            problem = f"It is on {names}, and its neighbors are on {adjacent_names}."
        else:
            continue
        cure = "Call `model.to(device)` after adding or replacing layers."
        yield Finding("device-mismatch", paths[module], problem, cure)


def _check_buffer_broadcast(ddp: DistributedDataParallel, paths: Paths) -> Iterator[Finding]:
    ranks = set(dist.get_process_group_ranks(ddp.process_group))
    buffers = set(get_broadcast_buffers(ddp).values())
    layers = [
        module
        for module in ddp.module.modules()
        if is_norm(module) and not buffers.isdisjoint(module.buffers(recurse=False))
    ]
    if len(ranks) == 1 or not layers:
        return
    option = "forward_sync_buffers" if hasattr(ddp, "forward_sync_buffers") else "broadcast_buffers"
    cure = f"Pass `{option}=False` to DistributedDataParallel."
    yield Finding(
        "buffer-broadcast-hangs",
        paths[ddp],
        "DDP broadcasts the running statistics before a forward, in eval mode too, so running it "
        "on one rank alone can hang.",
        f"{cure} Synchronized layers stay equal without it.",
    )
    exempt = find_modules_on_whole_batch(ddp)
    for layer in layers:
        peers = get_synchronized_ranks(layer)
        if isinstance(layer, nn.SyncBatchNorm) and peers is None:
            peers = tuple(dist.get_process_group_ranks(layer.process_group or dist.group.WORLD))
        differs = layer.training if peers is None else not ranks <= set(peers)
        if differs and not is_frozen(layer) and layer not in exempt:
            problem = "Its statistics differ by rank, and DDP overwrites them with the first one's."
            merging = "Call `syncnorm.merge_running_stats(model)` before saving."
            yield Finding("buffer-broadcast-overwrites", paths[layer], problem, f"{cure} {merging}")
