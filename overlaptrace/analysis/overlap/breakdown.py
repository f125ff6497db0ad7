"""What lies under two parts of the step budget: compute by kernel, and idle time by host range."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.analysis.overlap.host_ranges import HostStretches
from overlaptrace.analysis.overlap.steps import working
from overlaptrace.analysis.overlap.timeline import Timelines
from overlaptrace.model.results import (
    OTHER_KERNELS,
    OTHER_RANGES,
    IdleTime,
    KernelTime,
    RankFigures,
)
from overlaptrace.support.arrays import (
    Ints,
    group_numbers,
    lines_in,
    places_by_total,
    runs,
    sums_by,
)
from overlaptrace.support.lookup import encode, numbers_in, numbers_of

# A table has a value for each name and step, so it keeps fewer names the more steps there are.
_MOST_VALUES = 20_000
_FEWEST_NAMES, _MOST_NAMES = 16, 200
_SUMS = pl.col("^.*(_ns|calls)$").sum()


class Breakdown(NamedTuple):
    """Sums over a batch's timelines, by `launch`, `step` and `name`.

    `working_ns` is the part of `time_ns` that lies in working steps.
    """

    kernels: pl.DataFrame
    """Also by `category`. Of its `calls`, `side_calls` are off the stream that computes most."""
    idle: pl.DataFrame


def breakdown_of(
    timelines: Timelines, figures: Sequence[RankFigures], stretches: HostStretches
) -> Breakdown:
    steps = timelines.host_steps.select("launch", "step", works=is_working(figures))

    def summed(times: pl.DataFrame, *keys: str) -> pl.DataFrame:
        return (
            times.hstack(steps[times["at"]])
            .with_columns(working_ns=pl.col("time_ns") * pl.col("works"))
            .group_by("launch", "step", *keys)
            .agg(_SUMS)
        )

    starts, ends = stretches.starts, stretches.ends
    idle_ns = ends - starts - timelines.busy.covered(starts, ends)
    idle = idle_times(timelines, stretches, stretches.lines.with_columns(cause=0, time_ns=idle_ns))
    return Breakdown(summed(_kernel_times(timelines), "name", "category"), summed(idle, "name"))


def is_working(figures: Sequence[RankFigures]) -> NDArray[np.bool_]:
    """For each step of each entry, whether it is one of the `working` ones."""
    chosen = [np.zeros(len(entry.steps), bool) for entry in figures]
    for entry, own in zip(figures, chosen, strict=True):
        own[working(entry)] = True
    return np.concatenate(chosen)


def idle_times(timelines: Timelines, stretches: HostStretches, lines: pl.DataFrame) -> pl.DataFrame:
    """Sums idle time by `cause`, by the `name` of the host's range, and by the step (`at`).

    `lines` are those of the stretches, or of parts of them, each with its `cause` and `time_ns`.
    """
    lines = _largest(timelines, lines.filter(pl.col("time_ns") > 0), len(stretches.names) - 1)
    return lines.with_columns(name=pl.Series(stretches.names).gather(lines["key"]))


def _kernel_times(timelines: Timelines) -> pl.DataFrame:
    """The time of compute kernels by short name, in the step that enqueued them."""
    rows = np.flatnonzero(timelines.is_compute & (timelines.row_steps >= 0))
    times = timelines.ends[rows] - timelines.starts[rows]
    names, codes = timelines.kernels
    categories, category_codes = encode(timelines.rows["category"])
    lines = pl.select(
        at=timelines.row_steps[rows].astype(np.int32),
        key=(codes[rows] * len(categories) + category_codes[rows]).astype(np.int32),
        cause=0,
        time_ns=times,
        calls=1,
        side_calls=_is_aside(timelines, rows, times),
    )
    lines = _largest(timelines, lines, len(names) * len(categories))
    name, category = np.divmod(lines["key"].to_numpy(), len(categories))
    return lines.with_columns(
        name=pl.Series([*names, OTHER_KERNELS]).gather(name),
        category=pl.Series(categories, dtype=pl.String).gather(category),
    )


def _is_aside(timelines: Timelines, rows: Ints, times: Ints) -> NDArray[np.bool_]:
    """Whether each of these rows is off the stream on which its timeline computes most."""
    owners, streams = timelines.row_timelines[rows], numbers_of(timelines.rows["stream"])[rows]
    firsts = runs(owners, streams)
    places = places_by_total(owners[firsts], streams[firsts], np.add.reduceat(times, firsts))
    return np.repeat(places > 0, np.diff(firsts, append=len(rows)))


def _largest(timelines: Timelines, lines: pl.DataFrame, other: int) -> pl.DataFrame:
    """Sums lines by step (`at`), `cause` and `key`. In each timeline and cause, the keys with the
    least time become `other`. They come in that order: the largest key first."""
    keys = "at", "cause", "key"
    lines = lines.group_by(keys).sum().cast(pl.Int64)
    steps, causes, codes, times = numbers_in(lines, *keys, "time_ns")
    owners = timelines.step_timelines[steps]
    groups = group_numbers(owners, causes)
    most = _most_names(np.diff(timelines.first_steps))[owners]
    pairs = group_numbers(groups, codes)
    has_time = sums_by(pairs, times, len(pairs))[pairs] > 0
    places = np.where(has_time, np.minimum(places_by_total(groups, codes, times), most), most)
    lines = lines.with_columns(key=np.where(places < most, codes, other))
    return lines[np.lexsort((steps, places, groups))].group_by(keys, maintain_order=True).sum()


def _most_names(steps: Ints | int) -> Ints:
    return np.asarray(np.clip(_MOST_VALUES // steps, _FEWEST_NAMES, _MOST_NAMES))


def job_kernels(breakdowns: Sequence[Breakdown], ranks: Sequence[RankFigures]) -> list[KernelTime]:
    """Each kernel in the mean step of the mean rank, longest first."""
    steps, times = _working_steps(ranks), pl.concat(own.kernels for own in breakdowns)
    return [
        KernelTime(
            name=total["name"],
            category=total["category"],
            time_ns=round(total["working_ns"] / steps),
            calls=total["calls"] / steps,
            on_side_stream=total["side_calls"] == total["calls"],
            step_time_ns=by_step,
        )
        for total, by_step in _merged(times, ranks, name=OTHER_KERNELS, category=None)
    ]


def job_idle(breakdowns: Sequence[Breakdown], ranks: Sequence[RankFigures]) -> list[IdleTime]:
    """Idle time under each host range in the mean step of the mean rank, longest first."""
    steps, times = _working_steps(ranks), pl.concat(own.idle for own in breakdowns)
    return [
        IdleTime(
            range=total["name"], time_ns=round(total["working_ns"] / steps), step_time_ns=by_step
        )
        for total, by_step in _merged(times, ranks, name=OTHER_RANGES)
    ]


def _working_steps(ranks: Sequence[RankFigures]) -> int:
    return sum(len(entry.steps[working(entry)]) for entry in ranks)


def _merged(
    times: pl.DataFrame, ranks: Sequence[RankFigures], **other: str | None
) -> Iterator[tuple[dict[str, Any], list[list[int]]]]:
    """Each key's sums, and its mean over ranks for each launch and step. The key `other` is last,
    and takes the smallest."""
    recorded = Counter((entry.launch, step.step) for entry in ranks for step in entry.steps)
    steps, keys = sorted(recorded), list(other)
    kept = (
        times.filter(pl.col("name") != other["name"])
        .group_by(keys)
        .agg(pl.sum("working_ns"))
        .sort(-pl.col("working_ns"), *keys)
        .head(int(_most_names(len(steps))))
        .select(*keys, place=pl.int_range(pl.len()))
    )
    times = times.join(kept, on=keys, how="left", nulls_equal=True)
    times = times.with_columns(pl.col("place").fill_null(kept.height))
    launches, numbers = np.array(steps).T
    columns = lines_in([launches, numbers], numbers_in(times, "launch", "step"))
    grid = np.zeros((kept.height + 1, len(steps)))
    np.add.at(grid, (times["place"].to_numpy(), columns), times["time_ns"].to_numpy())
    means = np.rint(grid / [recorded[step] for step in steps]).astype(np.int64)
    by_launch = np.split(means, runs(launches)[1:], axis=1)
    names = [*kept.select(keys).iter_rows(named=True), other]
    totals = times.group_by("place").agg(_SUMS).sort("place")
    for total in totals.filter(pl.col("working_ns") > 0).iter_rows(named=True):
        yield total | names[total["place"]], [own[total["place"]].tolist() for own in by_launch]
