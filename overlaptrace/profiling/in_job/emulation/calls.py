"""One call of a stand-in group, and the ranges that show it to the profiler."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..plan import PROFILER_VARIABLE
from ..profilers.nsight_profiler import nvtx_functions
from .values import Fill


@dataclass(frozen=True, kw_only=True)
class Call:
    collective: str
    size_bytes: int
    """The whole buffer, as nccl-tests counts it."""
    time_ns: float
    channels: int
    fields: str
    """Its group, and its number or peer, as ` key=value`."""
    device: torch.device
    fills: list[Fill]
    result: list[Tensor]

    @property
    def range_name(self) -> str:
        return f"emulated:{self.collective} bytes={self.size_bytes}{self.fields}"


@contextmanager
def marked(name: str) -> Iterator[None]:
    """A range on this thread, if a profiler may be recording."""
    begin: Any
    end: Any
    if torch.autograd.profiler._is_profiler_enabled:
        begin = torch._C._autograd._record_function_with_args_enter
        end = torch._C._autograd._record_function_with_args_exit
    elif nvtx := _nvtx():
        begin, end = nvtx
    else:
        yield
        return
    handle: Any = begin(name)
    try:
        yield
    finally:
        end(handle)


@cache
def _nvtx() -> tuple[Callable[[str], object], Callable[[Any], None]] | None:
    return nvtx_functions() if os.environ.get(PROFILER_VARIABLE) == "nsight" else None
