"""Give the whole batch and its parts the same random numbers, and simulate rounding errors."""

import contextlib
import pickle
import random
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from syncnorm.diagnostics.verify.tracing import Trace, get_call_site
from syncnorm.diagnostics.verify.values import concatenate_parts
from syncnorm.sync.generators import (
    get_global_generators,
    get_python_generators,
    get_torch_generators,
)

# Functions that do not return the numbers that they draw. For each: the index and the name of the
# argument that makes it random.
_RANDOMIZING_ARGUMENTS: dict[Any, tuple[int, str]] = {
    function: (1, "p")
    for namespace in (F, torch)
    for name, function in vars(namespace).items()
    if "dropout" in name and callable(function) and not name.startswith("_")
} | {
    **dict.fromkeys((F.rrelu, torch.rrelu, torch.rrelu_), (3, "training")),
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
}
_RECURRENT_FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


class RandomState:
    """A snapshot of the global generators of PyTorch, NumPy and Python."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._states = [(each, each.get_state()) for each in get_global_generators(devices)]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)


def find_generators(modules: Iterable[nn.Module]) -> list[Any]:
    return [x for module in modules for x in vars(module).values() if type(x) in _GENERATOR_TYPES]


def hash_non_torch_state(generators: Iterable[Any] = ()) -> int:
    """A number that changes when NumPy or Python draws, globally or from `generators`."""
    states = [each.get_state() for each in get_python_generators()]
    return zlib.crc32(b"".join([*states, *map(pickle.dumps, generators)]))


@contextlib.contextmanager
def fix_seeds(devices: set[torch.device]) -> Iterator[None]:
    """Seed the global generators, so that no verdict depends on them, and restore them after."""
    state = RandomState(devices)
    try:
        for generator in get_global_generators(devices):
            generator.seed(0)
        yield
    finally:
        state.restore()


class Draws:
    """The random tensors of one split. The ranks run first, and the whole batch joins their draws.

    The join is wrong if the samples of a draw are not in rank order, as in `cat([x, x])`. With
    `is_constant`, all elements that one line of code draws are equal, so no order matters.

    Attributes:
        has_parameters: Whether a distribution depended on computed tensors.
    """

    def __init__(self, devices: set[torch.device], is_constant: bool) -> None:
        self._generators, self._is_constant = get_torch_generators(devices), is_constant
        self._values: dict[object, dict[int | None, Tensor]] = defaultdict(dict)  # by key and rank
        self.has_parameters = False

    def __bool__(self) -> bool:
        return bool(self._values)

    def call(self, rank: int | None, trace: Trace, func: Any, args: Any, kwargs: Any) -> Any:
        """Run a function of PyTorch on `rank`, or with None on the whole batch."""
        if (result := _call_deterministically(func, args, kwargs)) is not None:
            # Noise that can be shared replaces the hidden draw, so that two passes still differ.
            output = result[0] if isinstance(result, tuple) else result
            if not (self._is_constant or output.is_nested):
                options = {"dtype": output.dtype, "device": output.device}
                output = output * (
                    0.5 + self.call(rank, trace, torch.rand, [output.shape], options)
                )
            return (output, *result[1:]) if isinstance(result, tuple) else output

        states = [generator.get_state() for generator in self._generators]
        result = func(*args, **kwargs)
        has_drawn = kwargs.get("generator") or states != [x.get_state() for x in self._generators]
        if not has_drawn or not isinstance(result, Tensor):
            return result
        # A draw is identified by the generator's state before it, which a checkpoint restores when
        # it recomputes. Seeding with that key gives all runs the same state for their next draw,
        # although they have drawn different amounts.
        key = zlib.crc32(states[0])
        torch.default_generator.manual_seed(key)
        values = self._choose_values(rank, key, func, result.detach())

        # The shared values would hide a difference in the parameters of the distribution.
        parameters = [
            each
            for each in (*args, *kwargs.values())
            if isinstance(each, Tensor) and each.is_floating_point() and each is not result
            if "like" not in func.__name__
        ]
        if parameters:
            self.has_parameters = True
            trace.record_boundary(trace.stack[-1], "draw", trace.stack[-1], parameters)
        if result.grad_fn is None:
            with torch.no_grad():
                return result.copy_(values)
        # These zeros pass a gradient to the parameters that does not depend on the own draw.
        zeros = [(x - x.detach()).nan_to_num() for x in parameters if x.shape == values.shape]
        return sum(zeros, values.clone())

    def _choose_values(self, rank: int | None, key: int, func: Any, own: Tensor) -> Tensor:
        """The values that this run takes in place of its `own` draw."""
        if self._is_constant and own.numel():
            # The maximum keeps a dropped path alive, and the minimum is an index on every rank.
            constant = own.max() if own.is_floating_point() else own.min()
            constant = self._values[get_call_site()].setdefault(None, constant)
            return own.sort().values if func is torch.randperm else constant.to(own).expand_as(own)
        by_rank = self._values[key]
        drawn = [by_rank[each] for each in sorted(by_rank)]  # type: ignore[type-var]
        # A draw with the same shape as an earlier rank's is taken to be common to all samples.
        values = next((each for each in drawn if each.shape == own.shape), None)
        if values is None and rank is None:
            values = concatenate_parts(drawn, own.shape)
        if values is None:
            values = own.clone()
        if rank is not None:
            by_rank[rank] = values
        return values


def add_rounding_noise(modules: Iterable[nn.Module], epsilon: float) -> None:
    """Move each value that a leaf module returns by about one unit in the last place."""
    generator = np.random.default_rng(0)

    def perturb(module: nn.Module, args: Any, output: Any) -> Any:
        is_dense = isinstance(output, Tensor) and output.layout == torch.strided
        if not is_dense or not output.is_floating_point() or any(output is each for each in args):
            return output
        noise = torch.from_numpy(generator.standard_normal(output.numel(), np.float32))
        change = output.detach().nan_to_num(0, 0, 0) * noise.to(output).view(output.shape)
        return output + epsilon * change

    for module in modules:
        if not isinstance(module, torch.jit.ScriptModule) and not list(module.children()):
            module.register_forward_hook(perturb)


def _call_deterministically(func: Any, args: Any, kwargs: Any) -> Any:
    """If the call would draw numbers that it does not return, its result without them."""
    if func is F.gumbel_softmax:
        return F.softmax(args[0], kwargs.get("dim", -1))
    if func in _RECURRENT_FUNCTIONS and any(type(each) is float and each for each in args):
        return func(*(0.0 if type(each) is float else each for each in args))  # the dropout rate
    if func not in _RANDOMIZING_ARGUMENTS or not kwargs.get("training", True):
        return None
    index, name = _RANDOMIZING_ARGUMENTS[func]
    if not (value := args[index] if index < len(args) else kwargs.get(name)):
        return None
    if index < len(args):
        return func(*args[:index], type(value)(0), *args[index + 1 :], **kwargs)
    return func(*args, **kwargs | {name: type(value)(0)})
