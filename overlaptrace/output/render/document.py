"""A result laid out for reading, independent of the terminal and of Markdown.

Every string is plain text: each renderer escapes it for its own medium.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["plain", "strong", "quiet", "good", "bad", "caution"]


@dataclass(frozen=True)
class Text:
    """A paragraph, or a table cell that needs a tone."""

    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str | Text]


@dataclass(frozen=True)
class Verbatim:
    """Lines to copy, such as a command or settings. They are never wrapped."""

    text: str


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[str | Text]]
    text_columns: int = 1
    """How many leading columns hold words. The rest hold numbers and align right."""
    clip: bool = False
    """On a narrow terminal, cut words short instead of folding them onto more lines."""


Block = Heading | Text | Bullets | Verbatim | Table
Document = Sequence[Block]


def as_text(cell: str | Text) -> Text:
    return cell if isinstance(cell, Text) else Text(cell)
