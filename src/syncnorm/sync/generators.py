"""The global random generators, and a block in which all ranks draw the same numbers."""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from syncnorm.sync.collectives import CPU, gather_bytes
from syncnorm.transports.base import Transport


class Generator(NamedTuple):
    """A global generator. Its states are bytes, so that they can be compared and sent."""

    get_state: Callable[[], bytes]
    set_state: Callable[[bytes], None]
    seed: Callable[[int], None]


def get_torch_generators(devices: Iterable[torch.device]) -> list[Generator]:
    """The generator of the CPU, followed by those of the accelerators among `devices`."""
    generators = [_wrap_torch_generator(CPU, torch.get_rng_state, torch.set_rng_state)]
    for device in dict.fromkeys(devices):
        backend: Any = getattr(torch, device.type, None)
        if hasattr(backend, "get_rng_state"):
            get_state = functools.partial(backend.get_rng_state, device=device)
            set_state = functools.partial(backend.set_rng_state, device=device)
            generators.append(_wrap_torch_generator(device, get_state, set_state))
    return generators


def get_python_generators() -> list[Generator]:
    """The generators of Python and NumPy."""
    get_numpy_state = functools.partial(np.random.get_state, legacy=False)
    return [
        _wrap_python_generator(random.getstate, random.setstate, random.seed),
        _wrap_python_generator(get_numpy_state, np.random.set_state, np.random.seed),
    ]


def get_global_generators(devices: Iterable[torch.device]) -> list[Generator]:
    return get_torch_generators(devices) + get_python_generators()


@contextlib.contextmanager
def share_first_rank_generators(
    transport: Transport, tool: str, devices: Iterable[torch.device]
) -> Iterator[None]:
    """Give the global generators of PyTorch, NumPy and Python the states of the group's first rank.

    A generator that had that state anyway continues from its state after the block. Any other
    is restored. So ranks that were seeded alike stay alike, and others stay independent.
    """
    generators = get_global_generators(devices)
    local_states = [generator.get_state() for generator in generators]
    payload = pickle.dumps(local_states) if transport.rank == 0 else b""
    # A pickle from another rank, as in PyTorch's object collectives.
    first_states = pickle.loads(gather_bytes(transport, tool, payload)[0])
    with contextlib.ExitStack() as stack:
        for generator, local_state, first_state in zip(
            generators, local_states, first_states, strict=True
        ):
            if local_state != first_state:
                stack.callback(generator.set_state, local_state)
                generator.set_state(first_state)
        yield


def _wrap_torch_generator(
    device: torch.device, get_state: Callable[[], Tensor], set_state: Callable[[Tensor], None]
) -> Generator:
    return Generator(
        lambda: get_state().numpy().tobytes(),
        lambda state: set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        lambda seed: set_state(torch.Generator(device).manual_seed(seed).get_state()),
    )


def _wrap_python_generator(
    get_state: Callable[[], Any], set_state: Callable[[Any], None], seed: Callable[[int], None]
) -> Generator:
    return Generator(
        lambda: pickle.dumps(get_state()), lambda state: set_state(pickle.loads(state)), seed
    )
