import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and a limit on address space")
def test_no_file_crashes_the_reader_or_takes_too_much(tmp_path, full, seed):
    sizes = (50_000, 2**25) if full else (1000, 2**16)
    command = [sys.executable, "-W", "error", "-m", "tests.stress.fuzz_stored_moments", tmp_path]
    root = Path(__file__).parents[2]
    subprocess.run([*command, str(seed), *map(str, sizes)], cwd=root, check=True)
