"""PTX's types and operands, and the C expressions that read and write them."""

import math
import re
import struct
from typing import NamedTuple

HALF_TYPES = ("f16", "bf16")
SHARED_BASE = "(u64)emu_shared_memory"

# The address of each variable and parameter, as a C expression. A process translates one kernel.
addresses = {}


class Instruction(NamedTuple):
    """For `add.rn.f32 %f1, %f2, %f3`: "add", ["rn", "f32"], and the three registers."""

    opcode: str
    modifiers: list[str]
    operands: list[str]

    @classmethod
    def parse(cls, text):
        head, rest = re.match(r"([\w.:]+)\s*(.*)", text, re.S).groups()
        opcode, *modifiers = head.split(".")
        return cls(opcode, modifiers, split_operands(rest))

    @property
    def types(self):
        return [m for m in self.modifiers if re.fullmatch(r"[bsuf]\d+|pred|bf16|b?f16x2", m)]

    @property
    def type(self):
        """The type of the sources. Where the result has another, that is the first of `types`."""
        return self.types[-1]

    def read_sources(self):
        return [read_operand(operand, self.type) for operand in self.operands[1:]]

    def assign(self, expression):
        return write_operand(self.operands[0], self.type, expression)

    def find_modifier(self, choices):
        """The first modifier that is among `choices`, or None."""
        return next((modifier for modifier in self.modifiers if modifier in choices), None)


def to_c_name(name):
    return "v_" + re.sub(r"\W", "_", name)


def split_operands(text):
    """Splits at the commas that are outside all brackets."""
    parts = re.findall(r"(?:\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,])+", text)
    return [part.strip() for part in parts if part.strip()]


def split_vector(operand):
    """The registers of a vector such as `{%r1, %r2}`, or else the operand alone."""
    return split_operands(operand[1:-1]) if operand.startswith("{") else [operand]


def is_float(ptx_type):
    return "f" in ptx_type


def to_c_type(ptx_type):
    """The member of `Register` that holds this type. 16-bit floats are held as their bits."""
    if ptx_type == "pred":
        return "u64"
    if ptx_type in HALF_TYPES:
        return "u16"
    if ptx_type.endswith("x2"):
        return "u32"
    return ptx_type.replace("b", "u")


def get_bit_width(ptx_type):
    return int(to_c_type(ptx_type)[1:])


def read_operand(operand, ptx_type):
    if ptx_type in HALF_TYPES:
        return f"from_{ptx_type}({read_operand(operand, 'u16')})"
    if operand.startswith("!"):
        return "!" + read_operand(operand[1:], ptx_type)
    member = to_c_type(ptx_type)
    if re.match(r"-?\d", operand):
        return f"({member})({_translate_literal(operand, is_float(member))})"
    if special := re.fullmatch(r"%(n?tid|n?ctaid)\.([xyz])", operand):
        return f"({member})emu_thread->{special[1]}[{'xyz'.index(special[2])}]"
    if operand == "%laneid":
        return "emu_thread->laneid"
    if operand == "%globaltimer":
        return "emu_read_timer()"
    if operand == "WARP_SZ":
        return "32"
    if operand in addresses:
        return f"({member}){addresses[operand]}"
    return f"{to_c_name(operand)}.{member}"


def _translate_literal(text, as_float):
    # PTX writes a float as its bits: 0f3F800000 is 1 in f32.
    bits = re.fullmatch(r"0[fFdD]([0-9A-Fa-f]{8}|[0-9A-Fa-f]{16})", text)
    if bits is None:
        return text.rstrip("U") + ("" if as_float or "." in text else "ULL")
    if not as_float:
        return f"0x{bits[1]}ULL"
    (value,) = struct.unpack(">f" if len(bits[1]) == 8 else ">d", bytes.fromhex(bits[1]))
    if math.isnan(value):
        return '__builtin_nan("")'
    if math.isinf(value):
        return "-__builtin_inf()" if value < 0 else "__builtin_inf()"
    return value.hex()


def write_operand(operand, ptx_type, expression):
    if operand == "_":
        return ""
    register, member = to_c_name(operand), to_c_type(ptx_type)
    if ptx_type in HALF_TYPES:
        return f"{register}.u64 = to_{ptx_type}({expression});"
    if ptx_type == "pred":
        return f"{register}.u64 = ({expression}) & 1;"
    if is_float(member):
        return f"{register}.{member} = {expression};"
    # An integer is extended to the whole register, since it may be read at a greater width.
    return f"{register}.{member[0]}64 = ({member})({expression});"


def translate_address(operand, modifiers):
    """The host address that an operand such as `[%rd1+8]` names."""
    base, offset = re.fullmatch(r"\[\s*([^+\s\]]+)\s*(?:\+\s*(-?\w+))?\s*\]", operand).groups("0")
    if any(modifier.startswith("shared") for modifier in modifiers):
        return f"({SHARED_BASE} + (u32)({read_operand(base, 'u32')} + {offset}))"
    if "local" in modifiers:
        return f"get_stack_address({read_operand(base, 'u32')} + {offset})"
    return f"({read_operand(base, 'u64')} + {offset})"
