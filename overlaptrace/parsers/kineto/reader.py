"""One torch.profiler file in, its process's events out."""

from collections import Counter
from pathlib import Path

import numpy as np

from overlaptrace.model.settings import Settings
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.kineto.events import (
    ABSENT,
    ANNOTATION,
    LATEST_MICROSECOND,
    WORK_CATEGORIES,
)
from overlaptrace.parsers.kineto.metadata import Metadata, parse_metadata
from overlaptrace.parsers.kineto.passes import ScannedFile, scan_file
from overlaptrace.parsers.kineto.tables import Tables
from overlaptrace.parsers.raw import HOST_EVENT, NO_USABLE_TIME, RawProcess
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of

# Past this many microseconds a float no longer holds every nanosecond.
_EXACT_FLOAT_LIMIT = 2.0**43


def read_kineto(path: Path, options: ReadOptions) -> list[RawProcess]:
    settings = Settings(limits=options.limits, step_marker=".")
    spread, advance = options.segment_map, options.advance
    file = scan_file(path, settings, None, spread, advance)
    has_work = any(columns.work for columns in file.columns)
    wanted = file.columns[0].wanted
    needed = wanted._replace(ops=wanted.ops or not has_work, exact_times=_needs_exact_times(file))
    if needed != wanted:
        file = scan_file(path, settings, needed, spread, advance)
    _refuse_merged_processes(path, file, has_work)
    metadata = parse_metadata(file.header, file.parts[-1].tail)
    tables = Tables(file.columns, metadata)
    process = tables.process()
    process.warnings += _damage_warnings(path, file, metadata)
    damaged = sum((part.dropped for part in file.parts), Counter[tuple[str, str]]())
    names = Counter[str]()
    for (category, name), count in damaged.items():
        could_be_work = category in ("", ANNOTATION, *WORK_CATEGORIES)
        names[name if could_be_work else HOST_EVENT] += count
    process.dropped = {"damaged beyond repair": names, NO_USABLE_TIME: tables.untimed}
    if process.work.is_empty():
        _refuse_gpu_job(path, process, metadata)
    return [process]


def _refuse_merged_processes(path: Path, file: ScannedFile, on_gpu: bool) -> None:
    """Kernels carry a device but no process, so one process's would hide another's."""
    found = [columns.call_pids if on_gpu else columns.op_pids for columns in file.columns]
    pids = {str(pid) for own in found for pid in own if pid != ABSENT}
    if len(pids) > 1:
        raise InputError(
            f"{path}: it holds the work of {len(pids)} processes, as when ranks' traces are "
            "merged for a viewer. Give each rank's own trace."
        )


def _needs_exact_times(file: ScannedFile) -> bool:
    for columns in file.columns:
        for rows in (*columns.work.values(), columns.annotations, columns.ops):
            times = np.frombuffer(rows.ts)
            large = times[(times > _EXACT_FLOAT_LIMIT) & (times < LATEST_MICROSECOND)]
            # Durations count too: a small fraction of such a time may have been rounded away.
            durations = np.nan_to_num(np.frombuffer(rows.dur))
            if len(large) and (np.modf(large)[0].any() or np.modf(durations)[0].any()):
                return True
    return False


def _damage_warnings(path: Path, file: ScannedFile, metadata: Metadata) -> list[TraceWarning]:
    tail = file.parts[-1].tail
    if tail and (b'"traceEvents"' in tail or (metadata.damaged and b'"ph"' in tail)):
        raise InputError(
            f"{path}: more events follow the end of its event list, as when traces are joined "
            "into one file. Keep each trace in a file of its own."
        )
    unclosed = tail is None or (file.header is not None and not tail.rstrip().endswith(b"}"))
    warnings = []
    if file.stream_damage or unclosed:
        cause = file.stream_damage or "the file ends early"
        message = f"cut off: {cause}. The figures cover only what was written; record it again."
        warnings.append(TraceWarning(Code.CUT_OFF, message))
    elif metadata.damaged:
        message = "the metadata is not valid JSON; its readable parts were used."
        warnings.append(TraceWarning(Code.DAMAGED_METADATA, message))
    if repaired := sum(part.repaired for part in file.parts):
        message = f"repaired {count_of(repaired, 'malformed event')}."
        warnings.append(TraceWarning(Code.REPAIRED_EVENTS, message))
    return warnings


def _refuse_gpu_job(path: Path, process: RawProcess, metadata: Metadata) -> None:
    """Host times of a GPU job say nothing about overlap."""
    names = process.ranges["name"].str
    on_gpu = (
        names.starts_with("nccl:").any()
        or process.calls["name"].str.contains("Launch").any()
        or (metadata.backend == "nccl" and not names.starts_with("gloo:").any())
    )
    if not on_gpu:
        return
    if any(warning.code == Code.CUT_OFF for warning in process.warnings):
        raise InputError(f"{path}: it was cut off before its first GPU kernel. Record it again.")
    raise InputError(
        f"{path}: this GPU job's trace has no GPU kernels, and host times say nothing about "
        "overlap. Record it again with ProfilerActivity.CUDA among the activities."
    )
