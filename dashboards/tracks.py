"""One rank's timeline on one device, packed for the page."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from dashboards.packing import pack, shown
from dashboards.ranks import Ranks
from dashboards.runs import Owner
from overlaptrace.analysis.overlap.steps import step_time_ns
from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.analysis.ranks.calls import call_numbers
from overlaptrace.model.spans import Spans, one_after_another
from overlaptrace.model.trace import DURATION, IS_COMM
from overlaptrace.support.arrays import Ints
from overlaptrace.support.text import duration, percent, shorten, size
from overlaptrace.tables.rows.kernel_names import short_name

USUAL_ROW_BYTES = 10

_DESCRIPTION = ("kind", "name", "label", "task", "collective", "bytes")
_SHORT_NAME = 80
_MOST_STEPS = 2000
_JOINED_NS = 10_000
_STEP_NOTES = ("job's median exposed time", "job's most exposed")
# A stream without communication that does less than this share of the work gets a thin lane.
_MINOR_SHARE = 0.01


@dataclass(frozen=True)
class Drawing:
    """What a pane shows, be it measured or replayed. Times are on the rank's own clock."""

    timeline: Timeline
    stream_names: Mapping[int, str]
    shift_ns: int
    """What puts them on the page's clock: absolute nanoseconds are not exact in JavaScript."""
    steps: pl.DataFrame
    about_step: Callable[[int], dict[str, Any]]
    featured: list[int]
    calls: pl.DataFrame
    """The matched ones, as in `Matching.calls`."""
    path: pl.DataFrame | None = None

    @cached_property
    def rows(self) -> pl.DataFrame:
        timeline, comm = self.timeline, self.timeline.comm_rows
        numbers = comm["call"] if "call" in comm.columns else call_numbers(comm)
        comm = comm.with_columns(call=numbers, exposed_ns=timeline.exposed_by_row).join(
            self.calls.select("call", "collective_id"), on="call", how="left", maintain_order="left"
        )
        kept = ("stream", "start_ns", "end_ns", "correlation", *{*_DESCRIPTION} - {"task"})
        parts = (
            comm.select(*kept, "exposed_ns", "collective_id"),
            timeline.rows.filter(~IS_COMM).select(kept),
        )
        tasks = timeline.tasks.select("correlation", task="name").unique(
            "correlation", keep="first"
        )
        rows = pl.concat(parts, how="diagonal")
        return rows.join(tasks, on="correlation", how="left", maintain_order="left")


@dataclass(frozen=True)
class Track:
    packed: str
    shift_ns: int
    kept: Spans
    steps: list[int]
    """Those of which anything was kept."""
    rows: int
    kept_rows: int

    def holds(self, start_ns: int, end_ns: int) -> bool:
        return bool(_touch(self.kept, np.array([start_ns]), np.array([end_ns]))[0])


def measured(timeline: Timeline, stream_names: Mapping[int, str], ranks: Ranks) -> Drawing:
    owner = Owner.of(timeline)
    figures = {step.step: step for step in ranks.entries[owner].steps}
    notable = ranks.notable_steps[owner.launch]
    has_notes = len(figures) > 1 and ranks.explanation.summary.exposed_ns
    notes = dict(zip(notable, _STEP_NOTES, strict=False)) if has_notes else {}

    def about_step(number: int) -> dict[str, Any]:
        step = figures[number]
        return {
            "zero": ranks.step_starts[owner.launch, ranks.clock(owner), number],
            "note": notes.get(number),
            "isUsual": number == notable[0],
            "figures": f"Step {number}: {duration(step_time_ns(step))}, with "
            f"{duration(step.exposed_ns)} exposed · overlap {percent(step.overlap_pct)}",
        }

    path = ranks.path
    if path is not None:
        on_device = pl.col("device").is_null() | pl.col("device").eq_missing(owner.device)
        path = path.filter(on_device, launch=owner.launch, rank=owner.rank)
    featured = [number for number in notable if number in figures]
    shift, calls = ranks.shift(owner), ranks.calls(owner)
    return Drawing(timeline, stream_names, shift, timeline.steps, about_step, featured, calls, path)


def encode_track(drawing: Drawing, kept: Spans | None = None) -> Track:
    """The rows that touch `kept`, or all of them."""
    rows, shift = drawing.rows, drawing.shift_ns
    frames = (rows, drawing.steps, *([] if drawing.path is None else [drawing.path]))
    bounds = pl.concat([frame.select("start_ns", "end_ns") for frame in frames])
    start, end = bounds.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
    if kept is None:
        kept = Spans(np.array([start]), np.array([max(end, start + 1)]))
    else:
        rows = _within(rows, kept)
    descriptions = rows.select(_DESCRIPTION).unique(maintain_order=True)
    names = descriptions["name"].fill_null("").unique(maintain_order=True).to_list()
    rows = rows.join(
        descriptions.with_row_index("what"),
        on=_DESCRIPTION,
        nulls_equal=True,
        maintain_order="left",
    )
    exposed = Spans.of_rows(drawing.timeline.exposed) & kept
    steps = _steps(drawing, kept)
    content = {
        "start": start + shift,
        "end": end + shift,
        "kept": _stretches(kept.starts, kept.ends, shift),
        "exposed": _stretches(exposed.starts, exposed.ends, shift),
        "steps": steps,
        "names": [[shown(shorten(short_name(name), _SHORT_NAME)), shown(name)] for name in names],
        "descriptions": _descriptions(descriptions, names),
        "lanes": _lanes(rows, drawing.stream_names, shift),
        "calls": _calls(_within(drawing.calls, kept).sort("start_ns", "collective_id"), shift),
        "path": None if drawing.path is None else _path(_within(drawing.path, kept), shift),
    }
    numbers = [step["step"] for step in steps]
    return Track(pack(content), shift, kept, numbers, drawing.rows.height, rows.height)


def _touch(kept: Spans, starts: Ints, ends: Ints) -> Any:
    return kept.covered(starts, np.maximum(ends, starts + 1)) > 0


def _within(frame: pl.DataFrame, kept: Spans) -> pl.DataFrame:
    return frame.filter(_touch(kept, *_edges(frame)))


def _edges(frame: pl.DataFrame) -> tuple[Ints, Ints]:
    return frame["start_ns"].to_numpy(), frame["end_ns"].to_numpy()


def _stretches(starts: Ints, ends: Ints, shift: int) -> dict[str, list[int]]:
    """Each start is given from the one before, which deflates far better."""
    return {
        "advances": np.diff(starts + shift, prepend=0).tolist(),
        "lengths": (ends - starts).tolist(),
    }


def _descriptions(descriptions: pl.DataFrame, names: list[str]) -> list[list[Any]]:
    index = {name: position for position, name in enumerate(names)}
    return [
        [kind, index[name or ""], *(text and shown(text) for text in texts), count and size(count)]
        for kind, name, *texts, count in descriptions.iter_rows()
    ]


def _lanes(rows: pl.DataFrame, stream_names: Mapping[int, str], shift: int) -> list[dict[str, Any]]:
    """Compute streams first, then those that mostly communicate, then the nearly idle ones."""
    busy = DURATION.cast(pl.Float64)
    order = (
        rows.group_by("stream")
        .agg(busy=busy.sum(), comm=busy.filter(IS_COMM).sum())
        .with_columns(
            minor=(pl.col("comm") == 0) & (pl.col("busy") < _MINOR_SHARE * pl.sum("busy")),
            communicates=2 * pl.col("comm") > pl.col("busy"),
        )
        .sort("minor", "communicates", "stream")
    )
    by_stream = rows.sort("start_ns", "end_ns", "what").partition_by("stream", as_dict=True)
    lanes = []
    for stream, minor in order.select("stream", "minor").iter_rows():
        own = by_stream[(stream,)]
        lanes.append(
            {
                "name": shown(stream_names.get(stream) or f"stream {stream}"),
                "stream": str(stream),
                "minor": minor,
                **_stretches(*_edges(own), shift),
                "what": own["what"].to_list(),
                "exposed": own["exposed_ns"].fill_null(0).to_list(),
                "calls": own["collective_id"].to_list(),
            }
        )
    return lanes


def _calls(calls: pl.DataFrame, shift: int) -> dict[str, Any]:
    return {
        **_stretches(*_edges(calls), shift),
        "ids": calls["collective_id"].to_list(),
        "waits": calls["peer_wait_ns"].to_list(),
        "transfers": (calls["comm_ns"] - calls["peer_wait_ns"]).to_list(),
        "last": calls["last_rank"].to_list(),
    }


def _path(path: pl.DataFrame, shift: int) -> dict[str, Any]:
    """Neighbours of one kind, label and stream are one stretch, with the delays before them."""
    fields, came = ("kind", "label", "stream"), pl.col("came_from")
    position = pl.int_range(pl.len())
    work = pl.when(pl.col("kind") != "latency").then(position).backward_fill().fill_null(position)
    gap = (pl.col("start_ns") - pl.col("end_ns").shift()).abs().fill_null(0)
    joined = (
        path.with_columns(
            pl.col(fields).gather(work), visit=(came.is_not_null() | (gap > _JOINED_NS)).cum_sum()
        )
        .group_by(pl.struct(*fields, "visit").rle_id().alias("run"))
        .agg(
            pl.min("start_ns"), pl.max("end_ns"), pl.first(*fields, "came_from"), pl.last("goes_to")
        )
        .sort("start_ns", "run")
    )
    # The path is that of the replay, so in the trace its stretches can overlap a little.
    starts, ends = one_after_another(*_edges(joined))
    labels = joined["label"].unique(maintain_order=True).to_list()
    index = {label: at for at, label in enumerate(labels)}
    return {
        **_stretches(starts, ends, shift),
        "kinds": joined["kind"].to_list(),
        "streams": joined["stream"].cast(pl.String).to_list(),
        "names": [label and shown(label) for label in labels],
        "labels": [index[label] for label in joined["label"]],
        "to": joined["goes_to"].to_list(),
        "from": joined["came_from"].to_list(),
    }


def _steps(drawing: Drawing, kept: Spans) -> list[dict[str, Any]]:
    """The steps of which anything was kept."""
    steps = drawing.steps.select("step", "start_ns", "end_ns")
    steps = _within(steps.with_columns(held=pl.Series(kept.covered(*_edges(steps)))), kept)
    listed = (pl.int_range(pl.len()) < _MOST_STEPS) | pl.col("step").is_in(drawing.featured)
    return [
        {
            "step": step,
            "start": start + drawing.shift_ns,
            "end": end + drawing.shift_ns,
            "partial": held < end - start,
            **drawing.about_step(step),
        }
        for step, start, end, held in steps.filter(listed).iter_rows()
    ]
