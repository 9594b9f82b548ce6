"""`check`: gather what every rank sees in its model, and compare their parameters and buffers."""

import hashlib
import json
import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from syncnorm.diagnostics.findings import Finding, Findings
from syncnorm.diagnostics.inspection import get_synchronized_ranks, inspect_model
from syncnorm.errors import SyncNormError
from syncnorm.nn.context import get_module_context
from syncnorm.nn.layer import RUNNING_BUFFERS
from syncnorm.ops.dtensor import is_dtensor
from syncnorm.running.moments import RunningMoments
from syncnorm.sync.collectives import CPU, gather_bytes, get_host_transport
from syncnorm.sync.paths import named_modules
from syncnorm.training.statistics import get_mean_and_var, is_local
from syncnorm.transports.base import format_ranks
from syncnorm.transports.lookup import get_world_rank

# Timeout messages show this name, on the other ranks too.
_COLLECTIVE_NAME = "check, which all ranks must call unless `across_ranks=False`"
_MAX_VERSIONS_LISTED = 4
# These are only notes: the chunks may be views of the same samples, which is correct.
_HEURISTIC_CODES = ("called-on-chunks",)


class _Fingerprint(NamedTuple):
    """A hash of some of one module's tensors.

    Ranks whose fingerprints have the same path, kind and peers should have the same digest.
    """

    path: str
    kind: str  # "parameters", "statistics" or "buffers"
    peers: str  # names the ranks that should hold the same values
    digest: str
    is_required: bool  # False if a correct program can hold different values here


def check(model: nn.Module, process_group: Any = None, *, across_ranks: bool = True) -> Findings:
    """Find problems with `model` in this job, without running it. Returns a list of them.

    All ranks must call it, and all get the findings of all. It changes nothing. Pass the outermost
    wrapper, so that DDP's settings are checked too.

    Parameters and buffers are compared bit for bit, among the ranks that should hold the same:
    those of DDP's group, those that hold the same shard of a DTensor, and otherwise those whose
    parameters have the same names and shapes. Not compared are the shards of the older
    `FullyShardedDataParallel` and of Megatron, what DDP was told to ignore, and buffers whose
    shapes differ, such as caches.

    Without DDP or a DTensor, ranks can differ correctly: they may be not yet wrapped, or be
    pipeline stages that are built alike. So a difference is then a problem only if the model has
    synchronized layers and has trained, which shows in a gradient or in several training calls of
    such a layer. Likewise, a launcher without a process group is a problem once the model has
    trained. Otherwise both are printed with the result and kept in its `notes`.

    Args:
        model: Any module, or a bare layer.
        process_group: The ranks that hold the model. None is the default group.
        across_ranks: False looks at this rank only and exchanges nothing, so that one rank can
            call it alone. So does a call inside `syncnorm.local`.
    """
    transport = get_host_transport("check", process_group)
    has_trained = _has_trained(model)
    if transport is None:
        note_codes = _HEURISTIC_CODES if has_trained else (*_HEURISTIC_CODES, "no-process-group")
        return _separate_notes(inspect_model(model, 1), note_codes)
    if not across_ranks or is_local(model):
        local_findings = inspect_model(model, transport.size)
        ranks = (get_world_rank(),)
        return _separate_notes((x._replace(ranks=ranks) for x in local_findings), _HEURISTIC_CODES)

    description = describe_rank(model, transport.size, has_trained)
    try:
        descriptions = gather_bytes(transport, _COLLECTIVE_NAME, description.encode())
    except SyncNormError as error:
        raise SyncNormError(
            f"On rank {get_world_rank()}, `check` got no reply from the other ranks. All ranks "
            "must call it at the same point. To check one rank alone, pass `across_ranks=False`."
        ) from error
    texts = (each.decode() for each in descriptions)
    return compare_ranks(model, dict(zip(transport.ranks, texts, strict=True)))


def describe_rank(model: nn.Module, world_size: int, has_trained: bool) -> str:
    """What this rank contributes to `compare_ranks`, as JSON."""
    fingerprints = list(_compute_fingerprints(model, has_trained)) if world_size > 1 else []
    return json.dumps([list(inspect_model(model, world_size)), fingerprints])


def compare_ranks(model: nn.Module, descriptions: Mapping[int, str]) -> Findings:
    """Each rank's own findings, and then one for each module whose tensors differ."""
    ranks_by_finding = defaultdict(list)
    versions: dict[tuple[str, str, str], dict[str, list[int]]] = defaultdict(dict)
    required = set()
    for rank, description in descriptions.items():
        local_findings, fingerprints = json.loads(description)
        for *texts, _ in local_findings:
            ranks_by_finding[Finding(*texts)].append(rank)
        for path, kind, peers, digest, is_required in fingerprints:
            versions[path, kind, peers].setdefault(digest, []).append(rank)
            if is_required:
                required.add((path, kind, peers))
    findings = [finding._replace(ranks=tuple(ranks)) for finding, ranks in ranks_by_finding.items()]

    modules = dict(named_modules(model))
    differing = {key: list(each.values()) for key, each in versions.items() if len(each) > 1}
    # PyTorch's own layers take no parameter from data, so if they differ, the cause is elsewhere.
    lacks_ddp = any(k == "parameters" and _is_builtin(modules.get(p)) for p, k, _ in differing)
    notes: list[Finding] = []
    for (path, kind, peers), rank_sets in differing.items():
        rank_names = [format_ranks(members) for members in rank_sets[:_MAX_VERSIONS_LISTED]]
        if len(rank_sets) > _MAX_VERSIONS_LISTED:
            rank_names.append("...")
        subject = "running statistics" if kind == "statistics" else kind
        problem = f"There are {len(rank_sets)} versions of its {subject} ({'; '.join(rank_names)})."
        ranks = tuple(sorted(rank for members in rank_sets for rank in members))
        cure = _suggest_fix(path, kind, modules, lacks_ddp)
        difference = Finding(f"{kind}-differ", path, problem, cure, ranks)
        (findings if (path, kind, peers) in required else notes).append(difference)
    return _separate_notes(dict.fromkeys(findings), _HEURISTIC_CODES, dict.fromkeys(notes))


def _separate_notes(
    findings: Iterable[Finding], codes: Container[str], notes: Iterable[Finding] = ()
) -> Findings:
    """The findings that have one of `codes` join the notes, and the others are the problems."""
    findings = list(findings)
    problems = (finding for finding in findings if finding.code not in codes)
    return Findings(problems, [*notes, *(each for each in findings if each.code in codes)])


def _has_trained(model: nn.Module) -> bool:
    """One call is no sign of training, since lazy modules need it before DDP can wrap them."""
    contexts = filter(None, map(get_module_context, model.modules()))
    was_called_again = any(context.error_counts.skipping.call_count > 1 for context in contexts)
    return was_called_again or any(p.is_leaf and p.grad is not None for p in model.parameters())


def _compute_fingerprints(model: nn.Module, has_trained: bool) -> Iterator[_Fingerprint]:
    wrappers = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    under_ddp = {module for wrapper in wrappers for module in wrapper.modules()}
    # Ranks that pool their statistics hold one model, and not the stages of a pipeline.
    trains_together = has_trained and any(map(get_synchronized_ranks, model.modules()))
    excluded = _find_excluded_tensors(model)
    replica_keys = _get_replica_keys(model, excluded)
    for path, module in named_modules(model):
        statistics, ranks = get_mean_and_var(module), get_synchronized_ranks(module)
        parameters = [each for each in module.parameters(recurse=False) if each not in excluded]
        is_required = trains_together or module in under_ddp
        yield from _hash_tensors(path, "parameters", parameters, replica_keys[module], is_required)
        if ranks == ():
            continue  # Its buffers follow this rank's data by design.
        peers = replica_keys[module] if ranks is None else format_ranks(ranks)
        if statistics is not None:
            yield from _hash_tensors(path, "statistics", statistics, peers, is_required=True)
        # Running moments also hold samples that this rank has not sent yet.
        if not isinstance(module, RunningMoments):
            for name, buffer in module.named_buffers(recurse=False):
                is_statistic = name in RUNNING_BUFFERS
                if buffer not in excluded and not (statistics and is_statistic):
                    shape = None if is_lazy(buffer) else tuple(buffer.shape)
                    owners = f"{peers}, {name} {shape}"
                    yield from _hash_tensors(path, "buffers", [buffer], owners, is_required)


def _find_excluded_tensors(model: nn.Module) -> set[Tensor]:
    """The tensors that a wrapper shards without a DTensor, or that the user keeps from DDP."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    tensors: set[Tensor] = set()
    for module in model.modules():
        if fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel):
            tensors.update(module.parameters())
        elif isinstance(module, DistributedDataParallel):
            named = (*module.module.named_parameters(), *module.module.named_buffers())
            tensors.update(each for name, each in named if name in module.parameters_to_ignore)
    tensors.update(p for p in model.parameters() if getattr(p, "tensor_model_parallel", False))
    return tensors


def _get_replica_keys(model: nn.Module, excluded: set[Tensor]) -> dict[nn.Module, str]:
    """For each module, a name that is equal on the ranks that hold a replica of it."""
    layout = [
        (path, name, None if is_lazy(parameter) else tuple(parameter.shape))
        for path, module in named_modules(model)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter not in excluded
    ]
    # Stages of a pipeline differ in their parameters, or in the ranks over which their layers pool.
    groups = {get_synchronized_ranks(module) for module in model.modules()} - {None, ()}
    text = repr((layout, sorted(map(repr, groups))))
    replica_keys = dict.fromkeys(model.modules(), hashlib.sha256(text.encode()).hexdigest()[:8])
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            ranks = format_ranks(dist.get_process_group_ranks(module.process_group))
            replica_keys |= dict.fromkeys(module.modules(), ranks)
    return replica_keys


def _hash_tensors(
    path: str, kind: str, tensors: Iterable[Any], peers: str, is_required: bool
) -> Iterator[_Fingerprint]:
    """One fingerprint for each set of ranks that should hold some of `tensors` alike."""
    digests = defaultdict(hashlib.sha256)  # type: ignore[var-annotated]
    for tensor in tensors:
        if is_lazy(tensor) or tensor.is_meta:
            continue
        owners, values = peers, tensor.detach()
        if is_dtensor(tensor):
            owners, values = f"shard on {_format_shard_ranks(tensor)}", values.to_local()
        if type(values) is Tensor:  # Other subclasses may keep their values anywhere.
            values = values.dequantize() if values.is_quantized else values.to_dense()
            flat = values.to(CPU).flatten().clone(memory_format=torch.contiguous_format)
            digests[owners].update(flat.view(torch.uint8).numpy())
    for owners, digest in digests.items():
        is_shard = owners != peers
        yield _Fingerprint(path, kind, owners, digest.hexdigest()[:16], is_required or is_shard)


def _format_shard_ranks(tensor: Any) -> str:
    """The ranks that differ from this one only along the mesh's replicated dimensions."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return format_ranks([get_world_rank()])
    pairs = zip(tensor.placements, coordinate, strict=True)
    index = tuple(slice(None) if placement.is_replicate() else i for placement, i in pairs)
    return format_ranks(mesh.mesh[index].flatten().tolist())


def _is_builtin(module: nn.Module | None) -> bool:
    return module is None or type(module).__module__.startswith(("torch.nn.", "syncnorm."))


def _suggest_fix(path: str, kind: str, modules: dict[str, nn.Module], lacks_ddp: bool) -> str:
    """`modules` are this rank's, and lack `path` if another stage of a pipeline holds it."""
    module = modules.get(path)
    if kind == "statistics" and module is not None and get_synchronized_ranks(module) is not None:
        return (
            "It is synchronized, so either other code updates them, which `syncnorm.verify` finds, "
            "or the ranks loaded different states. Then copy one rank's state to all."
        )
    if kind == "statistics":
        return "Call `syncnorm.merge_running_stats(model)` before evaluating or saving."
    if kind == "parameters" and lacks_ddp:
        return (
            "Wrap the model in DistributedDataParallel and call the wrapper, so that all ranks "
            "start alike and average their gradients. If the ranks hold different parts on "
            "purpose, as pipeline stages do, give `check` the `process_group=` of one part."
        )
    name = "..." if _is_builtin(module) else type(module).__name__
    return (
        "If it takes them from its batch, as an ActNorm or a codebook does, call "
        f"`syncnorm.convert(model, whole_batch=[{name}])`. Otherwise give all ranks the same "
        "initial state, and train under DistributedDataParallel."
    )
