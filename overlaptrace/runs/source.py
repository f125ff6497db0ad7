"""Describes a set of placed captures: what was measured, and what to be wary of."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from overlaptrace.support.errors import InputError
from overlaptrace.runs.folder import Manifest
from overlaptrace.model.results import Source
from overlaptrace.model.settings import PROFILER_STEP
from overlaptrace.support.text import count_of, number_ranges, rate, shorten
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.runs.discovery import Inputs
from overlaptrace.runs.placement import Capture, Launch

_FILES_NAMED = 3


def describe(
    inputs: Inputs, launches: Sequence[Launch], step_marker: str | None
) -> tuple[Source, list[TraceWarning]]:
    captures = [capture for launch in launches for own in launch.values() for capture in own]
    _refuse_mixed_jobs(captures)
    manifest = inputs.manifest or Manifest()
    identities = [capture.identity for capture in captures]
    marks_steps = any(identity.marks_steps for identity in identities)
    source = Source(
        name=manifest.variant or inputs.name,
        workload=manifest.workload,
        variant=manifest.variant,
        profiler=_joined(identity.profiler for identity in identities),
        device=_joined(identity.device for identity in identities),
        world_size=max(identity.world_size or 0 for identity in identities) or manifest.world_size,
        step_marker=(step_marker or PROFILER_STEP) if marks_steps else None,
        link=manifest.link,
        overhead=manifest.overhead,
        git_commit=manifest.git_commit,
        created=manifest.created,
    )
    return source, [
        *_file_warnings(captures),
        *_rank_warnings(launches, captures, source.world_size),
        *_no_communication(captures, launches, source.world_size),
        *_run_warnings(manifest, source),
    ]


def _joined(values: Iterable[str | None]) -> str | None:
    return ", ".join(sorted({value for value in values if value})) or None


def _refuse_mixed_jobs(captures: list[Capture]) -> None:
    sized = [capture for capture in captures if capture.identity.world_size]
    for capture in sized:
        if capture.identity.world_size != sized[0].identity.world_size:
            raise InputError(
                f"{sized[0].path} is from a job of {sized[0].identity.world_size} ranks, and "
                f"{capture.path} from one of {capture.identity.world_size}. Different jobs are "
                "never pooled: give one of them, or use `overlaptrace compare`."
            )


def _file_warnings(captures: list[Capture]) -> list[TraceWarning]:
    """Each names its file; past a few files with the same trouble, the rest are counted."""
    repeated = Counter(path.name for path in {capture.path for capture in captures})
    by_code: defaultdict[str, defaultdict[str, dict[str, None]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for capture in captures:
        path = capture.path
        name = path.name if repeated[path.name] == 1 else f"{path.parent.name}/{path.name}"
        for warning in capture.identity.warnings:
            where = f"{name} (rank {capture.rank})" if capture.shares_file else name
            by_code[warning.code][warning.message][where] = None
    warnings = []
    for code, by_message in by_code.items():
        entries = [(message, list(files)) for message, files in by_message.items()]
        for message, files in entries[:_FILES_NAMED]:
            others = f" and {count_of(len(files) - 1, 'other')}" if len(files) > 1 else ""
            warnings.append(TraceWarning(code, f"{files[0]}{others}: {message}"))
        if rest := [file for _, files in entries[_FILES_NAMED:] for file in files]:
            message = f"the same kind of warning applies to {count_of(len(rest), 'more file')}: "
            warnings.append(TraceWarning(code, message + shorten(", ".join(rest), 200)))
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
            shown = f"the processes of {guessed[0].path.name} are numbered by GPU"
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
    if any(capture.step_shift and capture.identity.marks_steps for capture in captures):
        message = "consecutive captures repeat step numbers, so the later ones were renumbered."
        warnings.append(TraceWarning(Code.STEPS_RENUMBERED, message))
    return warnings


def _no_communication(
    captures: list[Capture], launches: Sequence[Launch], world_size: int | None
) -> list[TraceWarning]:
    if any(capture.identity.has_communication for capture in captures):
        return []
    parties = max(
        world_size or 1,
        *(len(launch) for launch in launches),
        *(capture.identity.device_count for capture in captures),
    )
    if parties == 1:
        message = "no communication was recorded, so there is no overlap to give."
        return [TraceWarning(Code.NO_COMMUNICATION, message)]
    message = f"no communication was recognised, although the job has {parties:,} ranks or GPUs."
    if suspects := next(
        (each.identity.suspects for each in captures if each.identity.suspects), ()
    ):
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
    if manifest.link is not None:
        message = f"CPU run over an emulated link of {rate(manifest.link.bytes_per_s)}. It {shows}"
        warnings.append(TraceWarning(Code.EMULATED_LINK, message))
    elif source.device == "cpu":
        warnings.append(TraceWarning(Code.CPU_RUN, f"this is a CPU run. It {shows}"))
    return warnings + [TraceWarning(Code.RUN_NOTE, note) for note in manifest.notes]
