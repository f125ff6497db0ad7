"""Reads an emulated process group's marks as the `stream:*` ranges that they are.

Its calls are read as `comm:*` ranges are. They keep their names, which tell the graph that they
run one at a time, as NCCL's do.
"""

import polars as pl

from overlaptrace.parsers.host_ranges import IS_COMM_RANGE, NAME, number_field, surrounding

_MARKS = {
    "^overlaptrace:post ": "stream:launch ",
    "^overlaptrace:wait ": "stream:sync Work.wait ",
}
_IS_EMULATED = NAME.str.contains("|".join(["^emulated:", "^overlaptrace:future ", *_MARKS]))
_ID = pl.coalesce(number_field("id"), number_field("on"))
# Keeps the group's ids apart from those of a script's own streams.
_FIRST_ID = 10**12


def with_emulated_calls(ranges: pl.DataFrame) -> pl.DataFrame:
    if not ranges.select(_IS_EMULATED.any()).item():
        return ranges
    return pl.concat(map(_translated, ranges.partition_by("process")), rechunk=True)


def _translated(ranges: pl.DataFrame) -> pl.DataFrame:
    """A call inside a script's own `comm:*` range is a part of that, as one of gloo or NCCL is."""
    is_emulated = ranges.select(_IS_EMULATED).to_series()
    if not is_emulated.any():
        return ranges
    own, others = ranges.filter(is_emulated), ranges.filter(~is_emulated)
    is_part = pl.Series(surrounding(others.filter(IS_COMM_RANGE), *own["thread", "start_ns"]) >= 0)
    posted = own.filter(is_part).select(number_field("id")).to_series().drop_nulls()
    own = own.filter(~is_part, ~_ID.is_in(posted.implode()).fill_null(False))
    name = NAME
    for mark, meaning in _MARKS.items():
        name = name.str.replace(mark, meaning)
    renumbered = name.str.strip_chars_end("0123456789") + (_ID + _FIRST_ID).cast(pl.String)
    name = pl.coalesce(renumbered, name)
    return pl.concat([others, own.with_columns(name=name)]).sort("start_ns", maintain_order=True)


def without_ids_of_futures(rows: pl.DataFrame, ranges: pl.DataFrame) -> pl.DataFrame:
    """The wait for a call's future is not recorded. With no id it is inferred, as gloo's is."""
    futures = ranges.filter(NAME.str.starts_with("overlaptrace:future ")).select(_ID).to_series()
    is_seen = ~pl.col("correlation").is_in(futures.implode())
    return rows.with_columns(correlation=pl.when(is_seen).then("correlation"))
