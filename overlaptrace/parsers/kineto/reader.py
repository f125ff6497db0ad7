"""One torch.profiler file in, the events of its process, or of those merged in it, out."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from overlaptrace.model.trace import empty
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.chrome.file import ScannedFile, scan_file
from overlaptrace.parsers.foreign import refuse_foreign_events
from overlaptrace.parsers.head import Head
from overlaptrace.parsers.identity import Group, Identity
from overlaptrace.parsers.kineto.columns import Columns
from overlaptrace.parsers.kineto.events import (
    ANNOTATION,
    PYTHON_FUNCTION,
    WORK_CATEGORIES,
    category_of,
)
from overlaptrace.parsers.kineto.merged import is_merged, split_ranks
from overlaptrace.parsers.kineto.metadata import Metadata, parse_metadata, process_group
from overlaptrace.parsers.kineto.tables import Part, joined, raw_process, to_part
from overlaptrace.parsers.raw import HOST_EVENT, NO_USABLE_TIME, OPS, RawProcess
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import count_of

_LISTS_A_GPU = re.compile(rb'"(device|compute)Properties"\s*:\s*\[\s*\{')
_WITH_STACK = re.compile(rb'"with_stack"\s*:\s*(1|true)')


def read_kineto(path: Path, options: ReadOptions) -> list[RawProcess]:
    # On a CPU the ops are the work. Elsewhere they are most of the file, and no figure needs them.
    head = Head(path).text
    with_ops = options.host or not _LISTS_A_GPU.search(head)
    says_stacks = bool(_WITH_STACK.search(head))
    columns = partial(Columns, with_ops=with_ops, with_autograd=with_ops and says_stacks)
    file = scan_file(path, options, columns, to_part)
    categories = {category for part in file.parts for category in part.columns.categories}
    refuse_foreign_events(options.shown, categories)
    merged = is_merged([part.columns for part in file.parts])
    exact_times = any(part.lost_precision for part in file.parts)
    has_kernels = any(len(part.frames.get("kernel", ())) for part in file.parts)
    if not with_ops and not has_kernels:
        file.parts.clear()
        return read_kineto(path, dataclasses.replace(options, host=True))
    has_stacks = with_ops and PYTHON_FUNCTION in categories
    if merged or exact_times or (has_stacks and not says_stacks):
        file.parts.clear()
        columns = partial(Columns, exact_times, merged, with_ops, has_stacks)
        file = scan_file(path, options, columns, to_part)
    metadata = parse_metadata(file.header, file.tail)
    warnings = _damage_warnings(options.shown, file, metadata)
    dropped = _dropped(file)
    identity = _identity(file, metadata)
    if "kernel" in categories and not has_kernels:
        raise InputError.about(
            options.shown,
            "damaged",
            "none of its GPU kernels has a usable start and duration.",
            "Record it again.",
        )
    processes = list(_merged_processes(options.shown, file, metadata, identity)) if merged else []
    if not processes:  # A merged file has none if it holds no work.
        frames = joined([part.frames for part in file.parts], metadata.base_ns)
        processes = [raw_process(frames, identity)]
    for process in processes:
        process.warnings, process.dropped = list(warnings), dropped
        if not with_ops:
            process.ops, process.has_host = empty(OPS), False
        if process.work.is_empty():
            _refuse_gpu_job(options.shown, process, metadata)
    return processes


def _identity(file: ScannedFile[Part], metadata: Metadata) -> Identity:
    pids = (part.columns.pid for part in file.parts)
    groups: dict[str, Group] = {}
    for fields in sorted({each for part in file.parts for each in part.columns.groups}, key=repr):
        groups.setdefault(fields[0], process_group(*fields, metadata.world_size))
    groups |= {group.name: group for group in metadata.groups}
    return Identity(
        profiler="torch",
        rank=metadata.rank,
        world_size=metadata.world_size,
        pid=next((pid for pid in pids if pid is not None and pid >= 0), None),
        host=metadata.host,
        devices=metadata.devices,
        groups=tuple(groups.values()),
        only_group_size=metadata.world_size if metadata.group_count == 1 else None,
    )


def _merged_processes(
    path: Path, file: ScannedFile[Part], metadata: Metadata, first: Identity
) -> Iterator[RawProcess]:
    """The file's metadata is that of one of its ranks, so only what holds for all is kept."""
    ranks = list(split_ranks(path, file.parts, metadata.base_ns))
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


def _dropped(file: ScannedFile[Part]) -> dict[str, dict[str, int]]:
    damaged = Counter[str]()
    for (category, name), count in file.dropped.items():
        could_be_work = category_of(category) in ("", ANNOTATION, *WORK_CATEGORIES)
        damaged[name if could_be_work else HOST_EVENT] += count
    untimed = sum((part.untimed for part in file.parts), Counter[str]())
    return {"damaged beyond repair": damaged, NO_USABLE_TIME: untimed}


def _damage_warnings(path: Path, file: ScannedFile[Part], metadata: Metadata) -> list[TraceWarning]:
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
    if file.repaired:
        message = f"repaired {count_of(file.repaired, 'malformed event')}."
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
