"""Reads Nsight Systems reports and their SQLite and CSV exports."""

import re
import tempfile
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING

from overlaptrace.parsers.content import ByteStream, named_as
from overlaptrace.parsers.head import Head
from overlaptrace.parsers.nsight.binary import export_sqlite, find_nsys
from overlaptrace.parsers.reader import Reader, ReadOptions
from overlaptrace.support.errors import InputError
from overlaptrace.support.grouping import grouped

if TYPE_CHECKING:
    from overlaptrace.parsers.raw import RawProcess

_TABLE_PREFIXES = ("CUPTI_", "NVTX_", "TARGET_INFO_", "META_DATA_EXPORT", "EXPORT_META")
_CSV_HEADER = re.compile(rb"(?im)^(?=.{0,200}\bstart\b).{0,400}\bduration\b")
_CSV_STREAM = re.compile(rb"(?i)\b(strm|corrid\W+grdx)\b")
_ENDING = re.compile(
    r"(_(cuda_)?gpu_?trace\w*)?(\.(nsys-rep|qdrep|sqlite3?|db|csv|gz|zstd?|xz|bz2))*$"
)


class _Form(IntEnum):
    """In order of preference: a report needs nsys, and a CSV holds the least."""

    SQLITE = auto()
    REPORT = auto()
    CSV = auto()


@dataclass(frozen=True)
class NsightReader(Reader):
    def claims(self, head: Head) -> bool:
        if head.is_sqlite:
            return head.has_table(*_TABLE_PREFIXES)
        return _form(head) is _Form.REPORT or bool(
            _CSV_HEADER.search(head.text) and _CSV_STREAM.search(head.text)
        )

    def read(self, path: Path, options: ReadOptions) -> "list[RawProcess]":
        head = Head(path)
        form = _form(head)
        if form is _Form.CSV:
            from overlaptrace.parsers.nsight.csv_export import read_csv

            return read_csv(path, options)
        from overlaptrace.parsers.nsight.sqlite_export import read_sqlite

        if form is _Form.SQLITE and not head.compressed:
            return read_sqlite(path, options)
        # An export holds the job's whole environment, so only the tables made from it are kept.
        with tempfile.TemporaryDirectory(".tmp", ".overlaptrace-", options.scratch) as folder:
            export = Path(folder, "export.sqlite")
            if form is _Form.SQLITE:
                _decompress(path, export, options)
            else:
                _export(head, export, options)
                options = replace(options, host=True)  # It costs far less than a second export.
            return read_sqlite(export, options)

    def without_copies(self, paths: list[Path]) -> list[Path]:
        """A report and its exports share a stem, and only the preferred form is read."""
        kept = []
        for own in grouped(paths, _capture).values():
            by_form = grouped(own, lambda path: _form(Head(path)))
            kept += by_form[min(by_form)]
        return kept


def _form(head: Head) -> _Form:
    if head.is_sqlite:
        return _Form.SQLITE
    return _Form.REPORT if head.raw.startswith(b"NVIDIA Tegra Profiler Report") else _Form.CSV


def _capture(path: Path) -> Path:
    return path.parent / _ENDING.sub("", path.name.lower(), count=1)


def _export(head: Head, export: Path, options: ReadOptions) -> None:
    nsys = find_nsys(options.nsys, f"{options.shown}: reading a report")
    report = head.path
    if head.compressed:
        report = export.with_suffix(".qdrep" if ".qdrep" in report.suffixes else ".nsys-rep")
        _decompress(head.path, report, options)
    with named_as(report, options.shown):
        export_sqlite(nsys, report, export)


def _decompress(path: Path, target: Path, options: ReadOptions) -> None:
    stream = ByteStream(path, options.limits.max_trace_bytes)
    try:
        with target.open("wb") as file:
            file.writelines(stream.raw())
    except OSError as error:
        raise InputError.about(
            path,
            "cannot_write",
            f"cannot decompress it into {target.parent.parent}: {error.strerror}.",
            "Make room there, or decompress it yourself.",
        ) from None
    stream.require_whole()
