"""One rank's communication by operation, which is a collective under a label."""

import re
from itertools import groupby

import numpy as np
import polars as pl
from numpy.typing import NDArray

from overlaptrace.analysis.overlap.timeline import Timeline, encode
from overlaptrace.model.results import Operation
from overlaptrace.model.spans import Ints, Spans
from overlaptrace.support.lookup import values_at
from overlaptrace.support.text import shorten

_MOST_VALUES = 20_000
_FEWEST_LABELS_KEPT = 64
_OTHER_LABELS = "(other labels)"
_COVERS_KEPT = 4
_NAME_WIDTH = 160
_MOST_ORDERS = 32
_CALL = re.compile(r"([^\s/*]+)(?:/(\d+))?(?:\*(\d{1,7}))?")
# The first collective of a capture holds the wait for the rank whose profiler started last.
_START_WAIT_FACTOR = 5


def operations_of(timeline: Timeline) -> list[Operation]:
    """The most exposed first."""
    if timeline.comm_rows.is_empty():
        return []
    keys, codes = _operation_codes(timeline)
    count, steps = timeline.steps.height, timeline.comm_step_positions
    # Rows outside the steps have position -1, and are summed in an extra last column.
    cells = codes * (count + 1) + steps % (count + 1)

    def by_step(values: Ints) -> list[list[int]]:
        sums = np.zeros(len(keys) * (count + 1), np.int64)
        np.add.at(sums, cells, values)
        table: list[list[int]] = sums.reshape(len(keys), -1).tolist()
        return table

    exposed, calls = by_step(timeline.exposed_by_row), by_step(_begins_a_call(timeline))
    sizes = np.bincount(cells, timeline.wire_bytes, len(keys) * (count + 1)).reshape(len(keys), -1)
    covers = _covers(timeline, codes, len(keys))
    operations = [
        Operation(
            collective=collective,
            label=label,
            exposed_ns=sum(exposed[at]),
            step_exposed_ns=exposed[at][:-1],
            calls=sum(calls[at]),
            step_calls=calls[at][:-1],
            bytes=whole_bytes(sizes[at].sum()),
            step_bytes=_each_whole(sizes[at, :-1].tolist()),
            hidden_by=covers[at],
        )
        for at, (collective, label) in enumerate(keys)
    ]
    return sorted(
        operations, key=lambda each: (-each.exposed_ns, each.collective or "", each.label or "")
    )


def whole_bytes(total: float) -> int | None:
    """None for a sum that holds an unknown size, which is NaN, or one that no message has."""
    return round(total) if abs(total) < 2**63 else None


def _each_whole(totals: list[float]) -> list[int] | None:
    return None if whole_bytes(sum(totals)) is None else list(map(round, totals))


def _operation_codes(timeline: Timeline) -> tuple[list[tuple[str | None, str | None]], Ints]:
    """The operations, and the operation of each of `comm_rows`."""
    collectives, collective_codes = encode(timeline.comm_rows["collective"])
    labels, label_codes = encode(timeline.comm_rows["label"])
    # Labels such as "batch 17" would make the result grow with the square of the steps.
    most = max(_FEWEST_LABELS_KEPT, _MOST_VALUES // timeline.steps.height)
    if len(labels) > most:
        totals = np.bincount(label_codes, timeline.exposed_by_row)
        ranked = sorted(range(len(labels)), key=lambda at: (-totals[at], labels[at] or ""))
        dropped = [at for at in ranked[most:] if labels[at] is not None]
        label_codes = np.where(np.isin(label_codes, dropped), len(labels), label_codes)
    labels = [*labels, _OTHER_LABELS]
    pairs, codes = np.unique(
        collective_codes.astype(np.int64) * len(labels) + label_codes, return_inverse=True
    )
    return [(collectives[at // len(labels)], labels[at % len(labels)]) for at in pairs], codes


def _begins_a_call(timeline: Timeline) -> Ints:
    """1 for one row of each call, and 0 for its other rows."""
    rows = timeline.comm_rows
    if timeline.device is None:
        # Compute cuts a gloo send or receive into pieces, which share the time of their posting.
        first = rows.select("stream", "launch_ns", "name").to_struct().is_first_distinct()
        return (first | rows["launch_ns"].is_null()).to_numpy().astype(np.int64)
    # A call of several kernels has its size on one of them, and 0 on the others.
    return np.asarray(rows["bytes"].to_numpy() != 0, np.int64)


def call_orders(timeline: Timeline) -> dict[str, int] | None:
    """Each order in which the host issued a step's calls, with the last step that has it."""
    rows = timeline.comm_rows.filter(
        (timeline.comm_step_positions >= 0) & (_begins_a_call(timeline) == 1)
    )
    name = pl.col("collective").fill_null("unnamed")
    orders = (
        # The kernels of one CUDA graph share a launch, and its streams race each other.
        rows.sort(pl.coalesce("launch_ns", "start_ns"), "stream", "start_ns")
        .group_by("step", maintain_order=True)
        .agg(
            calls=pl.concat_str(name, "group_size", separator="/", ignore_nulls=True).str.join(" ")
        )
        .group_by("calls", maintain_order=True)
        .agg(pl.col("step").max())
    )
    if orders.height > _MOST_ORDERS:
        return None
    return {_with_counts(calls.split()): step for calls, step in orders.iter_rows()}


def _with_counts(calls: list[str]) -> str:
    runs = ((call, len(list(run))) for call, run in groupby(calls))
    return " ".join(call if count == 1 else f"{call}*{count}" for call, count in runs)


def calls_in(order: str) -> list[str]:
    """The calls of a key of `RankFigures.call_orders`, such as "all_gather of 8 ranks"."""
    calls = []
    for collective, ranks, count in _CALL.findall(order):
        calls += [f"{collective} of {ranks} ranks" if ranks else collective] * int(count or 1)
    return calls


def cover_name(name: str) -> str:
    """A label or a kernel's short name, as a key of `Operation.hidden_by`."""
    return shorten(name, _NAME_WIDTH)


def _covers(timeline: Timeline, codes: Ints, count: int) -> list[dict[str, int]]:
    """For each operation, the labels or else kernels of the compute that hides most of it."""
    starts, ends = timeline.comm_turns
    turns = np.flatnonzero((ends > starts) & (timeline.comm_step_positions >= 0))
    compute = np.flatnonzero(timeline.is_compute)
    owners, lefts, rights = Spans(starts[turns], ends[turns]).clip(
        timeline.starts[compute], timeline.ends[compute]
    )
    rows, operations = compute[owners], codes[turns[np.searchsorted(ends[turns], lefts, "right")]]
    labels, label_codes = encode(values_at(timeline.rows["label"], rows))
    kernels, kernel_codes = timeline.kernels
    names = [*labels, *(name for name, _ in kernels)]
    is_labelled = np.array([label is not None for label in labels], bool)[label_codes]
    covering = np.where(is_labelled, label_codes, len(labels) + kernel_codes[rows])
    pairs, pair_codes = np.unique(operations * len(names) + covering, return_inverse=True)
    totals: list[dict[str, int]] = [{} for _ in range(count)]
    for pair, time in zip(pairs.tolist(), np.bincount(pair_codes, rights - lefts), strict=True):
        own, name = totals[pair // len(names)], cover_name(names[pair % len(names)])
        own[name] = own.get(name, 0) + int(time)
    return [dict(sorted(own.items(), key=lambda c: (-c[1], c[0]))[:_COVERS_KEPT]) for own in totals]


def start_wait_ns(timeline: Timeline) -> int:
    """The exposed time by which a first call outlasts all calls like it, if it does so by far."""
    rows = timeline.comm_rows
    if rows.height < 2:
        return 0
    lengths = rows["end_ns"].to_numpy() - rows["start_ns"].to_numpy()
    longest = int(lengths.argmax())
    if timeline.comm_step_positions[longest] or lengths[longest] < _START_WAIT_FACTOR * np.median(
        np.delete(lengths, longest)
    ):
        return 0

    def same(column: str) -> NDArray[np.bool_]:
        return np.asarray(rows[column].eq_missing(rows[column][longest]).to_numpy(), bool)

    if (same("group") & same("stream"))[:longest].any():
        return 0
    alike = np.delete(lengths, longest)[np.delete(same("name") & same("bytes"), longest)]
    if not len(alike) or lengths[longest] < _START_WAIT_FACTOR * alike.max():
        return 0
    return int(min(lengths[longest] - alike.max(), timeline.exposed_by_row[longest]))
