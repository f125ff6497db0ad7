"""One torch.profiler file in, the events of its process, or of those merged in it, out."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from overlaptrace.model.trace import empty
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.chrome.file import ScannedFile, scan_file
from overlaptrace.parsers.foreign import refuse_foreign_events
from overlaptrace.parsers.identity import Group, Identity
from overlaptrace.parsers.kineto.columns import Columns, Detail
from overlaptrace.parsers.kineto.events import (
    ANNOTATION,
    PYTHON_FUNCTION,
    WORK_CATEGORIES,
    category_of,
)
from overlaptrace.parsers.kineto.merged import is_merged, split_ranks
from overlaptrace.parsers.kineto.metadata import Metadata, parse_metadata, process_group
from overlaptrace.parsers.kineto.tables import Frames, Tables, raw_process, to_tables
from overlaptrace.parsers.raw import HOST_EVENT, NO_USABLE_TIME, OPS, RawProcess
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.parsers.sizes import natural
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of


def processes_of(file: ScannedFile[Columns], path: Path, options: ReadOptions) -> list[RawProcess]:
    """The processes of a scanned file, which is scanned again if too little of it was kept."""
    columns = file.collected
    refuse_foreign_events(options.shown, columns.categories)
    metadata = parse_metadata(file.header, file.tail)
    if not (columns.detail.ops or columns.detail.origins) and "annotations" in columns.tables:
        columns.tables.pop("ops", None)  # They were kept in case they are an old file's labels.
    tables = to_tables(columns, metadata.base_ns)
    if (needed := _detail_needed(columns, tables)) != columns.detail:
        del tables
        return processes_of(scan_file(path, options, lambda _: Columns(needed)), path, options)
    warnings = _damage_warnings(options.shown, file, metadata)
    dropped = _dropped(file, tables)
    identity = _identity(columns, metadata)
    if "kernel" in columns.categories and not tables.has_kernels:
        raise InputError.about(
            options.shown,
            "damaged",
            "none of its GPU kernels has a usable start and duration.",
            "Record it again.",
        )
    merged = _merged_processes(options.shown, columns, tables.frames, identity)
    # A merged file has none if it holds no work.
    processes = list(merged if needed.origins else []) or [raw_process(tables.frames, identity)]
    for process in processes:
        process.warnings, process.dropped = list(warnings), dropped
        if not needed.ops:
            process.ops, process.has_host = empty(OPS), False
        if process.work.is_empty():
            _refuse_gpu_job(options.shown, process, metadata)
    return processes


def _detail_needed(columns: Columns, tables: Tables) -> Detail:
    kept = columns.detail
    ops = kept.ops or not tables.has_kernels
    return Detail(
        exact_times=kept.exact_times or tables.lost_precision,
        origins=kept.origins or is_merged(columns),
        ops=ops,
        autograd=kept.autograd or (ops and PYTHON_FUNCTION in columns.categories),
    )


def _identity(columns: Columns, metadata: Metadata) -> Identity:
    groups: dict[str, Group] = {}
    for fields in sorted(columns.groups, key=repr):
        groups.setdefault(fields[0], process_group(*fields, metadata.world_size))
    groups |= {group.name: group for group in metadata.groups}
    return Identity(
        profiler="torch",
        rank=metadata.rank,
        world_size=metadata.world_size,
        pid=natural(columns.pid),
        host=metadata.host,
        devices=metadata.devices,
        groups=tuple(groups.values()),
        only_group_size=metadata.world_size if metadata.group_count == 1 else None,
    )


def _merged_processes(
    path: Path, columns: Columns, merged: Frames, first: Identity
) -> Iterator[RawProcess]:
    """The file's metadata is that of one of its ranks, so only what holds for all is kept."""
    ranks = list(split_ranks(path, columns, merged))
    world_size = first.world_size if (first.world_size or 0) >= len(ranks) else None
    for frames, rank, pid in ranks:
        groups = tuple(
            group
            for group in first.groups
            if group.size == world_size or rank in (group.ranks or ())
        )
        yield raw_process(
            frames, replace(first, rank=rank, world_size=world_size, pid=pid, groups=groups)
        )


def _dropped(file: ScannedFile[Columns], tables: Tables) -> dict[str, dict[str, int]]:
    damaged = Counter[str]()
    for (category, name), count in file.dropped.items():
        could_be_work = category_of(category) in ("", ANNOTATION, *WORK_CATEGORIES)
        damaged[name if could_be_work else HOST_EVENT] += count
    return {"damaged beyond repair": damaged, NO_USABLE_TIME: tables.untimed}


def _damage_warnings(
    path: Path, file: ScannedFile[Columns], metadata: Metadata
) -> list[TraceWarning]:
    tail = file.tail
    if tail and (b'"traceEvents"' in tail or (metadata.damaged and b'"ph"' in tail)):
        raise InputError.about(
            path,
            "mixed_inputs",
            "more events follow the end of its event list, as when traces are joined "
            "into one file.",
            "Keep each trace in a file of its own.",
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
    if repaired := file.repaired + file.collected.repaired:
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
        raise InputError.about(
            path, "damaged", "it was cut off before its first GPU kernel.", "Record it again."
        )
    raise InputError.about(
        path,
        "incomplete",
        "this GPU job's trace has no GPU kernels, and host times say nothing about overlap.",
        "Record it again with ProfilerActivity.CUDA among the activities. If it was "
        "there, CUPTI did not start, and Kineto gave the reason in the job's standard error.",
    )
