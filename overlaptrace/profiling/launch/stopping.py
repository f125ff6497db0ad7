"""`--stop`: ends the job once every rank has been measured, or never can be."""

import time
from collections.abc import Sequence

from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.in_job.report import Report
from overlaptrace.profiling.launch.job import TERMINATE_S, Job
from overlaptrace.profiling.launch.processes import is_running
from overlaptrace.profiling.launch.reports import by_rank
from overlaptrace.profiling.launch.writer import OTHER_NODES_S, LaunchWriter

# How long ranks that are not captured may take to finish the last step.
_LAST_STEP_S = 10


class JobStopper:
    def __init__(self, plan: CapturePlan, writer: LaunchWriter) -> None:
        self.stopped = False
        self._plan, self._writer = plan, writer
        self._done_here_at: float | None = None
        self._done_everywhere_at: float | None = None

    def poll(self, job: Job, reports: Sequence[Report]) -> None:
        if self._writer.problem or any(map(self._is_hopeless, reports)):
            job.end(TERMINATE_S)
            self.stopped = True
        elif self.is_done(reports) and not self._awaits_last_step(reports):
            job.release([report.pid for report in reports if report.paused])
            self.stopped = True

    def is_done(self, reports: Sequence[Report]) -> bool:
        """Whether the job is needed no longer, on this node or any other."""
        ranks = by_rank(reports).values()
        passed_over = [r for r in reports if r.outcome == "not_chosen" and r.rank is not None]
        if ranks:
            is_done_here = all(map(self._writer.is_measured, ranks))
        else:
            is_done_here = any(r.paused or self._plan.last_step is None for r in passed_over)
        if not is_done_here:
            return False
        self._done_here_at = self._done_here_at or time.monotonic()
        waited_s = time.monotonic() - self._done_here_at
        world_size = max(report.world_size or 0 for report in reports)
        patience_s = OTHER_NODES_S + (self._plan.duration_s or 0)
        return waited_s > patience_s or self._writer.all_are_measured(world_size)

    def _awaits_last_step(self, reports: Sequence[Report]) -> bool:
        self._done_everywhere_at = self._done_everywhere_at or time.monotonic()
        if (
            self._plan.last_step is None
            or time.monotonic() > self._done_everywhere_at + _LAST_STEP_S
        ):
            return False
        return any(r.steps_seen and not r.paused and is_running(r.pid) for r in reports)

    def _is_hopeless(self, report: Report) -> bool:
        size = report.world_size
        return report.outcome == "failed" or not (size is None or self._plan.chosen_ranks(size))
