"""`syncnorm run --report`: find the model and its first batch in a script, and observe some steps.

The report must not disturb the run. So it leaves no hook on the model, which the script may copy or
save. Ranks communicate through the process group's key-value store, where a wait can time out,
rather than in a collective, which would hang if the report had failed on another rank.
"""

import contextlib
import dataclasses
import functools
import json
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from syncnorm.conversion.replacing import replace_method
from syncnorm.diagnostics.check import describe_rank
from syncnorm.diagnostics.findings import describe_error
from syncnorm.diagnostics.monitor import Monitor, find_monitored_layers, monitor
from syncnorm.diagnostics.report import JobReport, RankState
from syncnorm.diagnostics.script_step import LossTerm, ModelCall, record_loss_terms, verify_call
from syncnorm.diagnostics.verify import Verification
from syncnorm.diagnostics.verify.simulation import InconclusiveError
from syncnorm.ops.batches import Batch, pack_arguments
from syncnorm.ops.containers import flatten
from syncnorm.sync.collectives import CPU
from syncnorm.torch_internals.autograd import is_in_backward
from syncnorm.torch_internals.modules import is_compiled
from syncnorm.transports.lookup import get_transport, get_world_rank
from syncnorm.transports.waiting import get_timeout_seconds

# The ranks are compared at these optimizer steps, and the report is printed at the last. A shorter
# run gets the latest one at its end, when the group may be gone and the model changed for saving.
STEPS = (1, 2, 5, 10, 20)
REPORT_TIMEOUT_SECONDS = 30.0  # how long a rank waits for the others' part of the report
_POLL_INTERVAL_SECONDS = 0.001
_MAX_PASSES = 200  # the backward passes whose loss is compared between ranks


class Reporter:
    """Makes the report in one process of a job.

    Args:
        page_path: The path of the HTML file, or "" for none.
        is_first_rank: Whether this process is the one that prints.
        print_report: Prints the report.
    """

    def __init__(
        self, page_path: str, is_first_rank: Callable[[], bool], print_report: Callable[[str], None]
    ) -> None:
        self._page_path, self._is_first_rank, self._print = page_path, is_first_rank, print_report
        self._step_hooks = contextlib.ExitStack()
        self._optimizer_patch = contextlib.ExitStack()
        self._call_patch = contextlib.ExitStack()
        self._backward_patch = contextlib.ExitStack()
        self._calls: dict[nn.Module, ModelCall] = {}
        self._loss_terms: list[list[LossTerm]] = []  # for each backward pass
        self._optimizer: Optimizer | None = None  # the one whose steps are counted
        self._step = 0
        self._model = nn.Module()
        self._result = Verification(unjudged=("The report failed before it could be run.",))
        self._monitor: Monitor | None = None
        self._report: JobReport | None = None
        self._error = ""

    def install(self) -> None:
        """Nothing is observed until the script builds an optimizer."""

        def build(original: Any, /, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self._patch_calls()
            self._patch_backward()

        self._optimizer_patch.enter_context(replace_method(Optimizer, "__init__", build))
        self._step_hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._step_hooks.enter_context(register_optimizer_step_post_hook(self._after_step))

    def close(self) -> None:
        """The run has ended: print the report if it is still due, and remove all hooks."""
        self._finish()
        for stack in (self._call_patch, self._backward_patch, self._optimizer_patch):
            stack.close()
        self._step_hooks.close()

    def _patch_calls(self) -> None:
        """Wrap `Module.__call__`. A global hook sees no keywords, and makes `compile` warn."""
        self._call_patch.close()
        self._call_patch.enter_context(replace_method(nn.Module, "__call__", self._on_call))

    def _patch_backward(self) -> None:
        self._backward_patch.close()
        module: Any = torch.autograd
        self._backward_patch.enter_context(replace_method(module, "backward", self._on_backward))

    def _on_call(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not (parameters := _get_parameters(module)):
            return original(module, *args, **kwargs)
        call = ModelCall(module, pack_arguments(args, kwargs))
        is_trained = torch.is_grad_enabled() and any(p.requires_grad for p in parameters)
        if is_trained or (module.training and module not in self._calls):
            self._calls[module] = call
        # Only outermost calls are recorded, and layers fuse only while `__call__` is unpatched.
        self._call_patch.close()
        try:
            output = original(module, *args, **kwargs)
        finally:
            if not self._step:  # The model's own forward may have made the first step.
                self._patch_calls()
        for leaf in flatten(output)[0]:
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None and leaf.numel() == 1:
                leaf.register_hook(functools.partial(setattr, call, "loss_gradient"))
        return output

    def _on_backward(self, original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        is_nested = is_compiling() or is_in_backward() or _is_capturing()
        if isinstance(tensors, Tensor) and not is_nested and len(self._loss_terms) < _MAX_PASSES:
            self._catch_error(lambda: self._loss_terms.append(record_loss_terms(tensors)))
        return original(tensors, *args, **kwargs)

    def _before_step(self, optimizer: Optimizer, *args: object) -> None:
        """Ranks are compared before a step, since a sharded optimizer makes them differ in it."""
        if is_compiling() or self._step >= STEPS[-1] or _is_capturing():
            return
        if self._optimizer is None and self._calls:
            self._optimizer = optimizer
            self._catch_error(self._start)
        if optimizer is self._optimizer:
            self._step += 1
            if self._step in STEPS:
                self._catch_error(self._compare_ranks)
            if self._step == STEPS[-1]:
                self._finish()

    def _after_step(self, optimizer: Optimizer, *args: object) -> None:
        """Lightning calls the model inside the step, so its first call is known only afterwards."""
        if not is_compiling() and self._optimizer is None:
            self._before_step(optimizer)

    def _catch_error[T](self, function: Callable[[], T]) -> T | None:
        """No error of the report reaches the script. The first is stored, to be printed."""
        try:
            return function()
        except Exception as error:
            self._error = self._error or describe_error(error)
            return None

    def _start(self) -> None:
        """Every rank verifies its own batch, so that none waits for another meanwhile."""
        for stack in (self._optimizer_patch, self._call_patch, self._backward_patch):
            stack.close()
        # Unlike `atexit`, this also runs at the end of a rank that multiprocessing has forked.
        multiprocessing.util.Finalize(None, self.close, exitpriority=0)
        calls, self._calls = list(self._calls.values()), {}
        inner = {each for call in calls for each in list(call.model.modules())[1:]}
        calls = [call for call in calls if call.model not in inner]
        # Several models, as in a GAN, are numbered in the order of their first calls.
        models = {f"model{number}": call.model for number, call in enumerate(calls, 1)}
        self._model = calls[0].model if len(calls) == 1 else nn.ModuleDict(models)
        name, call = max(
            zip(models, calls, strict=True), key=lambda x: _count_trainable(x[1].model)
        )
        self._result = result = self._verify(call)
        if len(calls) > 1:
            result.notes.append(f"Of the script's {len(calls)} models, only '{name}' was verified.")
            result.module = None if result.module is None else f"{name}.{result.module}".rstrip(".")
        # The monitor would make a compiled model recompile, to GPU kernels that round differently.
        is_on_cpu = all(parameter.device == CPU for parameter in self._model.parameters())
        may_monitor = is_on_cpu or not any(map(is_compiled, self._model.modules()))
        if may_monitor and find_monitored_layers(self._model):
            self._monitor = monitor(self._model, every=1).start()
        self._patch_backward()

    def _verify(self, call: ModelCall) -> Verification:
        """Split the batch as the job does, given the script's weight for the model's own loss."""
        count = Batch(call.arguments).sample_count
        weight = 0.0 if call.loss_gradient is None else float(call.loss_gradient.detach())
        keys = f"count {count}", f"weight {weight:.3g}", f"ratio {weight / (count or 1):.3g}"
        size, store = _get_world_size(), _get_store("first batch")
        if store is not None:
            _arrive(store, size, lambda: [store.add(key, 1) for key in keys])
        has_equal_counts, has_equal_weights, is_weighted_by_count = (
            store is None or store.add(key, 0) == size for key in keys
        )
        try:
            # Weights in proportion to the samples make any split equivalent to an even one.
            result = verify_call(call, is_uneven=has_equal_weights and not has_equal_counts)
        except InconclusiveError as error:
            return Verification(unjudged=(str(error),))
        except Exception as error:
            return Verification(unjudged=(f"`verify` raised {describe_error(error)}",))
        is_reproduced = has_equal_weights or is_weighted_by_count
        if not is_reproduced and "gradient of the loss" in result.problem:
            return Verification(unjudged=("The script gives each rank's loss another weight.",))
        return dataclasses.replace(result, comparisons=[])

    def _compare_ranks(self) -> None:
        size, rank, verification = _get_world_size(), get_world_rank(), vars(self._result)
        # If this rank's part fails, the others still get an answer and need not wait for one.
        state = self._catch_error(lambda: self._get_state(size))
        if state is None or self._error:
            state = RankState(None, verification, [], None, self._error)
        states = {rank: state}
        if (store := _get_store(str(self._step))) is not None:
            self._catch_error(lambda: states.update(_gather_states(store, state, size)))
        if self._is_first_rank():
            self._report = JobReport(self._model, self._monitor, states, size, self._step)

    def _get_state(self, size: int) -> RankState:
        readings = self._monitor.layers() if self._monitor else []
        waits = [layer.waited for layer in readings if layer.waited is not None]
        terms = [[(x[0], *map(float, x[1:])) for x in each] for each in self._loss_terms]
        description = describe_rank(self._model, size, has_trained=True)
        return RankState(description, vars(self._result), terms, sum(waits) if waits else None, "")

    def _finish(self) -> None:
        if self._optimizer is None:
            return
        self._catch_error(self._publish)
        if self._error:
            message = "syncnorm report: a part of it failed, which does not affect training: "
            print(message + self._error, file=sys.stderr, flush=True)
        if self._monitor is not None:
            self._monitor.stop()
        self._backward_patch.close()
        self._step, self._loss_terms = STEPS[-1], []
        self._optimizer, self._model, self._monitor, self._report = None, nn.Module(), None, None

    def _publish(self) -> None:
        if self._report is None:
            self._print("syncnorm report: NOT JUDGED, since the report itself failed.")
            return
        self._report.step_count = self._step
        self._print(f"\n{self._report}\n")
        if self._page_path:
            Path(self._page_path).write_text(self._report.render_page(), encoding="utf-8")


def _get_world_size() -> int:
    transport = get_transport(None, CPU)
    return transport.size if transport else 1


def _get_store(topic: str) -> Any:
    """The part of the job's store for one exchange of the report; None without other ranks."""
    if _get_world_size() == 1 or not dist.is_initialized():
        return None
    prefix = f"syncnorm/report/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{topic}"
    return dist.PrefixStore(prefix, dist.group.WORLD.get_group_store())  # type: ignore[union-attr]


def _arrive(store: Any, size: int, write: Callable[[], object]) -> None:
    """Write this rank's part, and wait until all ranks have or the timeout expires."""
    write()
    store.add("arrived", 1)
    timeout = min(REPORT_TIMEOUT_SECONDS, get_timeout_seconds(4 * REPORT_TIMEOUT_SECONDS) / 4)
    deadline = time.monotonic() + timeout
    while store.add("arrived", 0) < size and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)


def _gather_states(store: Any, state: RankState, size: int) -> dict[int, RankState]:
    """Rank 0 gets the states that arrive in time. All ranks wait, so that none seems slow."""
    _arrive(store, size, lambda: store.set(str(get_world_rank()), json.dumps(state)))
    ranks = [rank for rank in range(size) if get_world_rank() == 0 and store.check([str(rank)])]
    return {rank: RankState(*json.loads(store.get(str(rank)))) for rank in ranks}


def _is_capturing() -> bool:
    """Reading a tensor would break the capture of a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _get_parameters(module: nn.Module) -> list[nn.Parameter]:
    try:
        return list(nn.Module.parameters(module))
    except TypeError:  # PyTorch cannot list a module that has no hash, such as a dataclass.
        return []


def _count_trainable(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
