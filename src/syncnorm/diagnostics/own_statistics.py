"""Detect from a module's source code whether it computes batch statistics by itself."""

import ast
import contextlib
import dis
import functools
import inspect
import re
import textwrap
import types
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from syncnorm import functional
from syncnorm.conversion.convertible import find_reachable_functions
from syncnorm.conversion.listed import WholeBatchModule
from syncnorm.diagnostics.findings import Finding
from syncnorm.nn.context import get_module_context
from syncnorm.torch_internals.modules import BatchNormBase

_REDUCTIONS = {"mean", "var", "std", "var_mean", "std_mean"}
_SPLITS = {"chunk", "split", "tensor_split"}
_MEAN_NAME = re.compile(r"mean|(^|_)mu($|_)")
_VARIANCE_NAME = re.compile(r"(^|_)(var|variance|std|sigma)($|_)")
_RENORM_NAME = re.compile(r"Re[Nn]orm|(^|_|[Bb]atch)renorm")  # not FeatureNorm or PreNorm
_TRAINING_INDEX = 5  # in both `F.batch_norm` and `torch.batch_norm`


class _FunctionTraits(NamedTuple):
    """What one function appears to do."""

    calls_batch_norm: bool
    reduces_batch: bool
    reads_mode: bool
    called_on_chunks: tuple[str, ...] = ()  # the source of each callee, such as "self.bn"


def detect_own_statistics(module: nn.Module) -> Finding | None:
    """A finding if `module` seems to compute batch statistics that `convert` leaves local."""
    is_converted = get_module_context(module) is not None
    is_plain_layer = isinstance(module, BatchNormBase) and not is_converted
    if is_plain_layer or isinstance(module, torch.jit.ScriptModule | WholeBatchModule):
        return None
    traits = [_analyze_function(function) for function in find_reachable_functions(type(module))]
    name = type(module).__name__
    cure = (
        f"Call `syncnorm.convert(model, whole_batch=[{name}])`, or compute the statistics with "
        "`syncnorm.functional`, as in `syncnorm.functional.var_mean`."
    )
    if _RENORM_NAME.search(name):
        cure = "Replace it with `syncnorm.SyncBatchRenorm`."
    buffers = [name.lower() for name, _ in module.named_buffers(recurse=False)]
    has_statistics = all(any(map(each.search, buffers)) for each in (_MEAN_NAME, _VARIANCE_NAME))

    if getattr(module, "allow_single_element", False) is True:  # PyTorch Geometric's BatchNorm
        evidence = "skips its batch norm layer on a rank that has one row"
        cure = "Pass `allow_single_element=False`: a synchronized layer accepts a single row."
    elif uses_functional(module):
        return None
    elif any(each.calls_batch_norm for each in traits) and not is_converted:
        evidence = "calls `F.batch_norm` itself"
        cure = (
            f"Call `syncnorm.convert(model, also=[{name}])`, "
            "or replace that call with `syncnorm.functional.batch_norm`."
        )
    elif any(each.reduces_batch for each in traits):
        evidence = "takes a mean or a variance over the batch dimension"
    # Frozen norms and fixed input scaling have such buffers too, but ignore the training mode.
    elif has_statistics and not is_converted and any(each.reads_mode for each in traits):
        evidence = "keeps a running mean and variance of its own"
    else:
        return None
    problem = f"It {evidence}, so its result probably depends on how the batch is split."
    return Finding("own-statistics", "", problem, cure)


def uses_functional(module: nn.Module) -> bool:
    """Whether the module's own code calls `syncnorm.functional` or `syncnorm.whole_batch`."""
    return any(map(_calls_functional, find_reachable_functions(type(module))))


def find_layers_called_on_chunks(module: nn.Module) -> list[nn.Module]:
    """The batch norms that `module` calls in a loop over chunks of its batch, as TabNet does."""
    layers = {name: c for name, c in module.named_children() if isinstance(c, BatchNormBase)}
    if not layers or isinstance(module, WholeBatchModule):
        return []
    traits = map(_analyze_function, find_reachable_functions(type(module)))
    names = {name for each in traits for name in each.called_on_chunks}
    return [layer for name, layer in layers.items() if f"self.{name}" in names]


def get_global_variable(function: FunctionType, name: str) -> Any:
    """The value of `name` in the module of `function`; None if it has none."""
    value: Any = function.__globals__.get(name)
    if isinstance(value, getattr(types, "LazyImportType", ())):  # `lazy import`, since Python 3.15
        with contextlib.suppress(ImportError):
            return value.resolve()  # type: ignore[union-attr]
    return value


def _calls_functional(function: FunctionType) -> bool:
    names = function.__code__.co_names
    for value in (get_global_variable(function, name) for name in names):
        if inspect.isfunction(value) and value.__module__ == functional.__name__:
            return True
        is_package = inspect.ismodule(value) and value.__name__ == "syncnorm"
        if value is functional or (is_package and {"functional", "whole_batch"} & set(names)):
            return True
    return False


@functools.lru_cache(1024)
def _analyze_function(function: FunctionType) -> _FunctionTraits:
    names = set(function.__code__.co_names)
    reads_mode = "training" in names
    if not names & {"batch_norm", *_REDUCTIONS, *_SPLITS}:
        return _FunctionTraits(False, False, reads_mode)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # Without source, as in a REPL, only the bytecode is left.
        loads = ("LOAD_CONST", "LOAD_SMALL_INT")
        constants = [each.argval for each in dis.get_instructions(function) if each.opname in loads]
        dims = [each if isinstance(each, tuple) else (each,) for each in constants]
        has_zero = any(type(dim) is int and dim == 0 for each in dims for dim in each)
        return _FunctionTraits("batch_norm" in names, "mean" in names and has_zero, reads_mode)
    calls = _find_calls(tree)
    return _FunctionTraits(
        calls_batch_norm=any(map(_is_batch_norm, calls)),
        reduces_batch=any(map(_reduces_batch, calls)),
        reads_mode=reads_mode,
        called_on_chunks=tuple(_find_callees_on_chunks(tree)),
    )


def _find_calls(tree: ast.AST) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def _find_callees_on_chunks(tree: ast.AST) -> Iterator[str]:
    """What is called in a loop over chunks of dimension 0, which a variable may hold."""
    names = {
        ast.unparse(node.targets[0])
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and _splits_batch(node.value)
    }
    for node in ast.walk(tree):
        loops = [node] if isinstance(node, ast.For) else getattr(node, "generators", [])
        if any(_splits_batch(loop.iter) or ast.unparse(loop.iter) in names for loop in loops):
            yield from (ast.unparse(call.func) for call in _find_calls(node))


def _splits_batch(node: ast.expr) -> bool:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return False
    dim = _get_argument(node, 2 if ast.unparse(node.func.value) == "torch" else 1, "dim")
    return node.func.attr in _SPLITS and (dim is None or ast.unparse(dim) == "0")


def _is_batch_norm(call: ast.Call) -> bool:
    callee = ast.unparse(call.func)
    if callee.rpartition(".")[2] != "batch_norm" or len(call.args) + len(call.keywords) < 3:
        return False  # with fewer arguments it is a child module of that name
    if call.args and "weight" in ast.unparse(call.args[0]):
        return False  # weight standardization
    training = _get_argument(call, _TRAINING_INDEX, "training")
    return training is not None and ast.unparse(training) != "False"


def _reduces_batch(call: ast.Call) -> bool:
    if not isinstance(call.func, ast.Attribute) or call.func.attr not in _REDUCTIONS:
        return False
    index = 1 if ast.unparse(call.func.value) == "torch" else 0
    reduced = call.args[0] if index and call.args else call.func.value
    if re.search("weight|stack", ast.unparse(reduced)):
        return False  # the first dimension of these is not the batch
    dim = _get_argument(call, index, "dim", "axis")
    dims = dim.elts if isinstance(dim, ast.Tuple | ast.List) else [dim]
    return any(each is not None and ast.unparse(each) == "0" for each in dims)


def _get_argument(call: ast.Call, index: int, *names: str) -> ast.expr | None:
    if index < len(call.args):
        return call.args[index]
    return next((keyword.value for keyword in call.keywords if keyword.arg in names), None)
