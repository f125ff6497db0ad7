"""One rank's timeline on one device, packed for the page."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from dashboards.packing import pack, shown
from overlaptrace.analysis.overlap.steps import step_time_ns
from overlaptrace.analysis.overlap.timeline import Timeline
from overlaptrace.model.results import RankFigures
from overlaptrace.model.spans import Ints, Spans
from overlaptrace.model.trace import DURATION, IS_COMM
from overlaptrace.support.text import duration, percent, shorten, size
from overlaptrace.tables.kernel_names import short_name

_DESCRIPTION = ("kind", "name", "label", "task", "collective", "bytes")
_SHORT_NAME = 80
_MOST_STEPS = 2000
# A stream without communication that does less than this share of the work gets a thin lane.
_MINOR_SHARE = 0.01


@dataclass(frozen=True)
class Track:
    packed: str
    origin_ns: int
    """The page counts time from here: absolute nanoseconds are not exact in JavaScript."""
    kept: Spans
    steps: list[int]
    """Those of which anything was kept."""
    rows: int
    kept_rows: int

    def holds(self, start_ns: int, end_ns: int) -> bool:
        stretch = np.array([start_ns]), np.array([max(end_ns, start_ns + 1)])
        return bool(self.kept.covered(*stretch)[0])


def calls_of(timeline: Timeline) -> pl.DataFrame:
    """The communication rows in order, each with its `exposed_ns`."""
    stretches = timeline.exposed
    lengths = (stretches["end_ns"] - stretches["start_ns"]).to_numpy()
    exposed = np.zeros(timeline.comm_rows.height, np.int64)
    np.add.at(exposed, stretches["row"].to_numpy(), lengths)
    return timeline.comm_rows.with_columns(exposed_ns=exposed)


def encode_track(
    timeline: Timeline,
    stream_names: dict[int, str],
    entry: RankFigures,
    step_notes: dict[int, str],
    kept: Spans | None,
) -> Track:
    """The rows that touch `kept`, or all of them."""
    rows = _described_rows(timeline)
    bounds = pl.concat([frame.select("start_ns", "end_ns") for frame in (rows, timeline.steps)])
    origin, end = bounds.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
    if kept is None:
        kept = Spans(np.array([origin]), np.array([max(end, origin + 1)]))
    else:
        starts = rows["start_ns"].to_numpy()
        rows = rows.filter(kept.covered(starts, np.maximum(rows["end_ns"], starts + 1)) > 0)
    descriptions = rows.select(_DESCRIPTION).unique(maintain_order=True)
    names = descriptions["name"].fill_null("").unique(maintain_order=True).to_list()
    rows = rows.join(
        descriptions.with_row_index("what"),
        on=_DESCRIPTION,
        nulls_equal=True,
        maintain_order="left",
    )
    exposed = Spans.of_rows(timeline.exposed) & kept
    steps = _steps(timeline, entry, step_notes, kept, origin)
    content = {
        "end": end - origin,
        "kept": _stretches(kept.starts, kept.ends, origin),
        "exposed": _stretches(exposed.starts, exposed.ends, origin),
        "steps": steps,
        "names": [[shown(shorten(short_name(name), _SHORT_NAME)), shown(name)] for name in names],
        "descriptions": _descriptions(descriptions, names),
        "lanes": _lanes(rows, stream_names, origin),
    }
    numbers = [step["step"] for step in steps]
    return Track(pack(content), origin, kept, numbers, timeline.rows.height, rows.height)


def _described_rows(timeline: Timeline) -> pl.DataFrame:
    columns = ("stream", "start_ns", "end_ns", "exposed_ns", *_DESCRIPTION)
    tasks = timeline.tasks.select("correlation", task="name").unique("correlation", keep="first")
    others = timeline.rows.lazy().filter(~IS_COMM).with_columns(exposed_ns=pl.lit(0, pl.Int64))
    rows = pl.concat([calls_of(timeline).lazy(), others])
    named = rows.join(tasks.lazy(), on="correlation", how="left", maintain_order="left")
    return named.select(columns).collect()


def _stretches(starts: Ints, ends: Ints, origin: int) -> dict[str, list[int]]:
    """Each start is given from the one before, which deflates far better."""
    return {
        "advances": np.diff(starts, prepend=origin).tolist(),
        "lengths": (ends - starts).tolist(),
    }


def _descriptions(descriptions: pl.DataFrame, names: list[str]) -> list[list[Any]]:
    index = {name: position for position, name in enumerate(names)}
    return [
        [kind, index[name or ""], *(text and shown(text) for text in texts), count and size(count)]
        for kind, name, *texts, count in descriptions.iter_rows()
    ]


def _lanes(rows: pl.DataFrame, stream_names: dict[int, str], origin: int) -> list[dict[str, Any]]:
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
                "minor": minor,
                **_stretches(own["start_ns"].to_numpy(), own["end_ns"].to_numpy(), origin),
                "what": own["what"].to_list(),
                "exposed": own["exposed_ns"].to_list(),
            }
        )
    return lanes


def _steps(
    timeline: Timeline, entry: RankFigures, notes: dict[int, str], kept: Spans, origin: int
) -> list[dict[str, Any]]:
    """The steps of which anything was kept."""
    figures = {step.step: step for step in entry.steps}
    steps = timeline.steps.select("step", "start_ns", "end_ns")
    covered = pl.Series(kept.covered(steps["start_ns"].to_numpy(), steps["end_ns"].to_numpy()))
    steps = steps.with_columns(covered=covered).filter(pl.col("covered") > 0)
    listed = (pl.int_range(pl.len()) < _MOST_STEPS) | pl.col("step").is_in(list(notes))
    return [
        {
            "step": step,
            "start": start - origin,
            "end": end - origin,
            "note": notes.get(step) if len(figures) > 1 else None,
            "partial": held < end - start,
            "figures": f"overlap {percent(figures[step].overlap_pct)} · "
            f"exposed {duration(figures[step].exposed_ns)} · "
            f"step time {duration(step_time_ns(figures[step]))}",
        }
        for step, start, end, held in steps.filter(listed).iter_rows()
    ]
