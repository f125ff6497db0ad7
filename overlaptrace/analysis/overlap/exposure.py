"""The ranked table of where one rank's communication is exposed."""

from bisect import bisect_right
from collections.abc import Iterable

import polars as pl

from overlaptrace.model.explanation import Exposure, Location
from overlaptrace.model.results import RankFigures
from overlaptrace.model.trace import DURATION

_KEY = ("label", "collective", "group", "cause")


def moment(
    figures: RankFigures, start_ns: int, end_ns: int, kernels: Iterable[str | None]
) -> Location:
    """A stretch of a rank's timeline, in the step that the device was then running."""
    position = bisect_right(figures.steps, start_ns, key=lambda step: step.start_ns or 0) - 1
    step = figures.steps[max(position, 0)]
    offset = start_ns - (step.start_ns or 0)
    return Location(
        launch=figures.launch,
        rank=figures.rank,
        device=figures.device,
        step=step.step if 0 <= offset <= step.duration_ns else None,
        start_ns=start_ns,
        end_ns=end_ns,
        offset_ns=offset
        if 0 <= offset <= step.duration_ns
        else start_ns - (figures.steps[0].start_ns or 0),
        kernels=[name for name in kernels if name is not None],
    )


def exposures(figures: RankFigures, stretches: pl.DataFrame) -> list[Exposure]:
    """A step can gain no more than the compute that has no communication beside it yet."""
    free = pl.DataFrame(
        [(step.step, max(0, step.compute_ns - step.hidden_ns)) for step in figures.steps]
        + [(None, figures.compute_ns - figures.hidden_ns)],
        {"step": pl.Int64, "free_ns": pl.Int64},
        orient="row",
    )
    bounds = (
        stretches.group_by(*_KEY, "step")
        .agg(exposed_ns=DURATION.sum())
        .join(free, on="step", nulls_equal=True)
        .group_by(_KEY)
        .agg(pl.col("exposed_ns").sum(), bound=pl.min_horizontal("exposed_ns", "free_ns").sum())
    )
    longest = stretches.group_by(_KEY).agg(
        pl.col("start_ns", "end_ns", "name", "next_kernel").get(DURATION.arg_max())
    )
    return [
        Exposure(
            launch=figures.launch,
            rank=figures.rank,
            device=figures.device,
            **{key: row[key] for key in _KEY},
            exposed_ns=row["exposed_ns"],
            gain_bound_ns=row["bound"],
            next_kernel=row["next_kernel"],
            longest=moment(
                figures, row["start_ns"], row["end_ns"], (row["name"], row["next_kernel"])
            ),
        )
        for row in bounds.join(longest, on=_KEY, nulls_equal=True).iter_rows(named=True)
    ]
