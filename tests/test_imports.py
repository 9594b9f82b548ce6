"""What `import syncnorm` loads."""

import subprocess
import sys

import pytest

import syncnorm

PROGRAM = """
import sys, syncnorm
assert not {"syncnorm.diagnostics", "syncnorm.conversion.patch"} & set(sys.modules)
assert set(syncnorm.__all__) <= set(dir(syncnorm))
assert syncnorm.diagnostics.findings.Finding
from syncnorm import *
assert all(map(callable, (check, monitor, patch, summary, verify)))
"""


def test_diagnostics_and_patching_load_on_first_use():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=200)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'chekc'"):
        _ = syncnorm.chekc
