"""Copy a model and its loss, so that the copies share no state with the user's objects."""

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from syncnorm.conversion.convertible import find_reachable_functions, get_referenced_names
from syncnorm.diagnostics.own_statistics import get_global_variable
from syncnorm.diagnostics.verify.simulation import InconclusiveError
from syncnorm.errors import SyncNormError
from syncnorm.nn.context import get_module_context
from syncnorm.ops.containers import deep_copy
from syncnorm.ops.whole_batch import whole_batch
from syncnorm.running.moments import RunningMoments
from syncnorm.sync.paths import named_modules
from syncnorm.torch_internals.modules import BatchNormBase, get_child_table
from syncnorm.torch_internals.runtime import get_live_groups

type StepFunction = Callable[[nn.Module, Any], Any]

LOSS = "<loss>"  # the path of the `loss=` function
NOT_COPIED = (
    "verify could not copy that for each rank. Make it a part of the model, or let the function "
    "that you pass refer to it directly, by a plain variable."
)
_PERTURBATION = 0.05  # relative to each parameter's value; absolute for a zero
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@dataclass(frozen=True)
class Program:
    """A model, and the function that runs it on a batch.

    Attributes:
        is_loss: Whether `function` was passed as `loss=`.
        captured: The modules and parameters that `function` refers to by name, such as a criterion.
            They are copied with the model, and `function` is then made to use the copies.
        wrapped_names: For a fix that is being tried, the variables to wrap in `whole_batch`.
        replacements: For such a fix, what runs instead of an operation, by its name and call site.
        is_script: Whether fixes are limited to the options of `syncnorm run`.
        own_ids: The ids of all objects that were made for this copy.
    """

    model: nn.Module
    function: StepFunction
    is_loss: bool
    captured: dict[str, nn.Module | nn.Parameter]
    wrapped_names: frozenset[str] = frozenset()
    replacements: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    own_ids: frozenset[int] = frozenset()
    is_script: bool = False

    @staticmethod
    def create(model: nn.Module, function: StepFunction, is_loss: bool) -> "Program":
        values = get_referenced_variables(function).items()
        captured = {name: v for name, v in values if isinstance(v, nn.Module | nn.Parameter)}
        return Program(model, function, is_loss, captured)

    def get_modules(self) -> dict[str, nn.Module]:
        """Each module by its path. The path of a captured one starts like `<criterion>`."""
        paths = {module: path for path, module in named_modules(self.model)}
        for name, value in self.captured.items():
            for path, module in named_modules(value) if isinstance(value, nn.Module) else ():
                paths.setdefault(module, f"<{name}>.{path}".rstrip("."))
        return {path: module for module, path in paths.items()}

    def get_parameters(self) -> dict[tuple[str, str], nn.Parameter]:
        """Each parameter that has values, by its module's path and its own name."""
        parameters = {
            (path, name): parameter
            for path, module in self.get_modules().items()
            for name, parameter in module.named_parameters(recurse=False)
        }
        for name, value in self.captured.items():
            if isinstance(value, nn.Parameter):
                parameters["", f"<{name}>"] = value
        return {key: parameter for key, parameter in parameters.items() if not is_lazy(parameter)}

    def get_tensors(self) -> list[Tensor]:
        """Every parameter and buffer once, even if both the model and `function` refer to it."""
        parameters = nn.ParameterList(v for v in self.captured.values() if isinstance(v, Tensor))
        container = nn.ModuleList([self.model, *self.get_modules().values(), parameters])
        return [*container.parameters(), *container.buffers()]

    def find_stored_world_sizes(self) -> list[str]:
        """The names of the step's variables and attributes that hold a world size."""
        variables = self._get_reachable_variables().items()
        return sorted(name for name, x in variables if _is_world_size(name) and type(x) is int)

    def _get_reachable_variables(self) -> dict[str, Any]:
        """What the code of the step and of its modules refers to, and their attributes."""
        step: Any = getattr(self.function, "func", self.function)  # It may be a partial.
        owner = getattr(step, "__self__", step)
        start = getattr(step, "__func__", step if inspect.isfunction(step) else type(step).__call__)
        functions = set(find_reachable_functions(type(owner), start))
        for module_type in set(map(type, self.get_modules().values())):
            functions.update(find_reachable_functions(module_type))

        values = dict(getattr(self.function, "keywords", {}))
        for function in functions:
            values |= get_referenced_variables(function)
        for path, container in {"self": owner, **self.get_modules()}.items():
            attributes = getattr(container, "__dict__", {}).items()
            values |= {f"{path}.{name}".lstrip("."): value for name, value in attributes}
        named = {name for function in functions for name in get_referenced_names(function.__code__)}
        for attribute in filter(_is_world_size, named):
            # This finds `args.world_size`. A property is not run, since it may ask for the group.
            for name, value in list(values.items()):
                values[f"{name}.{attribute}"] = inspect.getattr_static(value, attribute, None)
        return values

    def run(self, batch: Any) -> Any:
        values: dict[str, Any] = {**get_referenced_variables(self.function), **self.captured}
        wrapped = {n: whole_batch(v) for n, v in values.items() if n in self.wrapped_names}
        return _rebind_variables(self.function, self.captured | wrapped)(self.model, batch)

    def copy_unwrapped(self, upcast: bool) -> "Program":
        """A copy without DDP, DataParallel and `torch.compile`. `upcast` makes it float64."""
        _raise_if_unusable(self)
        memo = self._create_memo()
        roots = [self.model, *(v for v in self.captured.values() if isinstance(v, nn.Module))]
        try:
            for module in reversed(list(nn.ModuleList(roots).modules())):
                if (inner := _get_wrapped_module(module)) is not None:
                    memo[id(module)] = deep_copy(inner, memo)
            copied = self.copy(memo)
        except Exception as error:
            raise SyncNormError(
                f"verify runs copies of the model, but `copy.deepcopy` raised {error!r}. "
                "Pass a model that can be copied, or the part of it that holds the norms."
            ) from error
        for module in copied.get_modules().values():
            _rebind_forward(module, memo)
        if upcast:
            copied._make_float64()
        return copied

    def copy(self, memo: dict[int, Any] | None = None) -> "Program":
        memo = self._create_memo() if memo is None else memo
        model, captured = deep_copy((self.model, self.captured), memo)
        own_ids = frozenset(map(id, memo.values()))
        copied = dataclasses.replace(self, model=model, captured=captured, own_ids=own_ids)
        for tensor in copied.get_tensors():
            # TorchScript copies a parameter by cloning it, so gradients would reach the original.
            if not tensor.is_leaf:
                tensor.detach_().requires_grad_()
        return copied

    def copy_with_perturbed_parameters(self) -> "Program":
        """A copy whose trainable parameters have moved as after some steps. None changes sign."""
        copied, generator = self.copy(), torch.Generator().manual_seed(0)
        for parameter in copied.get_parameters().values():
            if parameter.requires_grad:
                noise = torch.rand(parameter.shape, generator=generator, device="cpu")
                scale = torch.where(parameter == 0, 1, parameter).detach()
                parameter.data.add_(_PERTURBATION * noise.to(parameter) * scale)
        return copied

    def copy_for_rank(self, splits_samples: bool) -> "Program":
        copied = self.copy()
        for module in copied.get_modules().values():
            context = get_module_context(module)
            if context is not None and context.norm.splits_samples and not splits_samples:
                context.modes.alone = True  # Every rank holds whole samples.
            if isinstance(module, torch.jit.ScriptModule) and "Dropout" in module.original_name:
                module.eval()  # Calls inside TorchScript cannot be intercepted.
            if isinstance(module, nn.SyncBatchNorm) and context is None:
                module.forward = MethodType(_run_torch_sync_batch_norm, module)  # type: ignore[method-assign]
        return copied

    def merge_unsent_samples(self) -> None:
        for module in self.get_modules().values():
            if isinstance(module, RunningMoments):
                module.sync()

    def _create_memo(self) -> dict[int, Any]:
        """What `deepcopy` is to use for objects that it cannot copy: groups and lazy tensors."""
        memo: dict[int, Any] = {id(group): group for group in get_live_groups()}
        for module in nn.ModuleList([self.model, *self.get_modules().values()]).modules():
            for value in (*vars(module).values(), *module.buffers(recurse=False)):
                if is_lazy(value):
                    lazy_class: Any = type(value)
                    memo[id(value)] = lazy_class(device=value.device, dtype=value.dtype)
        return memo

    def _make_float64(self) -> None:
        for value in (self.model, *self.captured.values()):
            (value if isinstance(value, nn.Module) else nn.ParameterList([value])).double()
        for module in self.get_modules().values():
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and value.is_floating_point():
                    vars(module)[name] = value.double()


def call_model(model: nn.Module, batch: Any) -> Any:
    """What `verify` does when it is given neither `forward` nor `loss`."""
    if isinstance(batch, dict):
        return model(**batch)
    if not isinstance(batch, tuple | list):
        return model(batch)
    try:
        return model(*batch)
    except TypeError as error:
        if "positional argument" not in str(error):
            raise
        raise TypeError(
            f"verify called the model with the {len(batch)} entries of the batch: {error}. For "
            "`(inputs, labels)`, pass the inputs alone, or `loss=lambda model, batch: "
            "criterion(model(batch[0]), batch[1])`. For any other call, pass `forward=`."
        ) from error


def get_referenced_variables(function: StepFunction) -> dict[str, Any]:
    """The values of the global and the enclosing variables that a plain function mentions."""
    if not isinstance(function, FunctionType):
        return {}
    code = function.__code__
    names = function.__globals__.keys() & get_referenced_names(code)
    values = {name: get_global_variable(function, name) for name in sorted(names)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            values[name] = cell.cell_contents
    return values


def _is_world_size(name: str) -> bool:
    return name.lower().endswith("world_size")


def _rebind_variables(function: StepFunction, values: dict[str, Any]) -> StepFunction:
    """A function with the same code, for which these variables have other values."""
    if not values or not isinstance(function, FunctionType):
        return function
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(CellType(values[name]) if name in values else cell for name, cell in cells)
    namespace = function.__globals__ | values
    rebuilt = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt


def _run_torch_sync_batch_norm(layer: nn.SyncBatchNorm, x: Tensor) -> Tensor:
    """PyTorch's layer raises on the CPU, so there it runs as a plain one."""
    return (BatchNormBase if x.is_cpu else type(layer)).forward(layer, x)


def _get_wrapped_module(module: nn.Module) -> nn.Module | None:
    children = dict(get_child_table(module).items())  # A scripted module's table is not a dict.
    if isinstance(module, _PARALLEL) or vars(module).get("_wraps_module"):
        return children["module"]
    return children.get("_orig_mod")


def _rebind_forward(module: nn.Module, memo: dict[int, Any]) -> None:
    """After `model.forward = torch.compile(model.forward)`, a copy would run the original."""
    forward = vars(module).get("forward")
    if forward is not None:
        method = inspect.unwrap(forward, stop=inspect.ismethod)
        if inspect.ismethod(method) and memo.get(id(method.__self__)) is module:
            module.forward = MethodType(method.__func__, module)


def _raise_if_unusable(program: Program) -> None:
    tensors = program.get_tensors()
    sharded = any("_fsdp_wrapped_module" in get_child_table(m) for m in program.model.modules())
    if sharded or any(hasattr(tensor, "device_mesh") for tensor in tensors):
        raise SyncNormError(
            "verify needs the whole model in this process, but its parameters are sharded. "
            "Call it before FSDP or tensor parallelism is applied."
        )
    if any(tensor.is_meta for tensor in tensors):
        raise SyncNormError("verify needs values, but the model is on the meta device.")
    for name, value in program._get_reachable_variables().items():
        origin = value.__name__ if inspect.ismodule(value) else type(value).__module__
        origin = value.__module__ if inspect.isfunction(value) else origin
        if str(origin).startswith(("horovod", "mpi4py")):
            raise InconclusiveError(
                f"The step refers to `{name}`, which would reach the real ranks."
            )


@contextlib.contextmanager
def protect_uncopied_modules(program: Program) -> Iterator[None]:
    """Undo any change that this thread makes to the buffers of an uncopied module, and raise."""
    thread, saved = threading.current_thread(), {}

    def save(module: nn.Module, arguments: Any) -> None:
        if threading.current_thread() is thread and id(module) not in program.own_ids:
            for name, buffer in module.named_buffers(recurse=False):
                if not is_lazy(buffer) and (module, name) not in saved:
                    saved[module, name] = buffer, buffer.clone()

    changed = ""
    try:
        with nn.modules.module.register_module_forward_pre_hook(save):
            yield
    finally:
        for (module, name), (buffer, values) in saved.items():
            if not torch.equal(getattr(module, name), values):
                changed = f"`{name}` of a {type(module).__name__}"
                setattr(module, name, buffer)
                buffer.data.copy_(values)
    if changed:
        raise InconclusiveError(f"The step changes the buffer {changed}. {NOT_COPIED}")
