"""The module and line of a finding, and the table of `explain --by module|source`."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from overlaptrace.analysis.overlap.exposure import label_family
from overlaptrace.analysis.user_code import exposed_in
from overlaptrace.model.explanation import CodeExposure, Explanation, Exposure, Finding
from overlaptrace.model.results import Source
from overlaptrace.output.render.data import link_cell, to_csv
from overlaptrace.output.render.document import Block, Heading, Table, Text
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import count_of, duration, percent

CODE_GROUPINGS = ("module", "source")

_ROWS = 12
_HOW = "Record with `overlaptrace record --stacks`, or with torch.profiler's with_stack=True."
_NOT_THE_CALL = (
    "A line is one of the function that made the call, usually its first. "
    "`record --stacks` gives the line of the call."
)


def code_text(place: Finding | Exposure, source: Source) -> str:
    """Such as `in layers.3.mlp at train.py:26`. It is empty where neither is known."""
    at = "at" if source.stacks else "from the function at"
    parts = (place.module and f"in {place.module}", place.source and f"{at} {place.source}")
    return " ".join(filter(None, parts))


def why_no_code(explanation: Explanation, by: str | None) -> str | None:
    """Why exposed time cannot be shown by module or source, if that was asked and is so."""
    if by not in CODE_GROUPINGS or _sums(explanation, by):
        return None
    if not explanation.exposed:
        return f"No communication is exposed, so there is none to show by {by}."
    if explanation.by_source:
        return "No exposed communication was launched inside a module. Try --by source."
    what = "names no modules" if by == "module" else "has no Python stacks"
    return f"This trace {what} for its exposed communication. {_HOW}"


def code_table(explanation: Explanation, by: str, every_row: bool) -> list[Block]:
    heading = Heading(f"Exposed communication by {by}, in the mean step of one rank")
    if (reason := why_no_code(explanation, by)) is not None:
        return [heading, Text(reason)]
    sums = _sums(explanation, by) if every_row else _with_layers_joined(explanation, by)
    shown = sums if every_row else sums[:_ROWS]
    other = "source" if by == "module" else "module"
    fields = [by, *[other] * any(getattr(row, other) for row in shown)]
    rows = [
        [
            *(getattr(row, field) or "-" for field in (*fields, "collective", "cause")),
            duration(row.exposed_ns / explanation.rank_steps),
            _share([row]),
        ]
        for row in shown
    ]
    headers = [by.capitalize(), f"Main {other}"][: len(fields)]
    headers += ["Collective", "Main cause", "Exposed", "Share"]
    notes = [_NOT_THE_CALL] if "source" in fields and not explanation.source.stacks else []
    if rest := sums[len(shown) :]:
        notes.insert(0, f"{_share(rest)} more in {count_of(len(rest), 'row')} (--all).")
    table = Table(headers, rows, text_columns=len(fields) + 2, clip=not every_row)
    return [heading, table, *([Text(" ".join(notes), "quiet")] if notes else [])]


def code_csv(explanation: Explanation, by: str) -> str:
    link = {"link": link_cell(explanation.source)}
    records = (
        asdict(row) | link | {"step_kind": own.source.step_kind}
        for own in explanation.kinds or [explanation]
        for row in _sums(own, by)
    )
    return to_csv([*CodeExposure.__struct_fields__, "link", "step_kind"], records)


def _sums(explanation: Explanation, by: str | None) -> list[CodeExposure]:
    return explanation.by_module if by == "module" else explanation.by_source


def _share(rows: Sequence[CodeExposure]) -> str:
    """Rounded down, so that the shares never come to more than the whole."""
    return percent(round(100 * sum(row.share_pct for row in rows)) // 10 / 10, decimals=1)


def _with_layers_joined(explanation: Explanation, by: str) -> list[CodeExposure]:
    """Modules that differ only in a number become one, such as `layers.#.mlp`.

    That is done for those of one line, and in a table by module that would not fit otherwise.
    """
    if by == "module" and len(explanation.by_module) <= _ROWS:
        return explanation.by_module
    rows = []
    families = grouped(
        explanation.exposed, lambda row: (by == "source" and row.source, label_family(row.module))
    )
    for (_, family), own in families.items():
        is_several = len({row.module for row in own}) > 1
        rows += [replace(row, module=family) for row in own] if is_several else own
    return exposed_in(rows, by)
