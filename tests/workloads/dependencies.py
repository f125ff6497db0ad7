"""Which tasks of a workload's trace may run side by side, from its launches and waits alone.

No duration is read, so the answer is the same however the threads were scheduled.
"""

import json
from collections import defaultdict

import polars as pl

import overlaptrace
from tests.workloads.cuda.races import Timeline

ENTRIES = ("comm:", "compute:", "stream:wait")
"""How the ranges of what a stream holds begin: its tasks and its waits."""


def side_by_side(folder):
    """Each transfer, joined with each compute row (`*_compute`) that nothing orders it against."""
    rows = overlaptrace.load(folder).intervals.drop_nulls("correlation")
    pairs = rows.filter(kind="comm").join(rows.filter(kind="compute"), "rank", suffix="_compute")
    ranks = rows["rank"].unique()
    clocks = {rank: vector_clocks(ranges_in(folder / f"rank-{rank}.json")) for rank in ranks}
    keys = pairs.select("rank", "correlation", "correlation_compute").iter_rows()
    return pairs.filter(
        pl.Series([are_unordered(clocks[rank], *entries) for rank, *entries in keys], dtype=bool)
    )


def ranges_in(trace):
    """The names of a trace's ranges. Those of one thread come in the order in which it ran them."""
    events = json.loads(trace.read_text())["traceEvents"]
    ranges = [event for event in events if event.get("cat") == "user_annotation"]
    return [event["name"] for event in sorted(ranges, key=lambda event: event["ts"])]


def fields_of(name):
    return dict(word.split("=") for word in name.split()[1:] if "=" in word)


def vector_clocks(ranges):
    """For each task and wait, by id: its stream, and that stream's clock once it has finished."""
    queued = [name for name in ranges if name.startswith(ENTRIES)]
    entries = {int(fields["id"]): fields for fields in map(fields_of, queued)}
    host, streams, finished = Timeline("host"), defaultdict(lambda: Timeline("stream")), {}

    def follow(timeline, fields):
        if (awaited := int(fields.get("on", 0))) in finished:  # Else it was before the capture.
            timeline.follow(finished[awaited][1])

    for name in ranges:
        if name.startswith("stream:sync"):
            follow(host, fields_of(name))
        elif name.startswith("stream:launch"):
            entry = int(fields_of(name)["id"])
            stream = streams[entries[entry]["stream"]]
            stream.follow(host.clock)
            follow(stream, entries[entry])
            stream.tick()
            finished[entry] = stream, stream.clock
    return finished


def are_unordered(clocks, one, other):
    (stream, earlier), (_, later) = (clocks[entry] for entry in sorted((one, other)))
    return later.get(stream, 0) < earlier[stream]
