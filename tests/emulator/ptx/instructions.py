"""The instructions for control flow, memory and the cooperation of threads.

The generated statements may use their function's variables `address`, `lanes` and `scratch`.
"""

from tests.emulator.ptx import arithmetic
from tests.emulator.ptx.operands import (
    SHARED_BASE,
    get_bit_width,
    read_operand,
    split_operands,
    split_vector,
    to_c_name,
    to_c_type,
    translate_address,
    write_operand,
)

# Threads run one at a time and memory has no caches, so these have nothing to do.
NO_OP_OPCODES = ("membar", "fence", "createpolicy", "prefetch", "nanosleep", "griddepcontrol")
ASSERTION_FUNCTIONS = ("__assertfail", "vprintf")
REDUCTIONS = ("add", "min", "max", "and", "or", "xor")


def translate(instruction):
    """C statements with the effect of one instruction."""
    if instruction.opcode in NO_OP_OPCODES:
        return ""
    return HANDLERS.get(instruction.opcode, arithmetic.translate)(instruction)


def get_callee(instruction):
    """The function that an instruction calls, if that needs a translation too."""
    if instruction.opcode != "call":
        return None
    name = next(operand for operand in instruction.operands if not operand.startswith("("))
    return None if name in ASSERTION_FUNCTIONS else name


def _translate_call(instruction):
    if (name := get_callee(instruction)) is None:
        return 'emu_abort_kernel("a failed assertion", 0);'
    # The result and the arguments are variables, which the callee gets by address.
    lists = (operand[1:-1] for operand in instruction.operands if operand.startswith("("))
    variables = [
        f"(char*){to_c_name(variable)}" for each in lists for variable in split_operands(each)
    ]
    return f"{to_c_name(name)}({', '.join(variables)});"


def _translate_barrier(instruction):
    if instruction.find_modifier(("red", "arrive")):
        raise NotImplementedError("barriers that reduce or do not wait")
    return "emu_exchange_in_warp(0);" if "warp" in instruction.modifiers else "emu_barrier();"


def _compute_checked_address(operand, modifiers, size):
    """Sets `address`, and checks that a GPU would allow an access of `size` bytes there."""
    code = f"address = {translate_address(operand, modifiers)};"
    if "param" not in modifiers:
        code += f'if (address % {size}) emu_abort_kernel("a misaligned access", address);'
    if "global" in modifiers:
        code += f"emu_check_bounds(address, {size});"
    return code


def _parse_memory_operands(instruction):
    """Whether an instruction loads, the registers that it loads or stores, and where."""
    loads, (first, second, *_) = instruction.opcode.startswith("ld"), instruction.operands
    return (True, split_vector(first), second) if loads else (False, split_vector(second), first)


def _translate_load_store(instruction):
    loads, registers, location = _parse_memory_operands(instruction)
    member = to_c_type(instruction.type)
    code = _compute_checked_address(
        location, instruction.modifiers, len(registers) * get_bit_width(member) // 8
    )
    for index, register in enumerate(registers):
        cell = f"(({member}*)address)[{index}]"
        code += (
            write_operand(register, member, cell)
            if loads
            else f"{cell} = {read_operand(register, member)};"
        )
    return code


def _translate_matrix_load_store(instruction):
    loads, registers, location = _parse_memory_operands(instruction)
    transposed = int("trans" in instruction.modifiers)
    row_address = translate_address(location, instruction.modifiers)
    code = f"lanes = emu_exchange_in_warp({row_address} - {SHARED_BASE});"
    for index, register in enumerate(registers):
        low, high = (
            f"*get_matrix_element(lanes, {index}, {transposed}, {half})" for half in (0, 1)
        )
        if loads:
            code += write_operand(register, "u32", f"{low} | (u32){high} << 16")
        else:
            value = read_operand(register, "u32")
            code += f"{low} = {value}; {high} = {value} >> 16;"
    return code + "emu_exchange_in_warp(0);"  # Wait until all lanes have finished the access.


def _translate_atomic(instruction):
    # `red` is `atom` without a result.
    target, location, *operands = ["_"] * (instruction.opcode == "red") + instruction.operands
    member, values = (
        to_c_type(instruction.type),
        [read_operand(each, instruction.type) for each in operands],
    )
    old, cell = f"scratch.{member}", f"*({member}*)address"
    if "exch" in instruction.modifiers:
        new = values[0]
    elif "cas" in instruction.modifiers:
        new = f"{old} == {values[0]} ? {values[1]} : {old}"
    else:
        new = arithmetic.combine_values(instruction.find_modifier(REDUCTIONS), old, values[0])
    code = _compute_checked_address(location, instruction.modifiers, get_bit_width(member) // 8)
    return f"{code} {old} = {cell}; {cell} = {new};" + write_operand(target, instruction.type, old)


def _convert_address(instruction):
    """Shared and local memory have addresses of their own. All others are the host's."""
    (value,) = instruction.read_sources()
    if "local" in instruction.modifiers:
        value = f"get_stack_address({value})"
    elif "shared" in instruction.modifiers:
        value += f" {'-' if 'to' in instruction.modifiers else '+'} {SHARED_BASE}"
    return instruction.assign(value)


def _translate_move(instruction):
    """Copies a register, packs several into one, or unpacks one into several."""
    targets, sources = map(split_vector, instruction.operands)
    if len(targets) == len(sources):
        return write_operand(
            targets[0], instruction.type, read_operand(sources[0], instruction.type)
        )
    whole = to_c_type(instruction.type)
    bits = get_bit_width(whole) // max(len(targets), len(sources))
    if len(sources) > 1:
        parts = (
            f"(u64){read_operand(part, f'u{bits}')} << {i * bits}" for i, part in enumerate(sources)
        )
        return write_operand(targets[0], whole, " | ".join(parts))
    parts = (
        write_operand(part, f"u{bits}", f"scratch.u64 >> {i * bits}")
        for i, part in enumerate(targets)
    )
    return f"scratch.u64 = {read_operand(sources[0], whole)};" + "".join(parts)


def _translate_shuffle(instruction):
    target, _, in_range = (part.strip() for part in instruction.operands[0].partition("|"))
    mode = instruction.find_modifier(("up", "down", "bfly", "idx")).upper()
    sources = ", ".join(instruction.read_sources()[:3])
    flag = to_c_name(in_range) if in_range else "scratch"
    return write_operand(target, "u32", f"shuffle(SHUFFLE_{mode}, {sources}, &{flag})")


def _reduce_over_warp(instruction):
    """`redux` and `vote`, for a warp in which all lanes take part."""
    member = to_c_type(instruction.type)
    total, value = f"scratch.{member}", f"({member})lanes[lane]"
    if instruction.opcode == "redux":
        own = read_operand(instruction.operands[1], instruction.type)
        combined = arithmetic.combine_values(instruction.find_modifier(REDUCTIONS), total, value)
    else:
        own = read_operand(instruction.operands[1], "pred")
        votes = {"any": f"| {value}", "all": f"& {value}", "ballot": f"| {value} << lane"}
        combined = f"{total} {votes[instruction.find_modifier(votes)]}"
    return (
        f"lanes = emu_exchange_in_warp({own}); scratch.u64 = lanes[0];"
        f"for (int lane = 1; lane < 32; lane++) {total} = {combined};" + instruction.assign(total)
    )


HANDLERS = {
    "bra": lambda instruction: f"goto {to_c_name(instruction.operands[0])};",
    "ret": lambda instruction: "return;",
    "exit": lambda instruction: "return;",
    "trap": lambda instruction: 'emu_abort_kernel("a trap", 0);',
    "call": _translate_call,
    "bar": _translate_barrier,
    "barrier": _translate_barrier,
    "ld": _translate_load_store,
    "st": _translate_load_store,
    "ldmatrix": _translate_matrix_load_store,
    "stmatrix": _translate_matrix_load_store,
    "atom": _translate_atomic,
    "red": _translate_atomic,
    "cvta": _convert_address,
    "mov": _translate_move,
    "shfl": _translate_shuffle,
    "redux": _reduce_over_warp,
    "vote": _reduce_over_warp,
}
