"""The gate's result for reading, and as CSV."""

from overlaptrace.model.comparison import Check, GateResult, RunFigures, metric_text
from overlaptrace.model.warnings import one_of_each_kind
from overlaptrace.output.analysis.figures import emulation_text, kind_heading, step_name
from overlaptrace.output.regression.changes import change_blocks, traffic_lines
from overlaptrace.output.regression.next_step import next_steps
from overlaptrace.output.render.data import link_cell, to_csv
from overlaptrace.output.render.document import Block, Bullets, Document, Heading, Table, Text, Tone
from overlaptrace.regression.checks.metrics import is_excused
from overlaptrace.support.text import MISSING, count_of, duration, percent, rate

_TONES: dict[str, Tone] = {
    "pass": "good",
    "regression": "bad",
    "inconclusive": "caution",
    "skipped": "quiet",
}
_METHODS = {
    "replay": "The change is what is left in a replay at the base's speed.",
    "bounds": "The candidate could not be replayed, so the effect of that is only bounded.",
    "some_ranks": "Ranks that were not traced may have drifted otherwise, and made these wait.",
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


def drift_text(check: Check) -> str:
    return "" if check.drift is None else _amount(check, check.drift, signed=True)


def drift_lines(result: GateResult) -> list[str]:
    """What was taken out as the machines' drift, and how."""
    if result.kinds:
        kinds = ((step_name(own.base.source).capitalize(), own) for own in result.kinds)
        return [f"{name}s: {line}" for name, own in kinds for line in drift_lines(own)]
    if (drift := result.drift) is None:
        return []
    least, most, compute, link, host = (
        percent(each, signed=True, decimals=1)
        for each in (*drift.compute_range_pct, drift.compute_pct, drift.link_pct, drift.host_pct)
    )
    parts = [
        f"{compute} in the {drift.kernels:,} kernels that both sides run"
        + f" ({least} to {most} by rank)" * (least != most),
        *[f"{link} in transfers"] * (drift.link_pct is not None),
        *[f"{host} on the host"] * (drift.host_pct is not None),
    ]
    return [f"Drift taken out: {', '.join(parts)}. {_METHODS[drift.method]}"]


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
        return f"A side has one step, so noise is unknown.{_allowance_text(result)}"
    if result.basis == "launches":
        sample = f"launches ({base.launches} against {candidate.launches})"
    else:
        sample = f"steps ({base.steps} against {candidate.steps}), for want of launches"
    levels = [check.confidence_pct for check in result.checks if check.confidence_pct]
    confidence = (
        f" Each ± is a confidence interval of {min(levels):.4g} % or more." if levels else ""
    )
    return f"The samples are {sample}.{confidence}{_allowance_text(result)}"


def _allowance_text(result: GateResult) -> str:
    allowances = [
        f"{_amount(check, check.drift_allowance)} of {check.title.lower()}"
        for check in result.checks
        if check.drift_allowance and check.name != "worst_rank"
    ]
    cause = "Drift between launches" if result.drift is None else "Drift that is left"
    return f" {cause} could explain {', '.join(allowances)}." if allowances else ""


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
        check_table(shown_checks(result)),
        *map(Text, drift_lines(result)),
        Text(basis_text(result), "quiet"),
        Text(f"Base: {side_text(result.base)}.", "quiet"),
        Text(f"Candidate: {side_text(result.candidate)}.", "quiet"),
    ]
    for own in result.kinds or [result]:
        changes = list(change_blocks(own))
        blocks += [kind_heading(own.base.source)] * bool(result.kinds and changes) + changes
    if steps := next_steps(result):
        blocks += [Heading("Next"), *map(Text, steps)]
    return blocks


def _counted_as(result: GateResult) -> str:
    if result.verdict != "inconclusive":
        return ""
    return {0: ", counted as a pass", 1: ", counted as a failure"}.get(result.exit_code, "")


def check_table(checks: list[Check]) -> Table:
    drift = ["Drift"] * any(check.drift is not None for check in checks)
    headers = ["Check", "Result", "Base", "Candidate", *drift, "Change", "Interval", "Limit"]
    return Table(headers, [_check_row(check, bool(drift)) for check in checks], text_columns=2)


def _check_row(check: Check, has_drift: bool) -> list[str | Text]:
    return [
        check.title,
        outcome_text(check),
        value_text(check, check.base),
        value_text(check, check.candidate),
        *[drift_text(check)] * has_drift,
        change_text(check),
        interval_text(check),
        limit_text(check),
    ]


def check_line(check: Check) -> str:
    values = f"{value_text(check, check.base)} to {value_text(check, check.candidate)}"
    change = f"{change_text(check)} {interval_text(check)}".strip()
    drift = drift_text(check) and f"drift {drift_text(check)}"
    parts = [values, drift, change, f"limit {limit_text(check)}"]
    return f"{check.title}: {check.outcome}: {', '.join(filter(None, parts))}"


def context_lines(result: GateResult) -> list[str]:
    return [
        *result.notes,
        *traffic_lines(result),
        *drift_lines(result),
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
        | {"verdict": result.verdict, "basis": result.basis, "link": link, "drift": check.drift}
        for check in result.checks
    )
    return to_csv([*_CHECK_COLUMNS, "low", "high", "verdict", "basis", "link", "drift"], records)
