"""The gate's result for reading, and as CSV."""

from overlaptrace.model.comparison import Check, GateResult, RunFigures, metric_text
from overlaptrace.model.warnings import one_of_each_kind
from overlaptrace.output.analysis import emulation_text, kind_heading, step_name
from overlaptrace.output.changes import change_blocks, traffic_lines
from overlaptrace.output.data import link_cell, to_csv
from overlaptrace.output.document import Block, Bullets, Document, Heading, Table, Text, Tone
from overlaptrace.regression.checks import is_excused
from overlaptrace.support.text import MISSING, count_of, duration, percent, rate

_TONES: dict[str, Tone] = {
    "pass": "good",
    "regression": "bad",
    "inconclusive": "caution",
    "skipped": "quiet",
}
_CHECK_COLUMNS = (
    "name",
    "title",
    "metric",
    "outcome",
    "base",
    "candidate",
    "change",
    "change_pct",
    "confidence_pct",
    "tolerance",
    "budget",
    "detectable",
    "launches_needed",
)


def value_text(check: Check, value: float | None) -> str:
    return metric_text(check.metric, value)


def _amount(check: Check, value: float | None, *, signed: bool = False) -> str:
    if value is None or check.metric != "overlap_pct":
        return duration(value, signed=signed)
    return f"{value:{'+' if signed else ''}.1f} pts"


def change_text(check: Check) -> str:
    if check.budget is not None:
        return ""
    text = _amount(check, check.change, signed=True)
    if check.change_pct is None:
        return text
    return f"{text} ({percent(check.change_pct, signed=True, decimals=1)})"


def interval_text(check: Check) -> str:
    """The confidence interval, as a margin on either side of the change."""
    if check.interval is None:
        return ""
    low, high = check.interval
    return f"±{_amount(check, (high - low) / 2)}"


def limit_text(check: Check) -> str:
    """The tolerance, or the budget."""
    if check.outcome == "skipped":
        return MISSING
    if check.budget is None:
        return _amount(check, check.tolerance)
    if check.metric == "order":
        return "same"
    return f"{'≥' if check.metric == 'overlap_pct' else '≤'} {value_text(check, check.budget)}"


def outcome_text(check: Check) -> Text:
    if is_excused(check):
        return Text("accepted", "good")
    return Text("improved" if check.improved else check.outcome, _TONES[check.outcome])


def verdict_text(result: GateResult) -> Text:
    if result.verdict is None:
        return Text("not judged", "caution")
    return Text(result.verdict, _TONES[result.verdict])


def shown_checks(result: GateResult) -> list[Check]:
    """Less those that have no figures: of times that are not judged, or of no communication."""
    return [
        check
        for check in result.checks
        if check.name == "budget" or check.outcome != "skipped" or check.candidate is not None
    ]


def basis_text(result: GateResult) -> str:
    """What served as the sample."""
    if result.kinds:
        kinds = ((step_name(own.base.source).capitalize(), own) for own in result.kinds)
        return " ".join(f"{name}s: {basis_text(own)}" for name, own in kinds)
    base, candidate = result.base, result.candidate
    if all(check.name == "budget" for check in shown_checks(result)):
        return "Only budgets are judged, and no change of a time."
    if result.basis == "tolerance":
        return f"A side has one step, so noise is unknown.{_drift_text(result)}"
    if result.basis == "launches":
        sample = f"launches ({base.launches} against {candidate.launches})"
    else:
        sample = f"steps ({base.steps} against {candidate.steps}), for want of launches"
    levels = [check.confidence_pct for check in result.checks if check.confidence_pct]
    confidence = (
        f" Each ± is a confidence interval of {min(levels):.4g} % or more." if levels else ""
    )
    return f"The samples are {sample}.{confidence}{_drift_text(result)}"


def _drift_text(result: GateResult) -> str:
    allowances = [
        f"{_amount(check, check.drift_allowance)} of {check.title.lower()}"
        for check in result.checks
        if check.drift_allowance and check.name != "worst_rank"
    ]
    return f" Drift between launches could explain {', '.join(allowances)}." if allowances else ""


def side_text(side: RunFigures) -> str:
    source = side.source
    parts = [
        source.workload,
        count_of(side.launches, "launch"),
        emulation_text(source.emulation) if source.emulation else count_of(side.ranks, "rank"),
        source.device,
        source.link and f"emulated link at {rate(source.link.bytes_per_s)}",
        source.git_commit and f"commit {source.git_commit[:10]}",
    ]
    return ", ".join(part for part in parts if part)


def verdict_document(result: GateResult) -> Document:
    verdict = verdict_text(result)
    blocks: list[Block] = [
        Heading(f"Gate: {result.candidate.name} against {result.base.name}"),
        Text(f"{verdict.text.upper()}{_counted_as(result)}", verdict.tone),
        Text(result.message),
    ]
    if result.notes:
        blocks.append(Bullets(result.notes))
    step = "step" if result.kinds else step_name(result.base.source)
    blocks += [
        Heading(f"Checks, for the typical {step} of one rank"),
        Table(
            ["Check", "Result", "Base", "Candidate", "Change", "Interval", "Limit"],
            [_check_row(check) for check in shown_checks(result)],
            text_columns=2,
        ),
        Text(basis_text(result), "quiet"),
        Text(f"Base: {side_text(result.base)}.", "quiet"),
        Text(f"Candidate: {side_text(result.candidate)}.", "quiet"),
    ]
    for own in result.kinds or [result]:
        changes = list(change_blocks(own))
        blocks += [kind_heading(own.base.source)] * bool(result.kinds and changes) + changes
    if result.verdict == "inconclusive" and any(check.launches_needed for check in result.checks):
        advice = "overlaptrace calibrate RUN prints tolerances that suit this machine's noise."
        blocks += [Heading("Next"), Text(advice)]
    return blocks


def _counted_as(result: GateResult) -> str:
    if result.verdict != "inconclusive":
        return ""
    return {0: ", counted as a pass", 1: ", counted as a failure"}.get(result.exit_code, "")


def _check_row(check: Check) -> list[str | Text]:
    return [
        check.title,
        outcome_text(check),
        value_text(check, check.base),
        value_text(check, check.candidate),
        change_text(check),
        interval_text(check),
        limit_text(check),
    ]


def check_line(check: Check) -> str:
    values = f"{value_text(check, check.base)} to {value_text(check, check.candidate)}"
    change = f"{change_text(check)} {interval_text(check)}".strip()
    parts = [values, change, f"limit {limit_text(check)}"]
    return f"{check.title}: {check.outcome}: {', '.join(filter(None, parts))}"


def context_lines(result: GateResult) -> list[str]:
    return [
        *result.notes,
        *traffic_lines(result),
        basis_text(result),
        *(f"{side.name}: {side_text(side)}." for side in (result.base, result.candidate)),
        *(f"warning: {warning.message}" for warning in one_of_each_kind(result.warnings)),
    ]


def refusal_document(reason: str) -> Document:
    """Stands in for a verdict in a report file, so that CI never shows an earlier one."""
    return [Heading("Gate"), Text("NOT JUDGED", "caution"), *map(Text, reason.split("\n"))]


def verdict_csv(result: GateResult) -> str:
    """One row a check."""
    link = link_cell(result.base.source) or link_cell(result.candidate.source)
    records = (
        {column: getattr(check, column) for column in _CHECK_COLUMNS}
        | dict(zip(("low", "high"), check.interval or (None, None), strict=True))
        | {"verdict": result.verdict, "basis": result.basis, "link": link}
        for check in result.checks
    )
    return to_csv([*_CHECK_COLUMNS, "low", "high", "verdict", "basis", "link"], records)
