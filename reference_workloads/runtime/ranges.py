"""Named ranges for whichever profiler is recording; next to free when none is."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

_NO_RANGE = nullcontext()


def label(name: str) -> AbstractContextManager[None]:
    """A range on the calling thread. Around a launch, it names the work in the results."""
    if torch.autograd.profiler._is_profiler_enabled:
        return _torch_range(name)
    if os.environ.get("OVERLAPTRACE_PROFILER") == "nsight":
        return _nvtx_range(name)
    return _NO_RANGE


def with_fields(name: str, **fields: object) -> str:
    """`name key=value ...`, without unknown values. Profilers export a range's name only."""
    return " ".join([name, *(f"{key}={item}" for key, item in fields.items() if item is not None)])


@contextmanager
def _torch_range(name: str) -> Iterator[None]:
    # The same event as record_function, which goes through the dispatcher and so gives up the
    # GIL twice. Between stream threads that costs far more than the range itself.
    record = torch._C._autograd._record_function_with_args_enter(name)
    try:
        yield
    finally:
        torch._C._autograd._record_function_with_args_exit(record)


@contextmanager
def _nvtx_range(name: str) -> Iterator[None]:
    # The nvtx package keeps every distinct name for good, and task names are all distinct.
    # torch's binding does not, but exists only in CUDA builds. Elsewhere the names are kept,
    # which is why NVTX is used only for the length of a capture.
    push: Callable[[str], object]
    pop: Callable[[], object]
    if torch.backends.cuda.is_built():
        push, pop = torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop
    else:
        import nvtx  # Here, so that with a CUDA build the workloads need nothing but torch.

        push, pop = nvtx.push_range, nvtx.pop_range
    push(name)
    try:
        yield
    finally:
        pop()
