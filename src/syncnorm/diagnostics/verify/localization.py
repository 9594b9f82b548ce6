"""Try splits, and find the module or the line at which one first differs from the whole batch."""

import dataclasses
import math
from itertools import product, zip_longest
from typing import NamedTuple

from torch import Tensor

from syncnorm.diagnostics.findings import describe_error
from syncnorm.diagnostics.verify.comparison import Trial
from syncnorm.diagnostics.verify.runner import Run, Runner
from syncnorm.diagnostics.verify.simulation import InconclusiveError
from syncnorm.diagnostics.verify.tracing import Boundary, Term
from syncnorm.diagnostics.verify.values import (
    Split,
    compute_difference,
    concatenate_parts,
    match_names,
)
from syncnorm.errors import SyncNormError
from syncnorm.nn.context import get_module_context
from syncnorm.training.statistics import name_layers

_UNSHARED_DRAWS = (
    "The step draws from NumPy or `random`, in amounts that depend on the batch, so the ranks and "
    "the whole batch got different numbers. Draw with PyTorch, or put the numbers in the batch."
)


class Cause(NamedTuple):
    """Where a split differs, and how.

    `kind` is "values" of the forward pass, a "loss", a "gradient" alone, the "state" that the step
    leaves, the "order" or shape of the outputs, a "skipped call" or another "error".
    """

    module: str
    kind: str
    problem: str
    difference: float
    terms: tuple[Term, ...] = ()  # the terms of the loss that have a wrong weight


def try_splits(runner: Runner, splits: list[Split]) -> tuple[list[Trial], Cause | None]:
    """Try each split until one differs. The cause, if there is one, is that of the last trial."""
    runners, trials = [runner], []
    losses, outputs = set(runner.first.losses), runner.first.outputs.keys()
    if losses and runner.first.differentiable & outputs - losses:
        runners.append(dataclasses.replace(runner, follows_losses=False))
    for split, each in product(splits, runners):
        trial, cause = _try_split(each, split)
        trials.append(trial)
        if cause is not None:
            return trials, cause
        trial.ranks.clear()  # Their gradients may take gigabytes.
    if not runner.first.gradients:
        return trials, None

    # A term that is zero at the initial parameters hides its wrong weight.
    program = runner.program.copy_with_perturbed_parameters()
    runner = dataclasses.replace(runner, program=program, is_perturbed=True)
    try:
        _ = runner.first
    except Exception as error:
        reason = f"With slightly changed parameters, the step raised {describe_error(error)}"
        raise InconclusiveError(reason) from error
    trial, cause = _try_split(runner, max(splits, key=lambda split: max(split) - min(split)))
    return [*trials, trial], cause


def _try_split(runner: Runner, split: Split) -> tuple[Trial, Cause | None]:
    """Most splits pass a plain run. Only the others pay for measuring rounding, and for a trace."""
    draws = runner.create_draws()
    trial = Trial(runner, split, runner.run_split(split, draws), runner.run_whole(draws))
    has_raised = any(run.error for run in trial.ranks)
    needs_trace = has_raised or draws.has_parameters
    if not has_raised:
        trial.evaluate()
    if needs_trace or trial.failed or trial.unjudged:
        trial.noisy = runner.run_whole(draws, is_traced=True, is_noisy=True)
        if not has_raised:
            trial.evaluate()
    if not (needs_trace or trial.failed):
        return trial, None

    traced = runner.run_split(split, draws, is_traced=True)
    # Hooks can change a model's code path, as they do by preventing fusion.
    if has_raised == any(run.error for run in traced):
        trial.ranks = traced
    trial.whole = runner.run_whole(draws, is_traced=True)
    cause = _find_first_different_boundary(trial)
    if cause is None and has_raised:
        cause = _locate_error(trial)
    if cause is None and trial.failed:
        if any(run.random_state != trial.whole.random_state for run in trial.ranks):
            raise InconclusiveError(_UNSHARED_DRAWS)
        cause = _locate_in_results(trial)
    return trial, cause


def _find_first_different_boundary(trial: Trial) -> Cause | None:
    """A call returns before its caller does, so the first to differ is also the innermost."""
    traces, has_raised = [run.trace for run in trial.ranks], any(x.error for x in trial.ranks)
    for boundary, record in trial.whole.trace.boundaries.items():
        records = [trace.boundaries[boundary] for trace in traces if boundary in trace.boundaries]
        # The calls of a module that experts share do not line up if a rank skips an expert.
        counts = {trace.call_counts[boundary[:2]] for trace in (trial.whole.trace, *traces)} - {0}
        if len(records) < len(traces) if has_raised else len(counts) > 1:
            continue
        if any(each.random_state != record.random_state for each in records):
            return None
        noisy = trial.noisy.trace.boundaries.get(boundary)
        for name, names in match_names(record.tensors, [x.tensors for x in records]).items():
            expected = record.tensors[name]
            parts = [records[index].tensors[each] for index, each in names.items()]
            tolerance = trial.compute_tolerance(
                expected, noisy.tensors.get(name) if noisy else None
            )
            if (difference := _compare_parts(boundary, parts, expected, tolerance)) > tolerance:
                subject = {
                    "input": f"What it passes to {name_layers([boundary.path])}",
                    "output": "Its output",
                    "draw": "The distribution from which it samples",
                }[boundary.side]
                problem = f"{subject} differs {_format_difference(difference, tolerance)}."
                return Cause(record.source, "values", problem, difference)
    return None


def _compare_parts(
    boundary: Boundary, parts: list[Tensor], expected: Tensor, tolerance: float
) -> float:
    """How far the ranks' tensors are from the whole batch's, or 0 if the difference is harmless."""
    if (joined := concatenate_parts(parts, expected.shape)) is not None:
        parts = [joined]
    elif boundary.side == "output" or any(part.shape != expected.shape for part in parts):
        return 0  # An output without a batch dimension, such as a mean, does no harm until used.
    difference = max((compute_difference(part, expected) for part in parts), default=0)
    if difference <= tolerance:
        return difference
    # Inside a model, samples may be in another order: edges by kind, or tokens by position.
    expected, *parts = (each.flatten().sort().values for each in (expected, *parts))
    return 0 if all(compute_difference(x, expected) <= tolerance for x in parts) else difference


def _format_difference(difference: float, tolerance: float) -> str:
    if math.isinf(difference):
        return "in shape or in which values are finite"
    return f"by up to {difference:.2g}, where {tolerance:.1g} is allowed"


def _locate_error(trial: Trial) -> Cause:
    rank, error = next((rank, run.error) for rank, run in enumerate(trial.ranks) if run.error)
    module, text = trial.ranks[rank].trace.stack[-1], describe_error(error)
    if isinstance(error, SyncNormError):
        if "torch.distributed." not in str(error) and (cause := _find_skipped_layer(trial)):
            return cause
        # If the ranks are desynchronized, the indented lines give the call of each rank.
        if calls := [line.strip() for line in str(error).splitlines() if line.startswith(" ")]:
            problem = f"The ranks make different calls: {'; '.join(calls)}."
            return Cause(module, "skipped call", problem, math.inf)
    problem = f"With {trial.split[rank]} of the samples, rank {rank} raised {text}"
    return Cause(module, "error", problem, math.inf)


def _find_skipped_layer(trial: Trial) -> Cause | None:
    paths = {
        path
        for path, module in trial.runner.program.get_modules().items()
        if (context := get_module_context(module)) is not None
        if module.training and not context.norm.splits_samples
    }

    def get_calls(run: Run) -> list[Boundary]:
        return [x for x in run.trace.boundaries if x.side == "input" and x.path in paths]

    for expected, *calls in zip_longest(*map(get_calls, (trial.whole, *trial.ranks))):
        if expected is not None and len(set(calls)) > 1:
            rank = next(rank for rank, call in enumerate(calls) if call != expected)
            problem = (
                f"With {trial.split[rank]} of the samples, rank {rank} does not call "
                f"'{expected.path}', where the other ranks wait for it."
            )
            caller = trial.whole.trace.boundaries[expected].source
            return Cause(caller, "skipped call", problem, math.inf)
    return None


def _locate_in_results(trial: Trial) -> Cause:
    """Blame a buffer, an output or a gradient, when no module's values differed for any sample."""
    outputs, buffers, gradients = (
        [x for x in trial.failed if x.kind == kind] for kind in ("output", "buffer", "gradient")
    )
    # A wrong gradient spreads to all earlier modules, so the last one is nearest to the cause.
    last_module_first = [each for each in reversed(gradients) if each.module]
    first = (buffers or outputs or last_module_first or gradients)[0]
    problem = f"`{first.name}` differs {_format_difference(first.difference, first.tolerance)}."
    root = trial.whole.trace.stack[0]
    if buffers:
        return Cause(first.module, "state", f"After the step, {problem}", first.difference)
    if outputs and first.name not in trial.whole.losses:
        return Cause(root, "order", problem, first.difference)

    if trial.starts_from_loss and math.isfinite(error := trial.compute_relative_gradient_error()):
        percentage = f"{error:.0%}" if error > 0.02 else f"{100 * error:.2g}%"
        problem = f"Averaged over the ranks, the gradient of the loss is off by {percentage}."
    elif not outputs:
        problem = f"The gradient of {problem}"
    communicating = trial.ranks[0].trace.communicating_modules
    # A collective without autograd gives the right loss, but wrong weights to the terms before it.
    if (outputs or not communicating) and (terms := _find_misweighted_terms(trial)):
        problem = f"{_describe_term(trial, terms[0])} {problem}"
        return Cause(terms[0].module, "loss", problem, first.difference, terms)
    if communicating:
        return Cause(communicating[-1], "gradient", problem, first.difference)
    if outputs:
        return Cause(root, "loss", problem, first.difference)
    problem += " The cause is in this module's backward pass, or in that of a later one."
    return Cause(first.module, "gradient", problem, first.difference)


def _find_misweighted_terms(trial: Trial) -> tuple[Term, ...]:
    """The terms of one module whose value and whose share of the loss depend on the split."""
    tolerance, reductions, divisions = trial.whole.epsilon ** (2 / 3), [], []
    for key, term in trial.whole.trace.terms.items():
        parts = [run.trace.terms[key] for run in trial.ranks if key in run.trace.terms]
        total = sum(part.contribution or 0 for part in parts)
        if term.output_size or math.isclose(total, term.contribution or 0, rel_tol=tolerance):
            continue
        if term.divisors.keys() != {divisor for part in parts for divisor in part.divisors}:
            divisions.append(term)
        elif not term.divisors and any(
            not math.isclose(part.value, term.value, rel_tol=tolerance) for part in parts
        ):
            reductions.append(term)
    # A wrong divisor also gives wrong weights to the sums before it.
    terms = divisions or reductions
    return tuple(term for term in terms if term.module == terms[0].module)


def _describe_term(trial: Trial, term: Term) -> str:
    if not term.divisors:
        return f"`{term.name}` at {term.site} uses only the samples of its own rank."
    parts = [run.trace.terms.get((term.name, term.site)) for run in trial.ranks]
    divisors = [part.divisors if part else {} for part in (term, *parts)]
    whole, *ranks = ("/".join(f"{x:g}" for x in each) or "none" for each in divisors)
    names = set.intersection(*(names for each in divisors for names in each.values()))
    variables = f" ({', '.join(f'`{name}`' for name in sorted(names))})" if names else ""
    is_batch_size = ranks == list(map(str, trial.split))
    count = "number of samples" if is_batch_size else "count of boxes or targets"
    return (
        f"{term.site} divides by its own rank's {count}{variables}: {' and '.join(ranks)} on the "
        f"ranks, but {whole} for the whole batch."
    )
