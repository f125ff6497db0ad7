"""A GPU that runs out of work because its host dispatches kernels too slowly."""

from collections.abc import Iterator

import polars as pl

from overlaptrace.analysis.changes.cuda_graphs import CudaGraphs, dispatch_times
from overlaptrace.analysis.findings.context import Context
from overlaptrace.analysis.findings.host.gaps import gaps_before, host_bound_ns, host_places
from overlaptrace.analysis.findings.pattern import Pattern
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.model.explanation import Activity
from overlaptrace.model.trace import DURATION, IS_COMPUTE
from overlaptrace.support.text import duration


def find(context: Context) -> Iterator[Pattern]:
    graph = context.graph
    if graph.on_cpu:  # There the host's time is the work.
        return
    idle = context.hosts_idle.filter(activity=Activity.LAUNCH_OVERHEAD.value)
    dispatch = dispatch_times(graph) * graph.moments["step"].is_not_null().to_numpy()
    # Only these were launched into an empty queue. Other short gaps are the GPU's own.
    is_late = IS_COMPUTE & (graph.start_causes["kind"] == "launch")
    late = graph.rows["moment"].filter(graph.where(is_late))
    late = late.filter(dispatch[late] > 0)
    if idle.is_empty() or not context.matters(int(dispatch[late].sum())):
        return
    count, time = (total / context.rank_steps for total in ((dispatch > 0).sum(), dispatch.sum()))
    yield Pattern(
        code="host_bound",
        message=f"the host takes {duration(time)} a step to launch {count:,.0f} kernels one by "
        f"one, and the GPU runs out of work before {len(late) / context.rank_steps:,.0f} of them.",
        lines=idle["line"],
        places=host_places(context, gaps_before(graph.moments[late]), "name"),
        change=CudaGraphs,
        bound_ns=min(round(float(time)), host_bound_ns(context, context.hosts_idle)),
        proven=True,
        remedy=_remedy(graph),
    )


def uses_cuda_graphs(graph: Graph) -> bool:
    """Whether most compute is launched together with other kernels."""
    in_graph = pl.col("moment").is_not_null() & pl.col("moment").is_duplicated()
    kernels = graph.rows.select("kind", "moment", "start_ns", "end_ns").filter(IS_COMPUTE)
    return bool(kernels.select(2 * DURATION.filter(in_graph).sum() > DURATION.sum()).item())


def _remedy(graph: Graph) -> str:
    if uses_cuda_graphs(graph):
        return "host_bound_graphed"
    is_compiled = graph.named(pl.col("name").str.contains("^triton_(poi|red|per|tem)_")).any()
    return "host_bound_compiled" if is_compiled else "host_bound"
