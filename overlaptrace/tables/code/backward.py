"""Ties each node of the backward pass to the forward operator that made it."""

import polars as pl

from overlaptrace.parsers.host_ranges import NAME
from overlaptrace.tables.training.marks import AUTOGRAD_NODE

_IS_NODE = NAME.str.starts_with(AUTOGRAD_NODE) | (pl.col("forward_thread") > 0).fill_null(False)
_ACCUMULATES = NAME.str.ends_with("autograd::AccumulateGrad")


def backward_nodes(ops: pl.DataFrame) -> pl.DataFrame:
    """The nodes among `RawProcess.autograd`, with the `made_on` thread and `made_ns` of each."""
    nodes = ops.filter(_IS_NODE | _ACCUMULATES).sort("start_ns", -pl.col("end_ns"))
    nodes = nodes.with_columns(pl.col("forward_thread").fill_null(0)).with_row_index("node")
    forward = ops.filter(~_IS_NODE).select("sequence", made_on="thread", made_ns="start_ns")
    # Operators that make no node carry the number of the next, so the last of them made it.
    candidates = (
        nodes.join(forward, on="sequence")
        .filter(pl.col("made_ns") < pl.col("start_ns"))
        .group_by("node", "forward_thread", "made_on")
        .agg(pl.max("made_ns"))
    )
    made = candidates.join(_threads(candidates), on=["forward_thread", "made_on"])
    nodes = nodes.join(made.drop("forward_thread"), on="node", how="left", maintain_order="left")
    made = nodes.select("made_on", "made_ns")[_numbered(nodes)]
    return nodes.select("thread", "start_ns", "end_ns").hstack(made)


def _numbered(nodes: pl.DataFrame) -> pl.Series:
    """For each node, the one whose number stands for it, which is usually itself.

    A parameter's node has none. It runs straight after the node that finished its gradient, and
    DDP and FSDP reduce gradients in its hooks. The engine's range around a node has none if a hook
    ran before the node, as FSDP's does to gather weights.
    """
    numbered = pl.when(pl.col("sequence").is_not_null()).then("node")
    before = numbered.forward_fill().over("thread")
    after = numbered.backward_fill().over("thread")
    is_inside = pl.col("start_ns").gather(after) < pl.col("end_ns")
    chosen = pl.when(_ACCUMULATES).then(before).when(is_inside).then(after)
    return nodes.select(pl.coalesce(chosen, "node")).to_series()


def _threads(candidates: pl.DataFrame) -> pl.DataFrame:
    """For each of autograd's own ids of a thread, the thread that has most of its numbers.

    Each thread counts from 0, and a checkpoint's forward pass runs again on autograd's.
    """
    return (
        candidates.group_by("forward_thread", "made_on")
        .agg(pl.len(), pl.max("made_ns"))
        .sort("len", "made_ns", "made_on")
        .unique("forward_thread", keep="last")
        .select("forward_thread", "made_on")
    )
