"""Fills the columns `phase` and `axis` of one process."""

from collections.abc import Mapping

import polars as pl

from overlaptrace.parsers.host_ranges import NAME
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.tables.training.axes import axes
from overlaptrace.tables.training.phases import phases


def with_phases_and_axes(
    rows: pl.DataFrame,
    groups: pl.DataFrame,
    process: RawProcess,
    main_thread: int | None,
    chosen_axes: Mapping[str, str],
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The intervals with `phase` and `axis`, and the groups with `axis`."""
    columns = ("thread", "start_ns", "end_ns", "name")
    ranges = process.ranges.select(*columns, operator=False)
    if process.ops is not None:
        ops = process.ops.filter(~pl.col("python") & ~NAME.str.starts_with("aten::"))
        ranges = pl.concat([ranges, ops.select(*columns, operator=True)])
    rows = rows.with_columns(phases(rows, ranges, main_thread))
    of_rows, of_groups = axes(rows, ranges, groups, chosen_axes)
    return rows.with_columns(of_rows), groups.with_columns(of_groups)
