"""The instructions that compute a register from other registers of the same thread."""

from tests.emulator.ptx.operands import (
    Instruction,
    get_bit_width,
    is_float,
    read_operand,
    write_operand,
)

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"lo": "<", "ls": "<=", "hi": ">", "hs": ">="},  # the names for unsigned integers
}
CARRY_IN_OPCODES = ("addc", "subc", "madc")
TO_INTEGER = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
DIRECTED_ROUNDINGS = {"rm": "DOWN", "rp": "UP", "rz": "TOWARD_ZERO"}
FLOAT_TESTS = {
    "finite": "__builtin_isfinite({0})",
    "infinite": "!!__builtin_isinf({0})",
    "number": "{0} == {0}",
    "notanumber": "{0} != {0}",
}
# {f} is the suffix of C's functions for float. Approximate instructions get exact results.
FLOAT_FORMULAS = {
    "abs": "__builtin_fabs{f}({0})",
    "min": "__builtin_fmin{f}({0}, {1})",
    "max": "__builtin_fmax{f}({0}, {1})",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "mad": "__builtin_fma{f}({0}, {1}, {2})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "rcp": "1 / {0}",
    "neg": "-{0}",
    "ex2": "__builtin_exp2({0})",
    "lg2": "__builtin_log2({0})",
    "sin": "__builtin_sin({0})",
    "cos": "__builtin_cos({0})",
    "tanh": "__builtin_tanh({0})",
}
# {bits} is the type's width. Unlike a CPU, a GPU may divide by zero and shift by any amount.
INTEGER_FORMULAS = {
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "div": "{1} ? {0} / {1} : -1",
    "rem": "{1} ? {0} % {1} : -1",
    "neg": "-{0}",
    "not": "~{0}",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) - (64 - {bits}) : {bits}",
    "prmt": "permute_bytes({0}, {1}, {2})",
    "lop3": "apply_truth_table({0}, {1}, {2}, {3})",
}


def translate(instruction):
    if instruction.opcode == "cvt":
        return _translate_conversion(instruction)
    if instruction.type.endswith("x2"):
        return _translate_packed_halves(instruction)
    if instruction.opcode in SPECIAL_FORMS:
        return SPECIAL_FORMS[instruction.opcode](instruction)
    if "sat" in instruction.modifiers:
        raise NotImplementedError("saturation")
    if "cc" in instruction.modifiers or instruction.opcode in CARRY_IN_OPCODES:
        return _add_with_carry(instruction)
    if is_float(instruction.type):
        return instruction.assign(_translate_float_operation(instruction))
    if instruction.opcode in ("mul", "mad"):
        return _multiply_integers(instruction)
    return instruction.assign(_translate_integer_operation(instruction))


def combine_values(opcode, first, second):
    """A C expression for an operation of two values, as in an atomic or a warp's reduction."""
    if opcode in ("min", "max"):
        return INTEGER_FORMULAS[opcode].format(first, second)
    return f"{first} {OPERATORS[opcode]} {second}"


def _translate_float_operation(instruction):
    opcode, sources = instruction.opcode, instruction.read_sources()
    rounding = instruction.find_modifier(DIRECTED_ROUNDINGS)
    if rounding and instruction.type == "f32":
        as_fma = {"fma": "{0}, {1}, {2}", "add": "{0}, 1, {1}", "sub": "{1}, -1, {0}"}
        terms = {**as_fma, "mul": "{0}, {1}, 0"}[opcode].format(*sources)
        return f"compute_directed_fma({terms}, {DIRECTED_ROUNDINGS[rounding]})"
    if opcode in OPERATORS:
        return combine_values(opcode, *sources)
    formula = FLOAT_FORMULAS[opcode]
    if "NaN" in instruction.modifiers:  # Without this modifier, min and max ignore a NaN.
        formula = "{0} != {0} || {1} != {1} ? {0} + {1} : " + formula
    return formula.format(*sources, f="" if instruction.type == "f64" else "f")


def _translate_integer_operation(instruction):
    opcode, sources = instruction.opcode, instruction.read_sources()
    bits, signed = get_bit_width(instruction.type), instruction.type.startswith("s")
    if opcode in INTEGER_FORMULAS:
        return INTEGER_FORMULAS[opcode].format(*sources, bits=bits)
    if opcode in OPERATORS:
        return combine_values(opcode, *sources)

    # The rest move bits. Their amounts and positions are u32, whatever the instruction's type.
    value, *_ = sources
    amounts = [read_operand(operand, "u32") for operand in instruction.operands[2:]]
    if opcode == "shl":
        return f"{amounts[0]} >= {bits} ? 0 : (u64){value} << {amounts[0]}"
    if opcode == "shr":
        all_shifted_out = f"{value} >> {bits - 1}" if signed else "0"
        return f"{amounts[0]} >= {bits} ? {all_shifted_out} : {value} >> {amounts[0]}"
    if opcode == "shf":  # shifts a pair of registers as one
        high, amount = amounts
        wraps = "wrap" in instruction.modifiers
        amount = f"({amount} & 31)" if wraps else f"({amount} > 32 ? 32 : {amount})"
        pair = f"((u64){high} << 32 | {value})"
        return (
            f"{pair} << {amount} >> 32" if "l" in instruction.modifiers else f"{pair} >> {amount}"
        )
    if opcode == "bfe":
        return f"extract_bits({value}, {amounts[0]} & 255, {amounts[1]} & 255, {int(signed)})"
    if opcode == "bfi":
        _, position, length = amounts
        field = f"(((1ULL << {length}) - 1) << {position})"
        return f"({sources[1]} & ~{field}) | ((u64){value} << {position} & {field})"
    raise NotImplementedError(opcode)


def _multiply_integers(instruction):
    first, second, *_ = instruction.read_sources()
    result_type, bits = instruction.type, get_bit_width(instruction.type)
    if "wide" in instruction.modifiers:
        result_type = f"{result_type[0]}{2 * bits}"
        product = f"({result_type}){first} * ({result_type}){second}"
    elif "hi" in instruction.modifiers:
        wide = "unsigned __int128" if result_type.startswith("u") else "__int128"
        product = f"(({wide}){first} * ({wide}){second} >> {bits})"
    else:
        product = f"(u64){first} * (u64){second}"
    if instruction.opcode == "mad":
        product += f" + {read_operand(instruction.operands[3], result_type)}"
    return write_operand(instruction.operands[0], result_type, product)


def _add_with_carry(instruction):
    """One step of arithmetic on long integers. The flag is the function's variable `carry`."""
    bits = get_bit_width(instruction.type)
    if instruction.type.startswith("s") and "hi" in instruction.modifiers:
        raise NotImplementedError("signed products with a carry")
    *factors, last = (read_operand(operand, f"u{bits}") for operand in instruction.operands[1:])
    first = "(unsigned __int128)" + " * ".join(factors)
    first = f"(u{bits})({first} >> {bits if 'hi' in instruction.modifiers else 0})"
    sign = "-" if instruction.opcode.startswith("sub") else "+"
    taken = "carry" if instruction.opcode in CARRY_IN_OPCODES else "0"
    code = f"{{ unsigned __int128 sum = (unsigned __int128){first} {sign} {last} {sign} {taken};"
    if "cc" in instruction.modifiers:
        code += f"carry = sum >> {bits} & 1;"
    return code + instruction.assign("sum") + "}"


def _translate_conversion(instruction):
    target, result_type = instruction.operands[0], instruction.types[0]
    value, *others = instruction.read_sources()
    if result_type.endswith("x2"):
        narrow = f"to_{result_type.removesuffix('x2')}"
        return write_operand(target, "u32", f"(u32){narrow}({value}) << 16 | {narrow}({others[0]})")
    if rounding := instruction.find_modifier(TO_INTEGER):
        value = f"__builtin_{TO_INTEGER[rounding]}({value})"
    if is_float(instruction.type) and not is_float(result_type):
        signed = result_type.startswith("s")
        limit = 2 ** (get_bit_width(result_type) - signed)
        value = f"saturate({value}, {float(-limit if signed else 0)}, {float(limit - 1)})"
    elif "sat" in instruction.modifiers:
        if not is_float(instruction.type):
            raise NotImplementedError("saturation of integers")
        value = f"__builtin_fmin(__builtin_fmax({value}, 0), 1)"
    return write_operand(target, result_type, value)


def _translate_packed_halves(instruction):
    """Runs an instruction on a pair of 16-bit floats as two instructions on single ones."""
    target, *sources = instruction.operands
    modifiers = [modifier.removesuffix("x2") for modifier in instruction.modifiers]
    compares = instruction.opcode == "setp"
    targets = [each.strip() for each in target.split("|")] if compares else ["low", "high"]
    names = [f"half{index}" for index in range(len(sources))]
    code = "{ Register v_low, v_high, v_half0, v_half1, v_half2;"
    for shift, half_target in zip((0, 16), targets, strict=True):
        for name, source in zip(names, sources, strict=True):
            code += write_operand(name, "u16", f"{read_operand(source, 'u32')} >> {shift}")
        code += translate(Instruction(instruction.opcode, modifiers, [half_target, *names]))
    if not compares:
        code += write_operand(target, "u32", "v_low.u16 | (u32)v_high.u16 << 16")
    return code + "}"


def _translate_comparison(instruction):
    target, *operands = instruction.operands
    first, second = (read_operand(operand, instruction.type) for operand in operands[:2])
    test, unordered = instruction.modifiers[0], f"({first} != {first} || {second} != {second})"
    if test in ("nan", "num"):
        result = unordered if test == "nan" else f"!{unordered}"
    elif test not in COMPARISONS:  # "ltu" is "lt", but also true if either value is NaN.
        result = f"({unordered} || {first} {COMPARISONS[test[:2]]} {second})"
    elif test == "ne":  # C's != is true for NaN, and PTX's is not.
        result = f"({first} < {second} || {first} > {second})"
    else:
        result = f"({first} {COMPARISONS[test]} {second})"
    if len(operands) > 2:
        result = combine_values(instruction.modifiers[1], result, read_operand(operands[2], "pred"))
    if instruction.opcode == "setp":
        return write_operand(target, "pred", result)
    result_type = instruction.types[0]
    return write_operand(
        target, result_type, f"({result}) ? {1 if is_float(result_type) else -1} : 0"
    )


def _translate_selection(instruction):
    _, if_true, if_false, condition = instruction.operands
    choices = (read_operand(operand, instruction.type) for operand in (if_true, if_false))
    return instruction.assign(f"{read_operand(condition, 'pred')} ? {' : '.join(choices)}")


def _test_float(instruction):
    test = FLOAT_TESTS[instruction.modifiers[0]].format(*instruction.read_sources())
    return write_operand(instruction.operands[0], "pred", test)


SPECIAL_FORMS = {
    "set": _translate_comparison,
    "setp": _translate_comparison,
    "selp": _translate_selection,
    "testp": _test_float,
}
