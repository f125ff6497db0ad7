"""What a finding's test reports, before the replay has put a price on it."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from overlaptrace.analysis.graph.draft import Change


@dataclass(frozen=True, kw_only=True)
class Pattern:
    code: str
    message: str
    """One or two sentences, beginning in lower case."""
    places: pl.DataFrame
    """Where it occurs: `launch`, `rank`, `device`, `start_ns`, `end_ns`, `kernels`, and
    `stake_ns`, the most that could be won there."""
    change: Change | None = None
    """With none, a bound is all that can be said."""
    bound_ns: int | None = None
    """The most that one step could gain, if that is not its share of the stakes."""
    proven: bool = False
    """False where the trace cannot show that the remedy applies."""
    axis: str | None = None
    ranks: tuple[int, ...] = ()
    """The ranks to blame."""
    remedy_code: str | None = None
    """Whose remedy to give, if not its own."""


def places(rows: pl.DataFrame, stake_ns: pl.Expr, *kernels: str, **times: pl.Expr) -> pl.DataFrame:
    """`Pattern.places` from any frame. `kernels` name its columns, and `times` replace its own."""
    names = pl.concat_list(*kernels) if kernels else pl.lit([], pl.List(pl.String))
    return rows.with_columns(stake_ns=stake_ns.cast(pl.Int64), kernels=names, **times).select(
        "launch", "rank", "device", "start_ns", "end_ns", "stake_ns", "kernels"
    )


def largest(rows: pl.DataFrame, by: str = "stall_ns") -> dict[str, Any]:
    """The row that a message describes."""
    return rows.row(rows[by].arg_max() or 0, named=True)


def main_axis(calls: pl.DataFrame) -> str | None:
    """The axis on which most of these calls' time is exposed."""
    totals = calls.group_by("axis").agg(pl.col("exposed_ns").sum()).sort("exposed_ns", "axis")
    axis: str | None = totals["axis"][-1]
    return axis
