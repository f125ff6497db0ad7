"""Builds the tables of a batch of placed processes from their raw events, rules and step marker."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import polars as pl

from overlaptrace.model.settings import Rule, Settings
from overlaptrace.model.trace import TABLES, Trace, concat_traces, conform, empty, from_tables
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.host_ranges import surrounding, user_labels
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.runs.source import CaptureFacts
from overlaptrace.support.lookup import take
from overlaptrace.tables import host_tables
from overlaptrace.tables.batch import (
    PROCESS_TYPE,
    RawBatch,
    enclosing,
    for_process,
    merged,
    of_process,
    process_column,
    with_process,
)
from overlaptrace.tables.code.columns import with_user_code
from overlaptrace.tables.rows import cpu_rows, device_rows
from overlaptrace.tables.rows.classifier import classify_work, likely_communication
from overlaptrace.tables.rows.dropped import dropped_warnings
from overlaptrace.tables.rows.emulated import with_emulated_calls
from overlaptrace.tables.rows.streams import one_row_at_a_time
from overlaptrace.tables.steps.assignment import assign_steps
from overlaptrace.tables.steps.marks import Steps, find_steps
from overlaptrace.tables.training.columns import with_phases_and_axes

Owner = tuple[int, int]
"""A launch and a rank."""


def communicates(process: RawProcess, rules: Sequence[Rule]) -> bool:
    if process.ranges["name"].str.contains("^(comm|gloo|nccl|emulated):").any():
        return True
    return bool(process.work.height) and "comm" in classify_work(process.work, rules)["kind"]


def build_tables(
    batch: RawBatch, owners: Sequence[Owner], settings: Settings, *, host: bool
) -> tuple[Trace, list[CaptureFacts]]:
    """`owners` has one for each process. Those of one rank are its captures, in order."""
    for warnings, dropped in zip(batch.warnings, batch.dropped, strict=True):
        for reason, names in dropped.items():
            warnings += dropped_warnings(names, reason, settings.rules)
    batch.ranges = with_emulated_calls(batch.ranges)
    tables = _device_tables(batch, settings.rules, host)
    rows = _one_at_a_time(batch, tables["intervals"])
    steps, tables["steps"] = _numbered_steps(batch, rows, owners, settings.step_marker)
    main_threads = [
        identity.pid if own.thread is None else own.thread
        for identity, own in zip(batch.identities, steps, strict=True)
    ]
    rows = rows.with_columns(main_thread=for_process(main_threads))
    rows = assign_steps(batch, rows.with_columns(_labels(rows, batch, steps)), tables["steps"])
    tables["ranges"] = host_tables.nested_ranges(batch, with_ops=host)
    tables["groups"] = host_tables.groups(batch, rows)
    if host:
        calls = host_tables.with_event_counts(tables["calls"], batch)
        tables["calls"] = host_tables.with_operators(calls, batch)
        rows, tables["groups"] = with_phases_and_axes(rows, tables["groups"], batch, settings.axes)
        rows, stacks = with_user_code(rows, batch, main_threads)
        tables["stacks"] = merged([tables["stacks"], *stacks])
    return _with_owners(tables | {"intervals": rows}, owners), _facts(batch, rows, steps)


def _device_tables(batch: RawBatch, rules: Sequence[Rule], host: bool) -> dict[str, pl.DataFrame]:
    """Every table, with what is known before the steps are. A process with no GPU work is a CPU."""
    parts = defaultdict[str, list[pl.DataFrame]](list)

    def add(tables: dict[str, pl.DataFrame], **constants: int) -> None:
        for name, table in tables.items():
            parts[name].append(conform(table, with_process(TABLES[name]), **constants))

    if batch.work.height:
        rows = device_rows.device_rows(batch, rules)
        devices = device_rows.used_devices(batch, rows)
        add({"intervals": rows, "devices": devices, "waits": device_rows.device_waits(batch)})
        if host:
            add({"calls": host_tables.runtime_calls(batch)})
    for process in np.flatnonzero(batch.counts(batch.work) == 0).tolist():
        add(cpu_rows.cpu_tables(batch[process], host), process=process)
    return {
        name: merged([empty(with_process(schema)), *parts[name]]) for name, schema in TABLES.items()
    }


def _one_at_a_time(batch: RawBatch, rows: pl.DataFrame) -> pl.DataFrame:
    for process in np.flatnonzero(batch.counts(rows) == 0).tolist():
        message = "steps were recorded, but no work in them."
        batch.warnings[process].append(TraceWarning(Code.NO_WORK, message))
    rows, warnings = one_row_at_a_time(rows)
    for process in np.flatnonzero(batch.counts(batch.work)).tolist():
        batch.warnings[process] += warnings.get(process, [])
    return rows


def _numbered_steps(
    batch: RawBatch, rows: pl.DataFrame, owners: Sequence[Owner], marker: str | None
) -> tuple[list[Steps], pl.DataFrame]:
    """Each process's steps, and the table of all. A capture's follow those of the one before."""
    found, tables = list[Steps](), list[pl.DataFrame]()
    for process, steps in enumerate(find_steps(batch, rows, marker)):
        own, capture = steps, 0
        if process and owners[process] == owners[process - 1]:
            own = steps.after(max(tables[-1]["step"]), batch.warnings[process])
            capture = tables[-1]["capture"][-1] + 1
        found.append(own)
        tables.append(own.in_capture(capture))
    table = pl.concat(tables, how="diagonal", rechunk=True)
    return found, table.with_columns(process_column(map(len, tables)))


def _labels(rows: pl.DataFrame, batch: RawBatch, steps: Sequence[Steps]) -> pl.Series:
    """The enqueuing thread's range, or else the main thread's: autograd works on its behalf."""
    of_steps = pl.DataFrame(
        [(process, name) for process, own in enumerate(steps) for name in own.names],
        {"process": PROCESS_TYPE, "name": pl.String},
        orient="row",
    )
    labels = user_labels(batch.ranges).join(
        of_steps, on=of_steps.columns, how="anti", maintain_order="left"
    )
    own = enclosing(labels, rows)
    on_main = surrounding(labels, *rows["main_thread", "launch_ns", "process"])
    return take(labels["name"].to_frame("label"), np.where(own >= 0, own, on_main))["label"]


def _with_owners(tables: dict[str, pl.DataFrame], owners: Sequence[Owner]) -> Trace:
    launches, ranks = map(for_process, zip(*owners, strict=True))
    trace = from_tables(
        {
            name: conform(table.with_columns(launch=launches, rank=ranks), TABLES[name])
            for name, table in tables.items()
        }
    )
    return trace if len(set(owners)) == len(owners) else concat_traces([trace])


def _facts(batch: RawBatch, rows: pl.DataFrame, steps: Sequence[Steps]) -> list[CaptureFacts]:
    communicates, on_gpu = batch.counts(rows, rows["kind"] == "comm") > 0, batch.counts(batch.work)
    facts = []
    for process, own in enumerate(steps):
        device_count, suspects = 1, tuple[str, ...]()
        if not communicates[process]:
            its = of_process(rows, process)
            device_count = its["device"].filter(its["kind"] != "copy").n_unique()
            suspects = likely_communication(its) if on_gpu[process] else ()
        facts.append(
            CaptureFacts(
                warnings=batch.warnings[process],
                steps_from=own.source,
                step_marker=own.pattern,
                has_communication=bool(communicates[process]),
                device_count=device_count,
                suspects=suspects,
            )
        )
    return facts
