"""Writes a slim Chrome-format trace for Perfetto: every rank's rows, steps and exposed time."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import polars as pl

from overlaptrace.analysis.overlap.timeline import Timeline, timelines
from overlaptrace.model.results import Analysis
from overlaptrace.model.trace import DURATION, Trace
from overlaptrace.output.analysis.figures import source_line
from overlaptrace.output.files import writing
from overlaptrace.output.render.data import link_cell
from overlaptrace.parsers.formats import PERFETTO_KEY
from overlaptrace.tables.rows.kernel_names import short_name

FILE_NAME = "perfetto.json"

_STEPS_TRACK, _EXPOSED_TRACK, _FIRST_STREAM_TRACK = 1, 2, 3
_TRACKS_PER_PROCESS = 10_000


def write_perfetto(
    traces: Iterable[Trace], analysis: Analysis, origins: Mapping[int, int], path: Path
) -> None:
    """`origins` gives each launch's time 0, so that launches lie one above the other."""
    origins = dict(origins)
    for entry in analysis.ranks:  # A step can begin before its first work.
        origins[entry.launch] = min(origins[entry.launch], entry.steps[0].start_ns or 0)
    about = {"source": source_line(analysis), "warnings": [w.message for w in analysis.warnings]}
    with writing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        file.write(f'{{"{PERFETTO_KEY}": {json.dumps(about)}, "traceEvents": [')
        separator = "\n"
        devices = ((trace, timeline) for trace in traces for timeline in timelines(trace))
        for number, (trace, timeline) in enumerate(devices, 1):
            for lines in _events(trace, timeline, number, origins[timeline.launch], analysis):
                if lines:
                    file.write(separator + ",\n".join(lines))
                    separator = ",\n"
        file.write("\n]}\n")


def _events(
    trace: Trace, timeline: Timeline, pid: int, origin: int, analysis: Analysis
) -> Iterator[list[str]]:
    first = pid * _TRACKS_PER_PROCESS
    streams = timeline.rows["stream"].unique().sort()
    tracks = {stream: first + at for at, stream in enumerate(streams, _FIRST_STREAM_TRACK)}
    stream_names = dict(trace.streams.select("stream", "name").iter_rows())
    track_names = {
        first + _STEPS_TRACK: "steps",
        first + _EXPOSED_TRACK: "exposed communication",
        **{tracks[stream]: stream_names.get(stream, f"stream {stream}") for stream in streams},
    }
    yield [
        _metadata("process_name", pid, 0, name=_process_name(analysis, timeline)),
        _metadata("process_sort_index", pid, 0, sort_index=pid),
        *(_metadata("thread_name", pid, tid, name=name) for tid, name in track_names.items()),
        *(_metadata("thread_sort_index", pid, tid, sort_index=tid) for tid in track_names),
    ]
    steps = timeline.steps.with_columns(name=pl.format("step {}", "step"), kind=pl.lit("step"))
    yield _slices(steps, pid, pl.lit(first + _STEPS_TRACK), origin, "step")
    code = ("module", "source") if analysis.source.stacks else ()
    owners = timeline.comm_rows[timeline.exposed["row"]].drop("start_ns", "end_ns")
    exposed = timeline.exposed.hstack(owners).with_columns(
        name=pl.coalesce("collective", pl.lit("communication")), kind=pl.lit("exposed")
    )
    yield _slices(exposed, pid, pl.lit(first + _EXPOSED_TRACK), origin, "label", *code)
    if len(streams):
        names = {name: short_name(name) for name in timeline.rows["name"].unique()}
        rows = timeline.rows.with_columns(pl.col("name").replace_strict(names))
        track = pl.col("stream").replace_strict(tracks)
        yield _slices(rows, pid, track, origin, "label", "bytes", *code)


def _process_name(analysis: Analysis, timeline: Timeline) -> str:
    device = "" if timeline.device is None else f", GPU {timeline.device}"
    link = f" ({cell})" if (cell := link_cell(analysis.source)) else ""
    return f"launch {timeline.launch}, rank {timeline.rank}{device}{link}"


def _metadata(kind: str, pid: int, tid: int, **args: object) -> str:
    return json.dumps({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args})


def _slices(rows: pl.DataFrame, pid: int, tid: pl.Expr, origin: int, *args: str) -> list[str]:
    event = pl.struct(
        ph=pl.lit("X"),
        cat="kind",
        name="name",
        pid=pid,
        tid=tid,
        ts=(pl.col("start_ns") - origin) / 1000,
        dur=DURATION / 1000,
        args=pl.struct(*args),
    )
    return rows.filter(DURATION > 0).select(event.struct.json_encode()).to_series().to_list()
