"""Compile a Triton kernel for declared types, and launch it as Inductor does, with no Python frame.

These names exist in CUDA builds of PyTorch, and only code that runs Triton imports this module.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

current_stream: Callable[[int], int] = torch._C._cuda_getCurrentRawStream
# Takes a shape, strides and a dtype, and allocates on the current device.
empty_on_gpu: Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]
empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

_POINTER_TYPES = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.uint8: "*u8",
}
_LAUNCHER_CODES = {"i32": "i", "u32": "I", "i64": "l", "u64": "K", "fp32": "f", "fp64": "d"}


@dataclass(frozen=True)
class Divisible:
    """The type of an integer or an address that is always a multiple of `divisor`."""

    type: torch.dtype | str
    divisor: int


def create_source(kernel: Any, types: Sequence[Any], constants: Sequence[object]) -> ASTSource:
    """`kernel` takes arguments of `types`, and then `constants`.

    A type is a dtype for a pointer, Triton's name of a scalar type, a `Divisible`, or a tuple.
    """
    attributes = {}

    def translate_type(declared: Any, path: tuple[int, ...]) -> Any:
        if isinstance(declared, tuple):
            items = [translate_type(item, (*path, index)) for index, item in enumerate(declared)]
            return getattr(declared, "_make", tuple)(items)
        if isinstance(declared, Divisible):
            attributes[path] = [["tt.divisibility", declared.divisor]]
            declared = declared.type
        return declared if isinstance(declared, str) else _POINTER_TYPES[declared]

    all_types = *translate_type(tuple(types), ()), *["constexpr"] * len(constants)
    signature = dict(zip(kernel.arg_names, all_types, strict=True))
    constexprs = dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
    return ASTSource(kernel, signature, constexprs, attributes)


class Binary:
    """A kernel that is compiled for the current device and loaded on it. See `create_source`."""

    trailing_arguments = None, None  # Triton appends two scratch pointers, which are unused

    def __init__(
        self,
        kernel: Any,
        types: Sequence[Any],
        constants: Sequence[object],
        options: Mapping[str, object],
    ) -> None:
        source = create_source(kernel, types, constants)
        self.compiled = triton.compile(source, options=dict(options))
        self.compiled._init_handles()
        self._codes = "".join(_list_launcher_codes(tuple(source.signature.values()))) + "OO"

    def bind_grid(self, *grid: int) -> Callable[[tuple[object, ...], int], None]:
        """A function of `(*arguments, *trailing_arguments)`, with tuples flattened, and a stream.

        A pointer argument is an address, a tensor or None.
        """
        metadata = self.compiled.metadata
        launch: Any = torch._C._StaticCudaLauncher._launch_kernel
        bound = functools.partial(
            launch, self.compiled.function, *grid, metadata.num_warps, metadata.shared, self._codes
        )
        vars(bound)["compiled"] = self.compiled  # Triton unloads a kernel that has no reference
        return bound


def _list_launcher_codes(types: tuple[Any, ...]) -> Iterator[str]:
    for name in types:
        if isinstance(name, tuple):
            yield from _list_launcher_codes(name)
        elif name != "constexpr":
            yield "O" if name.startswith("*") else _LAUNCHER_CODES[name]
