"""Try fixes on copies of the model, and suggest one that fits the cause of a difference."""

import dataclasses
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from syncnorm import functional
from syncnorm.conversion.convert import convert
from syncnorm.conversion.convertible import is_sample_norm
from syncnorm.diagnostics.inspection import FINDINGS, HARMLESS, inspect_class
from syncnorm.diagnostics.own_statistics import find_layers_called_on_chunks
from syncnorm.diagnostics.verify.comparison import Trial
from syncnorm.diagnostics.verify.localization import Cause, try_splits
from syncnorm.diagnostics.verify.program import Program, get_referenced_variables
from syncnorm.diagnostics.verify.runner import Runner
from syncnorm.diagnostics.verify.simulation import SizeMismatchError
from syncnorm.diagnostics.verify.tracing import Boundary, Term
from syncnorm.diagnostics.verify.values import Split, compute_difference
from syncnorm.nn.context import get_module_context
from syncnorm.ops.whole_batch import whole_batch
from syncnorm.torch_internals.modules import BatchNormBase

_MAX_ATTEMPTS = 8  # Each costs several steps of the model.
_SUGGESTIONS = {
    "skipped call": "Make the same calls on every rank. A layer accepts one sample, or none.",
    "error": "Make it accept a batch of that size, or choose other sizes with `splits=`. If the "
    "batch cannot be split along dimension 0, select its samples in `forward=`.",
    "order": "If it only reorders or reduces samples, return them as they are in `forward=`.",
    "values": "It seems to mix the samples of a batch. Take its statistics with "
    "`syncnorm.functional`, or run it on the joined batch with `syncnorm.whole_batch`.",
    "loss": "Compute the loss on the joined batch, with `syncnorm.whole_batch`.",
    "count": "Where you have that count, compute "
    "`syncnorm.functional.sum(loss * count) / syncnorm.functional.sum(count)`.",
    "collective": "It calls `torch.distributed` itself. Those collectives pass no gradient, and "
    "each rank needs the gradient of the sum of all ranks' losses. Use "
    "`syncnorm.functional.gather`, `sum` or `mean` in their place, with no factor for the number "
    "of ranks.",
    "borders": "Each rank holds a part of every sample. Convert norms with `sample_group=`, "
    "exchange the borders that a convolution or a pool reads, and reduce with "
    "`syncnorm.functional`.",
}


class Edit(NamedTuple):
    """One change that a user could make.

    Attributes:
        kind: "convert" or its option "also" or "whole_batch"; "wrap" a variable in `whole_batch`;
            or "replace" the calls of a term by their synchronized form.
        target: The name of the variable, or for "replace" the term.
        module_type: The class that an option of `convert` lists.
        keep: The results that `whole_batch` is to return whole.
    """

    kind: str
    target: Any
    module_type: Any = None
    keep: Any = None


def find_fix(
    runner: Runner, splits: list[Split], trial: Trial, cause: Cause
) -> tuple[list[Edit], Cause | None]:
    """The edits that remove differences from a copy, and the first difference that remains.

    A model may have several faults, so an edit is accepted if the difference moves elsewhere.
    """
    accepted: list[Edit] = []
    candidates = _propose_edits(trial, cause)
    for _ in range(_MAX_ATTEMPTS):
        is_script = runner.program.is_script
        usable = (x for x in candidates if not is_script or all(map(_format_option, x)))
        if (edits := next((each for each in usable if each[0] not in accepted), None)) is None:
            break
        try:
            edited = dataclasses.replace(runner, program=_apply(runner.program, accepted + edits))
            if not _has_same_outputs(edited, runner, trial):
                continue
            trials, remaining = try_splits(edited, splits)
        except Exception:  # `convert` rejects the module, or the edited model cannot run.
            continue
        if remaining is None:
            return accepted + edits, None
        has_moved = remaining.kind != "error" and remaining.module != cause.module
        if edits[0].kind == "replace":  # Replaced terms are never blamed, even if still wrong.
            has_moved = bool(remaining.terms)
        if has_moved:
            accepted, trial, cause = accepted + edits, trials[-1], remaining
            candidates = _propose_edits(trial, cause)
    return accepted, cause


def suggest_fix(trial: Trial, cause: Cause) -> str:
    """What to change in the code of the module that differs. It has not been tried."""
    if any(isinstance(run.error, SizeMismatchError) for run in trial.ranks):
        return "Use `syncnorm.functional.gather`, which takes a different size from each rank."
    trace, has_raised = trial.ranks[0].trace, cause.kind in ("error", "skipped call")
    if not (has_raised or cause.terms) and cause.module in trace.communicating_modules:
        return _SUGGESTIONS["collective"]
    if cause.terms and cause.terms[0].divisors:
        return _SUGGESTIONS["count"]
    # The traced operations are better evidence than a guess from the source code.
    functions = [] if has_raised else trial.whole.trace.find_needed_functions(cause.module, trace)
    suggestion = _inspect_module(trial.runner.program.get_modules(), cause.module)
    if suggestion and not (functions and "whole_batch=" in suggestion):
        return suggestion
    if functions:
        names = " and ".join(f"`syncnorm.functional.{name}`" for name in functions)
        return f"Use {names} there, to reach the samples of all ranks."
    if trial.runner.batch.dim and cause.kind in ("values", "order"):
        return _SUGGESTIONS["borders"]
    return _SUGGESTIONS.get(cause.kind, _SUGGESTIONS["values"])


def format_edits(edits: list[Edit], as_options: bool) -> str:
    if as_options:
        return f"`{' '.join(dict.fromkeys(map(_format_option, edits)))}`" if edits else ""
    calls = []
    for target, options in _group_conversions(edits).items():
        arguments = [target]
        for option, classes in options.items():
            if any(classes.values()):
                entries = (f"{cls.__name__}: {settings}" for cls, settings in classes.items())
                arguments.append(f"{option}={{{', '.join(entries)}}}")
            else:
                arguments.append(f"{option}=[{', '.join(cls.__name__ for cls in classes)}]")
        calls.append(f"`syncnorm.convert({', '.join(arguments)})`")
    sites = defaultdict(list)
    for kind, target, *_ in edits:
        if kind == "wrap":
            calls.append(f"`{target} = syncnorm.whole_batch({target})`")
        elif kind == "replace":
            sites[target.name].append(str(target.site))
    for name, each in sites.items():
        code = f"`syncnorm.functional.{name}` in place of `{name}`"
        if name == "div":
            code = "`syncnorm.functional.mean(torch.tensor(float(n)))` in place of the divisor `n`"
        elif not hasattr(functional, name):
            code = f"`syncnorm.whole_batch(F.{name})` in place of `{name}`"
        calls.append(f"{code} at {', '.join(each)}")
    return " and ".join(calls)


def format_class_option(cls: type) -> str:
    """The option of `syncnorm run` for this class; empty if it has no importable name."""
    return "" if "<" in cls.__qualname__ else f"--whole-batch {cls.__module__}.{cls.__qualname__}"


def _format_option(edit: Edit) -> str:
    """The option of `syncnorm run` that makes `edit`; empty if there is none."""
    if edit.kind == "replace" and is_loss_function(getattr(F, edit.target.name, None)):
        return f"--whole-batch torch.nn.functional.{edit.target.name}"
    if edit.kind == "whole_batch" and not edit.keep:
        return format_class_option(edit.module_type)
    return "--ddp" if edit.kind == "convert" else ""


def is_loss_function(function: Any) -> bool:
    """Whether it is one of the loss functions in `torch.nn.functional`."""
    is_of_torch = inspect.isfunction(function) and function.__module__ == F.__name__
    return is_of_torch and "reduction" in inspect.signature(function).parameters


def call_on_whole_batch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a loss function of PyTorch, with its reduction taken over the samples of all ranks."""
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    legacy_options = [arguments.pop(name, None) for name in ("size_average", "reduce")]
    is_mean = arguments.pop("reduction", "mean") == "mean" and legacy_options == [None, None]
    if function.__name__ == "cross_entropy" and is_mean:
        return functional.cross_entropy(**arguments)
    # These have one entry for each class. The `weight` of other losses may have one per sample.
    name = "weight" if "ignore_index" in inspect.signature(function).parameters else "pos_weight"
    shared = () if arguments.get(name) is None else [name]
    return whole_batch(function, shared=shared)(*args, **kwargs)


def _inspect_module(modules: dict[str, nn.Module], path: str) -> str:
    """The fix for the module at `path`, if its class or its options explain the difference."""
    if (module := modules.get(path)) is None:
        return ""
    context, parent = get_module_context(module), modules.get(path.rpartition(".")[0], module)
    if context is not None and not context.statistics_mode.pools_all:
        return (
            f"With `statistics={context.statistics_mode.name!r}` the result depends on the split "
            "by design. Use `statistics='pooled'` for that of the whole batch."
        )
    if find_layers_called_on_chunks(module) or module in find_layers_called_on_chunks(parent):
        return FINDINGS["called-on-chunks"].message
    if is_sample_norm(module) and getattr(module, "track_running_stats", False):
        return FINDINGS["own-running-statistics"].message
    if (finding := inspect_class(module)) is not None:
        return "" if finding in HARMLESS else finding.cure
    if isinstance(module, BatchNormBase) and not module.training and module.running_mean is None:
        return FINDINGS["no-running-statistics"].message
    return ""


def _propose_edits(trial: Trial, cause: Cause) -> Iterator[list[Edit]]:
    """The edits that may remove `cause`, the cheapest in training first."""
    program, trace, path = trial.runner.program, trial.whole.trace, cause.module
    modules = {p: x for p, x in program.get_modules().items() if trace.call_counts[p, "output"]}
    module, parent = modules.get(path), path.rpartition(".")[0]
    variable = path[1:].partition(">")[0] if path.startswith("<") else "model"

    def propose_whole_batch(path: str) -> Iterator[list[Edit]]:
        edit, keep = Edit("whole_batch", variable, type(modules[path])), _infer_keep(trial, path)
        if not keep:
            yield [edit]
        yield [edit._replace(keep=keep)]

    is_chunked = parent in modules and module in find_layers_called_on_chunks(modules[parent])
    if isinstance(module, BatchNormBase) and not is_chunked:
        if get_module_context(module) is None:
            yield [Edit("convert", variable)]
        return
    if module is not None and "batch_norm" in trace.shapes[path] and not is_chunked:
        yield [Edit("also", variable, type(module))]
    if cause.terms and all(_is_replaceable(term, trial) for term in cause.terms):
        yield [Edit("replace", term) for term in cause.terms]
    # `whole_batch` joins samples, so a module's own collectives would count each one twice.
    communicates = path in trace.communicating_modules
    if trial.runner.batch.dim or communicates or cause.kind in ("error", "order"):
        return
    if module is not None and path not in ("", f"<{variable}>") and not is_chunked:
        yield from propose_whole_batch(path)
    if variable in program.captured:
        yield [Edit("wrap", variable)]
    if path == trace.stack[0]:
        variables = get_referenced_variables(program.function).items()
        yield from ([Edit("wrap", name)] for name, x in variables if inspect.isfunction(x))
    if parent in modules and parent != f"<{variable}>" and (parent or not path):
        yield from propose_whole_batch(parent)


def _is_replaceable(term: Term, trial: Trial) -> bool:
    part = trial.ranks[-1].trace.terms.get((term.name, term.site))
    is_known = term.name in ("mean", "sum") or is_loss_function(getattr(F, term.name, None))
    return bool(term.divisors) or (
        is_known and part is not None and part.input_size != term.input_size
    )


def _call_synchronized(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The "replace" edit: run one call of a term with the samples of all ranks."""
    if is_loss_function(func):
        return call_on_whole_batch(func, *args, **kwargs)
    if func.__name__ in ("mean", "sum"):
        return getattr(functional, func.__name__)(*args, **kwargs)
    return func(args[0], functional.mean(torch.as_tensor(args[1]).to(args[0])))


def _infer_keep(trial: Trial, path: str) -> bool | list[int | str]:
    """The value of `keep=` that selects the results which `whole_batch` cannot slice by samples."""
    inputs, outputs = (
        trial.whole.trace.boundaries[Boundary(path, side, 0)].tensors
        for side in ("input", "output")
    )
    count = next((len(x) for x in inputs.values() if x.dim()), trial.runner.batch.sample_count)
    part = trial.ranks[0].trace.boundaries.get(Boundary(path, "output", 0))
    shapes = {name: x.shape for name, x in part.tensors.items()} if part else {}
    keys: list[int | str] = []
    for name, x in outputs.items():
        item = re.fullmatch(r"output(?:\[(.+?)\]|\.(\w+))(.*)", name)
        is_in_object = item is not None and "." in item[3]
        if is_in_object or (x.dim() and (len(x) != count or x.shape == shapes.get(name))):
            if item is None:
                return True
            keys.append(item[2] or (int(item[1]) if item[1].isdigit() else item[1].strip("'")))
    return list(dict.fromkeys(keys))


def _apply(original: Program, edits: list[Edit]) -> Program:
    program = original.copy()
    for name, options in _group_conversions(edits).items():
        module: Any = program.model if name == "model" else program.captured[name]
        convert(module, warn=False, **options)
    terms = [edit.target for edit in edits if edit.kind == "replace"]
    return dataclasses.replace(
        program,
        wrapped_names=frozenset(edit.target for edit in edits if edit.kind == "wrap"),
        replacements={(term.name, term.site): _call_synchronized for term in terms},
    )


def _has_same_outputs(edited: Runner, original: Runner, trial: Trial) -> bool:
    """A fix must keep the outputs and the loss of one process."""
    for name, output in original.first.outputs.items():
        expected = trial.whole.outputs.get(name, output)  # with the draws of the noisy run
        tolerance = trial.compute_tolerance(expected, trial.noisy.outputs.get(name))
        if compute_difference(edited.first.outputs.get(name), output) > tolerance:
            return False
    return True


def _group_conversions(edits: list[Edit]) -> dict[str, dict[str, Any]]:
    """For each variable that `convert` is to be called on, the keyword arguments."""
    calls: dict[str, dict[str, Any]] = {}
    for kind, target, module_type, keep in edits:
        if kind in ("convert", "also", "whole_batch"):
            options = calls.setdefault(target, {})
            if kind != "convert":
                options.setdefault(kind, {})[module_type] = {} if keep is None else {"keep": keep}
    return calls
