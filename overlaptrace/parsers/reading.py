"""Reads one file of any format."""

from typing import TYPE_CHECKING

from overlaptrace.parsers.content import named_as
from overlaptrace.parsers.formats import TraceFile
from overlaptrace.parsers.reader import ReadOptions

if TYPE_CHECKING:
    from overlaptrace.parsers.raw import RawProcess


def read_file(file: TraceFile, options: ReadOptions) -> "list[RawProcess]":
    """The events of each process in the file."""
    with named_as(file.path, file.shown):
        return file.reader.read(file.path, options)
