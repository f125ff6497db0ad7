"""Keeps a race in torch from aborting a rank that has finished its work.

A gloo thread takes the GIL to free the tensors of its last collective, and aborts the process if
Python is shutting down by then. `destroy_process_group` does not wait for that thread while
anything else holds the group, as a DeviceMesh or an import made by `torch.optim` does.
"""

import atexit
import time
from functools import cache

_PAUSE_S = 0.1


@cache
def pause_at_exit() -> None:
    atexit.register(time.sleep, _PAUSE_S)
