"""Renders documents as GitHub-flavoured Markdown, in which text from a trace stays text."""

import re
from collections.abc import Iterable, Sequence

from overlaptrace.model.warnings import TraceWarning, one_of_each_kind
from overlaptrace.output.render.document import (
    Block,
    Bullets,
    Document,
    Heading,
    Table,
    Text,
    Verbatim,
    as_text,
)
from overlaptrace.support.text import printable

# An underscore inside a word, as in all_reduce, has no meaning and is left readable.
_MARKUP = re.compile(r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?=[-+=\s]|$)")
# These would become HTML, a link or a mention even after a backslash.
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;", "://": ":&#8203;//"}
_ENTITY = re.compile("|".join(_ENTITIES))


def escape(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", printable(text))
    return _ENTITY.sub(lambda match: _ENTITIES[match[0]], escaped).replace("www.", "www&#8203;.")


def to_markdown(document: Document, warnings: Sequence[TraceWarning] = ()) -> str:
    """Warnings are included, since Markdown is read far from the standard error of its run."""
    blocks = list(document)
    if warnings:
        messages = [warning.message for warning in one_of_each_kind(warnings)]
        blocks += [Heading("Warnings"), Bullets(messages)]
    return "\n\n".join(map(_block, blocks)) + "\n"


def _block(block: Block) -> str:
    match block:
        case Heading(text):
            return f"### {escape(text)}"
        case Text():
            return _inline(block)
        case Bullets(items):
            return "\n".join(f"- {_inline(item)}" for item in items)
        case Verbatim(text):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return "\n".join([fence, *map(printable, text.split("\n")), fence])
        case Table(headers, rows, text_columns, _):
            rule = ["---" if index < text_columns else "---:" for index in range(len(headers))]
            lines = [map(escape, headers), rule, *(map(_inline, row) for row in rows)]
            return "\n".join(map(_table_line, lines))


def _table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _inline(cell: str | Text) -> str:
    text = as_text(cell)
    escaped = escape(text.text.strip())
    return escaped if text.tone in ("plain", "quiet") or not escaped else f"**{escaped}**"
