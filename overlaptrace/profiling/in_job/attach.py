"""The recorder that `record` attaches to each process of a job that imports torch."""

import atexit
import multiprocessing.util
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from .checkout import Checkout
from .departure import Departure
from .election import is_elected
from .emulation import memory
from .emulation.plan import EmulationPlan
from .identity import in_process_group, peak_memory_bytes
from .plan import CaptureError, CapturePlan
from .recorder import Recorder
from .report import append_report
from .step_hooks import StepHooks

_HANDED_OVER = (
    "The script calls overlaptrace.capture: it marks the steps, and the options of `record` "
    "decide the rest."
)
_FORKED = (
    "nsys does not follow a process that was forked without an exec. Start the ranks with "
    "torchrun or the spawn method, or use the torch profiler."
)


class _Attachment:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._plan = CapturePlan.read(scratch)
        self._forked = self._measures_memory = False
        self._emulation_problem: Callable[[], str | None] = lambda: None
        self.recorder = self._open()
        if self._plan.emulation is not None:
            self._emulate(self._plan.emulation)
        self.hooks = StepHooks(self._plan, lambda: self.recorder.step())
        atexit.register(self._close)
        multiprocessing.util.register_after_fork(self, _Attachment._after_fork)

    def _emulate(self, plan: EmulationPlan) -> None:
        from .emulation.launchers import start_one_process
        from .emulation.stages import StageShapes
        from .emulation.start import Emulator

        start_one_process(self.recorder.notice)
        shapes = StageShapes(plan.rank, self._scratch)
        emulator = Emulator(replace(plan, rank=shapes.rank), lambda text: self.recorder.note(text))
        shapes.install()
        self._emulation_problem = emulator.problem
        # A time window may open at any step, or see none.
        self._measures_memory = self._plan.skip > 0 and memory.return_freed_memory()

    def _open(self) -> Recorder:
        recorder = Recorder(
            self._plan,
            self._scratch,
            partial(append_report, self._scratch),
            check=self._check,
            after_step=self._after_step,
        )
        self.departure = Departure(self._scratch, recorder)
        if self._plan.stoppable:
            self.departure.watch()
        recorder.open(at_step_start=False, is_elected=lambda: is_elected(self._scratch))
        return recorder

    def _after_step(self, steps_seen: int) -> None:
        if self._measures_memory and steps_seen == min(memory.MEASURED_STEPS, self._plan.skip):
            self.recorder.update(peak_memory_bytes=peak_memory_bytes())
            memory.keep_freed_memory()
        self.departure.after_step(steps_seen)

    def _check(self) -> None:
        if self._forked and self._plan.profiler == "nsight":
            raise CaptureError(_FORKED)
        if problem := self._emulation_problem():
            raise CaptureError(problem)
        checkout = Checkout.read(self._scratch)
        if checkout is not None and (problem := checkout.wrong_file(self._scratch)):
            raise CaptureError(problem)

    def _close(self) -> None:
        self.recorder.update(progress="leaving")
        self.recorder.close()
        if (error := getattr(sys, "last_value", None)) is not None:
            self.recorder.update(error="".join(traceback.format_exception_only(error)).strip())
        if self.departure.is_asked and in_process_group():
            dist.destroy_process_group()  # The script never came to its own call.

    def _after_fork(self) -> None:
        """A launcher's forked children are the ranks. A rank's own children are not."""
        self.recorder.close()
        if not (in_process_group() or self.recorder.report.steps_seen):
            self._forked = True
            self.recorder = self._open()
            # Such a child leaves without running atexit.
            multiprocessing.util.Finalize(None, self._close, exitpriority=0)


_attachments: list[_Attachment] = []


def attach(scratch: str) -> None:
    _attachments.append(_Attachment(Path(scratch)))


def wait_for_peers() -> None:
    for attachment in _attachments:
        attachment.departure.wait_for_peers()


def hand_over() -> Recorder | None:
    """The attached recorder, which from now on takes its steps from the caller."""
    for attachment in _attachments:
        attachment.hooks.remove()
        attachment.recorder.notice(_HANDED_OVER)
        return attachment.recorder
    return None
