"""Record what the modules of one simulated rank take, compute and return."""

import functools
import inspect
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from syncnorm.diagnostics.verify.values import extract_tensors
from syncnorm.torch_internals.autograd import is_func_transform_active

# The functions of `syncnorm.functional`, each with the operations that it can replace.
_REPLACED_OPERATIONS = {
    "sum": "sum nansum bincount histc index_add scatter_add count_nonzero matmul mm einsum",
    "mean": "mean nanmean",
    "var_mean": "var std var_mean std_mean",
    "amax": "amax max aminmax",
    "amin": "amin min aminmax",
    "gather": "median quantile kthvalue topk logsumexp cov corrcoef",
}
_REDUCTIONS = frozenset(" ".join(_REPLACED_OPERATIONS.values()).split())
_DIVISIONS = ("div", "truediv", "itruediv", "true_divide", "divide")


class Boundary(NamedTuple):
    """The start or the end of one call of a module, or a random draw in it."""

    path: str
    side: str  # "input", "output" or "draw"
    index_of_call: int


class BoundaryRecord(NamedTuple):
    source: str  # the module that computed the tensors, which for an input is the caller
    tensors: dict[str, Tensor]  # only floating ones, since indices differ between ranks
    random_state: int  # a hash of the generators outside PyTorch


class CallSite(NamedTuple):
    filename: str
    line_number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.line_number}"


@dataclass
class Term:
    """The calls on one line that reduce a differentiable tensor, or divide a scalar.

    Attributes:
        contribution: The sum of result times gradient. Its sum over the ranks equals that of the
            whole batch if the term has the right weight in the loss. None outside the backward.
        output_size: The number of results; 0 for scalars. Others count by their 1-norms.
        divisors: For a division, each divisor, with the local variables that have its value.
    """

    name: str
    site: CallSite
    module: str
    input_size: int = 0
    output_size: int = 0
    value: float = 0.0
    contribution: float | None = None
    divisors: dict[float, set[str]] = field(default_factory=dict)


class Trace:
    """The calls on one rank. Only `terms` are recorded without `start`."""

    def __init__(self) -> None:
        self.is_recording = False
        self.boundaries: dict[Boundary, BoundaryRecord] = {}
        self.call_counts: Counter[tuple[str, str]] = Counter()  # by path and side
        self.stack = [""]  # the paths of the modules that have started and not returned
        self.terms: dict[tuple[str, CallSite], Term] = {}
        self.communicating_modules: list[str] = []  # whose own code calls `torch.distributed`
        # By path and function name: the shapes of each call's inputs, and that of its output.
        self.shapes: dict[str, dict[str, list[tuple[list[Any], Any]]]] = defaultdict(dict)
        self._latest: Tensor | None = None

    def start(self, modules: dict[str, nn.Module], root: str, hasher: Callable[[], int]) -> None:
        self.is_recording, self.stack, self._hash_random_state = True, [root], hasher
        for path, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                enter = functools.partial(self._enter_module, path)
                module.register_forward_pre_hook(enter, with_kwargs=True)
                module.register_forward_hook(functools.partial(self._leave_module, path))

    def record_operation(self, func: Any, args: Any, inputs: list[Tensor], result: Any) -> None:
        if any(tensor.is_nested for tensor in inputs):
            return
        name, path = get_operation_name(func), self.stack[-1]
        output = result[0] if isinstance(result, tuple) and result else result
        shape = output.shape if isinstance(output, Tensor) and not output.is_nested else None
        is_term = shape == () or (shape is not None and name in _REDUCTIONS)
        if is_term and inputs and output.requires_grad and output.is_floating_point():
            self._record_term(name, args, inputs[0], output)
        if self.is_recording:
            self.shapes[path].setdefault(name, []).append(([x.shape for x in inputs], shape))
            if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
                self.communicating_modules.append(path)

    def record_boundary(self, path: str, side: str, source: str, value: Any) -> None:
        if not self.is_recording:
            return
        tensors = extract_tensors(value, side).items()
        copies = {name: self._copy_to_host(x) for name, x in tensors if x.is_floating_point()}
        boundary = Boundary(path, side, self.call_counts[path, side])
        self.boundaries[boundary] = BoundaryRecord(source, copies, self._hash_random_state())
        self.call_counts[path, side] += 1

    def find_needed_functions(self, path: str, part: "Trace") -> list[str]:
        """Which of `syncnorm.functional` a module needs, given its trace on a `part` of the batch.

        An operation reduces the batch if its input's shape follows the batch size and its output's
        does not. It pairs samples with each other if two dimensions of its output follow that size.
        """
        names = set()
        for name, calls in self.shapes[path].items():
            if len(calls) != len(part.shapes[path].get(name, [])):
                continue  # It is called once for each sample.
            for whole, local in zip(calls, part.shapes[path][name], strict=True):
                if whole[0] == local[0] or whole[1] is None or local[1] is None:
                    continue
                if sum(a != b for a, b in zip(whole[1], local[1], strict=False)) > 1:
                    return ["gather"]
                if "moving_avg_obs" in name:  # an observer that is fused with its quantization
                    names.add("aminmax")
                elif whole[1] == local[1]:
                    names.add(name)
        return [key for key, each in _REPLACED_OPERATIONS.items() if names & set(each.split())]

    def _record_term(self, name: str, args: Any, input: Tensor, output: Tensor) -> None:
        divisor = args[1] if name == "div" and len(args) == 2 and not input.dim() else None
        if getattr(divisor, "requires_grad", False) or (divisor is None and not input.dim()):
            return
        frame = _get_calling_frame()
        is_own_code = frame.f_globals.get("__name__", "").startswith("syncnorm.")
        if is_own_code or is_func_transform_active():
            return
        site, value = get_call_site(), _reduce_to_float(output)
        name += "(...)" * bool(output.dim())  # One line may hold both, as `x.mean(0).mean()` does.
        term = self.terms.setdefault((name, site), Term(name, site, self.stack[-1]))
        term.input_size += input.numel()
        term.output_size += output.numel() if output.dim() else 0
        term.value += value
        if divisor is not None:
            variables = frame.f_locals.items()
            names = {n for n, x in variables if x is divisor or (type(x) is int and x == divisor)}
            term.divisors[float(divisor)] = names

        def add_contribution(gradient: Tensor | None) -> None:
            if gradient is not None:
                term.contribution = (term.contribution or 0) + value * _reduce_to_float(gradient)

        output.register_hook(add_contribution)

    def _enter_module(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.is_recording:
            self.record_boundary(path, "input", self.stack[-1], (*args, *kwargs.values()))
            self.stack.append(path)

    def _leave_module(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if self.is_recording:
            self.record_boundary(path, "output", path, output)
            self.stack.pop()

    def _copy_to_host(self, tensor: Tensor) -> Tensor:
        """An output that is also the next module's input is stored once."""
        values, latest = tensor.detach().to("cpu", copy=True), self._latest
        if latest is None or latest.dtype != values.dtype or not torch.equal(latest, values):
            self._latest = latest = values
        return latest


def _reduce_to_float(tensor: Tensor) -> float:
    return float(tensor.detach().abs().sum() if tensor.dim() else tensor.detach())


def get_operation_name(func: Any) -> str:
    name = getattr(func, "__name__", "").strip("_")
    return "div" if name in _DIVISIONS else name


def get_call_site() -> CallSite:
    """The line that called the intercepted function of PyTorch."""
    frame = _get_calling_frame()
    return CallSite(frame.f_code.co_filename, frame.f_lineno)


def _get_calling_frame() -> FrameType:
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").startswith(("torch.", "syncnorm.diagnostics.")):
        frame = frame.f_back
    return frame
