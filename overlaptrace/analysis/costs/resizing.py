"""How long a recorded transfer would take among another number of ranks."""

import polars as pl

from overlaptrace.analysis.costs.transfers import BUS_BYTES, LATENCY, USUAL, on_link
from overlaptrace.links.link import Link
from overlaptrace.links.presets import GPUS_PER_NODE
from overlaptrace.model.trace import IS_POINT_TO_POINT

# Compute beside a transfer slows it by up to this much. A slower one is on another kind of link.
_LIKE_THE_PRESET = 1.5
# From 16 A100s to 128, messages of 32 MiB lost 0.2 ms, several times what the smallest did.
_MORE_LATENCY, _MOST_MORE_NS = 5, 200_000
_LARGE_BYTES = 1 << 20
_SPANS_NODES = (
    pl.when(IS_POINT_TO_POINT)
    .then(pl.col("rank") // GPUS_PER_NODE != pl.col("partner") // GPUS_PER_NODE)
    .otherwise((pl.col("group_size") - 1) * pl.col("stride") >= GPUS_PER_NODE)
)


def resized(own: pl.DataFrame, sizes: pl.Series, preset: Link, every: pl.DataFrame) -> pl.DataFrame:
    """Adds `time`, with its `least` and `most`, and `latency`, for groups of those sizes.

    If a group's calls take about as long as the `preset` for its GPUs says, they change as the
    preset does. A slower link keeps its rate, and gets the preset's added latency. `enters` and
    `leaves` say whether a group comes to span nodes, or stops doing so.
    """
    new = own.with_columns(group_size=sizes)
    spanned, spans = (each.select(_SPANS_NODES).to_series() for each in (own, new))
    own = own.with_columns(
        *on_link(own, preset).rename(lambda name: f"old_{name}"),
        *on_link(new, preset).rename(lambda name: f"new_{name}"),
        bus=new.select(BUS_BYTES).to_series() / own.select(BUS_BYTES.clip(1)).to_series(),
        enters=spans & ~spanned,
        leaves=spanned & ~spans,
    )
    old, preset_time, leaves = pl.col("old_time"), pl.col("new_time"), pl.col("leaves")
    growth, crosses = pl.col("new_latency") - pl.col("old_latency"), pl.col("enters") | leaves
    shrunk = LATENCY * pl.col("new_latency") / pl.col("old_latency").clip(1)
    latency = pl.when(growth < 0).then(shrunk).otherwise(LATENCY + growth)
    at_its_rate = latency + (USUAL - LATENCY) * pl.col("bus")
    # Beating the preset on one link says nothing of another.
    as_preset = preset_time * (USUAL / old.clip(1)).clip(crosses.cast(pl.Float64))
    in_a_node = pl.min_horizontal(
        at_its_rate, latency + BUS_BYTES * pl.col("bus") * _byte_in_a_node_ns(every)
    )
    is_like = (USUAL.sum() <= _LIKE_THE_PRESET * old.sum()).over("group", "group_size")
    slower = pl.max_horizontal(preset_time, pl.when(leaves).then(in_a_node).otherwise(at_its_rate))
    own = own.with_columns(time=pl.when(is_like).then(as_preset).otherwise(slower), is_like=is_like)
    time, is_like = pl.col("time"), pl.col("is_like")
    doubt = pl.max_horizontal(
        pl.when(is_like | (time == preset_time)).then(time * pl.col("new_doubt")), growth.abs()
    )
    # The range also holds the other reading: that the link simply keeps its rate.
    other = pl.when(~(is_like & crosses)).then(at_its_rate)
    return own.with_columns(
        least=pl.min_horizontal(time - doubt, other).clip(0),
        most=pl.max_horizontal(
            time + doubt + (_MORE_LATENCY * growth).clip(0, _MOST_MORE_NS), other
        ),
        latency=pl.min_horizontal(latency, time),
    )


def _byte_in_a_node_ns(every: pl.DataFrame) -> float:
    """The time of a byte in the job's calls within a node, or 0 if it makes no large one."""
    local = every.filter(~_SPANS_NODES, BUS_BYTES >= _LARGE_BYTES)
    return float(local.select(((USUAL - LATENCY).sum() / BUS_BYTES.sum()).fill_nan(0)).item())
