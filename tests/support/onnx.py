"""Import the test dependency that has no build for every supported Python."""

import importlib
import sys

import pytest


def import_onnxruntime():
    """The module. The test skips only on a Python for which onnxruntime has no build."""
    if sys.version_info >= (3, 15):
        return pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    return importlib.import_module("onnxruntime")
