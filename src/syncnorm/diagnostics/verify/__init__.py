"""`verify`: run a training step whole and split over simulated ranks, and judge the difference."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from syncnorm.diagnostics.findings import describe_error
from syncnorm.diagnostics.verify.comparison import Trial
from syncnorm.diagnostics.verify.fixes import find_fix, format_edits, suggest_fix
from syncnorm.diagnostics.verify.localization import Cause, try_splits
from syncnorm.diagnostics.verify.program import Program, StepFunction, call_model
from syncnorm.diagnostics.verify.randomness import fix_seeds
from syncnorm.diagnostics.verify.result import Comparison, Verification
from syncnorm.diagnostics.verify.runner import OriginalTensorError, Precision, Runner
from syncnorm.diagnostics.verify.simulation import InconclusiveError, SizeMismatchError, run_ranks
from syncnorm.diagnostics.verify.values import InputBatch, Split, extract_tensors
from syncnorm.messages import has_float64
from syncnorm.nn.context import get_module_context
from syncnorm.sync.paths import named_modules
from syncnorm.torch_internals.modules import BatchNormBase
from syncnorm.torch_internals.runtime import get_default_group
from syncnorm.torch_internals.world import allow_simulation
from syncnorm.training.statistics import name_layers
from syncnorm.training.steps import Step
from syncnorm.transports.lookup import get_group_ranks

__all__ = ["Comparison", "Verification", "verify"]

_simulation_lock = threading.Lock()  # The random generators and the simulated world are global.


def verify(
    model: nn.Module,
    batch: Any,
    *,
    forward: StepFunction | None = None,
    loss: StepFunction | None = None,
    splits: Sequence[Sequence[int]] | None = None,
    split_dim: int = 0,
    float64: bool = True,
    train: bool = True,
) -> Verification:
    """Test that a training step gives the same results on `batch` whole and split over ranks.

    The ranks are threads that run copies of the model, so this needs no launcher, and one rank of
    a running job may call it alone. The model, its gradients and the random state are unchanged.
    Other threads should not draw from the global random generators meanwhile. Hooks are copied
    with the model and run. On the simulated ranks, `torch.distributed` is initialized.

    A step that passes runs once more with slightly changed parameters, so that terms which are
    zero at the start are compared too. Draws from PyTorch get the same values in the whole batch as
    in its parts, and dropout is replaced by such a draw.

    A value may differ by the dtype's epsilon to the power 2/3, relative to its tensor's largest,
    and a gradient by the power 1/3 (1/2 in float64). If that is exceeded, a run with added
    rounding errors measures how much the model amplifies them, and ten times that is allowed too.

    Args:
        model: Any module that is not sharded. DDP, DataParallel and `torch.compile` are removed
            from the copies. In float64, these take over ten times the memory of float32 parameters.
        batch: A tensor, a list of images, a tuple of arguments or a dict of keyword arguments, with
            a few different samples. Tensors, arrays, batches of graphs and lists with an entry for
            each sample are split. Every rank gets the whole of any other value.
        forward: Called as `forward(model, batch)` in place of the model, with a copy of the model
            and a part of the batch. Modules that it refers to by a variable are copied too.
        loss: Like `forward`, but it returns the loss. Its gradients are averaged over the ranks,
            as DDP does. Without it, each output that is one number and has a gradient is a loss.
        splits: For each split to try, the samples on each rank, as in `[(5, 3), (4, 0, 4)]`. By
            default the second of two ranks gets a third of the samples, and then one. If the step
            has a collective that needs equal sizes, each rank gets half.
        split_dim: The dimension to split. With any but 0, ranks hold parts of the same samples, as
            for `sample_group=`, and by default two halves. It may be negative.
        float64: Run the copies in float64 if the model allows it, so that small differences show.
        train: If the model is in eval mode, call `train()` on the copies.

    Returns:
        A result that prints as a report. Its `verdict` is "PASSED", "FAILED" or "INCONCLUSIVE",
        and it is true only for the first.
    """
    list(named_modules(model))  # This raises for what is not a module.
    _check_options(forward, loss, split_dim)
    program = Program.create(model, loss or forward or call_model, is_loss=loss is not None)
    samples = InputBatch(batch, split_dim)
    if program.function is call_model and isinstance(samples.fields.get(""), list):
        # A list of samples is one argument, where `call_model` would unpack it.
        samples = InputBatch((batch,), history={"[0]": True})
    return verify_program(program, samples, splits, float64, train)


def verify_program(
    program: Program,
    batch: InputBatch,
    splits: Sequence[Sequence[int]] | None,
    float64: bool,
    train: bool,
) -> Verification:
    """`verify` on parsed arguments."""
    chosen_splits = batch.choose_splits(splits)
    tensors = (*program.get_tensors(), *extract_tensors(batch.value, "").values())
    devices = {torch.device("cpu"), *(x.device for x in tensors if not x.is_meta)}
    result = Verification(float64=float64)
    with _simulation_lock, allow_simulation(), fix_seeds(devices), _enter_eager_step():
        try:
            runner = _create_runner(program, batch, devices, train, result)
            _note_untested_parts(runner, train, result)
            _run_trials(runner, chosen_splits, splits is None, result)
        except InconclusiveError as error:
            result.unjudged = (str(error), *result.unjudged)
    printed = result.unjudged if result.verdict == "INCONCLUSIVE" else ()
    result.notes = sorted(set(result.notes) - set(printed))
    result.unjudged = tuple(dict.fromkeys(result.unjudged))
    return result


def _check_options(forward: object, loss: object, split_dim: object) -> None:
    example = "`loss=lambda model, batch: criterion(model(batch[0]), batch[1])`"
    if forward is not None and loss is not None:
        raise TypeError(f"Pass `forward=` or `loss=`, not both. A loss runs the model: {example}.")
    if forward is not None and not callable(forward):
        raise TypeError(f"`forward=` takes a function of the model and the batch, not {forward!r}.")
    is_of_torch = getattr(loss, "__module__", "") in ("torch", "torch.nn.functional")
    if loss is not None and (isinstance(loss, nn.Module) or is_of_torch or not callable(loss)):
        raise TypeError(
            f"`loss=` takes a function of the model and the batch, not a {type(loss).__name__} of "
            f"outputs and targets or a value. Write {example}."
        )
    if type(split_dim) is not int:
        raise TypeError(f"`split_dim` must be an int, not {split_dim!r}.")


def _create_runner(
    original: Program,
    batch: InputBatch,
    devices: set[torch.device],
    train: bool,
    result: Verification,
) -> Runner:
    """A runner in the widest precision in which the whole batch runs."""
    original_ids = frozenset(map(id, original.get_tensors()))

    def start_runner(precision: Precision) -> Runner:
        result.float64 = precision is not Precision.OWN
        program = original.copy_unwrapped(upcast=result.float64)
        if train and not program.model.training:
            program.model.train()
            result.notes.append("The model is in eval mode, so its copies were put in train mode.")
        # Running moments may hold unsent samples, which every rank's copy would send again.
        run_ranks(1, lambda _: program.merge_unsent_samples(), devices)
        runner = Runner(program, batch, devices, precision, original_ids)
        result.compared_loss = bool(runner.first.losses)
        return runner

    reason, upcast = "", result.float64 and all(map(has_float64, devices))
    for precision in (Precision.FLOAT64_THROUGHOUT, Precision.FLOAT64) if upcast else ():
        try:
            return start_runner(precision)
        except (InconclusiveError, OriginalTensorError):
            raise
        except Exception as error:  # An error that float64 did not cause is raised again below.
            reason = describe_error(error)
    if reason:
        result.notes.append(f"The model ran in its own dtypes, since float64 gave {reason}")
    return start_runner(Precision.OWN)


def _note_untested_parts(runner: Runner, train: bool, result: Verification) -> None:
    program, batch, first, notes = runner.program, runner.batch, runner.first, result.notes
    modules = program.get_modules()
    contexts = {path: context for path, x in modules.items() if (context := get_module_context(x))}
    # A pretrained part often arrives in eval mode, inside a new model that is not.
    in_eval = [p for p, x in modules.items() if isinstance(x, BatchNormBase) and not x.training]
    if train and (paths := [path for path in in_eval if path not in contexts]):
        notes.append(
            f"Batch norm is in eval mode and not converted at {name_layers(paths)}, so it mixed no "
            "samples. If it will train, call `model.train()` and verify again."
        )
    sample_norms = [path for path, context in contexts.items() if context.norm.splits_samples]
    world_size = len(get_group_ranks(world)) if (world := get_default_group()) is not None else 0
    groups = {path: x.group for path, x in contexts.items() if x.group and path not in sample_norms}
    if paths := [p for p, group in groups.items() if len(get_group_ranks(group)) < world_size]:
        notes.append(
            f"The group of {name_layers(paths)} holds only some ranks of the job. The verdict is "
            "about the batch of that group, and not that of the job."
        )
    if sample_norms and not batch.dim:
        result.unjudged += (
            f"The model pools over parts of a sample, at {name_layers(sample_norms)}, but every "
            "rank got whole samples. Pass the dimension that your ranks divide: `split_dim=2`.",
        )
    if shapes := [tuple(x.shape) for x in batch.constants.values() if getattr(x, "ndim", 0)]:
        notes.append(
            f"Every rank got the whole of the tensors of shapes {shapes}, which are not as long as "
            "the first. If they hold samples too, select those in `forward=` or `loss=`."
        )
    for name in sorted(batch.find_unsplit_classes()):
        result.unjudged += (
            f"verify cannot split the {name} in the batch, so every rank got all of it. Pass its "
            "tensors in a tuple or a dict, and build it from them in `forward=` or `loss=`.",
        )
    for path in batch.ambiguous_paths:
        result.unjudged += (
            f"The items of `batch{path}` may be samples or not: the sizes fit both. Pass a batch "
            "with another number of samples.",
        )
    if first.losses and not (program.is_loss or program.is_script):
        notes.append(
            f"`{first.losses[0]}` is a number with a gradient, so it was taken for a loss. If you "
            "train on another, pass that as `loss=`."
        )
    if not first.gradients and any(x.requires_grad for x in program.get_parameters().values()):
        notes.append("No output has a gradient, so the backward pass was not compared.")
    if names := program.find_stored_world_sizes():
        notes.append(
            f"`{names[0]}` was stored earlier, and does not follow the simulated ranks. If the "
            "step relies on it, call `torch.distributed.get_world_size()` instead."
        )
        if first.losses:  # A factor of the world size is the most common mistake in a loss.
            result.unjudged += (notes[-1],)


def _run_trials(
    runner: Runner, splits: list[Split], may_choose: bool, result: Verification
) -> None:
    trials, cause = try_splits(runner, splits)
    if may_choose and any(isinstance(run.error, SizeMismatchError) for run in trials[-1].ranks):
        runner, splits = _split_evenly(runner)
        result.notes.append(
            "The step has a collective that needs batches of equal size on all ranks, so no other "
            "split was compared. `syncnorm.functional.gather` takes any sizes."
        )
        trials, cause = try_splits(runner, splits)
    if cause is not None and trials[-1].whole.has_drawn:
        runner, trials, cause = _rule_out_draws(runner, splits, trials, cause)

    last_split = trials[-1].split
    result.splits = list(dict.fromkeys(trial.split for trial in trials))
    for trial in trials:
        result.comparisons += trial.comparisons
        result.unjudged += tuple(trial.unjudged)
        result.notes += trial.notes
    if cause is not None:
        result.splits.sort(key=lambda split: split == last_split)
        _describe_failure(runner, splits, trials[-1], cause, result)


def _rule_out_draws(
    runner: Runner, splits: list[Split], trials: list[Trial], cause: Cause
) -> tuple[Runner, list[Trial], Cause]:
    """Confirm that a failure does not come from draws that were joined in a wrong order."""
    with contextlib.suppress(Exception):  # Constants may be outside a distribution's support.
        constant = dataclasses.replace(runner, has_constant_draws=True)
        constant_trials, constant_cause = try_splits(constant, splits)
        if constant_cause is not None:
            return constant, constant_trials, constant_cause
    # Replacing a reduction cannot change which sample gets which draw.
    edits, remaining = find_fix(runner, splits, trials[-1], cause)
    if remaining is None and all(edit.kind == "replace" for edit in edits):
        return runner, trials, cause
    raise InconclusiveError(
        f"The results differ at {name_layers([cause.module])}, but only with random draws. Either "
        "a random term mixes one rank's samples, as mixup does, or verify could not give each "
        "sample the same draws in every run, as for noise on `cat([x, x])`."
    )


def _describe_failure(
    runner: Runner, splits: list[Split], trial: Trial, cause: Cause, result: Verification
) -> None:
    module = runner.program.get_modules().get(cause.module)
    result.module, result.problem, result.difference = cause.module, cause.problem, cause.difference
    result.module_type = "function" if module is None else type(module).__name__
    result.cure = suggest_fix(trial, cause)
    edits, remaining = find_fix(runner, splits, trial, cause)
    calls = format_edits(edits, runner.program.is_script)
    if remaining is None:
        # `whole_batch` repeats work on every rank, and a divisor may be in a library's code.
        has_drawback = any(edit.kind in ("whole_batch", "wrap") for edit in edits)
        has_drawback |= any(term.divisors for term in cause.terms)
        is_new = has_drawback and "syncnorm.whole_batch" not in result.cure
        alternative = f" Alternative, not tried: {result.cure}" * is_new
        outcome = "On a copy, that removed the difference and kept one process's outputs."
        result.cured_by, result.cure = calls, f"Use {calls}. {outcome}{alternative}"
    elif edits:
        location = name_layers([remaining.module])
        result.notes.append(f"On a copy, with {calls}, the first difference moved to {location}.")
    if trial.runner.is_perturbed:
        result.notes.append("The difference shows only once the parameters change, as in training.")
    is_uneven = len(set(trial.split)) > 1 and runner.batch.sample_count % 2 == 0
    if cause.kind == "loss" and is_uneven and try_splits(*_split_evenly(runner))[1] is None:
        result.notes.append("On this batch, the step agrees if both ranks get as many samples.")


def _split_evenly(runner: Runner) -> tuple[Runner, list[Split]]:
    half = runner.batch.sample_count // 2
    return dataclasses.replace(runner, batch=runner.batch.truncate(2 * half)), [(half, half)]


@contextlib.contextmanager
def _enter_eager_step() -> Iterator[None]:
    """Suspend `no_grad`, inference mode, compilation, and a step that `even_batches` repeats."""
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        step = Step(is_repeat=False)
        stack.callback(step.end)
        step.begin(None)
        if "torch._dynamo" in sys.modules:  # Otherwise nothing has been compiled.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
