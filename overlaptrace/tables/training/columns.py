"""Fills the columns `phase` and `axis`."""

from collections.abc import Mapping

import polars as pl

from overlaptrace.parsers.host_ranges import NAME
from overlaptrace.tables.batch import THREAD, RawBatch
from overlaptrace.tables.training.axes import axes
from overlaptrace.tables.training.phases import phases


def with_phases_and_axes(
    rows: pl.DataFrame, groups: pl.DataFrame, batch: RawBatch, chosen_axes: Mapping[str, str]
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The intervals with `phase` and `axis`, and the groups with `axis`.

    Each row has the `main_thread` of its process.
    """
    columns = (*THREAD, "start_ns", "end_ns", "name")
    ops = batch.ops.filter(~pl.col("python") & ~NAME.str.starts_with("aten::"))
    ranges = pl.concat(
        [batch.ranges.select(*columns, operator=False), ops.select(*columns, operator=True)]
    )
    rows = rows.with_columns(phases(rows, ranges))
    of_rows, of_groups = axes(rows, ranges, groups, chosen_axes)
    return rows.with_columns(of_rows), groups.with_columns(of_groups)
