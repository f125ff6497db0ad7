"""Judges one candidate against the base. `compare` and `gate` both end up here."""

from collections import Counter
from collections.abc import Iterator, Sequence

from overlaptrace.model.comparison import (
    Basis,
    Check,
    GateResult,
    OperationShift,
    RankShift,
    Verdict,
)
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Analysis
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.regression import wording
from overlaptrace.regression.budgets import budget_checks, unmatched_budgets
from overlaptrace.regression.checks import change_checks
from overlaptrace.regression.inference import MIN_LAUNCHES, estimate, typical
from overlaptrace.regression.refusals import (
    mismatches,
    missing_communication,
    side_faults,
)
from overlaptrace.regression.samples import Measured
from overlaptrace.support.errors import ExitCode
from overlaptrace.support.text import count_of

PAIR_CODES = ("sides_differ", "few_launches")
"""The warnings that concern a base and a candidate together."""


def measure_sides(analyses: Sequence[Analysis], settings: GateSettings) -> list[Measured]:
    """The base comes first. Sides that share a name get their role added to it."""
    several = len(analyses) > 2
    roles = [
        "base",
        *(f"candidate {n}" if several else "candidate" for n in range(1, len(analyses))),
    ]
    uses = Counter(analysis.source.name for analysis in analyses)
    sides = []
    for analysis, role in zip(analyses, roles, strict=True):
        name = analysis.source.name
        unique = role if not name else name if uses[name] == 1 else f"{name} ({role})"
        sides.append(Measured(analysis, settings.skip_steps, unique))
    return sides


def judge(base: Measured, candidate: Measured, settings: GateSettings) -> GateResult:
    checks = change_checks(base, candidate, settings) + budget_checks(base, candidate, settings)
    refusals = _refusals(base, candidate, settings)
    verdict = _verdict(checks)
    exposed = estimate(base.overall.exposed_ns, candidate.overall.exposed_ns)
    basis = "tolerance" if exposed is None else exposed.basis
    return GateResult(
        verdict=None if refusals else verdict,
        exit_code=int(ExitCode.UNUSABLE if refusals else _exit_code(verdict, settings)),
        message=" ".join(refusals) or wording.message(verdict, checks),
        basis=basis,
        base=base.side,
        candidate=candidate.side,
        checks=checks,
        by_operation=_by_operation(base, candidate),
        by_rank=_by_rank(base, candidate),
        notes=[] if refusals else list(wording.notes(base, candidate, checks, settings)),
        refusals=refusals,
        warnings=[*side_warnings([base, candidate]), *_warnings(base, candidate, basis, settings)],
    )


def side_warnings(sides: Sequence[Measured]) -> list[TraceWarning]:
    """Each warning once; one that does not hold for all sides names those that it holds for."""
    owners: dict[TraceWarning, dict[str, None]] = {}
    for side in sides:
        warnings = list(side.analysis.warnings)
        if side.silent_steps:
            left_out = f"Left out {count_of(side.silent_steps, 'step')} without communication."
            warnings.append(TraceWarning(Code.SILENT_STEPS, left_out))
        for warning in warnings:
            owners.setdefault(warning, {})[side.name] = None
    return [
        warning
        if len(names) == len(sides) or warning.message.startswith(f"{', '.join(names)}: ")
        else TraceWarning(warning.code, f"{', '.join(names)}: {warning.message}")
        for warning, names in owners.items()
    ]


def _refusals(base: Measured, candidate: Measured, settings: GateSettings) -> list[str]:
    # Later kinds of reason are mostly consequences of earlier ones, so only the first is given.
    return (
        [fault for side in (base, candidate) for fault in side_faults(side, settings.skip_steps)]
        or missing_communication(base, candidate)
        or [
            f"{text} To judge them all the same, pass --allow {kind}."
            for kind, text in mismatches(base, candidate)
            if kind not in settings.allow
        ]
        or unmatched_budgets(candidate, settings)
    )


def _verdict(checks: Sequence[Check]) -> Verdict:
    outcomes = {check.outcome for check in checks}
    if "regression" in outcomes:
        return "regression"
    return "inconclusive" if "inconclusive" in outcomes else "pass"


def _exit_code(verdict: Verdict, settings: GateSettings) -> ExitCode:
    if verdict == "inconclusive" and settings.on_inconclusive is None:
        return ExitCode.INCONCLUSIVE
    passes = verdict == "pass" or (verdict, settings.on_inconclusive) == ("inconclusive", "pass")
    return ExitCode.SUCCESS if passes else ExitCode.REGRESSION


def _warnings(
    base: Measured, candidate: Measured, basis: Basis, settings: GateSettings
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
    fewest = min(len(base.launches), len(candidate.launches))
    if settings.launches is not None and fewest < settings.launches:
        yield TraceWarning(
            Code.FEW_LAUNCHES,
            f"The tolerances were calibrated for {count_of(settings.launches, 'launch')} a side, "
            f"but a side has {fewest}. Expect more inconclusive verdicts.",
        )
    if basis != "launches":
        yield TraceWarning(
            Code.FEW_LAUNCHES,
            "There are too few launches to measure the noise between them, which can pass for a "
            f"change. Record at least {MIN_LAUNCHES // 2} a side (`run --repeats`).",
        )


def _by_operation(base: Measured, candidate: Measured) -> list[OperationShift]:
    shifts = []
    for key in base.operations | candidate.operations:
        before, after = (typical(side.operations.get(key, [])) or 0.0 for side in (base, candidate))
        shifts.append(
            OperationShift(
                **key._asdict(), base_ns=before, candidate_ns=after, change_ns=after - before
            )
        )
    return sorted(shifts, key=lambda shift: -shift.change_ns)


def _by_rank(base: Measured, candidate: Measured) -> list[RankShift]:
    shifts = []
    for key in filter(candidate.by_rank.__contains__, base.by_rank):
        before, after = (typical(side.by_rank[key].exposed_ns) or 0.0 for side in (base, candidate))
        shifts.append(
            RankShift(**key._asdict(), base_ns=before, candidate_ns=after, change_ns=after - before)
        )
    return sorted(shifts, key=lambda shift: -shift.change_ns)
