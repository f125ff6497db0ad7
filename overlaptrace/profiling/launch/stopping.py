"""`--stop`: decides when every rank has been measured, or never can be."""

import time
from collections.abc import Sequence

from overlaptrace.profiling.in_job.plan import CapturePlan
from overlaptrace.profiling.in_job.report import Report
from overlaptrace.profiling.launch.processes import is_running
from overlaptrace.profiling.launch.reports import by_rank
from overlaptrace.profiling.launch.writer import OTHER_NODES_S, LaunchWriter

# How long ranks that are not captured may take to finish the last step.
_LAST_STEP_S = 10
# A rank that counts more steps than its peers do would hold them up for ever.
_LONGEST_PAUSE_S = 300


class StopRule:
    def __init__(self, plan: CapturePlan, writer: LaunchWriter) -> None:
        self._plan, self._writer = plan, writer
        self._done_here_at: float | None = None
        self._done_everywhere_at: float | None = None

    def is_due(self, reports: Sequence[Report]) -> bool:
        """False for a job that is ending by itself: it has finished, and may look so."""
        if not any(map(is_at_work, reports)):
            return False
        paused_ns = min((r.time_ns for r in reports if r.paused), default=time.time_ns())
        if self.is_hopeless(reports) or time.time_ns() - paused_ns > _LONGEST_PAUSE_S * 1e9:
            return True
        return self.is_done(reports) and not self._awaits_last_step(reports)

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

    def is_hopeless(self, reports: Sequence[Report]) -> bool:
        sizes = {report.world_size for report in reports if report.world_size is not None}
        return (
            self._writer.problem is not None
            or any(report.outcome == "failed" for report in reports)
            or not all(map(self._plan.chosen_ranks, sizes))
        )


def is_at_work(report: Report) -> bool:
    """Whether the process is a rank that has not begun to exit."""
    return report.is_rank and report.progress == "working" and is_running(report.pid)
