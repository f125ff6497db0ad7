"""Makes a CPU's peak memory follow what tensors hold, so that it can be compared across sizes.

glibc keeps what large tensors free, and reuses it so poorly that under FSDP the peak can grow with
the number of ranks. So for the first steps, whose peak is reported, it gives all of that back.
"""

import ctypes
import os
import platform
from pathlib import Path

# The first step with the optimiser's state. Later ones are timed, and must not fault in pages.
MEASURED_STEPS = 2
# From malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_SMALL_BYTES = 32 << 10
_GLIBCS_LARGEST_BYTES = 32 << 20


def return_freed_memory() -> bool:
    """False where nothing was changed: with a GPU, whose allocator counts, or without glibc."""
    if Path("/dev/nvidiactl").exists() or platform.libc_ver()[0] != "glibc":
        return False
    _keep_below(_SMALL_BYTES)
    os.register_at_fork(after_in_child=keep_freed_memory)
    return True


def keep_freed_memory() -> None:
    """As glibc does by itself once it has seen large tensors freed."""
    _keep_below(_GLIBCS_LARGEST_BYTES)


def _keep_below(size: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, size)
    libc.mallopt(_TRIM_THRESHOLD, 2 * size)
