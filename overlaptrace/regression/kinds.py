"""Judges a server one kind of step at a time, so that its mix of requests decides nothing."""

from collections.abc import Sequence

from msgspec.structs import replace

from overlaptrace.analysis.overlap.sampling import batch_sizes
from overlaptrace.analysis.overlap.steps import step_time_ns
from overlaptrace.model.comparison import Check, CheckStatus, GateResult
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Analysis
from overlaptrace.regression.checks.metrics import STEP_TIME
from overlaptrace.regression.drift.removal import GraphSource
from overlaptrace.regression.statistics.pairing import Sampler, has_steps
from overlaptrace.regression.statistics.samples import SampledRun
from overlaptrace.regression.verdict import exit_code_of, judge, verdict_of
from overlaptrace.support.errors import ExitCode
from overlaptrace.support.text import percent

# Steps that could not be compared leave the verdict open, if they are most of their kind's time
# and this share of the candidate's.
_NOTABLE_SHARE = 0.1
_NOT_JUDGED = ("idle", "other")
_SAME_REQUESTS = "Send both sides the same requests, or pass --allow steps."


def judge_sides(
    base: Analysis,
    candidate: Analysis,
    names: Sequence[str],
    settings: GateSettings,
    graphs: Sequence[GraphSource],
    sampler: Sampler,
) -> GateResult:
    """With several kinds, it has the checks of all and the other figures of the first."""

    def plainly(one: Analysis, other: Analysis) -> GateResult:
        return judge(*sampler.pair(one, other, names), settings, graphs)

    before, after = _by_kind(base), _by_kind(candidate)
    if not (has_steps(base) and has_steps(candidate)):
        return plainly(base, candidate)
    if not (before and after) and not (base.kinds or candidate.kinds):
        return plainly(base, candidate)
    shared = [kind for kind in before if kind in after]
    if not shared:
        reason = (
            f"The sides have no kind of step in common: {_listed(before)} in {names[0]}, "
            f"{_listed(after)} in {names[1]}. Send both the same requests. If a side with none "
            "is a saved result, save it again."
        )
        return _refused(plainly(base.of_kind(), candidate.of_kind()), [reason])
    whole_ns = sum(map(_total_ns, after.values())) or 1
    rules = replace(settings, significance=settings.significance / len(shared))
    pairs = {k: sampler.pair(before[k], after[k], names) for k in shared}
    # A rare kind may have no step left after the warm-up.
    judged = [k for k, pair in pairs.items() if all(_has_enough(side, rules) for side in pair)]
    results = {
        kind: _at_like_batches(*pairs[kind], _total_ns(after[kind]) / whole_ns, rules, graphs)
        for kind in judged or shared
    }
    if not (base.kinds or candidate.kinds):
        return results[shared[0]]
    unjudged = {
        kind: _total_ns(after[kind]) / whole_ns if kind in after else 0
        for kind in before | after
        if kind not in results
    }
    return _joined(results, unjudged, after, settings)


def deciding_kind_first(result: GateResult) -> GateResult:
    """So that the figures, and the page, are those of a kind that has the verdict."""
    if not result.kinds:
        return result
    kinds = sorted(result.kinds, key=lambda own: own.verdict != result.verdict)
    of_all = ("verdict", "exit_code", "message", "checks", "notes", "warnings")
    return replace(kinds[0], kinds=kinds, **{key: getattr(result, key) for key in of_all})


def _by_kind(analysis: Analysis) -> dict[str, Analysis]:
    kinds = {own.source.step_kind: own for own in analysis.kinds or [analysis]}
    return {kind: own for kind, own in kinds.items() if kind and kind not in _NOT_JUDGED}


def _listed(kinds: dict[str, Analysis]) -> str:
    return " and ".join(kinds) or "none"


def _total_ns(analysis: Analysis) -> int:
    return sum(step_time_ns(step) for entry in analysis.ranks for step in entry.steps)


def _has_enough(side: SampledRun, settings: GateSettings) -> bool:
    return all(len(entry.steps) > settings.skip_steps for entry in side.analysis.ranks)


def _refused(result: GateResult, reasons: list[str]) -> GateResult:
    return replace(
        result,
        verdict=None,
        exit_code=int(ExitCode.UNUSABLE),
        message=" ".join(reasons),
        refusals=reasons,
        notes=[],
    )


def _with_checks(result: GateResult, checks: list[Check], settings: GateSettings) -> GateResult:
    verdict = verdict_of(checks)
    return replace(
        result, checks=checks, verdict=verdict, exit_code=int(exit_code_of(verdict, settings))
    )


def _at_like_batches(
    base: SampledRun,
    candidate: SampledRun,
    share: float,
    settings: GateSettings,
    graphs: Sequence[GraphSource],
) -> GateResult:
    """The verdict on one kind, which has `share` of the candidate's time.

    Sampling has given both sides the base's mix of batches. This says how much that left out.
    """
    result, mix = judge(base, candidate, settings, graphs), candidate.sampling.mix or {}
    times = [
        (size in mix, time)
        for launch in candidate.launches
        for size, time in zip(batch_sizes(launch.steps), launch.step_ns, strict=True)
    ]
    missed = sum(time for known, time in times if not known) / (sum(t for _, t in times) or 1)
    if result.refusals or not missed:
        return result
    why = (
        f"Only batches of a size that every launch ran were compared, which leaves out "
        f"{percent(100 * missed, decimals=0)} of the time of {candidate.name}."
        if mix
        else "No batch is known to have a size that every launch ran."
    )
    is_allowed = "steps" in settings.allow
    is_open = missed > 0.5 and missed * share >= _NOTABLE_SHARE and not is_allowed
    if is_allowed or (mix and not (is_open and result.verdict == "pass")):
        return replace(result, notes=[*result.notes, why])
    outcome: CheckStatus = "inconclusive" if is_open else "skipped"
    checks = [
        check
        if check.name == "budget" and check.budget != check.base
        else replace(check, outcome=outcome, improved=False, launches_needed=None)
        for check in result.checks
    ]
    result = _with_checks(result, checks, settings)
    if result.verdict == "regression":
        broken = ", ".join(each.title for each in checks if each.outcome == "regression")
        return replace(result, message=f"Over budget: {broken}.", notes=[why])
    remedy = _SAME_REQUESTS if is_open else "They take little time, and were not judged."
    result = replace(result, message=f"{why} {remedy}", notes=[])
    result = replace(result, by_operation=[], by_rank=[], moves=[], by_part=[], traffic=[])
    return result if is_open else replace(result, verdict=None)


def _joined(
    results: dict[str, GateResult],
    unjudged: dict[str, float],
    candidate: dict[str, Analysis],
    settings: GateSettings,
) -> GateResult:
    """`unjudged` has the share of the candidate's time in each kind that a side lacks."""
    kinds = list(results.values())
    warnings = list(dict.fromkeys(each for own in kinds for each in own.warnings))
    joined = replace(kinds[0], kinds=kinds, warnings=warnings)
    if refusals := list(dict.fromkeys(each for own in kinds for each in own.refusals)):
        return _refused(joined, refusals)
    checks = [_named(kind, check) for kind, own in results.items() for check in own.checks]
    verdicts = [(kind, own.verdict, own.message) for kind, own in results.items()]
    notes = [_about(kind, note) for kind, own in results.items() for note in own.notes]
    for kind, share in unjudged.items():
        why = "A side has none, or too few, so they were not judged."
        check = STEP_TIME
        if kind in candidate:
            check = replace(check, candidate=candidate[kind].summary.typical.step_ns)
        if share >= _NOTABLE_SHARE and "steps" not in settings.allow:
            check = replace(check, outcome="inconclusive")
            verdicts.append((kind, "inconclusive", f"{why} {_SAME_REQUESTS}"))
        else:
            notes.append(_about(kind, why))
        checks.append(_named(kind, check))
    joined = _with_checks(joined, checks, settings)
    reasons = [_about(kind, why) for kind, verdict, why in verdicts if verdict == joined.verdict]
    rest = [_about(kind, why) for kind, verdict, why in verdicts if verdict != joined.verdict]
    return replace(joined, message=" ".join(reasons), notes=[*rest, *notes])


def _named(kind: str, check: Check) -> Check:
    return replace(check, title=f"{kind.capitalize()}: {check.title}")


def _about(kind: str, text: str) -> str:
    return f"{kind.capitalize()} steps: {text}"
