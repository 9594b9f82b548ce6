import subprocess
import sys

import pytest

SCRIPT = """
import sys
import torch
before = set(sys.modules)
import syncnorm
model = syncnorm.convert(torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.ReLU()), fuse=True)
syncnorm.revert(model)
print(*set(sys.modules) - before)

sys.modules["lightning"] = sys.modules["pytorch_lightning"] = None
try:
    import syncnorm.integrations.lightning
except ImportError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def output_lines():
    command = [sys.executable, "-W", "error", "-c", SCRIPT]
    return subprocess.check_output(command, text=True, timeout=120).splitlines()


def test_importing_and_converting_load_no_compiler_and_no_framework(output_lines):
    loaded = output_lines[0].split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages - {"torch"} == {"syncnorm"}
    assert not [name for name in loaded if name.startswith(("torch._dynamo", "torch._inductor"))]
    assert "torch.distributed.tensor" not in loaded


def test_the_lightning_plugin_says_what_to_install(output_lines):
    assert "pip install lightning" in output_lines[1]
