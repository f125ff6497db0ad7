"""The median step, which only the JSON gives: `step_time_ns` and its kin, and a side's own keys.

It leaves out the time between steps, and whatever is in fewer than half of them. Where the numbers
of calls repeat in a cycle, the median is taken over whole cycles. See `typical` for what is shown.
"""

from collections.abc import Callable, Sequence
from statistics import median

from overlaptrace.model.results import RankFigures, StepFigures, working_steps
from overlaptrace.support.grouping import grouped

Sample = list[StepFigures]
"""One or more consecutive steps on every rank. Its value is their mean."""


def median_steps(
    launches: Sequence[Sequence[RankFigures]], figure: Callable[[Sample], float | None]
) -> list[float]:
    """For each launch that has the figure, its median over the launch's samples."""
    found = ([figure(sample) for sample in _samples(launch)] for launch in launches)
    known = ([value for value in values if value is not None] for values in found)
    return [median(values) for values in known if values]


def _samples(launch: Sequence[RankFigures]) -> list[Sample]:
    steps = _by_step(launch)
    communicating = [ranks for ranks in steps if any(step.comm_ns for step in ranks)]
    length = _cycle_length(launch)
    if length is None and 0 < 2 * len(communicating) <= len(steps):
        length = len(steps)
    if length is None:
        return communicating or steps
    return [
        [step for ranks in steps[first : first + length] for step in ranks]
        for first in range(0, len(steps) - length + 1, length)
    ]


def _cycle_length(launch: Sequence[RankFigures]) -> int | None:
    """After how many steps their numbers of calls repeat, if these differ and repeat at all."""
    counts = [sum(map(_calls, ranks)) for ranks in _by_step(launch)]
    letters = {count: chr(position) for position, count in enumerate(set(counts))}
    pattern = "".join(map(letters.__getitem__, counts))
    length = pattern.find(pattern[: (len(pattern) + 1) // 2], 1)
    return length if length > 1 and pattern[length:] == pattern[:-length] else None


def _calls(step: StepFigures) -> int:
    return int(step.comm_ns > 0) if step.comm_rows is None else step.comm_rows


def _by_step(launch: Sequence[RankFigures]) -> list[list[StepFigures]]:
    steps = grouped((step for entry in launch for step in working_steps(entry)), lambda s: s.step)
    return [steps[number] for number in sorted(steps)]
