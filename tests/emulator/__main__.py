"""python -m tests.emulator COMMAND...: runs a command, and its children, on emulated GPUs."""

import os
import sys

from tests.emulator.build import Unavailable, create_environment

if len(sys.argv) < 2:
    sys.exit(__doc__)
try:
    os.execvpe(sys.argv[1], sys.argv[1:], create_environment())
except Unavailable as reason:
    sys.exit(f"The CUDA emulator cannot run here: {reason}")
