"""Each timeline's communication by operation, which is a collective under a label."""

import re
from itertools import groupby, pairwise

import numpy as np
import polars as pl

from overlaptrace.analysis.overlap.timeline import DEVICE, NAME_WIDTH, Timelines
from overlaptrace.model.results import Operation
from overlaptrace.model.spans import Spans
from overlaptrace.model.trace import DURATION, ENQUEUED
from overlaptrace.support.arrays import Ints, group_numbers, places_by_total, sums_by
from overlaptrace.support.lookup import encode, take
from overlaptrace.support.text import shorten

_MOST_VALUES = 20_000
_FEWEST_LABELS_KEPT = 64
_OTHER_LABELS = "(other labels)"
_COVERS_KEPT = 4
_MOST_ORDERS = 32
_CALL = re.compile(r"([^\s/*]+)(?:/(\d+))?(?:\*(\d{1,7}))?")
# The first collective of a capture holds the wait for the rank whose profiler started last.
_START_WAIT_FACTOR = 5
# True for one row of each call.
_BEGINS_A_CALL = (
    pl.when(pl.col("device").is_null())
    # Compute cuts a gloo send or receive into pieces, which share the time of their posting.
    .then(
        pl.struct(*DEVICE, "stream", "launch_ns", "name").is_first_distinct()
        | pl.col("launch_ns").is_null()
    )
    # A call of several kernels has its size on one of them, and 0 on the others.
    .otherwise(pl.col("bytes").ne_missing(0))
)


def operations_of(timelines: Timelines) -> list[list[Operation]]:
    """For each timeline, the most exposed first."""
    keys, codes = _operation_codes(timelines)
    owners, steps = np.array([key[0] for key in keys], np.int64), timelines.comm_steps
    # An operation has a cell for the rows outside the steps, and then one for each step.
    firsts = np.append(0, (np.diff(timelines.first_steps)[owners] + 1).cumsum())
    in_timeline = steps - timelines.first_steps[timelines.comm_timelines]
    cells, count = firsts[codes] + np.where(steps < 0, 0, in_timeline + 1), int(firsts[-1])
    begins = timelines.comm_rows.select(_BEGINS_A_CALL).to_series().to_numpy()
    exposed = sums_by(cells, timelines.exposed_by_row, count).tolist()
    calls = np.bincount(cells[begins], minlength=count).tolist()
    sizes = np.bincount(cells, timelines.wire_bytes, count).tolist()
    found: list[list[Operation]] = [[] for _ in range(len(timelines))]
    for (owner, collective, label), (first, last), covers in zip(
        keys, pairwise(firsts.tolist()), _covers(timelines, codes, len(keys)), strict=True
    ):
        found[owner].append(
            Operation(
                collective=collective,
                label=label,
                exposed_ns=sum(exposed[first:last]),
                step_exposed_ns=exposed[first + 1 : last],
                calls=sum(calls[first:last]),
                step_calls=calls[first + 1 : last],
                bytes=whole_bytes(sum(sizes[first:last])),
                step_bytes=_each_whole(sizes[first + 1 : last]),
                hidden_by=covers,
            )
        )
    return [
        sorted(own, key=lambda each: (-each.exposed_ns, each.collective or "", each.label or ""))
        for own in found
    ]


def whole_bytes(total: float) -> int | None:
    """None for a sum that holds an unknown size, which is NaN, or one that no message has."""
    return round(total) if abs(total) < 2**63 else None


def _each_whole(totals: list[float]) -> list[int] | None:
    return None if whole_bytes(sum(totals)) is None else list(map(round, totals))


def _operation_codes(timelines: Timelines) -> tuple[list[tuple[int, str | None, str | None]], Ints]:
    """Each operation's timeline, collective and label, and the operation of each of `comm_rows`."""
    rows, owners = timelines.comm_rows, timelines.comm_timelines
    (collectives, collective_codes), (labels, label_codes) = map(
        encode, rows["collective", "label"]
    )
    # Labels such as "batch 17" would make the result grow with the square of the steps.
    most = np.maximum(_FEWEST_LABELS_KEPT, _MOST_VALUES // np.diff(timelines.first_steps))
    is_minor = places_by_total(owners, label_codes, timelines.exposed_by_row) >= most[owners]
    label_codes = np.where(is_minor & (label_codes > 0), len(labels), label_codes)
    labels.append(_OTHER_LABELS)
    codes = group_numbers(owners, collective_codes, label_codes)
    _, examples = np.unique(codes, return_index=True)
    keys = np.stack([owners, collective_codes, label_codes], axis=1)[examples].tolist()
    return [(owner, collectives[kind], labels[label]) for owner, kind, label in keys], codes


def call_orders(timelines: Timelines) -> list[dict[str, int] | None]:
    """For each timeline, each order in which the host issued a step's calls, and the last step
    that has it."""
    name = pl.col("collective").fill_null("unnamed")
    orders = (
        timelines.comm_rows.lazy()
        .with_columns(timeline=timelines.comm_timelines, in_step=timelines.comm_steps >= 0)
        .filter(_BEGINS_A_CALL & pl.col("in_step"))
        # The kernels of one CUDA graph are enqueued at once, and its streams race each other.
        .sort(ENQUEUED, "stream", "start_ns", maintain_order=True)
        .group_by("timeline", "step", maintain_order=True)
        .agg(
            calls=pl.concat_str(name, "group_size", separator="/", ignore_nulls=True).str.join(" ")
        )
        .group_by("timeline", "calls", maintain_order=True)
        .agg(pl.col("step").max())
        .collect()
    )
    found: list[dict[str, int]] = [{} for _ in range(len(timelines))]
    for timeline, calls, step in orders.iter_rows():
        if len(found[timeline]) <= _MOST_ORDERS:
            found[timeline][_with_counts(calls.split())] = step
    return [own if len(own) <= _MOST_ORDERS else None for own in found]


def _with_counts(calls: list[str]) -> str:
    counted = ((call, len(list(run))) for call, run in groupby(calls))
    return " ".join(call if count == 1 else f"{call}*{count}" for call, count in counted)


def calls_in(order: str) -> list[str]:
    """The calls of a key of `RankFigures.call_orders`, such as "all_gather of 8 ranks"."""
    calls = []
    for collective, ranks, count in _CALL.findall(order):
        calls += [f"{collective} of {ranks} ranks" if ranks else collective] * int(count or 1)
    return calls


def cover_names(timelines: Timelines, rows: Ints) -> tuple[list[str], Ints]:
    """What these rows are called in `Operation.hidden_by`: by their label, or else their kernel."""
    labels, label_codes = encode(take(timelines.rows.select("label"), rows)["label"])
    kernels, kernel_codes = timelines.kernels
    names = [*(shorten(label or "", NAME_WIDTH) for label in labels), *kernels]
    return names, np.where(label_codes > 0, label_codes, len(labels) + kernel_codes[rows])


def _covers(timelines: Timelines, codes: Ints, count: int) -> list[dict[str, int]]:
    """For each operation, the labels or else kernels of the compute that hides most of it."""
    starts, ends = timelines.comm_turns
    turns = np.flatnonzero((ends > starts) & (timelines.comm_steps >= 0))
    compute = np.flatnonzero(timelines.is_compute)
    owners, lefts, rights = Spans(starts[turns], ends[turns]).clip(
        timelines.starts[compute], timelines.ends[compute]
    )
    operations = codes[turns[np.searchsorted(ends[turns], lefts, "right")]]
    names, covering = cover_names(timelines, compute[owners])
    pairs, pair_codes = np.unique(operations * len(names) + covering, return_inverse=True)
    times = sums_by(pair_codes, rights - lefts, len(pairs))
    totals: list[dict[str, int]] = [{} for _ in range(count)]
    for pair, time in zip(pairs.tolist(), times.tolist(), strict=True):
        own, name = totals[pair // len(names)], names[pair % len(names)]
        own[name] = own.get(name, 0) + time
    return [dict(sorted(own.items(), key=lambda c: (-c[1], c[0]))[:_COVERS_KEPT]) for own in totals]


def start_waits_ns(timelines: Timelines) -> Ints:
    """The exposed time by which a first call outlasts all calls like it, if it does so by far."""
    owners, at, longest = timelines.comm_timelines, pl.col("at"), pl.col("longest")

    def like_the_longest(*keys: str) -> pl.Expr:
        return pl.all_horizontal(
            pl.col(key).eq_missing(pl.col(key).gather(longest)) for key in keys
        )

    found = (
        timelines.comm_rows.lazy()
        .with_columns(
            at=pl.int_range(pl.len()),
            timeline=owners,
            exposed_ns=timelines.exposed_by_row,
            in_first_step=timelines.comm_steps == timelines.first_steps[owners],
        )
        .with_columns(longest=(at.min() + DURATION.arg_max()).over("timeline"))
        .with_columns(
            other=pl.when(at != longest).then(DURATION),
            alike=pl.when((at != longest) & like_the_longest("name", "bytes")).then(DURATION),
            ahead=(at < longest) & like_the_longest("group", "stream"),
        )
        .with_columns(
            pl.median("other").over("timeline"), pl.max("alike", "ahead").over("timeline")
        )
        .filter(
            (at == longest) & pl.col("in_first_step") & ~pl.col("ahead"),
            _START_WAIT_FACTOR * pl.max_horizontal("other", "alike") <= DURATION,
            pl.col("alike").is_not_null(),
        )
        .select("timeline", wait=pl.min_horizontal(DURATION - pl.col("alike"), "exposed_ns"))
        .collect()
    )
    return sums_by(found["timeline"].to_numpy(), found["wait"].to_numpy(), len(timelines))
