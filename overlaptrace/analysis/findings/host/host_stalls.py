"""A device that idles while its host does something other than launch work."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from overlaptrace.analysis.changes.durations import RemoveSync, ScaleHost
from overlaptrace.analysis.changes.selection import enqueued_in_ranges, range_names, time_in_ranges
from overlaptrace.analysis.findings.context import DEVICE, Context
from overlaptrace.analysis.findings.host.gaps import gaps_before, host_bound_ns, host_places
from overlaptrace.analysis.findings.host.host_bound import uses_cuda_graphs
from overlaptrace.analysis.findings.pattern import Pattern, most
from overlaptrace.analysis.graph.devices import IS_GEMM
from overlaptrace.analysis.graph.draft import Change, Draft, Together
from overlaptrace.analysis.graph.edges import GPU
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.analysis.overlap.exposure import label_family
from overlaptrace.analysis.overlap.host_ranges import shown_name
from overlaptrace.model.explanation import Activity
from overlaptrace.model.results import BETWEEN_STEPS, NO_RANGE
from overlaptrace.model.trace import DURATION
from overlaptrace.support.arrays import Ints
from overlaptrace.support.text import duration, shorten
from overlaptrace.tables.rows.kernel_names import without_version

STALLS = {
    Activity.DATA_LOADING: ("slow_data_loading", "loads data"),
    Activity.GARBAGE_COLLECTION: ("garbage_collection", "collects garbage"),
    Activity.CHECKPOINT: ("checkpoint_stall", "saves a checkpoint"),
    Activity.ALLOCATION: ("allocator_stalls", "waits for the allocator"),
    Activity.HOST_COLLECTIVE: ("host_collective", "waits for a gloo call"),
}
"""Each one's code, and what the host does in it."""
_MOST_NAMES = 4


def find(context: Context) -> Iterator[Pattern]:
    for activity in STALLS:
        idle = context.hosts_idle.filter(activity=activity.value)
        if not context.matters(context.most_on_a_device(idle)):
            continue
        if activity == Activity.ALLOCATION:
            yield from _of_the_allocator(context, idle)
        else:
            yield _known(context, activity, idle)
    if not context.graph.on_cpu:  # There a gap may be a wait for gloo that left no trace.
        yield from _unknown(context)


def place_of(name: str) -> str:
    """Where the host is, given the name under which its idle time is listed."""
    unnamed = {NO_RANGE: "in no named range", BETWEEN_STEPS: "between steps"}
    return unnamed.get(name, f"in {shorten(name, 70)}")


def _known(context: Context, activity: Activity, idle: pl.DataFrame, *also: Change) -> Pattern:
    (code, doing), ranges = STALLS[activity], context.graph.ranges.filter(activity=activity.value)
    names = _longest(ranges)
    shown = shorten(without_version(names[0]), 70)
    return Pattern(
        code=code,
        message=f"the device idles while the host {doing}, in {shown}.",
        lines=idle["line"],
        places=host_places(context, ranges),
        change=lambda: Together((ScaleHost(tuple((name, 0) for name in names)), *also)),
        bound_ns=host_bound_ns(context, idle),
        proven=True,
        # On a few ranks only, it is why they are late, and that finding says which.
        is_general=not _is_common(context, idle),
    )


def _longest(ranges: pl.DataFrame) -> list[str]:
    families = {name: label_family(name) or "" for name in ranges["name"].unique()}
    times = ranges.group_by(pl.col("name").replace(families)).agg(time=DURATION.sum())
    return times.sort(-pl.col("time"), "name")["name"].head(_MOST_NAMES).to_list()


def _of_the_allocator(context: Context, idle: pl.DataFrame) -> Iterator[Pattern]:
    """Freeing memory also drains the device. Who frees it decides what to do."""
    graph = context.graph
    names = graph.ranges.filter(activity=Activity.ALLOCATION.value)["name"].unique()
    frees = context.synchronisations.filter(pl.col("name").is_in(names.implode()))
    is_retry = bool(frees["op"].count())
    if idle["step"].n_unique() == 1 and not is_retry:  # The cache is still being filled.
        return
    # Outside every operator, only the job's own call can have freed it.
    by_hand = frees.height and not is_retry and graph.moments["op"].count()
    expands = names.str.contains("MemUnmap").any()
    waits = map(RemoveSync, frees["name"].unique().sort())
    yield replace(
        _known(context, Activity.ALLOCATION, idle, *waits),
        remedy="empty_cache" if by_hand else "memory_is_full" if expands else None,
    )


def _is_common(context: Context, idle: pl.DataFrame) -> bool:
    """Whether most devices of a step have half as much of it as the one with most."""
    time, step = pl.col("time_ns"), ("launch", "step")
    times = idle.group_by(*DEVICE, "step").agg(time.sum())
    longest = times.filter(time.max().over(step) > context.least_gain_ns)
    alike = longest.filter(2 * time >= time.max().over(step)).group_by(step).len()["len"]
    devices = len(context.owners) / context.graph.ranks["launch"].n_unique()
    return bool(2 * (2 * alike > devices).sum() > len(alike))


def _unknown(context: Context) -> Iterator[Pattern]:
    """The range with most idle time in gaps that are too long for a launch."""
    graph = context.graph
    idle = context.hosts_idle.filter(
        pl.col("activity").is_in([Activity.HOST_WORK.value, Activity.SYNCHRONIZATION.value])
    )
    if idle.is_empty():
        return
    name = most(idle, "range", "time_ns")
    idle = idle.filter(range=name)
    if not context.is_tempting(context.most_on_a_device(idle)):
        return
    names = [own for own in range_names(graph) if shown_name(own) == name]
    pauses = _pauses(graph, names)
    if not pauses.any():
        return
    # A range that runs the model holds launches too, which stay.
    is_apart = bool(names) and not (enqueued_in_ranges(graph, names) & graph.where(IS_GEMM)).any()
    change = ScaleHost(((label_family(names[0]) or "", 0),)) if is_apart else _WithoutPauses(pauses)
    is_graphed = uses_cuda_graphs(graph)
    time = duration(int(idle["time_ns"].sum()) / context.rank_steps)
    remedy = "host_bound_graphed" if is_graphed else None if is_apart else "unnamed_host_stall"
    if not graph.moments["bound"].count():  # With no steps, the trace holds the start-up too.
        remedy = "no_steps"
    yield Pattern(
        code="host_bound" if is_graphed else "host_stall",
        message=f"the device idles for {time} a "
        f"step while the host works {place_of(name)} and launches nothing.",
        lines=idle["line"],
        places=host_places(context, gaps_before(graph.moments.filter(pauses > 0)), "name"),
        change=lambda: change,
        bound_ns=host_bound_ns(context, idle),
        is_general=True,
        remedy=remedy,
    )


def _pauses(graph: Graph, names: list[str]) -> Ints:
    """For each moment, its time in these ranges, or in none, if its gap holds more than a launch.

    Between CUDA graphs every gap does.
    """
    owners, ends, gaps = (graph.moments[key].to_numpy() for key in ("owner", "time_ns", "gap_ns"))
    named = graph.ranges.filter(~pl.col("library") | pl.col("activity").is_not_null())
    stalls = named.drop_nulls("activity")["name"].unique().to_list()

    def inside(chosen: list[str]) -> Ints:
        return time_in_ranges(graph, chosen, owners, ends - gaps, ends)

    own = (
        inside(names + stalls) - inside(stalls)
        if names
        else gaps - inside(named["name"].unique().to_list())
    )
    is_pause = (gaps > GPU.launch_ns) | uses_cuda_graphs(graph)
    return np.where(is_pause & ~graph.moments["fixed"].to_numpy(), own, 0)


@dataclass(frozen=True, eq=False)
class _WithoutPauses:
    """No flag of `predict` can name time that lies in no range of its own."""

    pauses: Ints

    @property
    def arguments(self) -> list[str]:
        return []

    def apply(self, draft: Draft) -> None:
        draft.scale_gaps(1 - self.pauses / draft.graph.moments["gap_ns"].to_numpy().clip(1))
        draft.bounds_gain = True
        draft.assume("All of the host's work in those pauses can go.")
