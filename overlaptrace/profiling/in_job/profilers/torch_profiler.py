"""A capture with torch.profiler."""

import mmap
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch.profiler import ProfilerActivity

from ..identity import RankInfo, in_process_group
from ..plan import CaptureError, CapturePlan
from .base import Profiler
from .gloo_calls import CallRanges, can_mark_calls, describe_default_group
from .stacks import Stacks

_LOG_LEVEL = "KINETO_LOG_LEVEL"
_NO_LOG = "6"
_WARNINGS = "2"
_KERNEL = re.compile(rb'"cat":\s*"[kK]ernel"')
_NO_KERNELS = (
    "CUDA was profiled, but the trace has no kernels: CUPTI did not start, or the GPU was idle. "
    "Kineto gives its reason in the job's standard error. The usual ones are another profiler "
    "such as nsys or DCGM, a driver older than torch's CUDA, and a lack of permission to profile."
)


class _Profile(torch.profiler.profile):
    default_group: str | None = None
    """A better description of it than `default_pg`."""

    def _get_distributed_info(self) -> Any:
        info = super()._get_distributed_info()  # type: ignore[no-untyped-call]
        for group in (info or {}).get("pg_config", []):
            if group.get("pg_desc") == "default_pg" and self.default_group is not None:
                group["pg_desc"] = self.default_group
        return info


class TorchProfiler(Profiler):
    def __init__(self, plan: CapturePlan, info: RankInfo, folder: Path) -> None:
        super().__init__()
        if not torch.profiler.kineto_available():
            raise CaptureError(
                f"this build of torch {torch.__version__} has no Kineto, without which its "
                "profiler writes no usable trace. Use another build, such as the one on PyPI."
            )
        self._info = info
        self._target = folder / f"rank-{info.rank}.json"
        self._prepared = self._running = False
        self._calls: CallRanges | None = None
        self._stacks = Stacks() if plan.stacks else None
        self._profile = _Profile(
            activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if info.cuda else [])],
            # Shapes are the only source of gloo's message sizes, but recording them makes the
            # heap grow with every step.
            record_shapes=not (info.cuda or plan.marks_transfers),
            with_stack=plan.stacks,
            experimental_config=_config(sync_events=info.cuda and plan.sync_events),
        )
        _profilers.add(self)

    def prepare(self) -> None:
        # Kineto's log is the only place that says why CUPTI failed.
        with _kineto_log(_WARNINGS if self._info.cuda else _NO_LOG), _without_inductor():
            self._profile.prepare_trace()
        self._prepared = True
        if in_process_group():
            self._profile.default_group = describe_default_group()
            if not self._info.cuda and can_mark_calls():
                self._calls = CallRanges(self)

    def start(self) -> None:
        self._start_trace()
        if self._stacks is not None:
            self._stacks.start()
        super().start()

    def _start_trace(self) -> None:
        self._prepared = False
        self._profile.start_trace()
        self._running = True

    def stop(self) -> None:
        super().stop()
        calls, self._calls = self._calls, None
        if calls is not None:
            calls.remove()
        if self._stacks is not None:
            self._stacks.stop()
        self._running = False
        self._profile.stop_trace()

    def save(self) -> list[Path]:
        self._profile.export_chrome_trace(str(self._target))
        if not self._target.exists():  # Kineto reports a failed write only in its log.
            raise CaptureError(
                f"torch.profiler wrote no trace in {self._target.parent}; is that disk full?"
            )
        if self._info.cuda and not _has_kernels(self._target):
            raise CaptureError(_NO_KERNELS)
        if self._stacks is not None:
            self._stacks.add_to(self._target, self._profile)
        return [self._target]

    def discard(self) -> None:
        self.close_step()
        if self._prepared:
            self._start_trace()  # The only way out of Kineto's warm-up.
        if self._running:
            self.stop()

    def begin_range(self, name: str) -> object:
        # record_function is an operator, which the job's dispatch modes and tracers would see.
        return torch._C._autograd._record_function_with_args_enter(name)

    def end_range(self, handle: Any) -> None:
        torch._C._autograd._record_function_with_args_exit(handle)


def _config(*, sync_events: bool) -> Any:
    """As much of the wanted configuration as this release of torch knows."""
    options: dict[str, Any] = {"enable_cuda_sync_events": sync_events, "profile_all_threads": True}
    while options:
        with suppress(TypeError):
            return torch._C._profiler._ExperimentalConfig(**options)
        options.popitem()
    return None


def _has_kernels(trace: Path) -> bool:
    with trace.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return _KERNEL.search(content) is not None


def _after_fork() -> None:
    """A data loader's worker would go on recording, and growing, for the rest of its life."""
    if any(profiler._running for profiler in _profilers):
        torch._C._autograd._enable_record_function(False)


_profilers = WeakSet[TorchProfiler]()
os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def _kineto_log(level: str) -> Iterator[None]:
    """Sets the level, unless the user has. Kineto reads it once, as it first starts."""
    chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, level)
    try:
        yield
    finally:
        if not chosen:
            del os.environ[_LOG_LEVEL]


@contextmanager
def _without_inductor() -> Iterator[None]:
    """torch.profiler would take seconds to import the compiler, to ask if it uses CUDA graphs."""
    lazy = vars(torch).get("_lazy_modules")
    if "torch._inductor" in sys.modules or not (isinstance(lazy, set) and "_inductor" in lazy):
        yield
        return
    lazy.remove("_inductor")
    try:
        yield
    finally:
        lazy.add("_inductor")
