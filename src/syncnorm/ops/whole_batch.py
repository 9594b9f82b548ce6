"""Run any function on the joined batch of all ranks, and give each rank its part of the result."""

import contextlib
import dis
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from syncnorm.errors import SyncNormError
from syncnorm.ops import gather
from syncnorm.ops.batches import Key, map_entries, pack_arguments, unpack_arguments
from syncnorm.ops.containers import PLAIN_VALUES, map_leaves
from syncnorm.ops.context import NormContext
from syncnorm.ops.function_context import get_function_context
from syncnorm.ops.joined_arguments import JoinedArguments, join_arguments
from syncnorm.ops.sample_lists import History, describe_batch, find_sample_lists, get_length
from syncnorm.sync.generators import share_first_rank_generators
from syncnorm.sync.modes import enter_joined_batch
from syncnorm.torch_internals.runtime import count_collectives
from syncnorm.transports.base import Transport
from syncnorm.transports.lookup import check_group

_TOOL = "whole_batch"

# For each call site and function: how its arguments and its results were interpreted so far.
_histories: weakref.WeakKeyDictionary[NormContext, dict[Any, tuple[History, History]]]
_histories = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Options:
    """The arguments of `whole_batch` that select what is joined and sliced. None infers it."""

    dim: int = 0
    keep: bool | Sequence[Key] | None = None
    shared: Sequence[Key] | None = None
    sample_lists: Sequence[Key] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.dim, int) or isinstance(self.dim, bool):
            raise TypeError(f"`dim` must be an int, not {self.dim!r}.")
        for option in ("keep", "shared", "sample_lists"):
            keys = getattr(self, option)
            if keys is None or (option == "keep" and isinstance(keys, bool)):
                continue
            if not (isinstance(keys, list | tuple) and all(type(k) in (int, str) for k in keys)):
                expected = "True or a list" if option == "keep" else "a list"
                raise TypeError(f"`{option}` must be {expected} such as [1, 'z'], not {keys!r}.")
            if any(isinstance(key, int) and key < 0 for key in keys):
                raise ValueError(f"Positions in `{option}` cannot be negative. Count from 0.")


def whole_batch(
    function: Callable[..., Any],
    *,
    dim: int = 0,
    keep: bool | Sequence[Key] = (),
    shared: Sequence[Key] = (),
    sample_lists: Sequence[Key] = (),
    process_group: Any = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """A callable that runs `function` on the joined batch of all ranks, on every rank.

    Tensors and lists with one item for each sample are joined in rank order, also inside tuples,
    lists, mappings and dataclasses. Scalars, parameters and other arguments are passed as they are,
    and raise an error if they differ between ranks. Scalar results are returned whole. Other
    results are sliced to this rank's samples, which are those of the first joined argument.

        criterion = syncnorm.whole_batch(NTXentLoss())
        criterion(view_a, view_b).backward()  # under DDP, the gradient of one process

    If the sizes of the first call fit two interpretations, an error names the option that decides:
    `keep`, `shared` or `sample_lists`. Their default, `()`, infers; a list, even `[]`, is complete.

    Inside, all ranks draw the random numbers of the first rank from the global generators, and
    syncnorm's layers and functions do not pool again. A function that runs a collective of its own
    raises an error. The function gets copies, so an in-place change of an argument does not reach
    the caller. Under `torch.compile` it runs outside the graph.

    Args:
        function: Any callable. For a module the result is a module, which holds it as `module` and
            joins the batch in eval mode too. `convert(whole_batch=)` changes a module in place.
        dim: The dimension of the samples, in the arguments and in the results.
        keep: The results to return whole, by position, key or field name; True for all.
        shared: The arguments not to join, by position or name, such as the weights of the classes.
        sample_lists: The arguments, by position or name, whose lists have one item for each sample.
        process_group: The ranks to join. None is the default group.
        name: Names the call in errors. Ranks that meet with different names get an error. The
            default is the name of the function or class.
    """
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"`whole_batch` needs a function or a module, not {function!r}. For every instance of "
            "a class in a model, use `syncnorm.convert(model, whole_batch=[Class])`."
        )
    if name is not None and not isinstance(name, str):
        raise TypeError(f"`name` must be a string or None, not {name!r}.")
    check_group(process_group)
    selections: list[Any] = [None if keys == () else keys for keys in (keep, shared, sample_lists)]
    options = Options(dim, *selections)
    name = name or getattr(function, "__name__", type(function).__name__)
    if isinstance(function, nn.Module):
        return WholeBatch(function, options, process_group, name)
    wrapper = functools.partial(_call_function, function, options, process_group, name)
    return functools.update_wrapper(wrapper, function, updated=())


class WholeBatch(nn.Module):
    """What `whole_batch` returns for a module."""

    def __init__(self, module: nn.Module, options: Options, process_group: Any, name: str) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self._settings = options, process_group, name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _call_function(self.module, *self._settings, *args, **kwargs)


def run_on_whole_batch(
    context: NormContext,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
) -> Any:
    """`function(*args, **kwargs)` on the batch of all the ranks that `context` exchanges with."""
    return gather.run_outside_graph(_run_eagerly, context, function, args, kwargs, options)


def _call_function(
    function: Callable[..., Any],
    options: Options,
    group: Any,
    name: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    context = get_function_context(_TOOL, name, group)
    return run_on_whole_batch(context, function, args, kwargs, options)


def _run_eagerly(
    context: NormContext,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
) -> Any:
    if (peers := gather.find_peers(context)) is None:
        return function(*args, **kwargs)
    # All lambdas have one name, and so one context.
    argument_history, result_history = _histories.setdefault(context, {}).setdefault(
        getattr(function, "__code__", None), ({}, {})
    )
    joined = join_arguments(
        context,
        peers,
        pack_arguments(args, dict(sorted(kwargs.items()))),
        options.dim,
        _resolve_keys(context, function, "shared", options.shared),
        _resolve_keys(context, function, "sample_lists", options.sample_lists),
        argument_history,
    )
    with (
        share_first_rank_generators(peers.hosts, _TOOL, joined.devices),
        enter_joined_batch(peers.hosts.ranks),
        _forbid_collectives(context, peers.hosts, function),
    ):
        joined_args, joined_kwargs = unpack_arguments(joined.arguments)
        result = function(*joined_args, **{key: joined_kwargs[key] for key in kwargs})
    if options.keep is True or not joined.fields:
        return result
    slicer = _ResultSlicer(context, options, joined, peers.hosts.rank, function, result_history)
    return slicer.slice_result(result)


@contextlib.contextmanager
def _forbid_collectives(
    context: NormContext, hosts: Transport, function: Callable[..., Any]
) -> Iterator[None]:
    """Some modules enable their own all-reduce as soon as they find a process group."""
    group = getattr(hosts, "group", None)
    initial_count = count_collectives(group)
    yield
    if count_collectives(group) == initial_count:
        return
    if any(hasattr(each, "_is_fsdp_managed_module") for each in _get_modules(function)):
        return  # FSDP gathers parameters, not samples
    problem = "the function ran a collective of its own, which counts each sample once per rank"
    advice = (
        "Disable it (`sync_codebook=False`, `gather_distributed=False`). If FSDP gathers "
        "parameters there, pass the module itself to `whole_batch`"
    )
    raise SyncNormError(context.format_error(f"{problem}. {advice}"))


def _get_modules(function: Callable[..., Any]) -> list[nn.Module]:
    """The module that `function` is or is bound to, and its descendants."""
    owner = getattr(function, "__self__", function)
    return list(owner.modules()) if isinstance(owner, nn.Module) else []


def _find_function_sizes(function: Callable[..., Any]) -> set[int]:
    """The integers and tensor sizes in the attributes, variables and literals of `function`."""
    values: list[Any] = []
    if isinstance(function, functools.partial):
        values, function = [*function.args, *function.keywords.values()], function.func
    bound_object: Any = getattr(function, "__self__", function)
    for owner in _get_modules(function) or [bound_object]:
        values += getattr(owner, "__dict__", {}).values()
    for module in _get_modules(function):
        values += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # a variable of the closure is not assigned yet
            variables = inspect.getclosurevars(function)
            values += [*variables.nonlocals.values(), *variables.globals.values()]
        values += [*function.__code__.co_consts, *(function.__defaults__ or ())]
        values += (function.__kwdefaults__ or {}).values()
        # Since Python 3.14, an integer below 256 is an instruction's operand, and not a constant.
        values += [
            each.argval
            for each in dis.get_instructions(function)
            if each.opname == "LOAD_SMALL_INT"
        ]
    return _collect_sizes(values)


def _collect_sizes(values: Sequence[Any]) -> set[int]:
    tensors = [x for x in values if isinstance(x, Tensor) and not (is_lazy(x) or x.is_nested)]
    return {x for x in values if type(x) is int} | {size for x in tensors for size in x.shape}


def _resolve_keys(
    context: NormContext, function: Callable[..., Any], option: str, keys: Sequence[Key] | None
) -> set[Key] | None:
    """`keys` with both the position and the name of each argument, as a call may use either."""
    if not keys:
        return None if keys is None else set()
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:  # PyTorch's built-in functions have none
        return set(keys)
    parameters = signature.parameters.values()
    takes_any_name = any(each.kind is each.VAR_KEYWORD for each in parameters)
    for key in keys:
        if isinstance(key, str) and key not in signature.parameters and not takes_any_name:
            problem = f"`{option}` names {key!r}, but the arguments are {[*signature.parameters]}"
            raise ValueError(context.format_error(problem))
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    pairs = [(i, p.name) for i, p in enumerate(parameters) if p.kind in positional]
    return {*keys, *(key for pair in pairs if set(pair) & set(keys) for key in pair)}


class _ResultSlicer:
    """Selects this rank's samples from a result that was computed on the joined batch."""

    def __init__(
        self,
        context: NormContext,
        options: Options,
        joined: JoinedArguments,
        rank: int,
        function: Callable[..., Any],
        history: History,
    ) -> None:
        self.context, self.options, self.joined = context, options, joined
        self.rank, self.function, self.history = rank, function, history
        self.first_name, self.sizes = next(iter(joined.sizes.items()))
        self.total = sum(self.sizes)
        conflicts = (n for n, x in joined.sizes.items() if sum(x) == self.total and x != self.sizes)
        self.conflicting_name = next(conflicts, None)
        self.tensors = [x for x in joined.fields.values() if isinstance(x, Tensor)]
        self.has_lists = len(self.tensors) < len(joined.fields)

    def slice_result(self, result: Any) -> Any:
        keys = self.options.keep
        keep = _resolve_field_names(result, keys if isinstance(keys, Sequence) else ())
        history = dict(self.history)
        lists = find_sample_lists(
            [describe_batch(result, self.options.dim)], history, (self.total,)
        )
        # Without lists among the arguments, a list as long as the batch may be so by coincidence.
        uncertain = {*lists.ambiguous_paths, *(() if self.has_lists else lists.paths)}
        list_paths = {*lists.paths, *lists.ambiguous_paths}
        if self.options.keep is not None and not self.has_lists:
            list_paths = set(lists.paths)
        if any(isinstance(key, int) for key in keep):  # the items of such a result are fields
            list_paths.discard("")

        def slice_entry(path: str, entry: Any) -> Any:
            if _is_kept(path, keep):
                return entry
            if isinstance(entry, PLAIN_VALUES) or (isinstance(entry, Tensor) and not entry.dim()):
                return entry
            if path in list_paths and len(entry) != self.total:  # it was only ambiguous
                return map_entries(slice_entry, entry, list_paths - {path}, path)
            self._check_entry(path, entry, path in list_paths, path in uncertain)
            return self._slice_field(entry)

        sliced = map_entries(slice_entry, result, list_paths)
        self.history.update(history)
        return sliced

    def _slice_field(self, field: Any) -> Any:
        dim, count = self.options.dim, self.joined.local_sample_count
        if count == self.sizes[self.rank]:
            start = sum(self.sizes[: self.rank])
            if not isinstance(field, Tensor):
                return field[start : start + count]
            part = field.narrow(dim, start, count)
            return part.contiguous() if field.is_contiguous() else part
        # This rank repeats a batch, which was excluded. Its model must still continue with valid
        # values, and its backward must still reach the other ranks, but with zeros.
        if not isinstance(field, Tensor):
            return map_leaves(_zero_gradient, (field * count)[:count])
        if not self.total:  # the sum of no samples is a sample of zeros that has their graph
            field = field.sum(dim, keepdim=True).to(field.dtype)
        indices = torch.arange(count, device=field.device) % field.shape[dim]
        return _zero_gradient(field.index_select(dim, indices))

    def _check_entry(self, path: str, entry: Any, is_list: bool, is_uncertain: bool) -> None:
        dim, alternative = self.options.dim, ""
        is_first_use = self.options.keep is None and path not in self.history
        if not (is_list or isinstance(entry, Tensor)):
            problem = f"it is a {type(entry).__name__}"
        elif not is_list and get_length(entry, dim) != self.total:
            problem = (
                f"it has shape {tuple(entry.shape)}, and the joined {self.first_name} has "
                f"{self.total} samples in dimension {dim}"
            )
        elif self.conflicting_name:
            problem = (
                f"it fits both {self.first_name} and {self.conflicting_name}, which the ranks "
                "split differently"
            )
        elif is_first_use and (is_uncertain if is_list else self._may_match_other_size(entry)):
            problem = f"its length {self.total} may equal the number of samples by coincidence"
            alternative = ". If it has one entry for each sample, pass `keep=[]`"
        else:
            self.history[path] = True
            return
        keep = f"[{_format_key(path)}]" if path else "True"
        raise ValueError(
            self.context.format_error(
                f"result{path} cannot be sliced to this rank's samples: {problem}. To return it "
                f"whole, pass `keep={keep}` to `whole_batch`, or "
                f"`whole_batch={{Class: {{'keep': {keep}}}}}` to `convert`{alternative}"
            )
        )

    def _may_match_other_size(self, tensor: Tensor) -> bool:
        """Whether its length may come from a dimension without samples, such as the classes."""
        total, tensors = self.total, self.tensors
        sizes = {size for x in tensors for size in x.movedim(self.options.dim, 0).shape[1:]}
        sizes |= _collect_sizes(self.joined.constants)
        resembles_argument = tensor.dim() > 1 and any(x.shape == tensor.shape for x in tensors)
        if total in sizes and (not resembles_argument or tensor.shape == (total, total)):
            return True
        # A class count may appear in no argument: counts are vectors, and prototypes are matrices.
        labels = [x for x in tensors if x.dtype == torch.int64 and x.numel()]
        if total < 2 or tensor.dim() > (2 if labels else 1):
            return False
        label_counts = {int(x.max()) + 1 for x in labels}
        return total in label_counts | _find_function_sizes(self.function)


def _zero_gradient(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return torch.where(leaf.new_zeros((), dtype=torch.bool), leaf, leaf.detach())


def _resolve_field_names(result: object, keep: Sequence[Key]) -> list[Key]:
    """`keep` with positions in place of a named tuple's fields, since paths use positions."""
    fields = getattr(result, "__match_args__", ()) if isinstance(result, tuple) else ()
    return [fields.index(key) if key in fields else key for key in keep]


def _is_kept(path: str, keep: Sequence[Key]) -> bool:
    """A key selects an item of the result, or is the path of a deeper one, such as "[1].logits"."""
    prefixes = [prefix for key in keep for prefix in (f"[{key!r}]", f".{key}", str(key))]
    return any(f"{path}.".startswith((f"{prefix}.", f"{prefix}[")) for prefix in prefixes)


def _format_key(path: str) -> str:
    """The source code of an entry of `keep` that selects `path`."""
    if path.count("[") + path.count(".") > 1:
        return repr(path)
    return path[1:-1] if path.startswith("[") else repr(path[1:])
