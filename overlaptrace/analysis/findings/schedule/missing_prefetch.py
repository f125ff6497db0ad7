"""Weights that are gathered only once the layer before has finished."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.order import Prefetch
from overlaptrace.analysis.changes.selection import launched_in_ranges, range_names
from overlaptrace.analysis.findings.context import SHARDS_DATA, Context
from overlaptrace.analysis.findings.pattern import Pattern, main_axis, places
from overlaptrace.analysis.findings.schedule.one_hardware_queue import needlessly_serial
from overlaptrace.analysis.findings.selectors import selector_for_calls

_PASS = ("launch", "rank", "device", "step", "group", "phase")


def find(context: Context) -> Iterator[Pattern]:
    gathers = context.bursts.filter(
        SHARDS_DATA, pl.col("phase").ne_missing("optimizer"), collective="all_gather"
    )
    # The first of a pass has no earlier layer to hide behind. Nor does one that waits only
    # because the link is still busy with the gather before it.
    gathers = gathers.with_columns(previous_end=pl.col("end").shift().over(_PASS))
    later = gathers.drop_nulls("previous_end")
    found = later.filter(
        "is_blocking",
        ~_is_prefetched(context).gather(later["row"]),
        ~pl.col("row").is_in(needlessly_serial(context).filter("was_held")["row"].implode()),
    )
    since, until = found["previous_end"].to_numpy(), found["start"].to_numpy()
    free = context.devices.compute.spans.covered(np.minimum(since, until), until)
    found = found.with_columns(stall_ns=pl.min_horizontal("stall_ns", pl.Series(free)))
    # A prefetched gather can be exposed now and then. Without prefetching, nearly all are.
    every = later.group_by("phase").len("all")
    passes = found.group_by("phase").len().join(every, on="phase", nulls_equal=True)
    phases = passes.filter(2 * pl.col("len") > pl.col("all")).select("phase")
    found, moved = (
        each.join(phases, on="phase", how="semi", nulls_equal=True) for each in (found, gathers)
    )
    if found.is_empty():
        return
    names = " and ".join(phases["phase"].drop_nulls().sort(descending=True))
    where = f"in the {names} pass, " if names else ""
    yield Pattern(
        code="missing_prefetch",
        message=f"{where}each layer's weights are gathered only after the layer before has "
        "finished, with no prefetch.",
        places=places(found, pl.col("stall_ns"), "name", "after_name"),
        change=Prefetch(selector_for_calls(context.graph, moved["rows"].explode())),
        proven=True,
        axis=main_axis(found),
    )


def _is_prefetched(context: Context) -> pl.Series:
    """For each row, whether a range says so. A slow link or a busy core can still expose it."""
    names = [name for name in range_names(context.graph) if "prefetch" in name.lower()]
    return pl.Series(launched_in_ranges(context.graph, names))
