"""Describes a set of placed captures: what was measured, and what to be wary of."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from overlaptrace.model.results import Emulation, Source
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.runs.discovery import Inputs
from overlaptrace.runs.manifest import Manifest
from overlaptrace.runs.placement import Capture, Launch, every_capture
from overlaptrace.support.text import count_of, number_ranges, rate, shorten

_FILES_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class CaptureFacts:
    """What was learnt of one capture in building its tables."""

    warnings: list[TraceWarning]
    steps_from: str | None
    step_marker: str | None
    has_communication: bool
    device_count: int
    suspects: tuple[str, ...]
    """Where no communication was recognised: the kernels most likely to be some."""


def describe(
    inputs: Inputs, launches: Sequence[Launch], facts: list[CaptureFacts]
) -> tuple[Source, list[TraceWarning]]:
    """`facts` are those of every capture, in the order of `launches`."""
    captures = every_capture(launches)
    manifest = inputs.manifest or Manifest()
    identities = [capture.identity for capture in captures]
    source = Source(
        name=manifest.variant or inputs.name,
        workload=manifest.workload,
        variant=manifest.variant,
        profiler=_joined(identity.profiler for identity in identities),
        device=_joined(identity.device for identity in identities),
        world_size=max(identity.world_size or 0 for identity in identities) or manifest.world_size,
        step_marker=next((each.step_marker for each in facts if each.step_marker), None),
        steps_from=_joined(each.steps_from for each in facts),
        link=manifest.link,
        emulation=manifest.emulation,
        peak_memory_bytes=max(
            (size for each in manifest.launches for size in each.peak_memory_bytes.values()),
            default=None,
        ),
        overhead=manifest.overhead,
        frameworks=tuple(manifest.frameworks_in_use),
        stacks=manifest.settings.get("stacks") is True,
        git_commit=manifest.git_commit,
        created=manifest.created,
    )
    return source, [
        *inputs.warnings,
        *_file_warnings(captures, facts),
        *([] if source.emulation else _rank_warnings(launches, captures, source.world_size)),
        *_no_communication(facts, launches, source.world_size),
        *_run_warnings(manifest, source),
    ]


def _joined(values: Iterable[str | None]) -> str | None:
    return ", ".join(sorted({value for value in values if value})) or None


def _file_warnings(captures: list[Capture], facts: list[CaptureFacts]) -> list[TraceWarning]:
    """Each message once, with the files that it is about."""
    repeated = Counter(path.name for path in {capture.path for capture in captures})
    by_warning = defaultdict[TraceWarning, dict[str, Capture]](dict)
    for capture, found in zip(captures, facts, strict=True):
        path = capture.path
        name = path.name if repeated[path.name] == 1 else f"{path.parent.name}/{path.name}"
        for warning in found.warnings:
            where = f"{name} (rank {capture.rank})" if capture.shares_file else name
            by_warning[warning][where] = capture
    warnings = []
    for warning, files in by_warning.items():
        others = f" and {count_of(len(files) - 1, 'other')}" if len(files) > 1 else ""
        message = f"{next(iter(files))}{others}: {warning.message}"
        warnings.append(TraceWarning(warning.code, message, tuple(files)))
    return warnings


def _rank_warnings(
    launches: Sequence[Launch], captures: list[Capture], world_size: int | None
) -> list[TraceWarning]:
    warnings = []
    guessed = [capture for capture in captures if capture.rank_guessed]
    if guessed:
        shown = ", ".join(
            f"{each.path.name} is rank {each.rank}" for each in guessed[:_FILES_NAMED]
        )
        if guessed[0].shares_file:
            shown = f"the processes of {guessed[0].path.name} are numbered by GPU and process id"
        more = ", and so on" if len(guessed) > _FILES_NAMED and not guessed[0].shares_file else ""
        message = f"no rank is recorded, so ranks are guessed from order: {shown}{more}."
        warnings.append(TraceWarning(Code.RANK_GUESSED, message))
    expected = world_size or max(rank for launch in launches for rank in launch) + 1
    lacking: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, launch in enumerate(launches):
        if len(launch) < expected:
            lacking[tuple(launch)].append(number)
    for ranks, numbers in lacking.items():
        where = "" if len(numbers) == len(launches) else f" in launch {number_ranges(numbers)}"
        total = f"{expected:,}" if world_size else f"at least {expected:,}"
        message = (
            f"only {len(ranks):,} of {total} ranks recorded{where} (rank {number_ranges(ranks)}); "
            "the figures say nothing about the others."
        )
        warnings.append(TraceWarning(Code.MISSING_RANKS, message))
    return warnings


def _no_communication(
    facts: list[CaptureFacts], launches: Sequence[Launch], world_size: int | None
) -> list[TraceWarning]:
    if any(each.has_communication for each in facts):
        return []
    parties = max(
        world_size or 1,
        *(len(launch) for launch in launches),
        *(each.device_count for each in facts),
    )
    if parties == 1:
        message = "no communication was recorded, so there is no overlap to give."
        return [TraceWarning(Code.NO_COMMUNICATION, message)]
    message = f"no communication was recognised, although the job has {parties:,} ranks or GPUs."
    if suspects := next((each.suspects for each in facts if each.suspects), ()):
        pattern = json.dumps(re.escape(suspects[0][:200]), ensure_ascii=False)
        message += (
            f" The likeliest kernels are {', '.join(shorten(name, 80) for name in suspects)}. If "
            f"one communicates, add a rule to overlaptrace.toml: rules = [{{pattern = {pattern}, "
            'kind = "comm"}]'
        )
    else:
        message += " Mark it with a range named comm:<collective>."
    return [TraceWarning(Code.NO_COMMUNICATION, message)]


def _run_warnings(manifest: Manifest, source: Source) -> list[TraceWarning]:
    warnings = []
    shows = "shows whether a schedule overlaps; it does not predict GPU time."
    if manifest.emulation is not None:
        warnings.append(_emulation_warning(manifest.emulation, source.device == "cpu"))
    if manifest.link is not None:
        message = f"CPU run over an emulated link of {rate(manifest.link.bytes_per_s)}. It {shows}"
        warnings.append(TraceWarning(Code.EMULATED_LINK, message))
    elif source.device == "cpu":
        warnings.append(TraceWarning(Code.CPU_RUN, f"this is a CPU run. It {shows}"))
    return warnings + [TraceWarning(Code.RUN_NOTE, note) for note in manifest.notes]


def _emulation_warning(emulation: Emulation, on_cpu: bool) -> TraceWarning:
    message = (
        f"this run is emulated: one process stood for {emulation.world_size:,} ranks. Each "
        f"collective took the link model's time for {', '.join(emulation.links)}, and no rank is "
        "ever late, so the real job will wait longer."
    )
    if on_cpu:
        message += " On a CPU a call also takes the time in which a thread wakes, 0.1 ms or more."
    else:
        message += " The GPU path of --emulate is untried: its tests have not yet run on a GPU."
    return TraceWarning(Code.EMULATED_RANKS, message)
