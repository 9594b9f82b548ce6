"""What a process holds."""

import ctypes
import gc
import os
from pathlib import Path
from typing import NamedTuple

# Allocators wander by a few pages. Over a million exchanges this is four bytes for each.
MEMORY_SLACK = 4 << 20


class Footprint(NamedTuple):
    memory: int
    descriptors: int
    segments: int

    @classmethod
    def now(cls):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # glibc keeps freed memory resident, which is no leak
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        mapped = Path("/proc/self/maps").read_text().count("/memfd:syncnorm-")
        return cls(resident, len(os.listdir("/proc/self/fd")), mapped)

    def assert_flat_since(self, earlier):
        assert self.memory <= earlier.memory + MEMORY_SLACK, (earlier, self)
        assert self.descriptors <= earlier.descriptors, (earlier, self)
        assert self.segments <= earlier.segments, (earlier, self)
