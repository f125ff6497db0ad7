"""Changes to the time that bytes spend on the link. Latency and waiting stay as they are."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.changes.draft import Draft
from overlaptrace.analysis.graph.changes.selection import select_communication
from overlaptrace.analysis.graph.edges import Mask
from overlaptrace.analysis.graph.graph import Graph
from overlaptrace.model.spans import Ints
from overlaptrace.model.trace import BUS_FACTOR, IS_COMM
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import duration

_MOVES = IS_COMM & (pl.col("role") != "wait")
# The first step begins when such work ends, so a slower link would shorten that step.
_QUEUED_BEFORE_THE_CAPTURE = pl.col("step").is_null() & pl.col("launch_ns").is_null()
_BUS_BYTES = pl.col("bytes") * BUS_FACTOR
# On any link a message below this size is nearly all latency.
_SMALL_BYTES = 32_768
# For a group whose messages have one size. It is about that of a small collective within a node.
_ASSUMED_LATENCY_NS = 10_000


@dataclass(frozen=True)
class Link:
    """The link is `speed` times as fast, or else carries `bytes_per_s`."""

    speed: float | None = None
    bytes_per_s: float | None = None

    @property
    def arguments(self) -> list[str]:
        rate = self.bytes_per_s
        return ["--link", f"{self.speed:g}x" if rate is None else f"{rate / 1e6:.9g}MB/s"]

    def apply(self, draft: Draft) -> None:
        graph = draft.graph
        if not graph.where(_MOVES).any():
            raise InputError("the trace has no communication, so a link changes nothing.")
        moving = graph.where(_MOVES & ~_QUEUED_BEFORE_THE_CAPTURE)
        if self.bytes_per_s is None:
            assert self.speed is not None
            _scale_wire(draft, moving, 1 / self.speed)
        elif graph.source.link is not None:
            _scale_wire(draft, moving, graph.source.link.bytes_per_s / self.bytes_per_s)
        else:
            _scale_wire(draft, moving, _rates(graph, draft, moving) / self.bytes_per_s)


@dataclass(frozen=True)
class AsReduceScatter:
    """All-reduces become reduce-scatters, which put half the bytes on the link."""

    selector: str

    @property
    def arguments(self) -> list[str]:
        return ["--as-reduce-scatter", self.selector]

    def apply(self, draft: Draft) -> None:
        rows = select_communication(draft.graph, self.selector)
        rows &= draft.graph.where(_MOVES & (pl.col("collective") == "all_reduce"))
        if not rows.any():
            raise InputError(f"{self.selector!r} selects no all-reduce. Try 'all_reduce'.")
        _scale_wire(draft, rows, 0.5)
        draft.assume("Each rank needs only its own share of the sum.")


def _scale_wire(draft: Draft, rows: Mask, factors: float | np.ndarray) -> None:
    graph = draft.graph
    if draft.wire_ns is None:
        recorded = graph.edges.length[: graph.row_count]
        draft.wire_ns = (_wire(draft) * (draft.work.length / np.maximum(recorded, 1))).astype(int)
    scaled = (draft.wire_ns[rows] * factors).astype(np.int64)
    draft.work.length[rows] += scaled - draft.wire_ns[rows]
    draft.wire_ns[rows] = scaled
    if _matter(graph, rows, _BUS_BYTES.is_null()):
        draft.is_bound = True
        draft.assume(
            "Transfers without a recorded size are scaled whole, with their latency. Record "
            "shapes (torch.profiler) or NCCL's ranges (Nsight Systems) to have sizes."
        )
    if _matter(graph, rows, pl.col("unmatched")):
        draft.is_bound = True
        draft.assume(
            "Collectives that were not matched across ranks may hold waiting for other ranks, "
            "which is scaled too."
        )
    if _matter(graph, rows, pl.col("role") == "fused"):
        draft.is_bound = True
        draft.assume("Kernels that also compute are scaled as if they only moved data.")


def _matter(graph: Graph, rows: Mask, condition: pl.Expr) -> bool:
    """Whether those of the rows that meet the condition hold a notable part of their time."""
    work = graph.edges.length[: graph.row_count][rows]
    meets = graph.rows.filter(rows).select(condition.fill_null(False)).to_series().to_numpy()
    return bool(work[meets].sum() > 0.01 * work.sum())


def _wire(draft: Draft) -> Ints:
    """The part of each row's recorded work that the link's rate decided."""
    graph = draft.graph
    work = graph.edges.length[: graph.row_count]
    moving = graph.rows.with_columns(work=work).filter(_MOVES).with_columns(bus=_BUS_BYTES)
    if graph.source.link is not None:
        nominal = 1e9 * pl.col("bus") / graph.source.link.bytes_per_s
        wire = pl.min_horizontal("work", nominal * pl.Series(_sharing(moving)))
    else:
        moving = _with_latencies(moving)
        guessed = moving.filter("is_assumed")
        if guessed["latency"].sum() > 0.05 * float(moving["work"].sum()):
            draft.assume(
                "A group's messages all have one size, which does not show their latency. "
                f"{duration(_ASSUMED_LATENCY_NS)} of each is taken to be latency, and stays."
            )
        # What a call took beyond twice the usual for its size was a stall, which no link removes.
        usual = pl.when("unmatched").then("work").otherwise(2 * pl.col("usual"))
        wire = (pl.min_horizontal("work", usual) - pl.col("latency")).clip(0)
    whole = np.zeros(graph.row_count, np.int64)
    wire = pl.when(pl.col("bus").is_null()).then("work").otherwise(wire)
    whole[moving["row"].to_numpy()] = moving.select(wire).to_series().to_numpy()
    return whole


def _with_latencies(moving: pl.DataFrame) -> pl.DataFrame:
    """Adds the `usual` time for each call's size, and the `latency` of its group.

    The latency is where the line through the group's smallest and largest messages starts.
    """
    group = ("group_size", "group", "between_two")
    usual = pl.when(pl.col("unmatched").all()).then(pl.min("work")).otherwise(pl.median("work"))
    sizes = moving.drop_nulls("bus").group_by(*group, "bus").agg(usual=usual).sort("bus")
    bus, time = pl.col("bus"), pl.col("usual")
    slope = (time.last() - time.first()) / (bus.last() - bus.first())
    start = (time.first() - slope * bus.first()).clip(0, time.min())
    latency = (
        pl.when(bus.last() < _SMALL_BYTES)
        .then(time.max())
        .when((bus.last() >= 1.5 * bus.first()) & (slope > 0))
        .then(start)
    )
    assumed = pl.min_horizontal(time.min().over(group) / 2, _ASSUMED_LATENCY_NS)
    sizes = sizes.with_columns(latency=latency.over(group)).with_columns(
        pl.col("latency").fill_null(assumed), is_assumed=pl.col("latency").is_null()
    )
    return moving.join(
        sizes, on=[*group, "bus"], how="left", nulls_equal=True, maintain_order="left"
    )


def _sharing(moving: pl.DataFrame) -> np.ndarray:
    """How many times longer each transfer took for sharing its rank's emulated link equally."""
    factors = np.ones(moving.height)
    for own in moving.with_row_index("at").partition_by("owner"):
        ends, work = own["end_ns"].to_numpy(), own["work"].to_numpy()
        times, which = np.unique(np.append(ends - work, ends), return_inverse=True)
        flows = np.cumsum(np.bincount(which, np.repeat([1, -1], own.height)))
        share = np.append(0, np.cumsum(np.diff(times) / np.maximum(flows[:-1], 1)))
        had = share[which[own.height :]] - share[which[: own.height]]
        factors[own["at"].to_numpy()] = np.maximum(work, 1) / np.maximum(had, 1)
    return factors


def _rates(graph: Graph, draft: Draft, moving: Mask) -> np.ndarray:
    """The bytes a second at which each moving row crossed the link in the trace."""
    if _matter(graph, moving, _BUS_BYTES.is_null()):
        raise InputError(
            "the trace lacks the sizes of its messages or groups, so the present rate of the link "
            "is unknown. Give a factor, such as --link 2x."
        )
    draft.assume("The rate is bus bandwidth, as nccl-tests counts it, for every group.")
    sizes = graph.rows.select(_BUS_BYTES.fill_null(0)).to_series().to_numpy()[moving]
    return np.asarray(1e9 * sizes / np.maximum(_wire(draft)[moving], 1))
