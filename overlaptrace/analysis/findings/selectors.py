"""Writes the selector with which `predict` picks out a finding's rows."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.selection import (
    matching_names,
    range_names,
    select_rows,
    with_places,
)
from overlaptrace.analysis.findings.pattern import each_of
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.overlap.exposure import label_family
from overlaptrace.model.trace import DURATION, IS_COMM
from overlaptrace.tables.rows.kernel_names import short_name

_MOST_ALTERNATIVES = 3
# Some calls of a kind miss a finding's test by chance, and the remedy would change them too.
_PRECISE_ENOUGH = 0.75


def selector_for_calls(
    graph: Graph, calls: pl.DataFrame, *, exact: bool = False, in_range: str = ""
) -> str:
    """The shortest selector that takes these calls or bursts and few others, or none if `exact`.

    `in_range` is a range that they may have been launched in.
    """
    call, rows = ("owner", "device", "call"), each_of(calls["row"])
    comm = graph.rows.filter(IS_COMM)
    own = comm.join(graph.rows[rows].select(call), on=call, how="semi", nulls_equal=True)
    collective, axis, phase, label = (
        _term(own, field) for field in ("collective", "axis", "phase", "label")
    )
    kind = collective or kernel_selector(own)
    choices: list[list[str | None]] = [
        [kind],
        [kind, axis],
        [kind, label],
        [kind, axis, phase],
        [kind, label, phase],
    ]
    choices.append([kind, axis, phase, label])
    if matching_names(in_range, range_names(graph)):
        choices.insert(1, [kind, f"range:{in_range}"])
    selectors = dict.fromkeys(" & ".join(filter(None, terms)) for terms in choices)
    wanted = own.select(DURATION.sum()).item()
    tried = []
    for selector in selectors:
        chosen = graph.rows.filter(select_rows(graph, selector)).drop_nulls("step")
        time = chosen.select(DURATION.sum()).item()
        if time < wanted:  # Some of the calls lie outside that range.
            continue
        if wanted >= (time if exact else _PRECISE_ENOUGH * time):
            return selector
        tried.append((time, selector, chosen))
    _, selector, chosen = min(tried, key=lambda each: each[0])
    return f"{selector} & nth:{','.join(_runs(_usual_places(chosen, own)))}"


def selector_for_kernels(graph: Graph, rows: pl.Series) -> str:
    """Their labels if they have any, and else their names."""
    own = graph.rows[rows]
    return _term(own, "label") or kernel_selector(own)


def kernel_selector(rows: pl.DataFrame) -> str:
    names = rows.group_by("name").agg(time=DURATION.sum()).sort(-pl.col("time"), "name")["name"]
    short = list(dict.fromkeys(map(short_name, names)))
    return " | ".join(f"kernel:{_quoted(name)}" for name in short[:_MOST_ALTERNATIVES])


def _term(rows: pl.DataFrame, field: str) -> str | None:
    """A term that all the rows meet, if a short one exists."""
    values = rows[field].unique().to_list()
    if None in values:
        return None
    if field == "label" and len(values) > 1:
        values = list(set(map(label_family, values)))
    if len(values) > (1 if field == "phase" else _MOST_ALTERNATIVES):
        return None
    return " | ".join(f"{field}:{_quoted(value)}" for value in sorted(values))


def _quoted(name: str) -> str:
    """A wildcard in place of what would part a selector's terms."""
    return name.replace(" & ", " * ").replace(" | ", " * ")


def _usual_places(chosen: pl.DataFrame, own: pl.DataFrame) -> list[int]:
    """The places in the step, counted among `chosen`, at which most calls are `own`."""
    is_own = pl.col("row").is_in(own["row"].implode())
    shares = with_places(chosen).group_by(nth="place").agg(is_own=is_own.mean())
    return sorted(shares.filter(2 * pl.col("is_own") >= pl.col("is_own").max())["nth"])


def _runs(numbers: list[int]) -> Iterator[str]:
    """`1, 3, 5, 7` is `1-7/2`."""
    while numbers:
        strides = np.diff(numbers)
        count = 1 + int(np.cumprod(strides == strides[:1]).sum())
        if count < 3:
            count = 1
        stride = f"/{strides[0]}" if count > 1 and strides[0] > 1 else ""
        yield str(numbers[0]) + (f"-{numbers[count - 1]}{stride}" if count > 1 else "")
        numbers = numbers[count:]
