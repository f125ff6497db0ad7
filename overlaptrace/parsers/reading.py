"""Reads one file of any format."""

import tempfile
from pathlib import Path

from overlaptrace.parsers.formats import Format, TraceFile
from overlaptrace.parsers.kineto.reader import read_kineto
from overlaptrace.parsers.nsight.binary import export_sqlite, find_nsys
from overlaptrace.parsers.nsight.csv_export import read_csv
from overlaptrace.parsers.nsight.sqlite_export import read_sqlite
from overlaptrace.parsers.raw import RawProcess
from overlaptrace.parsers.reader import ReadOptions


def read_file(file: TraceFile, options: ReadOptions) -> list[RawProcess]:
    """The events of each process in the file."""
    if file.format is Format.KINETO:
        return read_kineto(file.path, options)
    if file.format is Format.NSIGHT_CSV:
        return read_csv(file.path, options)
    if file.format is Format.NSIGHT_SQLITE:
        return read_sqlite(file.path, options)
    nsys = find_nsys(options.nsys, f"{file.shown}: reading a report")
    # An export holds the job's whole environment, so only the table made from it is kept.
    with tempfile.TemporaryDirectory(
        prefix="export-", suffix=".tmp", dir=options.scratch
    ) as folder:
        export = Path(folder) / "export.sqlite"
        export_sqlite(nsys, file.path, export)
        return read_sqlite(export, options)
