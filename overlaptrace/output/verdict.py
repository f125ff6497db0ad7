"""The gate's result for reading, and as CSV."""

from collections.abc import Iterator, Sequence

from overlaptrace.model.comparison import Check, GateResult, OperationShift, RankShift, Shift, Side
from overlaptrace.output.data import link_cell, to_csv
from overlaptrace.output.document import Block, Bullets, Document, Heading, Table, Text, Tone
from overlaptrace.support.text import MISSING, count_of, duration, percent, rate, shorten

_TONES: dict[str, Tone] = {
    "pass": "good",
    "regression": "bad",
    "inconclusive": "caution",
    "skipped": "quiet",
}
_SHIFTS_SHOWN = 5
_LABEL_WIDTH = 48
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
    return percent(value) if check.metric == "overlap_pct" else duration(value)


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
    if check.budget is None:
        return _amount(check, check.tolerance)
    return f"{'≥' if check.metric == 'overlap_pct' else '≤'} {value_text(check, check.budget)}"


def outcome_text(check: Check) -> Text:
    return Text("improved" if check.improved else check.outcome, _TONES[check.outcome])


def verdict_text(result: GateResult) -> Text:
    if result.verdict is None:
        return Text("not judged", "caution")
    return Text(result.verdict, _TONES[result.verdict])


def basis_text(result: GateResult) -> str:
    """What served as the sample."""
    base, candidate = result.base, result.candidate
    if result.basis == "tolerance":
        return "A side has one step, so noise is unknown: judged by the tolerances alone."
    if result.basis == "launches":
        sample = f"launches ({base.launches} against {candidate.launches})"
    else:
        sample = f"steps ({base.steps} against {candidate.steps}), for want of launches"
    levels = [check.confidence_pct for check in result.checks if check.confidence_pct]
    confidence = (
        f" Each ± is a confidence interval of {min(levels):.4g} % or more." if levels else ""
    )
    return f"The samples are {sample}.{confidence}"


def side_text(side: Side) -> str:
    source = side.source
    parts = [
        source.workload,
        count_of(side.launches, "launch"),
        count_of(side.ranks, "rank"),
        source.device,
        source.link and f"emulated link at {rate(source.link.bytes_per_s)}",
        source.git_commit and f"commit {source.git_commit[:10]}",
    ]
    return ", ".join(part for part in parts if part)


def operation_name(shift: OperationShift) -> list[str]:
    """Its collective and its label, as two cells."""
    return [shift.collective or "unnamed", shorten(shift.label or "", _LABEL_WIDTH)]


def _rank_name(shift: RankShift) -> str:
    return str(shift.rank) if shift.device is None else f"{shift.rank} (GPU {shift.device})"


def shift_cells(shift: Shift) -> list[str]:
    change = duration(shift.change_ns, signed=True)
    return [duration(shift.base_ns), duration(shift.candidate_ns), change]


def verdict_document(result: GateResult) -> Document:
    verdict = verdict_text(result)
    blocks: list[Block] = [
        Heading(f"Gate: {result.candidate.name} against {result.base.name}"),
        Text(f"{verdict.text.upper()}{_counted_as(result)}", verdict.tone),
        Text(result.message),
    ]
    if result.notes:
        blocks.append(Bullets(result.notes))
    blocks += [
        Heading("Checks, per step"),
        Table(
            ["Check", "Result", "Base", "Candidate", "Change", "Interval", "Limit"],
            [_check_row(check) for check in result.checks],
            text_columns=2,
        ),
        Text(basis_text(result), "quiet"),
        Text(f"Base: {side_text(result.base)}.", "quiet"),
        Text(f"Candidate: {side_text(result.candidate)}.", "quiet"),
    ]
    if result.verdict != "pass":
        blocks += where_blocks(result)
    if result.verdict == "inconclusive":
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
        limit_text(check) if check.outcome != "skipped" else MISSING,
    ]


def where_blocks(result: GateResult) -> Iterator[Block]:
    """The operations and ranks that gained exposed time, largest first."""
    figures = ["Base", "Candidate", "Change"]
    operations = [
        [*operation_name(shift), *shift_cells(shift)]
        for shift in result.by_operation
        if shift.change_ns > 0
    ]
    ranks = [
        [_rank_name(shift), *shift_cells(shift)] for shift in result.by_rank if shift.change_ns > 0
    ]
    yield from _largest("Operations", ["Collective", "Label", *figures], operations)
    if len(result.by_rank) > 1:
        yield from _largest("Ranks", ["Rank", *figures], ranks)


def _largest(what: str, headers: list[str], rows: Sequence[Sequence[str]]) -> Iterator[Block]:
    if rows:
        yield Heading(f"{what} that gained exposed time, per step")
        yield Table(headers, rows[:_SHIFTS_SHOWN], text_columns=len(headers) - 3)
    if len(rows) > _SHIFTS_SHOWN:
        yield Text(f"{len(rows) - _SHIFTS_SHOWN:,} more are in --format json.", "quiet")


def check_line(check: Check) -> str:
    values = f"{value_text(check, check.base)} to {value_text(check, check.candidate)}"
    change = f"{change_text(check)} {interval_text(check)}".strip()
    parts = [values, change, f"limit {limit_text(check)}"]
    return f"{check.title}: {check.outcome}: {', '.join(filter(None, parts))}"


def gain_lines(result: GateResult) -> Iterator[str]:
    """The operations, then the ranks, that gained most exposed time."""
    operations = [
        (" ".join(filter(None, (each.collective or "unnamed", each.label))), each.change_ns)
        for each in result.by_operation
    ]
    ranks = [(f"rank {_rank_name(each)}", each.change_ns) for each in result.by_rank]
    for name, change_ns in operations[:_SHIFTS_SHOWN] + ranks[:_SHIFTS_SHOWN]:
        if change_ns > 0:
            yield f"{name}: {duration(change_ns, signed=True)} exposed per step"


def context_lines(result: GateResult) -> list[str]:
    return [
        *result.notes,
        basis_text(result),
        *(f"{side.name}: {side_text(side)}." for side in (result.base, result.candidate)),
        *(f"warning: {warning.message}" for warning in result.warnings),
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
