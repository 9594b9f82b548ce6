"""Numba utilities for the CPU kernels and the shared-memory transport.

This file does not import Numba.
"""

import builtins
import importlib
from types import BuiltinFunctionType
from typing import Any


def import_numba() -> None:
    """Import Numba, even if the program has replaced `builtins.print`. Call this before any import.

    Training scripts often replace `print` to silence all ranks but one. Numba's import looks the
    function up by its own module and name, and fails if it is not there. So for that moment we
    install a function that has the expected names, and that calls the program's.
    """
    user_print = builtins.print

    def print_wrapper(*values: Any, **options: Any) -> None:
        user_print(*values, **options)

    print_wrapper.__module__, print_wrapper.__name__ = "builtins", "print"
    if not isinstance(user_print, BuiltinFunctionType):
        builtins.print = print_wrapper
    try:
        importlib.import_module("numba")
    finally:
        if builtins.print is print_wrapper:
            builtins.print = user_print
