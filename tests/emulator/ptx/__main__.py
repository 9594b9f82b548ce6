"""python -m tests.emulator.ptx FILE KERNEL LIBRARY: compiles one kernel of a PTX file for the host.

This file reads the structure of the PTX: its variables, functions, registers and labels.
"""

import re
import subprocess
import sys
from pathlib import Path

from tests.emulator.ptx import instructions
from tests.emulator.ptx.operands import (
    Instruction,
    addresses,
    get_bit_width,
    read_operand,
    split_operands,
    to_c_name,
    to_c_type,
)

MODULE_VARIABLE = re.compile(r"(?m)^(?:\.(?:extern|visible|weak) )?\.(?:global|const|shared) [^;]*")
# The type, name, length and initial value of a variable or a parameter.
DECLARATION = re.compile(
    r"\.([bsuf]\d+)\s+(?:\.ptr.*?\d+\s+)?([\w$%]+)\s*(?:\[(\d*)\])?\s*(=.*)?$", re.S
)
# The next brace, label or statement of a function's body.
TOKEN = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)")


class Translation:
    def __init__(self, ptx):
        ptx = re.sub(r"//.*", "", ptx)
        # Line numbers and the sections at the end are for debuggers.
        self.ptx = re.sub(r"(?m)^\s*\.(loc|file)\s.*$", "", ptx).split("\t.section")[0]
        self.static_shared_bytes = 0
        self.functions = {}  # C source by name, with each function after those that it calls

    def generate_c_source(self, kernel):
        variables = [self.declare_variable(text) for text in MODULE_VARIABLE.findall(self.ptx)]
        sizes = self.add_function(kernel)
        arguments = ", ".join(f"arguments[{index}]" for index in range(len(sizes)))
        lines = [
            f'#include "{Path(__file__).with_name("prelude.h")}"',
            f"enum {{ DYNAMIC_SHARED_START = {self.static_shared_bytes} }};",
            *variables,
            *self.functions.values(),
            # `load_kernel` in native/kernels.cpp looks these up.
            f"int static_shared_bytes = {self.static_shared_bytes};",
            f"int parameter_count = {len(sizes)};",
            f"int parameter_sizes[] = {{{', '.join(map(str, sizes))}}};",
            f"void entry(void** arguments) {{ {to_c_name(kernel)}({arguments}); }}",
        ]
        return "\n".join(lines)

    def declare_variable(self, text):
        """The C declaration of a variable. One in shared memory gets only an offset there."""
        ptx_type, name, length, value = DECLARATION.search(text).groups()
        if ".shared" not in text:
            addresses[name] = f"(u64){to_c_name(name)}"
            storage = "static" if ".global" in text or ".const" in text else ""
            array = f"{to_c_type(ptx_type)} {to_c_name(name)}[{length or 1}]"
            value = value if value and "{" in value else ""
            return f"{storage} {array} __attribute__((aligned(16))) {value};"
        if length == "":  # The launch gives its size.
            addresses[name] = "DYNAMIC_SHARED_START"
        else:
            addresses[name] = str(self.static_shared_bytes)
            self.static_shared_bytes += (get_byte_size(text) + 15) // 16 * 16
        return ""

    def add_function(self, name):
        """Translates a function and its callees. Returns the sizes of its parameters.

        The C function gets the address of each parameter, and first that of its result, if any.
        """
        listed = r"\(([^)]*)\)"
        pattern = rf"\.(?:entry|func)\s+(?:{listed})?\s*{re.escape(name)}\s*{listed}[^{{;]*\{{"
        if (header := re.search(pattern, self.ptx)) is None:
            sys.exit(f"There is no PTX for {name}.")
        parameters = split_operands(header[1] or "") + split_operands(header[2])
        names = [DECLARATION.search(parameter)[2] for parameter in parameters]
        addresses.update({each: f"(u64){to_c_name(each)}" for each in names})
        signature = ", ".join(f"char* {to_c_name(each)}" for each in names)
        lines = [f"static void {to_c_name(name)}({signature}) {{"]
        lines.append("u64 address, carry, *lanes; Register scratch;")
        depth = 1
        for brace, label, statement in map(re.Match.groups, TOKEN.finditer(self.ptx, header.end())):
            if brace:
                lines.append(brace)
                depth += 1 if brace == "{" else -1
            else:
                lines.append(
                    f"{to_c_name(label)}:;"
                    if label
                    else self.translate_statement(statement.strip())
                )
            if depth == 0:
                break
        self.functions[name] = "\n".join(lines)
        return list(map(get_byte_size, parameters))

    def translate_statement(self, text):
        if not text or text.startswith(".pragma"):
            return ""
        if text.startswith(".reg"):
            return f"Register {', '.join(map(to_c_name, list_registers(text)))};"
        if text.startswith("."):
            return self.declare_variable(text)
        if guarded := re.match(r"@(!?[%\w]+)\s+(.*)", text, re.S):
            predicate = read_operand(guarded[1], "pred")
            return f"if ({predicate}) {{ {self.translate_statement(guarded[2])} }}"
        instruction = Instruction.parse(text)
        if (callee := instructions.get_callee(instruction)) and callee not in self.functions:
            self.add_function(callee)
        try:
            return instructions.translate(instruction)
        except Exception as error:
            sys.exit(f"The emulator cannot translate {text!r}: {error!r}")


def get_byte_size(declaration):
    ptx_type, _, length, _ = DECLARATION.search(declaration).groups()
    return get_bit_width(ptx_type) // 8 * int(length or 1)


def list_registers(declaration):
    """`.reg .b32 %r<2>, x` declares %r0, %r1 and x."""
    for name in split_operands(re.sub(r"\.reg\s*\.\w+", "", declaration)):
        if numbered := re.fullmatch(r"(.*)<(\d+)>", name):
            yield from (f"{numbered[1]}{number}" for number in range(int(numbered[2])))
        else:
            yield name


def main(file, kernel, library):
    source = Translation(Path(file).read_text()).generate_c_source(kernel)
    # Inputs are small, so optimizing would take longer than it saves. Integers must wrap around,
    # and only the PTX may fuse a multiplication with an addition.
    flags = ["-O0", "-fwrapv", "-ffp-contract=off", "-w", "-pipe", "-shared", "-fPIC"]
    temporary = Path(f"{library}.tmp")
    command = ["gcc", *flags, "-xc", "-", "-lm", "-o", temporary]
    subprocess.run(command, input=source, text=True, check=True)
    temporary.replace(library)


if __name__ == "__main__":
    main(*sys.argv[1:])
