"""What a trace shows of its links: the usual time of each message, and how much is latency."""

from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.links.link import Link
from overlaptrace.links.presets import GPUS_PER_NODE
from overlaptrace.model.results import Source
from overlaptrace.model.trace import BUS_FACTOR, IS_COMM, IS_POINT_TO_POINT

MOVES_DATA = IS_COMM & (pl.col("role") != "wait")
SIZE_UNKNOWN = (pl.col("bytes") * BUS_FACTOR).is_null()
# A call may take several rows, and each has its share of the message.
BUS_BYTES = pl.col("bytes") * BUS_FACTOR.fill_null(1) * pl.col("share")
USUAL, LATENCY = pl.col("usual_ns"), pl.col("latency_ns")
SPANS_NODES = (
    pl.when(IS_POINT_TO_POINT)
    .then(pl.col("rank") // GPUS_PER_NODE != pl.col("partner") // GPUS_PER_NODE)
    .otherwise((pl.col("group_size") - 1) * pl.col("stride") >= GPUS_PER_NODE)
)
GROUP = ("group_size", "group", "between_two")
# For a group whose messages have one size. It is about that of a small collective within a node.
ASSUMED_LATENCY_NS = 10_000
# On any link a message below this size is nearly all latency.
_SMALL_BYTES = 32_768
_CALL = ("owner", "device", "call")


def transfers_of(rows: pl.DataFrame, source: Source) -> pl.DataFrame:
    """Of a graph's rows that move data, `at` and:

    share, stride       its part of its call, and the distance between its group's ranks
    usual_ns            the usual cost of its message. Unmatched calls hold waiting, so it is
                        the least of theirs.
    latency_ns          the part of that which no faster link removes, and `is_assumed`
    """
    cost, rank, operation = pl.col("cost_ns"), pl.col("rank"), pl.col("collective_id")
    apart = ((rank.max() - rank.min()) // (pl.col("group_size") - 1).clip(1)).over(operation)
    moving = rows.filter(MOVES_DATA).with_columns(
        share=(cost / cost.sum().over(_CALL)).fill_nan(1),
        stride=pl.coalesce("stride", pl.when(operation.is_not_null()).then(apart), 1).clip(1),
    )
    if source.link is None:
        moving = _with_fitted_latencies(moving)
    else:
        # An emulated link's rate is known, and the rest of each call is gloo's own work.
        wire = 1e9 * BUS_BYTES / source.link.bytes_per_s * pl.Series(_flows_beside(moving))
        latency = (cost - wire).clip(0).fill_null(0)
        moving = moving.with_columns(usual_ns=cost, latency_ns=latency, is_assumed=False)
    return moving.select("at", "share", "stride", "usual_ns", "latency_ns", "is_assumed")


def _with_fitted_latencies(moving: pl.DataFrame) -> pl.DataFrame:
    """The latency is where the line through a group's smallest and largest messages starts."""
    bus, time, share = pl.col("bus"), pl.col("usual"), pl.col("share")
    moving = moving.with_columns(
        bus=pl.col("bytes") * BUS_FACTOR.fill_null(1), whole=pl.col("cost_ns") / share.clip(1e-9)
    )
    key = [*GROUP, "collective", "bus"]
    usual = pl.when(pl.col("unmatched").all()).then(pl.min("whole")).otherwise(pl.median("whole"))
    sizes = moving.drop_nulls("bus").group_by(key).agg(usual=usual).sort(bus, time)
    slope = (time.last() - time.first()) / (bus.last() - bus.first())
    start = (time.first() - slope * bus.first()).clip(0, time.min())
    shows = (bus.last() >= 1.5 * bus.first()) & (slope > 0)
    latency = pl.when(bus.last() < _SMALL_BYTES).then(time).when(shows).then(start).over(GROUP)
    assumed = pl.min_horizontal(time.min().over(GROUP) / 2, ASSUMED_LATENCY_NS)
    sizes = sizes.with_columns(latency=latency.fill_null(assumed), is_assumed=latency.is_null())
    return moving.join(sizes, on=key, how="left", nulls_equal=True).with_columns(
        pl.col("is_assumed").fill_null(False),
        usual_ns=(time * share).fill_null(pl.col("cost_ns")),
        latency_ns=(pl.col("latency") * share).fill_null(0),
    )


def _flows_beside(moving: pl.DataFrame) -> NDArray[np.floating]:
    """Among how many transfers each shared its rank's emulated link, on average."""
    factors = np.ones(moving.height)
    for own in moving.with_row_index("line").partition_by("owner"):
        ends, cost = own["end_ns"].to_numpy(), own["recorded_ns"].to_numpy()
        times, which = np.unique(np.append(ends - cost, ends), return_inverse=True)
        flows = np.cumsum(np.bincount(which, np.repeat([1, -1], own.height)))
        alone = np.append(0, np.cumsum(np.diff(times) / flows[:-1].clip(1)))
        had = alone[which[own.height :]] - alone[which[: own.height]]
        factors[own["line"].to_numpy()] = cost.clip(1) / had.clip(1)
    return factors


def at_other_sizes(transfers: pl.DataFrame, sizes: pl.Series) -> pl.Series:
    """The usual time of each of one group's calls at another size, between those recorded."""
    known = transfers.group_by("bytes").agg(pl.mean("usual_ns", "latency_ns")).sort("bytes")
    latency, largest = known["latency_ns"].to_numpy().min(), known["bytes"][-1]
    times = np.maximum.accumulate(np.append(latency, known["usual_ns"]))
    within = np.interp(sizes, np.append(0, known["bytes"]), times)
    beyond = np.maximum(sizes.to_numpy() / largest - 1, 0) * (times[-1] - latency)
    return pl.Series(within + beyond)


def on_link(transfers: pl.DataFrame, link: Link) -> pl.DataFrame:
    """Each transfer's `time` and `latency` on a link, and the link's `doubt` of that time."""
    rank, partner = pl.col("rank"), pl.col("partner")
    is_pair = IS_POINT_TO_POINT & partner.is_not_null()
    messages = transfers.select(
        pl.col("collective").cast(pl.String).fill_null("broadcast"),
        pl.col("bytes").fill_null(0),
        first=pl.when(is_pair).then(pl.min_horizontal(rank, partner)).otherwise(0),
        stride=pl.when(is_pair).then((rank - partner).abs().clip(1)).otherwise("stride"),
        size=pl.when(IS_POINT_TO_POINT).then(2).otherwise(pl.col("group_size").fill_null(2)),
    )
    distinct = messages.unique(maintain_order=True)

    def each(ask: Callable[[str, float, range], float], of_size: bool = True) -> pl.Series:
        answers = (
            ask(kind, size * of_size, range(first, first + count * stride, stride))
            for kind, size, first, stride, count in distinct.iter_rows()
        )
        return pl.Series(answers, dtype=pl.Float64)

    answers = {
        "time": each(link.time_ns),
        "latency": each(link.time_ns, False),
        "doubt": each(link.doubt),
    }
    found = messages.join(
        distinct.with_columns(**answers), on=messages.columns, maintain_order="left"
    )
    return found.select(pl.col("time", "latency") * transfers["share"], "doubt")
