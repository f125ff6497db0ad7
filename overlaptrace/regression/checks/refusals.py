"""Reasons not to judge. Each of these could otherwise pass as an improvement."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from statistics import fmean

from overlaptrace.analysis.overlap.cycles import cycle_length
from overlaptrace.analysis.overlap.steps import LaunchSteps
from overlaptrace.model.gate_settings import Mismatch
from overlaptrace.model.results import OTHER_KERNELS, KernelTime, RankFigures
from overlaptrace.model.warnings import Code
from overlaptrace.regression.differences.traffic import differ, total_calls
from overlaptrace.regression.statistics.pairing import has_steps
from overlaptrace.regression.statistics.samples import RankKey, SampledRun
from overlaptrace.support.text import count_of, duration, rate

_UNSAFE: dict[str, str] = {
    Code.CUT_OFF: "is cut off",
    Code.NO_WORK: "has a trace with no work in it",
    Code.DROPPED_COMMUNICATION: "lost events",
    Code.LAUNCHES_MISSING: "lost events",
    Code.KERNELS_MISSING: "lost events",
    Code.OVERLONG_ROW: "has a wrong duration",
    Code.OPAQUE_GRAPHS: "has CUDA graphs whose kernels were not recorded",
    Code.NO_STEPS_MATCHED: "has no step that the step marker matches",
}
_LISTED_RANKS = 8
# A kernel that took over from a collective takes at least this share of the time that went.
_REPLACING_SHARE = 0.05


def side_faults(side: SampledRun, skip_steps: int) -> list[str]:
    """What rules one side out, whatever it is compared with."""
    faults = {
        warning.code: f"{side.name} {_UNSAFE[warning.code]}. {warning.message}"
        for warning in reversed(side.analysis.warnings)
        if warning.code in _UNSAFE
    }
    if Code.CUT_OFF in faults:  # Whatever else it lacks follows from that.
        return [faults[Code.CUT_OFF]]
    if faults:
        return list(faults.values())
    entries = side.analysis.ranks
    if not any(entry.comm_ns or entry.compute_ns for entry in entries):
        return [f"{side.name} is empty: it recorded no work. Capture it again."]
    fewest = min(len(entry.steps) for entry in entries)
    if fewest <= skip_steps:
        return [
            f"{side.name} has only {count_of(fewest, 'step')}, so skipping {skip_steps} leaves "
            "none. Skip fewer steps, or record more."
        ]
    return []


def missing_communication(base: SampledRun, candidate: SampledRun) -> list[str]:
    advice = "Check that the job still communicates, and that its kernels are recognised."
    if not candidate.overall.overlap_pct:
        vanished = f"Communication vanished from the steps of {candidate.name}. {advice}"
        return [vanished] if base.overall.overlap_pct else []
    silent = [
        key
        for key, entries in candidate.entries.items()
        if key in base.entries and _fell_silent(base.entries[key], entries)
    ]
    if silent:
        return [
            f"Communication vanished from half or more of the steps of {candidate.name}, in at "
            f"least one launch, on {_ranks(silent)}. {advice}"
        ]
    return []


def _fell_silent(before: list[RankFigures], after: list[RankFigures]) -> bool:
    def share(entry: RankFigures) -> float:
        return fmean(step.comm_ns > 0 for step in entry.steps)

    usual = min(map(share, before))
    # Steps that fall silent in a regular cycle are accumulating gradients.
    silent = [entry for entry in after if usual and share(entry) <= usual / 2]
    return any(not share(entry) or cycle_length([LaunchSteps([entry])]) == 1 for entry in silent)


def lost_collectives(base: SampledRun, candidate: SampledRun) -> list[str]:
    """Fewer calls in a trace that lost kernels, where nothing says which kernels those were."""
    warnings = candidate.analysis.warnings
    loss = next((each for each in warnings if each.code == Code.LAUNCHES_WITHOUT_KERNELS), None)
    if loss is None or not (calls := _calls_gone(base, candidate)):
        return []
    return [f"{candidate.name} has {_fewer(calls)}, and may have lost them. {loss.message}"]


def unknown_kernels(base: SampledRun, candidate: SampledRun) -> list[str]:
    """Calls that are gone, where a kernel that counts as compute seems to do their work."""
    calls = _calls_gone(base, candidate)
    if not calls or candidate.analysis.source.device == "cpu":
        return []
    known = {(each.name, each.category): each.calls for each in base.analysis.kernels}
    time_gone = base.figures.typical.comm_ns - candidate.figures.typical.comm_ns

    def took_over(kernel: KernelTime) -> bool:
        new_calls = kernel.calls - known.get((kernel.name, kernel.category), 0)
        if new_calls < calls / 4 or kernel.time_ns < _REPLACING_SHARE * time_gone:
            return False
        as_often = bool(known) and math.isclose(new_calls, calls, rel_tol=0.2)
        return (kernel.category == "other") + kernel.on_side_stream + as_often >= 2

    found = [k for k in candidate.analysis.kernels if k.name != OTHER_KERNELS and took_over(k)]
    return [
        f"{candidate.name} has {_fewer(calls)}, and runs {kernel.name} for "
        f"{duration(kernel.time_ns)} a step, which no rule knows as communication. If it is, add "
        f"this to overlaptrace.toml:\n[[rules]]\npattern = {_pattern(kernel.name)}\n"
        'kind = "comm"\n'
        for kernel in found[:1]
    ]


def _calls_gone(base: SampledRun, candidate: SampledRun) -> float:
    """How many fewer calls a step makes; 0 if their bytes went into other calls."""
    before, after = total_calls(base, candidate)
    sent, still_sent = (side.figures.typical.comm_bytes for side in (base, candidate))
    if before is None or after is None or (sent and still_sent and still_sent >= sent):
        return 0.0
    return before - after if after < before and differ(before, after) else 0.0


def _fewer(calls: float) -> str:
    return f"{calls:,.4g} fewer communication call{'' if calls == 1 else 's'} a step"


def _pattern(name: str) -> str:
    """A TOML string that matches a kernel's short name."""
    return json.dumps(re.escape(name.rpartition("::")[2].removesuffix("…")), ensure_ascii=False)


def mismatches(base: SampledRun, candidate: SampledRun) -> Iterator[tuple[Mismatch, str]]:
    """Ways in which the sides were not measured alike. What a trace does not say cannot differ."""
    sides = base, candidate
    sources = [side.analysis.source for side in sides]
    links = [source.link and source.link.bytes_per_s for source in sources]
    ranks = [
        {frozenset(map(side.rank_key, launch.steps.entries)) for launch in side.launches}
        for side in sides
    ]

    def contrast(what: str, values: Iterable[object]) -> str:
        before, after = values
        return f"The sides differ in {what}: {before} in {base.name}, {after} in {candidate.name}."

    if len({source.device for source in sources} - {None}) > 1:
        yield "device", contrast("device", (source.device for source in sources))
    emulated = [source.emulation for source in sources if source.emulation]
    if len(emulated) == 1:
        texts = ("emulated" if source.emulation else "real" for source in sources)
        yield "emulation", contrast("their ranks", texts)
    if len({source.world_size for source in sources} - {None}) > 1:
        yield "world-size", contrast("world size", (source.world_size for source in sources))
    if all(ranks) and len(ranks[0] | ranks[1]) > 1:
        texts = (" or ".join(sorted(map(_ranks, launches))) for launches in ranks)
        yield "ranks", contrast("recorded ranks", texts)
    if links[0] != links[1]:
        texts = (f"emulated link at {rate(link)}" if link else "no emulation" for link in links)
        yield "link", contrast("link", texts)
    # A digest is of the times at one size and rank, so between others only the names can tell.
    places = {(each.world_size, each.rank) for each in emulated}
    names = [" and ".join(each.links) for each in emulated]
    if len({each.link_digest for each in emulated} if len(places) == 1 else set(names)) > 1:
        names[1] += " with other times" * (names[0] == names[1])
        yield "link", contrast("link", names)
    if sources[0].stacks != sources[1].stacks:
        texts = ("recorded" if source.stacks else "none" for source in sources)
        yield "stacks", contrast("Python stacks, which slow the host", texts)
    if has_steps(base.analysis) != has_steps(candidate.analysis):
        texts = (
            "marked steps" if has_steps(side.analysis) else "the whole trace" for side in sides
        )
        yield "steps", contrast("what a step is", texts)
    elif len({source.step_marker for source in sources} - {None}) > 1:
        yield "steps", contrast("step marker", (source.step_marker for source in sources))


def _ranks(keys: Iterable[RankKey]) -> str:
    ordered = sorted(keys, key=lambda key: (key.rank, key.device or 0))
    names = [f"{rank}" if gpu is None else f"{rank} (GPU {gpu})" for rank, gpu in ordered]
    more = f" and {len(names) - _LISTED_RANKS} more" if len(names) > _LISTED_RANKS else ""
    return f"rank{'s' * (len(names) > 1)} {', '.join(names[:_LISTED_RANKS])}{more}"
