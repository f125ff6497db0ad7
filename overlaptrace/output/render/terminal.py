"""Renders documents on the terminal, and shows progress and warnings on standard error."""

import shutil
import sys
from collections.abc import Iterable

import rich.table
import rich.text
from rich import box
from rich.console import Console

from overlaptrace.model.warnings import TraceWarning, one_of_each_kind
from overlaptrace.output.render.document import (
    Bullets,
    Document,
    Heading,
    Table,
    Text,
    Tone,
    Verbatim,
    as_text,
)
from overlaptrace.support.text import printable

_STYLES: dict[Tone, str] = {
    "plain": "",
    "strong": "bold",
    "quiet": "dim",
    "good": "bold green",
    "bad": "bold red",
    "caution": "bold yellow",
}
_WIDTH_IN_A_PIPE = 120
_COLUMN_GAP = 2
_NARROWEST_TEXT = 6


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit 1 here, which CI reads as a regression.
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    """A console that treats nothing in a string as markup."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else shutil.get_terminal_size((_WIDTH_IN_A_PIPE, 24)).columns
    return _Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_document(document: Document) -> None:
    out = console()
    for position, block in enumerate(document):
        match block:
            case Heading(text):
                if position:
                    out.print()
                out.print(_styled(Text(text, "strong")))
            case Text():
                _print_wrapped(out, block)
            case Bullets(items):
                for item in items:
                    _print_wrapped(out, item, "- ")
            case Verbatim(text):
                for line in text.split("\n"):
                    out.print(f"  {printable(line)}", soft_wrap=True)
            case Table():
                out.print(_table(block, out.width))


def print_warnings(warnings: Iterable[TraceWarning]) -> None:
    for warning in one_of_each_kind(warnings):
        line = _styled(Text("warning: ", "caution")) + _styled(warning.message)
        console(stderr=True).print(line, soft_wrap=True)


def _styled(cell: str | Text) -> rich.text.Text:
    text = as_text(cell)
    return rich.text.Text.assemble((printable(text.text), _STYLES[text.tone]))


def _print_wrapped(out: Console, item: str | Text, lead: str = "") -> None:
    for number, line in enumerate(_styled(item).wrap(out, max(1, out.width - len(lead)))):
        line.rstrip()
        out.print(rich.text.Text(" " * len(lead) if number else lead) + line, soft_wrap=True)


def _table(block: Table, available: int) -> rich.table.Table:
    table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.padding = (0, 0, 0, 1)
    rows = [list(map(_styled, row)) for row in (block.headers, *block.rows)]
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    # On a narrow terminal the longest words give way first: a folded number is misread.
    excess = sum(widths) + _COLUMN_GAP * (len(widths) - 1) - available
    for _ in range(excess if block.text_columns else 0):
        widest = max(range(block.text_columns), key=lambda position: widths[position])
        widths[widest] = max(widths[widest] - 1, min(widths[widest], _NARROWEST_TEXT))
    for position, (header, width) in enumerate(zip(rows[0], widths, strict=True)):
        is_text = position < block.text_columns
        table.add_column(
            header,
            justify="left" if is_text else "right",
            overflow="ellipsis" if block.clip else "fold",
            no_wrap=block.clip,
            max_width=width,
        )
    for row in rows[1:]:
        table.add_row(*row)
    return table
