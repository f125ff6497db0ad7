"""The recorder that `record` attaches to each process of a job that imports torch."""

import atexit
import multiprocessing.util
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from overlaptrace.profiling.in_job.election import is_elected
from overlaptrace.profiling.in_job.identity import in_process_group
from overlaptrace.profiling.in_job.iterations import IterationEnds
from overlaptrace.profiling.in_job.plan import PLAN_FILE, REPORT_SUFFIX, CapturePlan, Report
from overlaptrace.profiling.in_job.recorder import Recorder
from overlaptrace.runs.folder import write_json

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
        self._plan = msgspec.json.decode((scratch / PLAN_FILE).read_bytes(), type=CapturePlan)
        self.recorder = self._open()
        iterations = IterationEnds(lambda: self.recorder.step())
        self.hooks = [
            register_optimizer_step_pre_hook(_uncompiled(iterations.before_step)),
            register_optimizer_step_post_hook(_uncompiled(iterations.after_step)),
        ]
        atexit.register(self._close)
        multiprocessing.util.register_after_fork(self, _Attachment._after_fork)

    def _open(self) -> Recorder:
        recorder = Recorder(self._plan, self._tell)
        recorder.open(at_step_start=False, is_elected=lambda: is_elected(self._scratch))
        return recorder

    def _close(self) -> None:
        self.recorder.close()

    def _after_fork(self) -> None:
        """A launcher's forked children are the ranks. A rank's own children are not."""
        self.recorder.close()
        if not (in_process_group() or self.recorder.report.steps_seen):
            self.recorder = self._open()
            self.recorder.obstacle = _FORKED if self._plan.profiler == "nsight" else None
            # Such a child leaves without running atexit.
            multiprocessing.util.Finalize(None, self._close, exitpriority=0)

    def _tell(self, report: Report) -> None:
        with suppress(FileNotFoundError):  # The job has outlived `record`.
            write_json(self._scratch / f"{os.getpid()}{REPORT_SUFFIX}", report)


def _uncompiled(hook: Callable[..., None]) -> Callable[..., None]:
    """A compiled optimiser step goes unseen: tracing the hook could break the compilation."""

    def unless_compiling(*arguments: object) -> None:
        if not torch.compiler.is_compiling():
            hook(*arguments)

    return unless_compiling


_attachments: list[_Attachment] = []


def attach(scratch: str) -> None:
    _attachments.append(_Attachment(Path(scratch)))


def hand_over() -> Recorder | None:
    """Under `record`, its recorder, which from now on takes its steps from the caller."""
    for attachment in _attachments:
        for hook in attachment.hooks:
            hook.remove()
        attachment.recorder.notice(_HANDED_OVER)
        return attachment.recorder
    return None
