"""One training step of a copy of the model, on the whole batch or split over simulated ranks."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from syncnorm.diagnostics.verify.program import (
    LOSS,
    NOT_COPIED,
    Program,
    call_model,
    protect_uncopied_modules,
)
from syncnorm.diagnostics.verify.randomness import (
    Draws,
    add_rounding_noise,
    find_generators,
    hash_non_torch_state,
)
from syncnorm.diagnostics.verify.simulation import InconclusiveError, Rank, run_ranks
from syncnorm.diagnostics.verify.tracing import Trace, get_call_site, get_operation_name
from syncnorm.diagnostics.verify.values import (
    InputBatch,
    Split,
    extract_attributes,
    find_concatenation_dim,
    find_list_entries,
    iterate_contents,
    match_names,
)
from syncnorm.errors import SyncNormError
from syncnorm.ops.containers import flatten
from syncnorm.running.moments import RunningMoments
from syncnorm.transports.base import CollectiveKey

type Key = tuple[str, str]  # the path of a module, and the name of one of its attributes

_TF32_EPSILON = 2.0**-10  # CUDA may run float32 convolutions at this precision.
_CASTS = {Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.to, Tensor.type, Tensor.type_as}


class Precision(Enum):
    """The dtypes that a copy runs in. They are tried in this order, until the model accepts one."""

    FLOAT64_THROUGHOUT = auto()  # The model's own casts, such as `logits.float()`, are skipped.
    FLOAT64 = auto()
    OWN = auto()


class OriginalTensorError(SyncNormError):
    """The step reached a tensor of the user's model, and not that of the copy."""


@dataclass
class Run:
    """What one rank computed.

    Attributes:
        differentiable: The names of the outputs, and the keys of the attributes, that have a graph.
        losses: The outputs that are one number and have a gradient. Set for the whole batch only.
        gradients: Scaled so that their sum over the ranks is the average that DDP would take.
        state: The buffers and parameters after the step.
        attributes: The other tensors, arrays and numbers that modules hold after the step.
        unreadable: The names of outputs whose values could not be found.
        epsilon: That of the narrowest dtype in which anything was computed.
        gradient_epsilon: That of the narrowest dtype through which a gradient passed.
        has_drawn: Whether it used random numbers of PyTorch.
        random_state: A hash of the other generators after the forward pass.
        error: What it raised, if it was the first rank to raise.
    """

    outputs: dict[str, Tensor] = field(default_factory=dict)
    differentiable: set[str | Key] = field(default_factory=set)
    losses: list[str] = field(default_factory=list)
    gradients: dict[Key, Tensor] = field(default_factory=dict)
    input_gradients: dict[Key, Tensor] = field(default_factory=dict)
    state: dict[Key, Tensor] = field(default_factory=dict)
    attributes: dict[Key, Tensor] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    trace: Trace = field(default_factory=Trace)
    epsilon: float = torch.finfo(torch.float64).eps
    gradient_epsilon: float = torch.finfo(torch.float64).eps
    has_drawn: bool = False
    random_state: int = 0
    error: Exception | None = None

    def record_dtype(self, tensor: Tensor) -> None:
        if tensor.is_floating_point():
            tf32 = tensor.is_cuda and tensor.dtype == torch.float32
            epsilon = _TF32_EPSILON if tf32 else torch.finfo(tensor.dtype).eps
            self.epsilon = max(self.epsilon, epsilon)
            if tensor.requires_grad:
                self.gradient_epsilon = max(self.gradient_epsilon, epsilon)


class _RunOptions(NamedTuple):
    is_traced: bool = False
    noise: float = 0.0  # the relative size of the rounding errors to add after every module
    is_first: bool = False


@dataclass(frozen=True)
class Runner:
    """Runs steps, each on fresh copies of `program`.

    Attributes:
        original_ids: The ids of the tensors of the user's model.
        follows_losses: Whether backward starts from the losses, if there are any, or from the
            other outputs. They take separate runs, since a large gradient would hide a small one.
        has_constant_draws: See `Draws`.
        is_perturbed: Whether the parameters of `program` have been moved.
    """

    program: Program
    batch: InputBatch
    devices: set[torch.device]
    precision: Precision
    original_ids: frozenset[int]
    follows_losses: bool = True
    has_constant_draws: bool = False
    is_perturbed: bool = False

    @functools.cached_property
    def first(self) -> Run:
        """The step on the whole batch, which raises whatever the model raises."""
        run = self._run_whole(self.create_draws(), _RunOptions(is_first=True))
        if self.precision is not Precision.OWN and run.epsilon > Run.epsilon:
            # The narrow dtype may be that of code which runs only once, such as a kernel's
            # self-test. It must not loosen the tolerance.
            run = self._run_whole(self.create_draws(), _RunOptions(is_first=True))
        return run

    def create_draws(self) -> Draws:
        return Draws(self.devices, self.has_constant_draws)

    def run_whole(self, draws: Draws, is_traced: bool = False, is_noisy: bool = False) -> Run:
        if not (draws or is_traced or is_noisy):
            return self.first
        return self._run_whole(draws, _RunOptions(is_traced, is_noisy * self.first.epsilon))

    def run_split(self, split: Split, draws: Draws, is_traced: bool = False) -> list[Run]:
        _ = self.first  # The ranks need its shapes, and must not compute it on their threads.
        return self._run(split, draws, _RunOptions(is_traced))

    def _run_whole(self, draws: Draws, options: _RunOptions) -> Run:
        (run,) = self._run((self.batch.sample_count,), draws, options)
        if run.error is not None:
            raise run.error
        return run

    def _run(self, split: Split, draws: Draws, options: _RunOptions) -> list[Run]:
        runs = [Run() for _ in split]
        programs = [self.program.copy_for_rank(bool(self.batch.dim)) for _ in split]

        def run_step(rank: Rank) -> None:
            index, upcast = rank.index, self.precision is not Precision.OWN
            program, run, start = programs[index], runs[index], sum(split[:index])
            batch, inputs = self.batch.copy_samples(start, start + split[index], upcast)
            mode = _InterceptionMode(self, program, run, index if len(split) > 1 else None, draws)
            outputs = self._run_forward(mode, batch, options)
            for tensor in (*program.get_tensors(), *inputs):
                if tensor.grad is not None:  # The step has called `backward` by itself.
                    tensor.grad = tensor.grad / len(split)
            # A rank that has skipped a collective arrives here early, and all ranks get an error.
            rank.all_gather_object(CollectiveKey("the model", "forward", "finished"))
            whole = run if options.is_first else self.first
            weights = self._create_output_gradients(whole, runs, index)
            names = [name for name in weights if outputs[name].requires_grad]
            # Checkpointing runs parts of the forward again, so the mode must stay active. Given
            # tensors instead of edges, `backward` itself would be the one call that the mode sees.
            edges = [get_gradient_edge(outputs[name]) for name in names]
            gradients = [weights[name].to(outputs[name]) for name in names]
            with mode:
                torch.autograd.backward(edges, gradients)
            rank.all_gather_object(CollectiveKey("the model", "backward", "finished"))
            program.merge_unsent_samples()
            for number, x in enumerate(inputs):
                gradient = x * 0 if x.grad is None else x.grad
                run.input_gradients["", f"input[{number}]"] = _copy_to_host(gradient)
            _collect_results(run, program, self.program)

        if failure := run_ranks(len(split), run_step, self.devices):
            rank, error = failure
            if isinstance(error, InconclusiveError | OriginalTensorError):
                raise error
            runs[rank].error = error
        return runs

    def _run_forward(
        self, mode: "_InterceptionMode", batch: Any, options: _RunOptions
    ) -> dict[str, Tensor]:
        program, run, modules = mode.program, mode.run, mode.program.get_modules()
        hash_random_state = functools.partial(
            hash_non_torch_state, find_generators(modules.values())
        )
        if options.noise:
            add_rounding_noise(modules.values(), options.noise)
        if options.is_traced:
            run.trace.start(modules, LOSS if program.is_loss else "", hash_random_state)
        name = "loss" if program.is_loss else "output"
        with contextlib.ExitStack() as stack:
            if options.is_first:
                stack.enter_context(protect_uncopied_modules(program))
            mode.unread_ids = {id(x) for x in flatten(batch)[0] if isinstance(x, Tensor)}
            with mode:
                returned = program.run(batch)
        run.trace.is_recording = False
        run.has_drawn, run.random_state = bool(mode.draws), hash_random_state()
        if mode.parameter_ids - program.own_ids - set(map(id, program.get_tensors())):
            raise InconclusiveError(f"The step trains a parameter outside the model. {NOT_COPIED}")
        contents = dict(iterate_contents(returned, name))
        outputs = {name: x for name, x in contents.items() if isinstance(x, Tensor)}
        run.unreadable = [name for name in contents if name not in outputs]
        for name, output in outputs.items():
            run.outputs[name] = _copy_to_host(output).clone()
            run.record_dtype(output)
        run.differentiable |= {name for name, y in outputs.items() if y.requires_grad}
        if mode.rank is None:
            scalars = [name for name, y in outputs.items() if y.requires_grad and y.numel() == 1]
            # A list with a number for each sample holds no losses, but a pair of numbers may.
            per_sample = find_list_entries(scalars, max(3, self.batch.sample_count))
            run.losses = [name for name in scalars if name not in per_sample]
        if options.is_first:
            _raise_if_unusable(run, program.is_loss)
            is_scripted = any(isinstance(m, torch.jit.ScriptModule) for m in modules.values())
            has_only_tensors = all(isinstance(x, Tensor) for x in self.batch.fields.values())
            is_visible = has_only_tensors and not (is_scripted or self.batch.find_unsplit_classes())
            if mode.unread_ids and is_visible and program.function is not call_model:
                raise InconclusiveError(
                    "The step does not read its batch, so every rank would compute the same. In "
                    "`forward=` and `loss=`, take the samples from the second argument."
                )
        return outputs

    def _create_output_gradients(self, whole: Run, runs: list[Run], rank: int) -> dict[str, Tensor]:
        """The gradient of each output from which this rank starts its backward pass.

        They are random, since a plain sum of the outputs would have no gradient under a norm.
        """
        generator, weights = torch.Generator().manual_seed(0), {}
        losses = whole.losses
        matches = match_names(whole.outputs, [run.outputs for run in runs])
        for name, names in matches.items():
            if (name in losses) != bool(self.follows_losses and losses):
                continue
            shape, parts = whole.outputs[name].shape, [runs[r].outputs[n] for r, n in names.items()]
            weight = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
            if name in losses:
                weight = 1 + weight.abs() * (len(losses) > 1)
                # DDP averages over all ranks, which includes those that did not return this loss.
                weight *= len(parts) / len(runs)
            if rank not in names:
                continue
            if (dim := find_concatenation_dim(parts, shape)) is not None:
                pieces = weight.split([part.shape[dim] for part in parts], dim)
                weights[names[rank]] = pieces[list(names).index(rank)]
            elif all(part.shape == shape for part in parts):
                weights[names[rank]] = weight / len(parts)  # DDP averages over the ranks.
        return weights


class _InterceptionMode(TorchFunctionMode):
    """Sees each call that one rank makes to PyTorch. `rank` is None for the whole batch."""

    def __init__(
        self, runner: Runner, program: Program, run: Run, rank: int | None, draws: Draws
    ) -> None:
        super().__init__()
        self.runner, self.program, self.run = runner, program, run
        self.rank, self.draws = rank, draws
        self.parameter_ids: set[int] = set()  # The parameters that backward may give a gradient.
        self.unread_ids: set[int] = set()  # The tensors of the batch, until one of them is read.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.unread_ids and self.unread_ids & set(map(id, flatten((args, kwargs))[0])):
            self.unread_ids = set()
        if getattr(func, "__name__", "") == "__get__":  # It reads an attribute, such as the shape.
            return func(*args, **kwargs)
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        self._raise_if_unsimulated(func, tensors)
        if replacements := self.program.replacements:
            replacement = replacements.get((get_operation_name(func), get_call_site()))
            if replacement is not None:
                return replacement(func, *args, **kwargs)
        result = self.draws.call(self.rank, self.run.trace, func, args, kwargs)
        if isinstance(result, Tensor) and result.requires_grad:
            parameters = (x for x in tensors if isinstance(x, nn.Parameter))
            self.parameter_ids |= {id(x) for x in parameters if x.requires_grad}
            if self.runner.precision is Precision.FLOAT64_THROUGHOUT:
                result = _repeat_in_float64(func, args, kwargs, result)
        # A constant in a narrow dtype adds no rounding that depends on the split.
        if isinstance(result, Tensor) and any(x.is_floating_point() for x in tensors):
            self.run.record_dtype(result)
        self.run.trace.record_operation(func, args, tensors, result)
        return result

    def _raise_if_unsimulated(self, func: Any, tensors: list[Tensor]) -> None:
        # These operators find their group in C++, where the simulation is not seen.
        if "c10d" in (module := getattr(func, "__module__", None) or "") and "_ops" in module:
            raise InconclusiveError(
                f"The step calls the operator `{func}`, which verify cannot simulate."
            )
        if any(id(tensor) in self.runner.original_ids for tensor in tensors):
            raise OriginalTensorError(
                "verify runs copies of the model, but this code used a tensor of the original. In "
                "`forward=`, `loss=` and hooks, use the model that is passed as the first argument."
            )


def _repeat_in_float64(func: Callable[..., Any], args: Any, kwargs: Any, result: Tensor) -> Tensor:
    """Repeat in float64 a call that narrowed its dtype.

    One cast to float32 would loosen the tolerance enough to hide a small auxiliary loss.
    """
    source = args[0] if args else None
    is_float64 = isinstance(source, Tensor) and source.dtype == torch.float64
    if not is_float64 or result.dtype == torch.float64 or not result.is_floating_point():
        return result
    if func in _CASTS:
        return args[0].to(result.device, copy=True)
    return func(*args, **kwargs | {"dtype": torch.float64}) if "dtype" in kwargs else result


def _raise_if_unusable(whole: Run, is_loss: bool) -> None:
    if is_loss and not whole.losses:
        shapes = [tuple(output.shape) for output in whole.outputs.values()]
        found = f"tensors of shapes {shapes}" if whole.differentiable else "nothing with a gradient"
        raise ValueError(
            f"`loss=` must return the scalar that you call `backward` on, but it returned {found}. "
            "To compare outputs, pass the function as `forward=`."
        )
    if not whole.outputs:
        raise ValueError(
            "verify found no tensor in the model's output. Pass a `forward=` that returns some."
        )
    for name, output in whole.outputs.items():
        if output.isnan().any():
            raise ValueError(f"verify cannot compare: on the whole batch, {name} holds NaN.")


def _collect_results(run: Run, program: Program, source: Program) -> None:
    """Read the gradients and the state of `program`, which is a copy of `source`."""
    before = source.get_parameters()
    for key, parameter in program.get_parameters().items():
        if parameter.grad is not None:
            run.gradients[key] = _copy_to_host(parameter.grad)
        # The source's tensor stands for an unchanged parameter, so that the copy can be freed.
        old = before.get(key)
        is_unchanged = old is not None and not is_lazy(old) and torch.equal(old, parameter)
        run.state[key] = before[key] if is_unchanged else _copy_to_host(parameter)
    for path, module in program.get_modules().items():
        for name, buffer in module.named_buffers(recurse=False):
            if not is_lazy(buffer):
                run.state[path, name] = _copy_to_host(buffer)
        if isinstance(module, RunningMoments):
            continue  # Its state is in buffers. Its other attributes differ between any two copies.
        for name, value in extract_attributes(module).items():
            run.attributes[path, name] = _copy_to_host(value)
            if value.requires_grad:
                run.differentiable.add((path, name))


def _copy_to_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().cpu()
