"""Modules that are no norm layers, and whose classes are listed in `also=` or `whole_batch=`."""

import copy
import functools
import inspect
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn
from torch.compiler import is_compiling
from torch.nn.parameter import is_lazy

from syncnorm.backends.operands import Operands
from syncnorm.conversion.converted import Interceptor, NormCall
from syncnorm.conversion.fusion import remove_fused_forward
from syncnorm.errors import SyncNormError
from syncnorm.nn import classes
from syncnorm.nn.classes import (
    ClassParts,
    get_module_class,
    get_original_class,
    hide_from_fx,
    is_generated,
    make_class_factory,
    set_module_class,
)
from syncnorm.nn.context import ModuleContext, get_module_context
from syncnorm.nn.portable import Portable, Reduced
from syncnorm.nn.unsynchronized import reduce_as_unsynchronized
from syncnorm.ops import pipeline
from syncnorm.ops.call import resolve_call
from syncnorm.ops.dtensor import is_dtensor
from syncnorm.ops.gather import run_outside_graph
from syncnorm.ops.norms import BATCH, Ghost
from syncnorm.ops.pipeline import normalize
from syncnorm.ops.whole_batch import Options, run_on_whole_batch
from syncnorm.torch_internals.autograd import is_jit_tracing
from syncnorm.torch_internals.compiler import (
    assume_constant_result,
    get_traced_frames,
    is_exporting,
)
from syncnorm.torch_internals.modules import (
    MODULE_CALL,
    create_shallow_replica,
    get_child_table,
    get_tensor_tables,
)


class ListedModuleBase(Portable):
    """What the modules of every class that the user lists in `convert` have in common."""

    _sync_context: ModuleContext
    _sync_in_eval = False
    _added_attributes: tuple[str, ...] = ("_sync_in_eval",)

    def _reduce_portable(self) -> Reduced | None:
        if self._sync_context.history.portable and is_generated(type(self)):
            return reduce_as_unsynchronized(self, get_original_class(self))
        return None

    def __prepare_scriptable__(self) -> NoReturn:
        error_message = "TorchScript cannot compile synchronized calls"
        suggested_fix = "Script `syncnorm.revert(copy.deepcopy(model))` instead"
        raise SyncNormError(self._sync_context.format_error(f"{error_message}. {suggested_fix}"))

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        replica._sync_context = self._sync_context.copy_for_torch_replica(
            self.training or self._sync_in_eval
        )
        return replica


class ListedModule(ListedModuleBase):
    """Mixed into the class of a module whose own calls to `F.batch_norm` are synchronized."""

    _ghost_batch: int | None = None
    _added_attributes = ("_sync_in_eval", "_ghost_batch")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _update_norm(self)


class WholeBatchModule(ListedModuleBase):
    """Mixed into the class of a module that runs on the joined batch of all ranks."""

    _whole_batch = Options()
    _added_attributes = ("_sync_in_eval", "_whole_batch")


def convert_listed(module: Any, ghost_batch: int | None, sync_in_eval: bool) -> Any:
    """Options that are not given stay as they are."""
    if not isinstance(module, ListedModule):
        _attach_context(module, get_listed_class, ModuleContext("batch norm call"))
    module._ghost_batch = ghost_batch or module._ghost_batch
    module._sync_in_eval |= sync_in_eval
    _update_norm(module)
    return module


def convert_to_whole_batch(module: Any, options: Options | None, sync_in_eval: bool) -> None:
    """Options that are not given stay as they are."""
    if not isinstance(module, WholeBatchModule):
        _attach_context(module, get_whole_batch_class, ModuleContext("whole batch"))
    module._whole_batch = options or module._whole_batch
    module._sync_in_eval |= sync_in_eval


def _attach_context(module: Any, factory: classes.ClassFactory, context: ModuleContext) -> None:
    remove_fused_forward(module)
    set_module_class(module, factory(get_module_class(module)))
    module._sync_context = context
    hide_from_fx(module)


def _update_norm(module: ListedModule) -> None:
    module._sync_context.norm = Ghost(int(module._ghost_batch)) if module._ghost_batch else BATCH


@make_class_factory
def get_listed_class(original: Any) -> ClassParts:
    """The class that `also=` gives to a module of class `original`."""

    def forward(self: ListedModule, /, *arguments: Any, **options: Any) -> Any:
        if not self.training and (is_exporting() or (not is_compiling() and is_jit_tracing())):
            return original.forward(self, *arguments, **options)
        with _DirectCallInterceptor("batch norm", _normalize_call, self):
            return original.forward(self, *arguments, **options)

    return _describe_listed_class(original, ListedModule, forward, get_listed_class)


@make_class_factory
def get_whole_batch_class(original: Any) -> ClassParts:
    """The class that `whole_batch=` gives to a module of class `original`."""

    # It must not be named `forward`, by which `_is_wrapper` knows the one in `get_listed_class`.
    def run_whole_batch(self: WholeBatchModule, /, *arguments: Any, **options: Any) -> Any:
        # The input of PyTorch's weight observers is a weight, even if it is scaled by a batch norm.
        is_weight_observer = self._sync_context.path.endswith("weight_fake_quant")
        if is_weight_observer or not (self.training or self._sync_in_eval):
            return original.forward(self, *arguments, **options)
        module = run_outside_graph(_select_module, self)
        if module is not self:
            return original.forward(module, *arguments, **options)
        function = MethodType(original.forward, self)
        return run_on_whole_batch(
            self._sync_context, function, arguments, options, self._whole_batch
        )

    return _describe_listed_class(
        original, WholeBatchModule, run_whole_batch, get_whole_batch_class
    )


def _describe_listed_class(
    original: Any, mixin: type, forward: Callable[..., Any], factory: classes.ClassFactory
) -> ClassParts:
    """The class keeps its name and its signature, since tools and trainers choose by those."""
    functools.update_wrapper(forward, original.forward, ("__name__", "__doc__"), ())
    namespace: dict[str, Any] = {"forward": forward}
    if issubclass(original, fx.GraphModule):
        namespace["recompile"] = _recompile_graph
        namespace["__deepcopy__"] = functools.partialmethod(_copy_graph, factory)
    return ClassParts(original.__name__, (original, mixin), namespace)


def _select_module(module: WholeBatchModule) -> nn.Module:
    """The module itself, or inside `local` a copy of it.

    State that it took from one rank's batch would differ from that of the other ranks. This asks
    `resolve_call`, so that a checkpoint's recomputation gets the answer that its forward got.
    """
    context = module._sync_context
    is_local = resolve_call(context, context.handle, pooled=False, has_running=False).local
    return _create_scratch_copy(module) if is_local else module


def _create_scratch_copy(module: nn.Module) -> nn.Module:
    """A copy whose state may be overwritten. Gradients still reach the original's parameters."""
    # Synchronized layers inside it know by themselves that they must not update.
    inside = [
        m for m in module.modules() if isinstance(m, ListedModuleBase) or not get_module_context(m)
    ]
    copies = {each: create_shallow_replica(each) for each in inside}
    for copied in copies.values():
        for table in get_tensor_tables(copied):
            table.update(
                {k: t.clone() for k, t in table.items() if t is not None and not is_lazy(t)}
            )
        children = get_child_table(copied)
        children.update({name: copies.get(child, child) for name, child in children.items()})
    scratch: nn.Module = copies[module]
    return scratch


def _call_as_original(module: Any, action: Callable[[], Any]) -> Any:
    generated, module.__class__ = type(module), get_original_class(module)
    try:
        return action()
    finally:
        module.__class__ = generated


def _recompile_graph(module: fx.GraphModule) -> Any:
    """A `GraphModule` writes its new forward into its class, where it must not replace ours."""
    return _call_as_original(module, lambda: module.recompile())


def _copy_graph(module: Any, factory: classes.ClassFactory, memo: dict[int, Any]) -> Any:
    """The copy that a `GraphModule` makes has a new class, and none of our attributes."""
    copied = _call_as_original(module, lambda: module.__deepcopy__(memo))
    _attach_context(copied, factory, copy.deepcopy(module._sync_context))
    vars(copied).update({name: getattr(module, name) for name in module._added_attributes})
    return copied


def _normalize_call(call: NormCall, module: ListedModule) -> Tensor:
    x, mean, var, weight, bias, training, momentum, eps, _ = call
    context = module._sync_context
    if training and mean is not None and context.modes.deferred is not None:
        error_message = "`accumulating` cannot defer the running update of a call to `F.batch_norm`"
        raise SyncNormError(
            context.format_error(f"{error_message}. Let the module call a batch norm layer")
        )
    operands = Operands(x, weight, bias, None, None)
    if training and mean is None and var is None and not (module.training or module._sync_in_eval):
        return normalize(context, operands, None, eps, False)  # local, as a layer is in eval mode
    return pipeline.batch_norm(context, operands, mean, var, training, momentum, eps)


class _DirectCallInterceptor(Interceptor):
    """Takes the calls of the listed module itself.

    Those of its children stay as they are, since they may normalize a weight and not the batch. A
    module is not told when it calls a child, except through hooks that would stay on the child and
    in its pickles. So the calls are told apart by the frames that are open.
    """

    def should_intercept(self, call: NormCall) -> bool:
        context = self.context[0]._sync_context
        if not (call.training or context.was_masked or is_dtensor(call.input)):
            return False
        if not is_compiling():
            return _is_direct_call(context)
        traced = _is_direct_traced_call()  # Dynamo cannot trace a look at Python's frames
        return torch.compiler.disable(_is_direct_call)(context) if traced is None else traced


def _is_wrapper(code: CodeType) -> bool:
    """Whether it is the `forward` in `get_listed_class`, or one of Dynamo's copies of that."""
    return code.co_filename == _is_wrapper.__code__.co_filename and "forward" in code.co_name


@assume_constant_result
def _is_direct_traced_call() -> bool | None:
    """`_is_direct_call` for the frames that Dynamo is tracing.

    None if the trace began inside the module's forward, as it does after a graph break.
    """
    frames = get_traced_frames()
    depths = [frame.module_depth for frame in frames if _is_wrapper(frame.code)]
    return depths[0] == frames[0].module_depth if depths else None


def _is_direct_call(context: ModuleContext) -> bool:
    """Whether no other module has been called between the innermost listed module and here."""
    frame, checkpointed = inspect.currentframe(), False
    while frame is not None and not _is_wrapper(frame.f_code):
        if frame.f_code is MODULE_CALL:
            return False
        checkpointed |= frame.f_code.co_filename == torch.utils.checkpoint.__file__
        frame = frame.f_back
    if checkpointed:
        error_message = (
            "it is checkpointed inside `forward`, and would be recomputed unsynchronized"
        )
        suggested_fix = "Checkpoint the whole module, or call `syncnorm.functional.batch_norm`"
        raise SyncNormError(context.format_error(f"{error_message}. {suggested_fix}"))
    return True
