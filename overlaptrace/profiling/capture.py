"""`overlaptrace.capture`: profiles part of a training or serving loop from inside it."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from overlaptrace.profiling.in_job.plan import (
    CapturePlan,
    Outcome,
    Report,
    check_profiler,
    choose_ranks,
    choose_span,
    why_nothing_came,
)
from overlaptrace.profiling.in_job.profilers.base import ProfilerName

if TYPE_CHECKING:
    from overlaptrace.profiling.in_job.recorder import Recorder

_BLOCK = "the block of overlaptrace.capture"
_log = logging.getLogger("overlaptrace")


class Capture:
    """What `with overlaptrace.capture(...)` gives."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def step(self) -> None:
        """Marks the end of one step and the start of the next."""
        self._recorder.step()


@contextmanager
def capture(
    folder: str | os.PathLike[str],
    *,
    profiler: ProfilerName = "torch",
    ranks: Iterable[int] | None = None,
    skip: int | None = None,
    steps: int | None = None,
    delay: float | None = None,
    duration: float | None = None,
) -> Iterator[Capture]:
    """Captures `steps` steps (default 8) after the first `skip` (default 5) into `folder`.

    Or captures `duration` seconds, `delay` seconds from now, whether or not steps are marked.
    Every rank passes the same arguments; `ranks` chooses those that are profiled.

    Unusable arguments raise InputError. Any other failure is logged, and the job goes on.
    """
    check_profiler(profiler)
    plan = CapturePlan(
        folder=str(Path(folder).absolute()),
        profiler=profiler,
        ranks=choose_ranks(ranks),
        span=choose_span(skip, steps, delay, duration, time.time()),
    )
    from overlaptrace.profiling.in_job.attach import hand_over
    from overlaptrace.profiling.in_job.recorder import Recorder

    attached = hand_over()
    recorder = attached or Recorder(plan, _Messages(plan).tell)
    if attached is None:
        recorder.open(at_step_start=True)
    try:
        yield Capture(recorder)
    finally:
        recorder.close()
        if recorder.report.outcome is Outcome.WAITING:
            recorder.give_up(
                why_nothing_came(recorder.plan.span, recorder.report.steps_seen, _BLOCK)
                or "step() was never called. Call it after each step, or give a duration."
            )


class _Messages:
    def __init__(self, plan: CapturePlan) -> None:
        self._plan = plan
        self._said: set[str] = set()

    def tell(self, report: Report) -> None:
        messages = [f"overlaptrace: {notice}" for notice in report.notices]
        if report.problem is not None:
            messages.append(f"overlaptrace gave up its capture: {report.problem}")
        if report.rank == 0 and (absent := self._plan.absent_ranks(report)):
            messages.append(f"overlaptrace: {absent}")
        for message in messages:
            if message not in self._said:
                self._said.add(message)
                _log.warning("%s", message)
