"""An edit that the search may try, with the name that it gets if it gains."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from overlaptrace.analysis.graph.draft import Change

_PLACES_KEPT = 3
_NO_NAMES = pl.lit([], pl.List(pl.String))


@dataclass(frozen=True, kw_only=True)
class Pattern:
    code: str
    message: str
    """One or two sentences, beginning in lower case."""
    lines: pl.Series
    """The time that it holds, as lines of the context's ledger."""
    places: pl.DataFrame
    """Where to look, the best place first."""
    change: Callable[[], Change] | None
    """Makes the edit. That can take a search for a selector, so it waits until it is needed."""
    bound_ns: int | None = None
    """The most that one step could gain, if the ledger does not show it."""
    proven: bool = False
    """False where the trace cannot show that the remedy applies."""
    is_general: bool = False
    """It knows no cause, and so stands only for time that no other finding holds."""
    axis: str | None = None
    ranks: tuple[int, ...] = ()
    """The ranks to blame."""
    remedy: str | None = None
    """Its key in `knobs.toml`, if that is not its code."""
    values: Mapping[str, str] = field(default_factory=dict)
    """For the remedy's text."""


def places(rows: pl.DataFrame, *kernels: str, by: str = "stall_ns", **times: Any) -> pl.DataFrame:
    """`Pattern.places` from any frame. `kernels` name its columns, and `times` replace its own."""
    names = pl.concat_list(pl.col(kernels).cast(pl.String)) if kernels else _NO_NAMES
    order = -pl.col(by), "launch", "rank", "start_ns"
    best = rows.with_columns(**times).bottom_k(_PLACES_KEPT, by=order).sort(order)
    return best.select("launch", "rank", "device", "start_ns", "end_ns", kernels=names)


def of_calls(found: pl.DataFrame, *kernels: str, **times: Any) -> dict[str, Any]:
    """The `lines`, `places` and `axis` of a pattern that is about these calls or bursts."""
    shown = places(found, *(kernels or ("name",)), **times)
    return {"lines": each_of(found["line"]), "places": shown, "axis": main_axis(found)}


def each_of(column: pl.Series) -> pl.Series:
    """A column of calls as it is, and one of bursts with a value for each of their calls."""
    return column.explode() if column.dtype == pl.List else column


def largest(rows: pl.DataFrame, by: str = "stall_ns") -> dict[str, Any]:
    """The row that a message describes."""
    return rows.row(rows[by].arg_max() or 0, named=True)


def most(rows: pl.DataFrame, key: str, by: str) -> Any:
    """The value of `key` that has the largest sum of `by`."""
    return rows.group_by(key).agg(pl.sum(by)).sort(by, key)[key][-1]


def main_axis(calls: pl.DataFrame) -> str | None:
    """The axis on which most of these calls' time is exposed."""
    axis: str | None = most(calls, "axis", "exposed_ns")
    return axis
