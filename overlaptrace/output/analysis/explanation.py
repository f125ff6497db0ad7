"""The result of `explain`, laid out to fit one screen, and as CSV."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import asdict

from overlaptrace.analysis.overlap.exposure import GROUPINGS, exposed_by
from overlaptrace.model.explanation import (
    ACTIVITY_NAMES,
    CAUSE_REMEDIES,
    Activity,
    Cause,
    Explanation,
    Finding,
    Location,
)
from overlaptrace.model.prediction import describe_gain
from overlaptrace.output.analysis.explanation_tables import Layout, last_name
from overlaptrace.output.analysis.figures import by_kind, describe_source, headline
from overlaptrace.output.analysis.user_code import CODE_GROUPINGS, code_csv, code_table, code_text
from overlaptrace.output.render.data import link_cell, to_csv
from overlaptrace.output.render.document import (
    Block,
    Bullets,
    Document,
    Heading,
    Table,
    Text,
    Verbatim,
)
from overlaptrace.support.text import duration, percent, shorten

_SCREEN_LINES = 40
_FINDINGS_SHOWN = 3
_MINOR_SHARE = 0.05
_CSV_COLUMNS = (
    *("launch", "rank", "device", "label", "collective", "group", "cause", "exposed_ns"),
    *("next_kernel", "link", "axis", "phase"),
)


def explanation_document(
    explanation: Explanation, every_row: bool = False, width: int = 120, by: str | None = None
) -> Document:
    """The budget and the findings, then as many of the tables as fit on a screen of `width`."""
    if explanation.kinds:
        return by_kind(
            explanation.kinds, lambda own: explanation_document(own, every_row, width, by)
        )
    layout = Layout(explanation, every_row, narrow=width < 100 and not every_row)
    blocks: list[Block] = [
        *_minor_communication(explanation),
        Text(describe_source(explanation.source, explanation.summary)),
        headline(explanation.source, explanation.summary),
        *_budget(explanation),
        *_findings(explanation, every_row),
    ]
    where = (
        code_table(explanation, by, every_row)
        if by in CODE_GROUPINGS
        else layout.where(by or "label")
    )
    if every_row:
        tables = (where, layout.stages(), layout.idle(), layout.compute())
        return [
            *blocks,
            *(block for own in (*tables, layout.collectives(), layout.cost()) for block in own),
        ]
    if by is not None:
        return [*blocks, *where]
    sections = (layout.stages(), where, layout.collectives(), layout.cost())
    for section in filter(None, sections):
        if _lines([*blocks, *section], width) >= _SCREEN_LINES:
            return [*blocks, Text("More tables with --all.", "quiet")]
        blocks += section
    return blocks


def explanation_csv(explanation: Explanation, by: str | None = None) -> str:
    """The table of exposed time, or its sums by module or source. The rest is in the JSON."""
    if by in CODE_GROUPINGS:
        return code_csv(explanation, by)
    link = {"link": link_cell(explanation.source)}
    records = (
        asdict(row) | link | {"step_kind": own.source.step_kind}
        for own in explanation.kinds or [explanation]
        for row in own.exposed
    )
    return to_csv([*_CSV_COLUMNS, "step_kind", "module", "source"], records)


def _lines(blocks: Iterable[Block], width: int) -> int:
    def height(block: Block) -> int:
        match block:
            case Heading():
                return 2
            case Table(_, rows):
                return 2 + len(rows)
            case Bullets(items):
                return sum(1 + len(str(item)) // (width - 8) for item in items)
        return 1 + len(block.text) // (width - 6)

    return sum(map(height, blocks))


def _minor_communication(explanation: Explanation) -> list[Block]:
    budget = explanation.summary.budget
    if (
        not budget
        or not explanation.summary.comm_ns
        or budget.exposed_ns > _MINOR_SHARE * budget.step_ns
    ):
        return []
    share = percent(100 * budget.exposed_ns / budget.step_ns, decimals=1)
    return [
        Text(
            f"Exposed communication is only {share} of the step, so hiding it cannot gain more.",
            "strong",
        )
    ]


def _budget(explanation: Explanation) -> list[Block]:
    budget = explanation.summary.budget
    if budget is None or not budget.step_ns:
        return []
    field = next(
        (
            each
            for each in ("axis", "phase")
            if any(getattr(row, each) for row in explanation.exposed)
        ),
        "collective",
    )
    parts = {
        "Compute": (
            budget.compute_ns,
            ((each.category, each.per_step_ns) for each in explanation.compute),
        ),
        "Exposed communication": (
            budget.exposed_ns,
            ((getattr(row, field), row.exposed_ns) for row in explanation.exposed),
        ),
        "Copies": (budget.copy_ns, ()),
        "Idle time": (
            budget.idle_ns,
            (
                (ACTIVITY_NAMES[Activity(each.activity)], each.per_step_ns)
                for each in explanation.idle
            ),
        ),
    }
    rows = [
        [title, _shares(inside), duration(time), percent(100 * time / budget.step_ns, decimals=1)]
        for title, (time, inside) in parts.items()
        if time
    ]
    headers = [f"Mean step of {duration(budget.step_ns)}", "Of which", "Time", "Share"]
    return [Text(""), Table(headers, rows, text_columns=2, clip=True)]


def _shares(times: Iterable[tuple[str | None, int]]) -> str:
    totals = Counter[str]()
    for name, time in times:
        totals[name or "other"] += time
    shares = [(name, 100 * time / totals.total()) for name, time in (+totals).most_common(3)]
    return ", ".join(f"{name} {percent(share, decimals=0)}" for name, share in shares if share >= 5)


def _findings(explanation: Explanation, every_row: bool) -> list[Block]:
    findings = explanation.findings
    if not findings:
        return [Heading("What to do"), Text(without_a_finding(explanation))]
    shown = findings if every_row else findings[:_FINDINGS_SHOWN]
    remarks = ["gains do not add up"] * (len(shown) > 1)
    remarks += [f"{len(findings) - len(shown)} more with --all"] * (len(findings) > len(shown))
    blocks: list[Block] = [Heading("What to do" + (f" ({'; '.join(remarks)})" if remarks else ""))]
    for finding in shown:
        code = code_text(finding, explanation.source)
        place = f" See {_place(explanation, finding.evidence[0], every_row)}{code and f', {code}'}."
        advice = "" if finding.limit else f" {finding.remedy}"
        assumed = "".join(f" {each}" for each in finding.assumptions if every_row)
        blocks.append(Bullets([f"{finding.message} {gain_text(finding)}{advice}{place}{assumed}"]))
        if finding.command is not None:
            blocks.append(Verbatim(finding.command))
    return blocks


def gain_text(finding: Finding) -> str:
    if finding.limit is not None:
        return f"Fixing it gains next to nothing, because the step is limited by {finding.limit}."
    gain = describe_gain(finding.predicted_gain_ns, finding.gain_range_ns, finding.gain_is_bound)
    return f"Fixing it {gain} a step."


def without_a_finding(explanation: Explanation) -> str:
    budget = explanation.summary.budget
    if not explanation.exposed or (budget and budget.exposed_ns <= _MINOR_SHARE * budget.step_ns):
        return "No known pattern would gain a notable part of the step."
    top = exposed_by(explanation.exposed, GROUPINGS["label"])[0].rows[0]
    advice = CAUSE_REMEDIES[Cause(top.cause)]
    may_wait = not (explanation.stages or explanation.source.emulation)
    if top.collective in ("send", "recv", "send_recv") and may_wait:
        advice = "A send or receive may be waiting for its peer; give every rank's trace to see."
    code = code_text(top, explanation.source)
    place = f"{_place(explanation, top.longest, False)}{code and f', {code}'}"
    return (
        "No known pattern would gain a notable part of the step, so begin with the most exposed "
        f"{top.collective or 'call'}. {advice} See {place}."
    )


def _place(explanation: Explanation, place: Location, with_kernels: bool) -> str:
    launch = f"launch {place.launch}, " if explanation.summary.launches > 1 else ""
    kernels = ", ".join(shorten(last_name(name), 48) for name in place.kernels if with_kernels)
    return f"{launch}rank {place.rank}, {when_text(place)}" + (f" ({kernels})" if kernels else "")


def when_text(place: Location) -> str:
    offset = duration(abs(place.offset_ns))
    if place.step is not None:
        return f"{offset} into step {place.step}"
    return f"{offset} {'before' if place.offset_ns < 0 else 'after'} the first step began"
