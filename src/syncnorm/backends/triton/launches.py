"""Compile each kernel for the metadata of its tensors, and bind its grid and constant arguments.

A variant is a kernel with a device, the dtypes of its tensors, and its constants. Sizes are never
compiled in, so a new shape compiles nothing unless it needs another tile.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, float32, float64, int32, int64

from syncnorm.backends.activations import IDENTITY, NO_ACTIVATION, Activation
from syncnorm.backends.interface import Running
from syncnorm.backends.operands import Operands
from syncnorm.backends.triton import backward, forward
from syncnorm.backends.triton.tiling import SIZE_TYPES, Tile, choose_tile, compute_sizes, divide_up
from syncnorm.backends.triton.workspace import Buffers, Workspace
from syncnorm.messages import HEADER_SIZE
from syncnorm.torch_internals.triton import Binary, Divisible, current_stream

COMPILER_OPTIONS = {
    # Where the compiler contracts a multiply and an add is its own choice. Backward could then
    # disagree with forward on the sign of ReLU's input, so the kernels call `fma` themselves.
    "enable_fp_fusion": False,
    **({} if torch.version.hip else {"maxnreg": 128}),
}
MAX_SAMPLES = 65535  # CUDA's limit on the third axis of a grid
QUIET_SECONDS = 2.0  # after compiling for this long, a process logs what it is doing
_WORKSPACE_TYPES = int32, float64
_NO_RENORM_LIMITS = 1.0, 0.0, 0


class KernelError(Exception):
    """A variant could not be compiled or loaded. Nothing has been launched."""


class Problem(NamedTuple):
    """The metadata of dense operands that decides the variants and the grids."""

    device_index: int
    block: tuple[int, int, int]
    dtype: torch.dtype = float32
    weight_dtype: torch.dtype = float32  # also if there is no weight
    bias_dtype: torch.dtype = float32
    has_residual: bool = False
    has_mask: bool = False
    activation: Activation = NO_ACTIVATION
    sample_count: int | None = None  # given if each sample has statistics of its own
    group_size: int = 1
    renorm_limits: tuple[float, float, int] | None = None
    tile: Tile | None = None  # these two override the defaults, for tests and the tile sweep
    split_count: int | None = None


def describe_operands(operands: Operands, **options: Any) -> Problem:
    x, weight, bias, residual, mask, activation, per_sample = operands
    return Problem(
        x.get_device(),
        operands.block,
        x.dtype,
        float32 if weight is None else weight.dtype,
        float32 if bias is None else bias.dtype,
        residual is not None,
        mask is not None,
        activation,
        len(x) if per_sample else None,
        **options,
    )


def get_running_dtypes(running: Running | None) -> tuple[torch.dtype, torch.dtype]:
    return (float32, float32) if running is None else (running.mean.dtype, running.var.dtype)


class Launch(NamedTuple):
    """`run((*arguments, *buffers, *constants), stream)` launches on the current device.

    A pointer argument is an address, a tensor or None. The tensors of the input's size must start
    at a multiple of 16 bytes.
    """

    run: Callable[[tuple[object, ...], int], None]
    constants: tuple[object, ...]
    default_buffers: Buffers | None  # valid on stream 0
    reserve_buffers: Callable[[int], Buffers]

    def call(self, *arguments: Tensor | float | None) -> None:
        stream = current_stream(torch.cuda.current_device())
        buffers = (not stream and self.default_buffers) or self.reserve_buffers(stream)
        self.run((*arguments, *buffers, *self.constants), stream)


@lru_cache(maxsize=4096)
def prepare_moments(problem: Problem) -> Launch:
    tile = _get_tile(problem)
    x, _, _, _, mask = _get_operand_types(problem)
    types = x, mask, float64, "i64", "i32"
    flags = problem.has_mask, problem.group_size > 1
    return _prepare_launch(forward.reduce_moments, problem, tile, types, flags)


@lru_cache(maxsize=4096)
def prepare_normalize(
    problem: Problem,
    source: int,
    eps: float = 0.0,
    running_dtypes: tuple[torch.dtype, torch.dtype] = (float32, float32),
    message_count: int = 1,
) -> Launch:
    tile, operands = _get_tile(problem), _get_operand_types(problem)
    types = (
        *(operands, operands[0], float64, float64, "i32"),
        *((*running_dtypes, int64), "i32", "fp64", int64),
    )
    message_rows = 1 if message_count == 1 else 8 if message_count <= 8 else 32
    flags = *_get_flags(problem), source, message_rows
    scalars = problem.activation.slope, eps, *(problem.renorm_limits or _NO_RENORM_LIMITS)
    scalar_types = "fp64", "fp64", ("fp64", "fp64", "i64")
    extra_splits = int(source == forward.FROM_MESSAGES.value)
    return _prepare_launch(
        forward.normalize, problem, tile, types, flags, scalars, scalar_types, extra_splits
    )


@lru_cache(maxsize=4096)
def prepare_gradient_sums(problem: Problem) -> Launch:
    tile, operands = _get_tile(problem), _get_operand_types(problem)
    types = operands, operands[0], float64, float64, operands[1:3], operands[0], "i64"
    flags = *_get_flags(problem), problem.activation.saves_output, problem.sample_count is not None
    scalars = (problem.activation.slope,)
    return _prepare_launch(
        backward.reduce_gradients, problem, tile, types, flags, scalars, ("fp64",)
    )


@lru_cache(maxsize=4096)
def prepare_input_gradient(problem: Problem, has_message: bool, has_source: bool = False) -> Launch:
    if problem.activation.saves_output:  # `reduce_gradients` has already applied the activation
        problem = problem._replace(has_residual=False, activation=Activation(IDENTITY))
    tile, operands = _get_tile(problem), _get_operand_types(problem)
    data = operands[0]
    types = operands, data, float64, float64, float64, data, data, "i64", int64
    flags = *_get_flags(problem), has_message, has_source
    scalars = (problem.activation.slope,)
    return _prepare_launch(
        backward.compute_input_gradient, problem, tile, types, flags, scalars, ("fp64",)
    )


@cache
def get_workspace(device_index: int) -> Workspace:
    """The first call is the self-test's, which waits for the device to zero the pool."""
    return Workspace(torch.device("cuda", device_index))


def _get_tile(problem: Problem) -> Tile:
    return problem.tile or choose_tile(*problem.block[1:], problem.dtype.itemsize, problem.has_mask)


def _get_operand_types(problem: Problem) -> tuple[object, ...]:
    data = Divisible(problem.dtype, 16)
    return data, problem.weight_dtype, problem.bias_dtype, data, Divisible(torch.uint8, 16)


def _get_flags(problem: Problem) -> tuple[object, ...]:
    """HAS_MASK, HAS_GROUPS, HAS_RESIDUAL, ACTIVATION and RENORMALIZES."""
    return (
        problem.has_mask,
        problem.group_size > 1,
        problem.has_residual,
        problem.activation.kind,
        problem.renorm_limits is not None,
    )


def _prepare_launch(
    kernel: triton.JITFunction,
    problem: Problem,
    tile: Tile,
    types: tuple[object, ...],
    flags: tuple[object, ...],
    scalars: tuple[object, ...] = (),
    scalar_types: tuple[object, ...] = (),
    extra_splits: int = 0,
) -> Launch:
    """Kernels take arguments of `types`, the workspace, sizes, `scalars`, the tile and `flags`."""
    innermost = "channel_count" if tile.columns == 1 else "inner"
    divisible: Any = Divisible(getattr(SIZE_TYPES, innermost), tile.vector_size)
    types = *types, _WORKSPACE_TYPES, SIZE_TYPES._replace(**{innermost: divisible}), *scalar_types
    binary = _get_binary(kernel, problem.device_index, types, (tile, *flags))

    sizes = compute_sizes(problem.block, problem.group_size, tile)
    sample_count = problem.sample_count or 1
    block_count = divide_up(sizes.channel_count, tile.channels)
    is_reduction = kernel in (forward.reduce_moments, backward.reduce_gradients)
    resident_splits = _count_resident_programs(binary, problem.device_index) / (
        block_count * sample_count
    )
    split_count = problem.split_count or _choose_split_count(
        sizes.tile_count, resident_splits, is_reduction
    )
    split_count = max(1, min(split_count, sizes.tile_count))
    row_size = HEADER_SIZE + 2 * sizes.channel_count
    if is_reduction and (split_count > 1 or problem.sample_count is not None):
        units = 1 if problem.group_size > 1 or split_count == 1 else block_count
        required = block_count + sample_count * units, sample_count * split_count * row_size
    else:
        required = 2 * extra_splits, row_size * extra_splits
    workspace = get_workspace(problem.device_index)
    return Launch(
        binary.bind_grid(block_count, split_count + extra_splits, sample_count),
        (*sizes, *scalars, *binary.trailing_arguments),
        workspace.get_default_buffers(*required),
        partial(workspace.reserve_buffers, *required),
    )


def _choose_split_count(tile_count: int, resident_splits: float, is_reduction: bool) -> int:
    """Fill a whole number of waves of resident programs: a few more would run alone at the end."""
    if is_reduction and tile_count <= 3:  # merging the splits would take longer than the tiles
        return 1
    for wave_count in range(1, 5):
        split_count = int(wave_count * resident_splits)
        if split_count >= min(0.75 * wave_count * resident_splits, tile_count / 4):
            break
    return split_count


@cache
def _count_resident_programs(binary: Binary, device_index: int) -> int:
    """How many programs the device runs at once, as limited by registers and threads."""
    device = torch.cuda.get_device_properties(device_index)
    registers = 8 * divide_up(binary.compiled.n_regs, 8)  # they are allocated in eights
    threads = min(device.max_threads_per_multi_processor, 65536 // max(registers, 1))
    program_threads = binary.compiled.metadata.num_warps * device.warp_size
    return int(device.multi_processor_count * max(1, threads // program_threads))


_lock = threading.Lock()
_seconds_spent = 0.0


@cache
def _get_binary(
    kernel: triton.JITFunction, device_index: int, types: tuple[object, ...], constants: Any
) -> Binary:
    options = COMPILER_OPTIONS | {"num_warps": constants[0].warp_count}
    try:
        with _lock, torch.cuda.device(device_index), _log_if_slow():
            return Binary(kernel, types, constants, options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler can fail in any way
        cause: BaseException = error
        while cause.__cause__ is not None:  # Triton wraps an error once for each calling function
            cause = cause.__cause__
        last_line = (str(cause).strip().splitlines() or [""])[-1]
        raise KernelError(
            f"the Triton kernel '{kernel.__name__}' could not be compiled "
            f"({type(cause).__name__}: {last_line})"
        ) from error


@contextlib.contextmanager
def _log_if_slow() -> Iterator[None]:
    """Log one line at the moment when this process has spent QUIET_SECONDS on compiling."""
    global _seconds_spent
    text = (
        "syncnorm is compiling its GPU kernels. Triton caches them for later runs. "
        "SYNCNORM_KERNELS=aten needs no compiler."
    )
    log_warning = logging.getLogger("syncnorm").warning
    timer = threading.Timer(QUIET_SECONDS - _seconds_spent, log_warning, [text])
    if _seconds_spent < QUIET_SECONDS:
        timer.start()
    start = time.monotonic()
    try:
        yield
    finally:
        timer.cancel()
        _seconds_spent += time.monotonic() - start
