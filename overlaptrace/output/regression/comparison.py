"""Variants side by side, for reading and as CSV."""

from collections.abc import Iterator

from overlaptrace.model.comparison import Check, Comparison, GateResult, RunFigures
from overlaptrace.output.analysis.figures import kind_heading, step_name
from overlaptrace.output.regression.changes import (
    move_cells,
    move_line,
    notable_moves,
    traffic_lines,
)
from overlaptrace.output.regression.verdict import (
    basis_text,
    drift_lines,
    outcome_text,
    side_text,
    verdict_text,
)
from overlaptrace.output.render.data import Record, link_cell, to_csv
from overlaptrace.output.render.document import Block, Bullets, Document, Heading, Table, Text
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import MISSING, duration, percent, size

_CHANGES = ("overlap", "exposed", "step_time")
_SIDE_COLUMNS = (
    "name",
    "launches",
    "ranks",
    "steps",
    "overlap_pct",
    "exposed_ns",
    "duration_ns",
    "comm_ns",
    "comm_bytes",
)
_CHANGE_COLUMNS = tuple(
    f"{figure}_{part}_{unit}"
    for figure, unit in (("overlap", "pct"), ("exposed", "ns"), ("duration", "ns"))
    for part in ("change", "low", "high")
)
_TYPICAL_COLUMNS = ("overlap_pct", "exposed_ns", "step_ns")
_MOVES_SHOWN = 3


def comparison_document(comparison: Comparison) -> Document:
    results = comparison.candidates
    if not any(result.kinds for result in results):
        return [block for own in _by_kind(comparison) for block in _tables(own)]
    rows: list[list[str | Text]] = [
        [result.candidate.name, verdict_text(result)] for result in results
    ]
    blocks: list[Block] = [
        Heading(f"Against {comparison.base.name}, over all kinds of step"),
        Table(["", "Verdict"], rows, text_columns=2),
        Bullets([f"{result.candidate.name}: {result.message}" for result in results]),
    ]
    for own in _by_kind(comparison):
        blocks += [kind_heading(own.base.source), *_tables(own)]
    return blocks


def _by_kind(comparison: Comparison) -> list[Comparison]:
    """Candidates that share other batches with the base get a table of their own, too."""
    if comparison.base.source.step_kind is None:
        return [comparison]
    every = (own for result in comparison.candidates for own in result.kinds or [result])
    return [
        Comparison(base=alike[0].base, candidates=alike)
        for of_kind in grouped(every, lambda own: own.base.source.step_kind).values()
        for alike in grouped(of_kind, lambda own: own.base.typical.step_ns).values()
    ]


def _tables(comparison: Comparison) -> Document:
    results = comparison.candidates
    sides = [comparison.base, *(result.candidate for result in results)]
    blocks: list[Block] = [
        Heading(f"The typical {step_name(comparison.base.source)} of one rank"),
        Table(
            ["", "Overlap", "Exposed", "Communication", "Bytes", "Step time"],
            [_side_row(side) for side in sides],
        ),
        *_descriptions(sides),
    ]
    if not results:
        return blocks
    has_drift = any(result.drift for result in results)
    blocks += [
        Heading(f"Change from {comparison.base.name}{', less drift' * has_drift}"),
        Table(
            ["", "Verdict", "Overlap (points)", "Exposed", "Step time"],
            [_change_row(result) for result in results],
            text_columns=2,
        ),
        *(Text(text, "quiet") for text in dict.fromkeys(map(basis_text, results))),
    ]
    if remarks := [remark for result in results for remark in _remarks(result)]:
        blocks.append(Bullets(remarks))
    if moves := [row for result in results for row in _moves(result)]:
        headers = ["", "Collective", "Label", "Before", "After", "Change"]
        blocks += [Heading("Largest changes in exposed time"), Table(headers, moves, 3)]
    return blocks


def _side_row(side: RunFigures) -> list[str]:
    return [
        side.name,
        percent(side.typical.overlap_pct),
        duration(side.typical.exposed_ns),
        duration(side.typical.comm_ns),
        size(side.typical.comm_bytes),
        duration(side.typical.step_ns),
    ]


def _descriptions(sides: list[RunFigures]) -> list[Text]:
    if len(set(map(side_text, sides))) == 1:
        return [Text(f"Each: {side_text(sides[0])}.", "quiet")]
    return [Text(f"{side.name}: {side_text(side)}.", "quiet") for side in sides]


def _changes(result: GateResult) -> list[Check]:
    return [check for check in result.checks if check.name in _CHANGES]


def _change_row(result: GateResult) -> list[str | Text]:
    return [result.candidate.name, verdict_text(result), *map(_change_cell, _changes(result))]


def _change_cell(check: Check) -> Text:
    if check.change is None:
        return Text(MISSING)
    margin = None if check.interval is None else check.interval[1] - check.change
    if check.metric == "overlap_pct":
        text = f"{check.change:+.1f}" + ("" if margin is None else f" ±{margin:.1f}")
    elif check.change_pct is None or not check.base:
        text = duration(check.change, signed=True)
    else:
        share = "" if margin is None else f" ±{100 * margin / check.base:.1f}"
        text = f"{check.change_pct:+.1f}{share} %"
    unchanged = check.outcome == "pass" and not check.improved
    return Text(text, "plain" if unchanged else outcome_text(check).tone)


def _remarks(result: GateResult) -> Iterator[str]:
    name = result.candidate.name
    if result.verdict is None:
        yield f"{name}: the gate would not judge this. {result.message}"
    elif result.verdict != "pass":
        yield f"{name}: {result.message}"
    gains = [_gain(check) for check in reversed(_changes(result)) if check.improved]
    if gains and result.verdict == "pass":
        yield f"{name}: Beyond noise, {'; '.join(gains)}."
    moved = [move_line(move) for move in notable_moves(result)[:1] if move.overlap]
    for note in [*drift_lines(result), *result.notes, *moved, *traffic_lines(result)]:
        yield f"{name}: {note.removeprefix(f'{name}: ')}"


def _gain(check: Check) -> str:
    if check.metric == "overlap_pct":
        return f"overlap is {check.change:.1f} points higher"
    amount = f"{duration(-(check.change or 0))} ({percent(-(check.change_pct or 0), decimals=1)})"
    return (
        f"the step is {amount} shorter"
        if check.name == "step_time"
        else f"{amount} less is exposed"
    )


def _moves(result: GateResult) -> list[list[str]]:
    return [
        ["" if position else result.candidate.name, *move_cells(move)]
        for position, move in enumerate(notable_moves(result)[:_MOVES_SHOWN])
    ]


def comparison_csv(comparison: Comparison) -> str:
    """One row a side, the base first. `low` and `high` bound the change's confidence interval."""
    records = [
        {**record, "step_kind": own.base.source.step_kind}
        for own in _by_kind(comparison)
        for record in (
            _side_record(own.base),
            *({**_side_record(each.candidate), **_change_record(each)} for each in own.candidates),
        )
    ]
    typical = [f"typical_{name}" for name in _TYPICAL_COLUMNS]
    return to_csv(
        [*_SIDE_COLUMNS, *_CHANGE_COLUMNS, "verdict", "basis", "link", *typical, "step_kind"],
        records,
    )


def _side_record(side: RunFigures) -> Record:
    return {
        **{name: getattr(side, name) for name in _SIDE_COLUMNS},
        **{f"typical_{name}": getattr(side.typical, name) for name in _TYPICAL_COLUMNS},
        "link": link_cell(side.source),
    }


def _change_record(result: GateResult) -> Record:
    values = [
        value
        for check in _changes(result)
        for value in (check.change, *(check.interval or (None, None)))
    ]
    changes = dict(zip(_CHANGE_COLUMNS, values, strict=True))
    return {**changes, "verdict": result.verdict, "basis": result.basis}
