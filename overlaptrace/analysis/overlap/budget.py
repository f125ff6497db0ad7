"""The step budget: each moment of a step is compute, exposed communication, a copy, or idle."""

from collections.abc import Sequence

import numpy as np

from overlaptrace.analysis.overlap.steps import working
from overlaptrace.analysis.overlap.timeline import Timelines
from overlaptrace.model.results import RankFigures, StepBudget


def step_budgets(timelines: Timelines) -> list[StepBudget]:
    """One for each step, with the gap before it. Compute goes first, then communication."""
    starts, ends = timelines.windows
    sets = timelines.compute, timelines.comm - timelines.compute, timelines.busy
    covered = [spans.covered(starts, ends) for spans in sets]
    covered[1] += covered[0]
    totals = np.stack([*covered, ends - starts]).reshape(4, 2, -1).sum(axis=1)
    return [_budget(*row) for row in totals.T.tolist()]


def _budget(compute: int, with_comm: int, busy: int, whole: int) -> StepBudget:
    return StepBudget(
        step_ns=whole,
        compute_ns=compute,
        exposed_ns=with_comm - compute,
        copy_ns=busy - with_comm,
        idle_ns=whole - busy,
    )


def mean_budget(entries: Sequence[RankFigures]) -> StepBudget:
    """The plain mean over ranks and working steps."""
    budgets = filter(None, (step.budget for each in entries for step in each.steps[working(each)]))
    parts = np.array([(b.compute_ns, b.exposed_ns, b.copy_ns, b.idle_ns) for b in budgets], float)
    # Rounding the running totals keeps the parts' sum equal to the step.
    return _budget(*map(round, parts.mean(axis=0).cumsum().tolist()))
