"""What the emulator cannot show: the Triton kernels' grids, and what ptxas makes of them."""

import math
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from syncnorm.backends import activations, selection
from syncnorm.backends.activations import Activation
from syncnorm.errors import SyncNormError

if sys.platform != "linux" or torch.version.cuda is None:
    pytest.skip("Triton comes only with the CUDA build of torch on Linux", allow_module_level=True)

import triton
from triton.backends.compiler import GPUTarget

from syncnorm.backends.triton import forward, launches, tiling
from syncnorm.torch_internals.triton import create_source

RESIDENT_PROGRAMS = 528
RELU = Activation(activations.RELU)
slow = pytest.mark.slow


def describe_problem(shape, dtype, is_channels_last, **options):
    samples, channels, inner = shape[0], shape[1], math.prod(shape[2:])
    block = (samples * inner, channels, 1) if is_channels_last else (samples, channels, inner)
    return launches.Problem(0, block, dtype, **{"activation": RELU} | options)


def list_launches(problem, rank_count=8):
    """The variant and the grid of each launch of a training step. Nothing is compiled."""
    recorded = []

    def get_binary(kernel, device_index, types, constants):
        def bind_grid(*grid):
            recorded.append(((kernel, types, constants), grid))

        return SimpleNamespace(bind_grid=bind_grid, trailing_arguments=())

    with mock.patch.multiple(
        launches,
        _get_binary=get_binary,
        _count_resident_programs=lambda *arguments: RESIDENT_PROGRAMS,
        get_workspace=mock.Mock(),
    ):
        launches.prepare_moments.__wrapped__(problem)
        source = forward.FROM_MESSAGES.value
        launches.prepare_normalize.__wrapped__(problem, source, message_count=rank_count)
        launches.prepare_gradient_sums.__wrapped__(problem)
        launches.prepare_input_gradient.__wrapped__(problem, True)
    return recorded


def compile_variant(variant, capability, directory):
    """The PTX, the bytes that a thread spills, and the labels and instructions of the SASS."""
    kernel, types, constants = variant
    options = launches.COMPILER_OPTIONS | {"num_warps": constants[0].warp_count}
    target = GPUTarget("cuda", capability, 32)
    compiled = triton.compile(create_source(kernel, types, constants), target, options)
    path = directory / "kernel.cubin"
    path.write_bytes(compiled.asm["cubin"])
    usage, listing = (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout
        for command in (
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path],
            [triton.knobs.nvidia.nvdisasm.path, "--print-code", path],
        )
    )
    spilled_bytes = sum(int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("STACK", "LOCAL"))
    lines = re.findall(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", listing, re.MULTILINE)
    sass = [label or instruction for label, instruction in lines]
    return SimpleNamespace(
        ptx=compiled.asm["ptx"], spilled_bytes=spilled_bytes, sass=sass, usage=usage
    )


def find_data_loop(sass):
    """The instructions of the innermost loop that loads data. The others compute in float64."""
    loops = []
    for end, instruction in enumerate(sass):
        target = re.search(r"BRA.*`\((\.L_\w+)\)", instruction)
        if target and (start := sass.index(target[1])) < end:
            loops.append([line for line in sass[start : end + 1] if not line.startswith(".L_")])
    data_loops = [
        loop
        for loop in loops
        if any("LDG" in line for line in loop)
        and any("FFMA" in line for line in loop)
        and not any(re.search(r"\bD(ADD|MUL|FMA)\b", line) for line in loop)
    ]
    return min(data_loops, key=len)


def count_instructions_per_element(loop, tensor_count, itemsize):
    """The compiler may unroll the loop, so elements are counted from the loaded bytes."""
    sizes = {"128": 16, "64": 8, "U16": 2, "U8": 1}
    suffixes = [re.search(r"LDG\.E\.?(128|64|U16|U8)?", line) for line in loop]
    loaded_bytes = sum(sizes.get(match[1], 4) for match in suffixes if match)
    return len(loop) * tensor_count * itemsize / loaded_bytes


def test_the_cpu_and_integers_raise():
    with pytest.raises(SyncNormError, match="need a CUDA device"):
        selection.load("triton", torch.device("cpu"), torch.float32)
    with pytest.raises(SyncNormError, match="kernels take"):
        selection.load("triton", torch.device("cuda"), torch.int32)


def test_the_interpreter_is_never_the_default(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.delenv(selection.VARIABLE, raising=False)
    monkeypatch.setattr(selection, "_chosen", {})
    assert selection.get_backend(torch.device("cuda"), torch.float32).name == "aten"


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.integers(1, 2**20), st.integers(1, 2**34), st.sampled_from([2, 4, 8]), st.data())
def test_tile_offsets_and_indices_fit_in_32_bits(channel_count, inner, itemsize, data):
    tile = tiling.choose_tile(channel_count, inner, itemsize)
    last_offset = ((tile.rows - 1) * channel_count + tile.channels - 1) * inner + tile.columns
    assert last_offset <= 2**31
    sizes = tiling.compute_sizes((1, channel_count, inner), 1, tile)
    index = data.draw(st.integers(0, 2**31 - 1))
    assert sizes.multiplier < 2**32
    assert index * sizes.multiplier >> sizes.shift == index // sizes.tiles_per_row


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("channel_count", [1, 3, 64])
def test_few_channels_fill_the_device(channel_count, is_channels_last):
    problem = describe_problem((32, channel_count, 224, 224), torch.float32, is_channels_last)
    program_counts = [math.prod(grid) for _, grid in list_launches(problem)]
    assert len(program_counts) == 4 and min(program_counts) > RESIDENT_PROGRAMS / 4


def test_layers_and_batch_sizes_share_their_variants():
    shapes = (8, 64, 56, 56), (3, 72, 57, 55), (2**15, 64, 256, 256)
    first, *others = (
        [variant for variant, _ in list_launches(describe_problem(shape, torch.bfloat16, True))]
        for shape in shapes
    )
    assert others == [first, first]


@slow
@pytest.mark.parametrize(
    ("shape", "dtype", "is_channels_last", "limit"),
    [
        ((32, 256, 56, 56), torch.bfloat16, True, 15),
        ((32, 256, 56, 56), torch.float16, True, 15),
        ((32, 256, 56, 56), torch.float32, True, 15),
        ((32, 256, 56, 56), torch.bfloat16, False, 18),
        ((32, 256, 56, 56), torch.float32, False, 18),
        ((32, 1024, 14, 14), torch.bfloat16, False, 18),
        ((32, 2048, 7, 7), torch.bfloat16, False, 30),
        ((32, 2048, 7, 7), torch.float32, False, 30),
    ],
)
def test_data_loops_have_few_instructions(tmp_path, shape, dtype, is_channels_last, limit):
    step = list_launches(describe_problem(shape, dtype, is_channels_last))
    for (variant, _), tensor_count in zip(step, (1, 1, 2, 2), strict=True):
        binary = compile_variant(variant, 90, tmp_path)
        loop, name = find_data_loop(binary.sass), variant[0].__name__
        assert binary.spilled_bytes == 0, name
        assert count_instructions_per_element(loop, tensor_count, dtype.itemsize) <= limit, name
        assert not [line for line in loop if re.search("MUFU|CALL", line)], "a division"
        if math.prod(shape[2:]) % 8 == 0:
            assert all(".128" in line for line in loop if re.search("LDG|STG", line)), name


@slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("shape", "dtype", "is_channels_last", "kind"),
    [
        ((8, 64, 56, 56), torch.bfloat16, True, activations.SILU),
        ((8, 24, 28, 28), torch.float16, False, activations.HARDSWISH),
        ((2, 512, 7, 7), torch.bfloat16, False, activations.SILU),
        ((8, 12, 56, 56), torch.float64, True, activations.LEAKY_RELU),
        ((8, 64, 28, 28), torch.float32, True, activations.GELU),
    ],
)
def test_masked_variants_do_not_spill(tmp_path, shape, dtype, is_channels_last, kind, capability):
    options = {"activation": Activation(kind), "has_mask": True, "has_residual": True}
    for variant, _ in list_launches(describe_problem(shape, dtype, is_channels_last, **options)):
        binary = compile_variant(variant, capability, tmp_path)
        assert binary.spilled_bytes == 0, variant[0].__name__
        assert "approx.ftz.f64" not in binary.ptx, "it has only the digits of float32"
        assert not re.search(r"(atom|red)\.\S*\.b?f\d\d", binary.ptx), "their order would vary"
