"""Results as JSON and CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from overlaptrace.model.results import Source
from overlaptrace.support.text import printable

# A spreadsheet runs a cell that begins with one of these as a formula.
FORMULA_START = r"^[=+\-@\t\r]"

Record = Mapping[str, str | int | float | bool | None]


def to_json(result: msgspec.Struct) -> str:
    """Indented, but with each flat object on one line, so that saved results diff well."""
    return _json(msgspec.to_builtins(result), "") + "\n"


def _json(value: object, indent: str) -> str:
    inner = indent + "  "
    if isinstance(value, dict) and (len(indent) < 4 or any(map(_holds_objects, value.values()))):
        lines = [f"{inner}{json.dumps(key)}: {_json(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}" if lines else "{}"
    if isinstance(value, list | tuple) and _holds_objects(value):
        return "[\n" + ",\n".join(inner + _json(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value, allow_nan=False)


def _holds_objects(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], dict)


def to_csv(columns: Sequence[str], records: Iterable[Record]) -> str:
    """Numbers are exact, null is an empty cell, and text never starts a formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(record.get(column)) for column in columns] for record in records)
    return buffer.getvalue()


def _cell(value: str | int | float | bool | None) -> str | int | float | None:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if re.match(FORMULA_START, text) else text


def link_cell(source: Source) -> str | None:
    """The `link` column of a CSV, which has no other place to say that a link was emulated."""
    return "emulated link" if source.link or source.emulation else None
