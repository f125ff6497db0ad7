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


def to_json(result: object) -> str:
    """Indented, and in ASCII: msgspec's own encoder refuses a file name that is not UTF-8."""
    return msgspec.json.format(json.dumps(msgspec.to_builtins(result), allow_nan=False)) + "\n"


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
