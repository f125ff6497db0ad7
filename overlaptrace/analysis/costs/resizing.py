"""How long a recorded transfer would take among another number of ranks.

There are two readings. If a group's calls take about as long as the preset for its GPUs says, they
change as the preset does. A slower link keeps its rate, and gets only the preset's added latency.
"""

import polars as pl

from overlaptrace.analysis.costs.transfers import BUS_BYTES, LATENCY, SPANS_NODES, USUAL, on_link
from overlaptrace.links.link import Link

# Compute beside a transfer slows it by up to this much. A slower one is on another kind of link.
_LIKE_THE_PRESET = 1.5
# From 16 A100s to 128, messages of 32 MiB lost 0.2 ms, several times what the smallest did.
_MORE_LATENCY, _MOST_MORE_NS = 5, 200_000
_LARGE_BYTES = 1 << 20

# The preset's time for a call in the recorded group, and in the new one.
_OLD, _NEW = pl.col("old_time"), pl.col("new_time")
_CROSSES = pl.col("enters") | pl.col("leaves")
_ADDED_LATENCY = pl.col("new_latency") - pl.col("old_latency")
_LATENCY = pl.max_horizontal(
    LATENCY + _ADDED_LATENCY,
    LATENCY * (pl.col("new_latency") / pl.col("old_latency").clip(1)).clip(upper_bound=1),
)
_AT_ITS_RATE = _LATENCY + (USUAL - LATENCY) * pl.col("new_bus") / BUS_BYTES.clip(1)
# Beating the preset on one link says nothing of another.
_AS_THE_PRESET = _NEW * (USUAL / _OLD.clip(1)).clip(_CROSSES.cast(pl.Float64))


def resized(own: pl.DataFrame, sizes: pl.Series, preset: Link, every: pl.DataFrame) -> pl.DataFrame:
    """Adds `time`, with its `least` and `most`, and `latency`, for groups of those sizes.

    `enters` and `leaves` say whether a group comes to span nodes, or stops doing so. `every` has
    the job's other transfers too, which may show the link within a node.
    """
    new = own.with_columns(group_size=sizes)
    spanned, spans = (each.select(SPANS_NODES).to_series() for each in (own, new))
    own = own.with_columns(
        *on_link(own, preset).rename(lambda name: f"old_{name}"),
        *on_link(new, preset).rename(lambda name: f"new_{name}"),
        new_bus=new.select(BUS_BYTES).to_series(),
        enters=spans & ~spanned,
        leaves=spanned & ~spans,
    ).with_columns(
        is_like=(USUAL.sum() <= _LIKE_THE_PRESET * _OLD.sum()).over("group", "group_size")
    )
    in_a_node = pl.when("leaves").then(_LATENCY + pl.col("new_bus") * _byte_in_a_node_ns(every))
    slower = pl.max_horizontal(_NEW, pl.min_horizontal(_AT_ITS_RATE, in_a_node))
    time = pl.when(sizes == 1).then(0).when("is_like").then(_AS_THE_PRESET).otherwise(slower)
    return _with_range(own.with_columns(time=time))


def _with_range(own: pl.DataFrame) -> pl.DataFrame:
    """It holds the preset's own error, and the other readings that the trace allows."""
    time, is_like = pl.col("time"), pl.col("is_like")
    of_preset = pl.when(is_like | (time == _NEW)).then(time * pl.col("new_doubt"))
    doubt = pl.max_horizontal(of_preset, _ADDED_LATENCY.abs())
    more_latency = (_MORE_LATENCY * _ADDED_LATENCY).clip(0, _MOST_MORE_NS)
    others = (
        pl.when(~(is_like & _CROSSES)).then(_AT_ITS_RATE),
        # An unmatched call may be slower than the preset only for its waiting.
        pl.when("unmatched").then((USUAL - _OLD).clip(0) + _NEW),
    )
    return own.with_columns(
        least=pl.min_horizontal(time - doubt, *others).clip(0),
        most=pl.max_horizontal(time + doubt + more_latency, *others) * (time > 0),
        latency=pl.min_horizontal(_LATENCY, time),
    )


def _byte_in_a_node_ns(every: pl.DataFrame) -> float:
    """The time of a byte in the job's calls within a node, or 0 if it makes no large one."""
    local = every.filter(~SPANS_NODES, BUS_BYTES >= _LARGE_BYTES)
    return float(local.select(((USUAL - LATENCY).sum() / BUS_BYTES.sum()).fill_nan(0)).item())
