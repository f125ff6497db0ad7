"""Judges one candidate against the base. `compare` and `gate` both end up here."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from overlaptrace.analysis.overlap.typical import mean_of
from overlaptrace.model.comparison import (
    Basis,
    Check,
    Drift,
    GateResult,
    OperationShift,
    RankShift,
    Verdict,
)
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.regression.checks import wording
from overlaptrace.regression.checks.budgets import (
    budget_checks,
    unchecked_budgets,
    unmatched_budgets,
)
from overlaptrace.regression.checks.doubts import doubted_passes, doubts_about, in_doubt
from overlaptrace.regression.checks.metrics import change_checks, excess, excuse_exposure, is_faster
from overlaptrace.regression.checks.refusals import (
    lost_collectives,
    mismatches,
    missing_communication,
    side_faults,
    unknown_kernels,
)
from overlaptrace.regression.differences.moves import find_moves
from overlaptrace.regression.differences.parts import part_changes
from overlaptrace.regression.differences.traffic import traffic_changes
from overlaptrace.regression.drift.removal import GraphSource, Normalized, without_drift
from overlaptrace.regression.statistics.inference import MIN_LAUNCHES, estimate
from overlaptrace.regression.statistics.samples import OperationFigures, SampledRun
from overlaptrace.support.errors import ExitCode
from overlaptrace.support.text import count_of

PAIR_CODES = (Code.SIDES_DIFFER, Code.FEW_LAUNCHES, Code.LEFT_OUT)
"""The warnings that concern a base and a candidate together."""


def judge(
    base: SampledRun, candidate: SampledRun, settings: GateSettings, graphs: Sequence[GraphSource]
) -> GateResult:
    """Where the launches cannot settle it, the drift between them is taken out first.

    Enough launches measure the drift themselves. If they leave the verdict open, the control can
    still show a regression, but no pass: what it takes out may be the change.
    """
    plain = _judge(base, candidate, settings, None)
    has_launches = plain.basis == "launches"
    is_settled = has_launches and plain.verdict != "inconclusive"
    # A side of one step does not show how far a step strays, which no control takes out.
    if plain.refusals or plain.basis == "tolerance" or is_settled:
        return plain
    if (normalized := without_drift(base, candidate, graphs, settings)) is None:
        return plain
    result = _judge(base, candidate, settings, normalized)
    return plain if has_launches and result.verdict != "regression" else result


def _judge(
    base: SampledRun, candidate: SampledRun, settings: GateSettings, normalized: Normalized | None
) -> GateResult:
    refusals = _refusals(base, candidate, settings)
    # Changes are taken between these two. Budgets and doubts are about what was measured.
    before, after = (normalized.base, normalized.candidate) if normalized else (base, candidate)
    drift = normalized.drift if normalized else None
    measured = change_checks(
        before, after, settings, normalized.uncertainty if normalized else None
    )
    step_time = measured[2]
    has_times = not settings.budgets_only
    faster = has_times and not settings.strict and is_faster(before, after, step_time)
    checks = excuse_exposure(measured) if faster else measured
    excused = checks != measured
    checks = [*checks, *budget_checks(base, candidate, settings)]
    doubts = [] if refusals else doubts_about(base, candidate, checks)
    if doubts:
        checks = list(map(in_doubt, checks))
    elif not refusals:
        checks, doubts = doubted_passes(base, candidate, checks, drift)
    verdict = verdict_of(checks)
    unchecked = unchecked_budgets(base, candidate, checks)
    if verdict != "regression":  # What could not be checked cannot mend one.
        refusals = refusals or unchecked
    exposed = estimate(base.overall.exposed_ns, candidate.overall.exposed_ns)
    basis = exposed.basis if exposed and has_times else "tolerance"
    moves = find_moves(before, after) if has_times else []
    slower = excess(step_time) > 1
    parts = part_changes(before, after, moves, slower=slower) if has_times else []
    notes = wording.notes(base, candidate, checks, settings, excused=excused)
    left_out = [
        *(_gaps_left_out(base, candidate) if has_times else ()),
        *(() if refusals else unchecked),
    ]
    return GateResult(
        verdict=None if refusals else verdict,
        exit_code=int(ExitCode.UNUSABLE if refusals else exit_code_of(verdict, settings)),
        message=" ".join(refusals)
        or wording.message(base, candidate, verdict, checks, parts, doubts),
        basis=basis,
        base=base.figures,
        candidate=candidate.figures,
        checks=checks,
        drift=drift,
        by_operation=_by_operation(before, after) if has_times else [],
        by_rank=_by_rank(before, after) if has_times else [],
        moves=moves,
        traffic=traffic_changes(base, candidate),
        by_part=parts,
        notes=[] if refusals or (doubts and verdict == "inconclusive") else list(notes),
        refusals=refusals,
        warnings=[
            *side_warnings([base, candidate]),
            *_differences(base, candidate, settings),
            *(_few_launches(base, candidate, basis, settings, drift) if has_times else ()),
            *(TraceWarning(Code.LEFT_OUT, text) for text in left_out),
        ],
    )


def side_warnings(sides: Sequence[SampledRun]) -> list[TraceWarning]:
    """Each warning once; one that does not hold for all sides names those that it holds for."""
    owners: dict[TraceWarning, dict[str, None]] = {}
    for side in sides:
        warnings = list(side.analysis.warnings)
        if silent := sum(launch.silent_steps for launch in side.launches):
            left_out = f"Left out {count_of(silent, 'step')} without communication."
            warnings.append(TraceWarning(Code.SILENT_STEPS, left_out))
        for warning in warnings:
            owners.setdefault(warning, {})[side.name] = None
    return [
        warning
        if len(names) == len(sides) or warning.message.startswith(f"{', '.join(names)}: ")
        else replace(warning, message=f"{', '.join(names)}: {warning.message}")
        for warning, names in owners.items()
    ]


def _refusals(base: SampledRun, candidate: SampledRun, settings: GateSettings) -> list[str]:
    # Later kinds of reason are mostly consequences of earlier ones, so only the first is given.
    return (
        [fault for side in (base, candidate) for fault in side_faults(side, settings.skip_steps)]
        or lost_collectives(base, candidate)
        or [
            f"{text}If it is not, pass --allow kernels."
            for text in unknown_kernels(base, candidate)
            if "kernels" not in settings.allow
        ]
        or missing_communication(base, candidate)
        or [
            f"{text} To judge them all the same, pass --allow {kind}."
            for kind, text in mismatches(base, candidate)
            if kind not in settings.allow
        ]
        or unmatched_budgets(candidate, settings)
    )


def verdict_of(checks: Sequence[Check]) -> Verdict:
    outcomes = {check.outcome for check in checks}
    if "regression" in outcomes:
        return "regression"
    return "inconclusive" if "inconclusive" in outcomes else "pass"


def exit_code_of(verdict: Verdict, settings: GateSettings) -> ExitCode:
    if verdict == "inconclusive" and settings.on_inconclusive is None:
        return ExitCode.INCONCLUSIVE
    passes = verdict == "pass" or (verdict, settings.on_inconclusive) == ("inconclusive", "pass")
    return ExitCode.SUCCESS if passes else ExitCode.REGRESSION


def _differences(
    base: SampledRun, candidate: SampledRun, settings: GateSettings
) -> Iterator[TraceWarning]:
    for kind, text in mismatches(base, candidate):
        if kind in settings.allow:
            yield TraceWarning(Code.SIDES_DIFFER, text)
    for field in ("workload", "profiler"):
        before, after = (getattr(side.analysis.source, field) for side in (base, candidate))
        if before and after and before != after:
            yield TraceWarning(
                Code.SIDES_DIFFER, f"The sides differ in {field}: {before}, {after}."
            )


def _few_launches(
    base: SampledRun,
    candidate: SampledRun,
    basis: Basis,
    settings: GateSettings,
    drift: Drift | None,
) -> Iterator[TraceWarning]:
    fewest = min(len(base.launches), len(candidate.launches))
    if settings.launches is not None and fewest < settings.launches:
        yield TraceWarning(
            Code.FEW_LAUNCHES,
            f"The tolerances were calibrated for {count_of(settings.launches, 'launch')} a side, "
            f"but a side has {fewest}. Expect more inconclusive verdicts.",
        )
    if basis != "launches" and (drift is None or drift.method == "some_ranks"):
        yield TraceWarning(
            Code.FEW_LAUNCHES,
            "There are too few launches to measure the drift between them, so only a change beyond "
            f"the assumed drift can fail. Record at least {MIN_LAUNCHES // 2} a side (--repeats).",
        )


def _gaps_left_out(base: SampledRun, candidate: SampledRun) -> Iterator[str]:
    for side, other in ((base, candidate), (candidate, base)):
        gaps = [gap for launch in other.launches for gap in launch.steps.gap_ns]
        if not side.sampling.gaps and any(gaps):
            yield (
                f"{side.name} does not record the time between steps, so that time is left out "
                "on both sides."
            )


def _by_operation(base: SampledRun, candidate: SampledRun) -> list[OperationShift]:
    shifts = []
    for key in base.operations | candidate.operations:
        before, after = (
            side.operations.get(key, OperationFigures()).exposed_ns for side in (base, candidate)
        )
        shifts.append(
            OperationShift(
                **key._asdict(), base_ns=before, candidate_ns=after, change_ns=after - before
            )
        )
    return sorted(shifts, key=lambda shift: -shift.change_ns)


def _by_rank(base: SampledRun, candidate: SampledRun) -> list[RankShift]:
    shifts = []
    for key in filter(candidate.by_rank.__contains__, base.by_rank):
        before, after = (mean_of(side.by_rank[key].exposed_ns) or 0.0 for side in (base, candidate))
        shifts.append(
            RankShift(**key._asdict(), base_ns=before, candidate_ns=after, change_ns=after - before)
        )
    return sorted(shifts, key=lambda shift: -shift.change_ns)
