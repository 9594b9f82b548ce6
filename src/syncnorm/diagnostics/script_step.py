"""Judge the step of a script that `--report` observes: its first batch, and its loss's weights."""

import functools
import inspect
import math
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from syncnorm.diagnostics.findings import Finding
from syncnorm.diagnostics.verify import Verification, verify_program
from syncnorm.diagnostics.verify.program import Program
from syncnorm.diagnostics.verify.simulation import InconclusiveError
from syncnorm.diagnostics.verify.values import InputBatch
from syncnorm.ops.batches import Key, unpack_arguments
from syncnorm.ops.containers import PLAIN_VALUES, flatten
from syncnorm.sync.paths import named_modules
from syncnorm.torch_internals.autograd import get_input_shapes, get_mean_divisor, is_function_of
from syncnorm.torch_internals.modules import get_call_hooks
from syncnorm.training.statistics import name_layers

_SAMPLE_COUNT = 4  # `verify` runs several float64 copies, beside what training itself holds.
_MAX_PARAMETERS = 100_000_000  # Those copies then take about 5 GB.
# `verify` copies tensors, and plain values are immutable. Any other argument would be shared.
_SAFE_ARGUMENTS = (Tensor, *PLAIN_VALUES, torch.dtype, torch.device)
_MAX_PACKED_SCALARS = 8  # a tensor up to this size may hold stacked losses
_WEIGHT_TOLERANCE = 0.01  # above the rounding error of bfloat16


@dataclass
class ModelCall:
    """A module that the script called, its arguments, and the gradient of the loss it returned."""

    model: nn.Module
    arguments: dict[Key, Any]
    loss_gradient: Tensor | None = None


class LossTerm(NamedTuple):
    """A reduction at the root of a backward pass."""

    name: str  # empty if its kind is unknown
    value_count: Any = 1  # the divisor of a mean, or the rows of a sum
    weight: Any = 1  # the derivative of the loss by each reduced value


def verify_call(call: ModelCall, is_uneven: bool) -> Verification:
    """Run `verify` on the first samples of `call`. It raises if that could disturb the script."""
    model = call.model
    if sum(parameter.numel() for parameter in model.parameters()) > _MAX_PARAMETERS:
        raise InconclusiveError("The model is too large to be copied while it trains.")
    # Copying a module copies a hook that is an object, but not what a function has captured.
    shared_types = (type(verify_call), functools.partial)
    hooks = {path: get_call_hooks(module) for path, module in named_modules(model)}
    if paths := [p for p, each in hooks.items() if any(isinstance(x, shared_types) for x in each)]:
        raise InconclusiveError(f"A copy would run the script's hooks on {name_layers(paths)}.")
    if "horovod.torch" in sys.modules:
        raise InconclusiveError("If the model called Horovod, a copy would reach the real ranks.")
    if shared := [x for x in flatten(call.arguments)[0] if not isinstance(x, _SAFE_ARGUMENTS)]:
        name = type(shared[0]).__name__
        raise InconclusiveError(f"A copy of the model could change the {name} among its arguments.")
    batch = InputBatch(call.arguments)
    # A tensor of length 1 is broadcast over the samples.
    if any(isinstance(x, Tensor) and x.dim() and len(x) != 1 for x in batch.constants.values()):
        raise InconclusiveError("The model's arguments do not all have one row for each sample.")
    ghost_batches = [getattr(module, "ghost_batch", None) or 0 for module in model.modules()]
    count = min(batch.sample_count, max(_SAMPLE_COUNT, *ghost_batches))
    split = (count - 1, 1) if is_uneven else (count // 2, count // 2)

    # Lightning passes DDP the arguments of `training_step`, and redirects the call.
    is_redirected = isinstance(model, DistributedDataParallel) and any(
        cls.__name__ == "LightningModule" for cls in type(model.module).__mro__
    )

    def forward(copied: Any, arguments: dict[Key, Any]) -> Any:
        args, kwargs = unpack_arguments(arguments)
        return (copied.training_step if is_redirected else copied)(*args, **kwargs)

    def protect_original(module: nn.Module, args: object) -> None:
        if module in originals:
            raise InconclusiveError("A copy of the model calls the original, through a variable.")

    originals = set(model.modules())
    program = Program(model, forward, False, {}, is_script=True)
    with register_module_forward_pre_hook(protect_original), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = verify_program(
            program, batch.truncate(sum(split)), [split], float64=True, train=True
        )
    # Two samples cannot be split unevenly, so they do not test the weight of the ranks' losses.
    result.compared_loss &= count > 2 or not is_uneven
    return result


def record_loss_terms(loss: Tensor) -> list[LossTerm]:
    """The reductions that `loss` is a function of. Its backward pass fills in their weights."""
    terms: list[LossTerm] = []

    def set_weight(index: int, divisor: Any, gradients: Sequence[Tensor | None]) -> None:
        if gradients[0] is not None:
            terms[index] = terms[index]._replace(weight=gradients[0].detach().float() / divisor)

    pending, visited = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is None or node in visited or is_function_of(node, "syncnorm"):
            continue
        visited.add(node)
        name = re.sub(r"(2D)?Backward\d*$", "", node.name())
        shapes, children = get_input_shapes(node), [child for child, _ in node.next_functions]
        divisor = get_mean_divisor(node)
        if divisor is None:
            if any(shape.numel() > _MAX_PACKED_SCALARS for shape in shapes):
                terms.append(LossTerm(""))
            else:
                pending += children
            continue
        is_sum = isinstance(divisor, str)
        terms.append(LossTerm(name, (*shapes[0], 1)[0] if is_sum else divisor, 0))
        node.register_prehook(
            functools.partial(set_weight, len(terms) - 1, 1 if is_sum else divisor)
        )
        pending += [child for child in children if child and child.name().startswith("Stack")]
    return terms


def compare_loss_terms(ranks: dict[int, list[list[LossTerm]]]) -> Finding | bool:
    """A finding if a mean's count differs between ranks; else whether all weights are equal.

    DDP averages gradients, so the gradient of one process needs equal weights on all ranks.
    """
    passes = list(zip(*ranks.values(), strict=False))
    is_judged = len(ranks) > 1 and bool(passes)
    for terms_by_rank in passes:
        names = {tuple(term.name for term in terms) for terms in terms_by_rank}
        is_judged &= len(names) == 1 and all(map(all, names))
        unequal = defaultdict(list)  # by name: for each term, its instance on each rank
        for each in zip(*terms_by_rank, strict=True) if len(names) == 1 else ():
            if not _are_equal([term.weight for term in each]):
                unequal[each[0].name].append(each)
        for name, terms in sorted(unequal.items(), key=lambda item: item[0] == "Sum"):
            is_judged = False
            are_means = all(_are_equal([x.weight * x.value_count for x in each]) for each in terms)
            # Terms for single images differ in their counts too, but each in another ratio.
            ratios = [each[0].value_count / (each[-1].value_count or math.inf) for each in terms]
            if are_means and _are_equal(ratios):
                return _describe_local_mean(name, dict(zip(ranks, terms[0], strict=True)))
    return is_judged


def _are_equal(values: list[float]) -> bool:
    """It ignores the zero or infinite weight of a rank without samples."""
    values = [value for value in values if value and math.isfinite(value)]
    return all(math.isclose(value, values[0], rel_tol=_WEIGHT_TOLERANCE) for value in values)


def _describe_local_mean(node_name: str, terms: dict[int, LossTerm]) -> Finding:
    name = re.sub("(?<=.)([A-Z])", r"_\1", node_name).lower().replace("nll_loss", "cross_entropy")
    low, high = (choose(terms, key=lambda rank: terms[rank].value_count) for choose in (min, max))
    problem = (
        f"`{name}` averages over {terms[high].value_count:g} values on rank {high} and "
        f"{terms[low].value_count:g} on rank {low}. DDP weights the ranks equally, so the gradient "
        "is not that of one process."
    )
    cure = (
        "Pass `--whole-batch` to `syncnorm run`, with the loss's class or its function in "
        "`torch.nn.functional`. In code, reduce with `syncnorm.functional.mean`."
    )
    if inspect.isfunction(getattr(F, name, None)):
        code = f"functional.{name}" if name == "cross_entropy" else f"whole_batch(F.{name})"
        alternative = " (or `nll_loss`, if the script calls that)" * (name == "cross_entropy")
        cure = (
            f"Pass `--whole-batch torch.nn.functional.{name}`{alternative} to `syncnorm run`. In "
            f"code, use `syncnorm.{code}`."
        )
    return Finding("local-mean-loss", "the loss", problem, cure)
