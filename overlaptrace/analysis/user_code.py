"""Gives findings and exposed time their module and line in the user's code."""

from collections.abc import Mapping, Sequence

import polars as pl
from msgspec.structs import replace

from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.overlap.exposure import exposed_by
from overlaptrace.model.explanation import CodeExposure, Exposure, Finding, Location
from overlaptrace.model.trace import IS_COMM, Trace
from overlaptrace.support.lookup import as_text, is_all_null

Stacks = Mapping[tuple[int, int], pl.DataFrame]
"""The table `stacks` of each launch and rank that has one."""

_CODE = ("module", "source")


def rank_stacks(trace: Trace) -> Stacks:
    """A batch's table, in a form that is small enough to keep for every rank."""
    kept = trace.stacks.with_columns(pl.col(*_CODE).cast(pl.Categorical))
    by_rank = kept.partition_by("launch", "rank", include_key=False, as_dict=True)
    return {(launch, rank): own for (launch, rank), own in by_rank.items()}


def with_code(findings: Sequence[Finding], graph: Graph, stacks: Stacks) -> list[Finding]:
    """Fills in `module` and `source`, from the first evidence of each finding."""
    if not stacks and is_all_null(graph.rows["module"]):
        return list(findings)
    return [
        replace(each, **_code_of(each.evidence[0], graph, stacks)) if each.evidence else each
        for each in findings
    ]


def exposed_in(exposed: Sequence[Exposure], field: str) -> list[CodeExposure]:
    """Exposed time summed by `module` or `source`. It is empty if no row has one."""
    if not any(getattr(row, field) for row in exposed):
        return []
    whole = sum(row.exposed_ns for row in exposed)
    return [
        CodeExposure(
            **{name: each.most(name) for name in (*_CODE, "collective", "cause")},
            exposed_ns=each.exposed_ns,
            # Rounded down, so that the shares never come to more than the whole.
            share_pct=10_000 * each.exposed_ns // whole / 100,
        )
        for each in exposed_by(exposed, [field])
    ]


def _code_of(place: Location, graph: Graph, stacks: Stacks) -> dict[str, str | None]:
    """That of the row which the evidence is about or, for a stretch of its time, the host's."""
    rows = _rows_named(place, graph)
    bounds = pl.col("end_ns") == place.end_ns, pl.col("start_ns") == place.start_ns
    if (bounding := rows.filter(pl.any_horizontal(bounds))).height:
        found = bounding.sort(IS_COMM, *bounds).tail(1)
    elif _is_the_hosts(place, graph):
        found = _host_in(stacks.get((place.launch, place.rank)), place.start_ns, place.end_ns)
    else:
        found = rows.sort(IS_COMM, _overlap(place.start_ns, place.end_ns), "start_ns").tail(1)
    return as_text(found.select(_CODE)).row(0, named=True) if found.height else {}


def _overlap(start_ns: int, end_ns: int) -> pl.Expr:
    return pl.col("end_ns").clip(upper_bound=end_ns) - pl.col("start_ns").clip(start_ns)


def _rows_named(place: Location, graph: Graph) -> pl.DataFrame:
    """The rows of the evidence's kernels that ran during it."""
    columns = ("launch", "rank", "device", "start_ns", "end_ns", "kind", "name", *_CODE)
    during = graph.rows.select(columns).filter(
        pl.col("device").eq_missing(place.device),
        _overlap(place.start_ns, place.end_ns) > 0,
        launch=place.launch,
        rank=place.rank,
    )
    return during.filter(pl.col("name").cast(pl.String).is_in(place.kernels))


def _is_the_hosts(place: Location, graph: Graph) -> bool:
    """A stretch of the host's time names no kernel, or else the launch with which it ends."""
    return not place.kernels or place.end_ns in graph.moments["time_ns"]


def _host_in(stacks: pl.DataFrame | None, start_ns: int, end_ns: int) -> pl.DataFrame:
    """The line, and the module if there is one, in which the host spent most of this stretch."""
    if stacks is None:
        return pl.DataFrame()
    times = stacks.with_columns(time=_overlap(start_ns, end_ns)).filter(pl.col("time") > 0)

    def most(column: str) -> pl.Expr:
        holds_most = 2 * pl.col("time").sum().over(column) > end_ns - start_ns
        return pl.col(column).filter(holds_most).first()

    return times.select(map(most, _CODE))
