"""Reasons not to judge. Each of these could otherwise pass as an improvement."""

from collections.abc import Iterable, Iterator
from statistics import fmean

from overlaptrace.analysis.overlap.sampling import cycle_length
from overlaptrace.model.gate_settings import Mismatch
from overlaptrace.model.results import RankFigures
from overlaptrace.model.warnings import Code
from overlaptrace.regression.samples import Measured, RankKey
from overlaptrace.support.text import count_of, rate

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


def side_faults(side: Measured, skip_steps: int) -> list[str]:
    """What rules one side out, whatever it is compared with."""
    faults = {
        warning.code: f"{side.name} {_UNSAFE[warning.code]}. {warning.message}"
        for warning in reversed(side.analysis.warnings)
        if warning.code in _UNSAFE
    }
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


def missing_communication(base: Measured, candidate: Measured) -> list[str]:
    advice = "Check that the job still communicates, and that its kernels are recognised."
    if not candidate.overall.overlap_pct:
        if base.overall.overlap_pct:
            return [f"Communication vanished from the steps of {candidate.name}. {advice}"]
        return [f"Neither side has communication in its steps: there is no overlap. {advice}"]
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
    return any(share(entry) <= usual / 2 and not cycle_length([entry]) for entry in after if usual)


def mismatches(base: Measured, candidate: Measured) -> Iterator[tuple[Mismatch, str]]:
    """Ways in which the sides were not measured alike. What a trace does not say cannot differ."""
    sides = base, candidate
    sources = [side.analysis.source for side in sides]
    links = [source.link and source.link.bytes_per_s for source in sources]
    ranks = [{frozenset(launch) for launch in side.launches.values()} for side in sides]

    def differ(what: str, values: Iterable[object]) -> str:
        before, after = values
        return f"The sides differ in {what}: {before} in {base.name}, {after} in {candidate.name}."

    if len({source.device for source in sources} - {None}) > 1:
        yield "device", differ("device", (source.device for source in sources))
    if len({source.world_size for source in sources} - {None}) > 1:
        yield "world-size", differ("world size", (source.world_size for source in sources))
    if all(ranks) and len(ranks[0] | ranks[1]) > 1:
        texts = (" or ".join(sorted(map(_ranks, launches))) for launches in ranks)
        yield "ranks", differ("recorded ranks", texts)
    if links[0] != links[1]:
        texts = (f"emulated link at {rate(link)}" if link else "no emulation" for link in links)
        yield "link", differ("link", texts)
    if _marks_steps(base) != _marks_steps(candidate):
        texts = ("marked steps" if _marks_steps(side) else "the whole trace" for side in sides)
        yield "steps", differ("what a step is", texts)
    elif len({source.step_marker for source in sources} - {None}) > 1:
        yield "steps", differ("step marker", (source.step_marker for source in sources))


def _marks_steps(side: Measured) -> bool:
    return any(step.host_ns is not None for entry in side.analysis.ranks for step in entry.steps)


def _ranks(keys: Iterable[RankKey]) -> str:
    ordered = sorted(keys, key=lambda key: (key.rank, key.device or 0))
    names = [f"{rank}" if gpu is None else f"{rank} (GPU {gpu})" for rank, gpu in ordered]
    more = f" and {len(names) - _LISTED_RANKS} more" if len(names) > _LISTED_RANKS else ""
    return f"rank{'s' * (len(names) > 1)} {', '.join(names[:_LISTED_RANKS])}{more}"
