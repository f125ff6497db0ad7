"""Builds the tables of one placed process from its raw events, the rules and the step marker."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from overlaptrace.model.settings import Rule, Settings
from overlaptrace.model.trace import TABLES, Trace, conform, empty, from_tables
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.host_ranges import NAME, surrounding, user_labels
from overlaptrace.parsers.identity import Identity
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.runs.source import CaptureFacts
from overlaptrace.support.lookup import take
from overlaptrace.tables import host_tables
from overlaptrace.tables.code.columns import UserCode
from overlaptrace.tables.rows import cpu_rows, device_rows
from overlaptrace.tables.rows.classifier import classify_work, likely_communication
from overlaptrace.tables.rows.dropped import dropped_warnings
from overlaptrace.tables.rows.emulated import with_emulated_calls
from overlaptrace.tables.rows.streams import one_row_at_a_time
from overlaptrace.tables.steps.marks import Steps, assign_steps, find_steps
from overlaptrace.tables.training.columns import with_phases_and_axes


def tables_needed(identity: Identity, host: bool) -> list[str]:
    """The raw tables to read. Ops are most of a GPU trace, and its figures need none."""
    of_host = ["syncs", "ops"] if host or identity.device == "cpu" else []
    of_stacks = ["marks", "autograd"] if host else []
    return ["work", "calls", "ranges", "messages", *of_host, *of_stacks]


def communicates(process: RawProcess, rules: Sequence[Rule]) -> bool:
    if process.ranges["name"].str.contains("^(comm|gloo|nccl|emulated):").any():
        return True
    return bool(process.work.height) and "comm" in classify_work(process.work, rules)["kind"]


def build_tables(
    process: RawProcess,
    settings: Settings,
    *,
    owner: Mapping[str, int],
    after_step: int | None,
    host: bool,
) -> tuple[Trace, CaptureFacts]:
    """`owner` gives launch, rank and capture. Step numbers are raised to follow `after_step`."""
    warnings = process.warnings
    for reason, names in process.dropped.items():
        warnings += dropped_warnings(names, reason, settings.rules)
    process.ranges = with_emulated_calls(process.ranges)
    on_gpu = not process.work.is_empty()
    if on_gpu:
        rows = device_rows.device_rows(process, settings.rules)
        tables = {
            "waits": device_rows.device_waits(process),
            "devices": device_rows.used_devices(process, rows),
        }
    else:
        rows, ranges = cpu_rows.cpu_rows(process), process.ranges
        tables = {
            "waits": cpu_rows.cpu_waits(ranges),
            "devices": cpu_rows.cpu_devices(ranges),
            "streams": cpu_rows.cpu_streams(ranges),
            "tasks": cpu_rows.cpu_tasks(ranges),
        }
    if rows.is_empty():
        warnings.append(TraceWarning(Code.NO_WORK, "steps were recorded, but no work in them."))
    rows = one_row_at_a_time(rows, warnings if on_gpu else [])
    steps = find_steps(process, rows, settings.step_marker).after(after_step, warnings)
    rows = rows.with_columns(_labels(rows, process, steps))
    tables["intervals"] = assign_steps(rows, steps.ranges, warnings)
    tables["steps"] = steps.in_capture(owner["capture"])
    tables["ranges"] = host_tables.nested_ranges(process, with_ops=host)
    tables["groups"] = host_tables.groups(process.identity, rows)
    if host:
        calls = host_tables.runtime_calls(process) if on_gpu else cpu_rows.cpu_calls(process)
        calls = host_tables.with_event_counts(calls, process)
        tables["calls"] = host_tables.with_operators(calls, process)
        tables["intervals"], tables["groups"] = with_phases_and_axes(
            tables["intervals"],
            tables["groups"],
            process,
            _main_thread(process, steps),
            settings.axes,
        )
        code, enqueued = UserCode(process, _main_thread(process, steps)), tables["intervals"]
        tables["intervals"] = enqueued.with_columns(code.at(*enqueued["thread", "launch_ns"]))
        tables["stacks"] = code.stacks()
    owner = {key: owner[key] for key in ("launch", "rank")}
    trace = from_tables(
        {
            name: conform(tables[name], schema, **owner) if name in tables else empty(schema)
            for name, schema in TABLES.items()
        }
    )
    kinds = rows["kind"]
    has_communication = bool((kinds == "comm").any())
    return trace, CaptureFacts(
        warnings=warnings,
        steps_from=steps.source,
        step_marker=steps.pattern,
        has_communication=has_communication,
        device_count=1 if has_communication else rows["device"].filter(kinds != "copy").n_unique(),
        suspects=likely_communication(rows) if on_gpu and not has_communication else (),
    )


def _main_thread(process: RawProcess, steps: Steps) -> int | None:
    return process.identity.pid if steps.thread is None else steps.thread


def _labels(rows: pl.DataFrame, process: RawProcess, steps: Steps) -> pl.Series:
    """The launching thread's range, or else the main thread's: autograd launches on its behalf."""
    labels = user_labels(process.ranges)
    if steps.names:
        labels = labels.filter(~NAME.is_in(steps.names))
    found = surrounding(labels, rows["thread"], rows["launch_ns"])
    main_thread = _main_thread(process, steps)
    if main_thread is not None and not labels.is_empty():
        threads = pl.Series(np.full(rows.height, main_thread))
        found = np.where(found >= 0, found, surrounding(labels, threads, rows["launch_ns"]))
    return take(labels["name"].to_frame("label"), found)["label"]
