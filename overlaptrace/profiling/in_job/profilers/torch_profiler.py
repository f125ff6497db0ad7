"""A capture with torch.profiler."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakSet

import torch
from torch.profiler import ProfilerActivity, record_function

from overlaptrace.profiling.in_job.profilers.base import RankInfo, step_name
from overlaptrace.runs.folder import move_into_place

_LOG_LEVEL = "KINETO_LOG_LEVEL"
_NO_LOG = "6"


class TorchProfiler:
    def __init__(self, subject: RankInfo, folder: Path) -> None:
        self._target = folder / f"rank-{subject.rank}.json"
        self._step: record_function | None = None
        self._prepared = self._running = False
        self._profile = torch.profiler.profile(
            activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if subject.cuda else [])],
            # Shapes are the only source of gloo's message sizes, but recording them makes the
            # heap grow with every step.
            record_shapes=not (subject.cuda or subject.marks_transfers),
            experimental_config=torch._C._profiler._ExperimentalConfig(
                profile_all_threads=True, enable_cuda_sync_events=subject.cuda
            ),
        )
        _profilers.add(self)

    def prepare(self) -> None:
        with _quiet_kineto(), _without_inductor():
            self._profile.prepare_trace()
        self._prepared = True

    def start(self) -> None:
        self._prepared = False
        self._profile.start_trace()
        self._running = True

    def open_step(self, number: int) -> None:
        self._step = record_function(step_name(number))
        self._step.__enter__()

    def close_step(self) -> None:
        step, self._step = self._step, None
        if step is not None:
            step.__exit__(None, None, None)

    def stop(self) -> None:
        self._running = False
        self._profile.stop_trace()

    def save(self) -> None:
        # Kineto puts the path into the trace unescaped, and reports a failed write only in its
        # log. So it writes under a plain name, and the file is then moved into place.
        with tempfile.TemporaryDirectory(prefix="overlaptrace-") as scratch:
            exported = Path(scratch, self._target.name)
            self._profile.export_chrome_trace(str(exported))
            if not exported.exists():
                raise OSError(f"torch.profiler wrote no trace in {scratch}; is that disk full?")
            move_into_place(exported, self._target)

    def discard(self) -> None:
        self.close_step()
        if self._prepared:
            self.start()  # The only way out of Kineto's warm-up.
        if self._running:
            self.stop()


def _after_fork() -> None:
    """A data loader's worker would go on recording, and growing, for the rest of its life."""
    if any(profiler._running for profiler in _profilers):
        torch._C._autograd._enable_record_function(False)


_profilers = WeakSet[TorchProfiler]()
os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def _quiet_kineto() -> Iterator[None]:
    """Kineto reads its level once, and by default logs every start and stop."""
    chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, _NO_LOG)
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
