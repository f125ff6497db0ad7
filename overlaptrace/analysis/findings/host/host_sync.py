"""A host that waits for its GPU in the middle of a step, and so loses its lead."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.durations import RemoveSync
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.host.gaps import host_bound_ns, host_places
from overlaptrace.analysis.findings.pattern import Pattern, most
from overlaptrace.analysis.graph.devices import IS_GEMM, IS_UPDATE
from overlaptrace.model.explanation import Activity
from overlaptrace.model.results import NO_RANGE
from overlaptrace.model.trace import IS_UPLOAD
from overlaptrace.support.text import shorten
from overlaptrace.tables.rows.kernel_names import without_version


def find(context: Context) -> Iterator[Pattern]:
    if context.graph.on_cpu:
        return
    waits = _in_mid_step(context)
    idle = context.hosts_idle.filter(
        pl.col("call").is_in(waits["call"].implode()), activity=Activity.SYNCHRONIZATION.value
    )
    if idle.is_empty():
        return
    call = most(idle, "call", "time_ns")
    idle, waits = idle.filter(call=call), waits.filter(call=call)
    name, count = most(idle, "call_range", "time_ns"), round(waits.height / context.rank_steps)
    where = f" inside {shorten(name, 50)}" if name not in (call, NO_RANGE) else ""
    uploads = context.graph.named(IS_UPLOAD)[waits["row"]]
    yield Pattern(
        code="host_sync",
        message=f"in mid-step the host waits for the GPU, in {shorten(without_version(call), 50)}"
        f"{where}{f' ({count} times a step)' if count > 1 else ''}, and the GPU then waits for "
        "the host.",
        lines=idle["line"],
        places=host_places(context, waits.select("owner", "start_ns", "end_ns")),
        change=lambda: RemoveSync(call),
        bound_ns=host_bound_ns(context, idle),
        proven=True,
        remedy="blocking_upload" if 2 * uploads.sum() > len(uploads) else None,
    )


def _in_mid_step(context: Context) -> pl.DataFrame:
    """The calls that blocked between two of their step's GEMMs or updates.

    Nearly every loop also synchronises once as a step ends, to log its loss.
    """
    rows = context.graph.rows.lazy()
    work = rows.filter(IS_GEMM | IS_UPDATE, kind="compute").group_by("owner", "step")
    spans = work.agg(first_ns=pl.min("launch_ns"), last_ns=pl.max("launch_ns")).collect()
    return (
        context.synchronisations.filter(pl.col("blocked_ns") > 0)
        .sort("moment", "blocked_ns")
        .unique("moment", keep="last", maintain_order=True)
        .join(spans, on=["owner", "step"], maintain_order="left")
        .filter(pl.col("end_ns").is_between("first_ns", "last_ns"))
        .with_columns(call=pl.coalesce("op", "name"))
    )
