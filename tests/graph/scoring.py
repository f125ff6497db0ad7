"""Scores predictions and inferred waits. The tests and `benchmarks/predict.py` share this."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import polars as pl

from overlaptrace.analysis.graph.building import batch_graph
from overlaptrace.analysis.graph.building.host import Phase
from overlaptrace.analysis.graph.building.inferred_waits import Inference
from overlaptrace.analysis.graph.building.recorded_waits import RecordedWaits
from overlaptrace.analysis.graph.edges import Basis, Kind
from overlaptrace.model.spans import Spans
from tests.simulator import DDP, FSDP, Pipeline, TensorParallel

JOBS = {
    "DDP": DDP(),
    "FSDP": FSDP(),
    "TP x DP": TensorParallel(),
    "1F1B": Pipeline(),
    "1F1B, batched": Pipeline(batched=True),
    "1F1B x DP": Pipeline(stages=2),
}


def without_waits(trace, keep_calls=True):
    """The trace as a profiler writes it that records no waits, or not even the calls for them."""
    is_wait = pl.col("kind") == "wait"
    targets = ("stream", "on_stream", "on_correlation")
    calls = trace.calls.with_columns(pl.when(~is_wait).then(key).alias(key) for key in targets)
    return replace(trace, waits=trace.waits.clear(), calls=calls.filter(~is_wait | keep_calls))


def essential(waits):
    """Of (rank, stream, id, awaited stream, awaited id), those that stream order does not imply."""
    kept, reached = set(), {}
    for wait in sorted(waits, key=lambda wait: (*wait[:3], -wait[4])):
        rank, stream, _, on_stream, on_id = wait
        if on_id > reached.get((rank, stream, on_stream), -1):
            reached[rank, stream, on_stream] = on_id
            kept.add(wait)
    return kept


def waits_of(graph):
    """The waits that a graph's estimate uses."""
    waits = graph.waits.filter(pl.col("basis") != Basis.TIGHT.value, kind=Kind.WAIT.value)
    waiting = graph.rows[waits["row"]].select("owner", "stream", "correlation")
    awaited = graph.rows[waits["source"]].select(on="stream", on_id="correlation")
    return essential(waiting.hstack(awaited).iter_rows())


def true_waits(run):
    return essential(wait[:5] for wait in run.waits)


def recall_and_precision(found, true):
    return len(found & true) / len(true), len(found & true) / max(len(found), 1)


@contextmanager
def blind_to_waits():
    """Graphs that are built inside find no wait: the wrong model that a test should tell from ours.

    Such a graph still replays its own trace well, since a wait that it misses becomes host work.
    """
    nothing, host_waits = (np.zeros(0, np.int64),) * 2, batch_graph.host_waits

    def no_host_waits(rows, host, recorded):
        waits, held, _ = host_waits(rows, host, recorded)
        returns, _ = host.find(Phase.RETURN, "sync")
        blocked = Spans.union_of(host.times[host.before[returns]], host.times[returns])
        queued = waits["kind"] == Kind.QUEUE
        return {name: column[queued] for name, column in waits.items()}, held, blocked

    with (
        mock.patch.object(batch_graph, "host_waits", no_host_waits),
        mock.patch.object(RecordedWaits, "pairs", return_value=nothing),
        mock.patch.object(Inference, "waits", return_value=[]),
        mock.patch.object(Inference, "held_off_the_device", return_value=nothing),
    ):
        yield
