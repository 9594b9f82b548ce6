"""The disk cache of compiled functions. Damaged machine code crashes, so children load it."""

import os
import subprocess
import sys

DAMAGES = {
    "zeroed": lambda data: data[:1024] + bytes(512) + data[1536:],
    "flipped": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
}
PROGRAM = """
import ctypes, sys
from syncnorm.numba_support.compiling import compile_callback

def create_multiplier(factor):
    def multiply(value: int) -> int:
        return value * factor
    return multiply

for factor, name in enumerate(sys.argv[1:]):
    address = compile_callback(create_multiplier(factor), name)
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(7) == 7 * factor
"""


def test_damaged_entries_are_rebuilt_and_then_trusted(tmp_path):
    names, cache = [*DAMAGES, "swapped", "intact"], tmp_path / "cache"
    (tmp_path / "program.py").write_text(PROGRAM)

    def run_program():
        """The identity of each entry's file afterwards, which changes when it is rewritten."""
        command = [sys.executable, tmp_path / "program.py", *names]
        subprocess.run(command, env={**os.environ, "NUMBA_CACHE_DIR": str(cache)}, check=True)
        return {
            name: (find_entry(name).stat().st_ino, find_entry(name).stat().st_mtime_ns)
            for name in names
        }

    def find_entry(name):
        (path,) = cache.rglob(f"*_{name}_*")
        return path

    first = run_program()
    for name, damage in DAMAGES.items():
        find_entry(name).write_bytes(damage(find_entry(name).read_bytes()))
    find_entry("swapped").write_bytes(find_entry("intact").read_bytes())
    second = run_program()
    assert [name for name in names if second[name] == first[name]] == ["intact"]
    assert run_program() == second
