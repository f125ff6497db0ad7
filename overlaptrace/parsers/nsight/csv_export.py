"""Reads the `cuda_gpu_trace` CSV of `nsys stats`, also after a trip through a spreadsheet."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from overlaptrace.model.trace import DURATION, conform
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.content import read_text
from overlaptrace.parsers.identity import Device, Identity
from overlaptrace.parsers.nsight.csv_numbers import BadNumberError, decimal_mark, nanoseconds
from overlaptrace.parsers.raw import NO_USABLE_TIME, WORK, RawProcess
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import duration

_REQUIRED = ("start", "duration", "strm", "name")
_OPTIONAL = ("device", "corrid", "grdx", "grdy", "grdz", "blkx", "blky", "blkz")
_UNITS_NS = {"n": 1, "u": 10**3, "µ": 10**3, "μ": 10**3, "m": 10**6, "": 10**9}
_HEADER_LINES = 50
_REMEDY = "Export it again with `nsys stats --report cuda_gpu_trace`, or give the SQLite file."


@dataclass
class _Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def keys(self) -> list[str]:
        """`Start (ns)` is `start`."""
        return [re.split(r"[^a-z]", cell.strip().lower(), maxsplit=1)[0] for cell in self.cells]


def read_csv(path: Path, options: ReadOptions) -> list[RawProcess]:
    """The file has no process ids, so each device is taken for a rank."""
    text = read_text(path, options.limits.max_trace_bytes)
    lines = io.StringIO(text.replace("\0", "\ufffd"), newline=None)
    header = _find_header(path, lines)
    cells, warnings = _read_cells(path, lines, header)
    if not text.endswith(("\n", "\r")) and _last_name_is_cut(cells):
        cells, warnings = cells.head(-1), [_cut_off()]
    if cells.is_empty():
        raise InputError(f"{path}: it has a header but no rows. {_REMEDY}")
    work = _work(path, cells, header, warnings)
    untimed = Counter(work.filter(DURATION < 0)["name"])
    return [
        RawProcess(
            work=conform(own.filter(DURATION >= 0), WORK),
            identity=Identity(
                profiler="nsight", devices=(Device(own["device"][0], own["model"][0], None),)
            ),
            dropped={NO_USABLE_TIME: untimed},
            warnings=list(warnings),
        )
        for own in work.sort("device", maintain_order=True).partition_by("device")
    ]


def _find_header(path: Path, lines: io.StringIO) -> _Header:
    nearest: list[str] = list(_REQUIRED)
    for number in range(1, _HEADER_LINES + 1):
        line = lines.readline()[:10_000]
        for delimiter in ",;\t|":
            header = _Header(number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
            lacking = [key for key in _REQUIRED if key not in header.keys]
            repeated = [key for key in (*_REQUIRED, "device") if header.keys.count(key) > 1]
            if not lacking and repeated:
                raise InputError(f"{path}: it has two {repeated[0].title()} columns. {_REMEDY}")
            if not lacking:
                return header
            nearest = min(nearest, lacking, key=len)
    raise InputError(f"{path}: it has no {nearest[0].title()} column. {_REMEDY}")


def _read_cells(
    path: Path, lines: io.StringIO, header: _Header
) -> tuple[pl.DataFrame, list[TraceWarning]]:
    positions = {key: header.keys.index(key) for key in _REQUIRED + _OPTIONAL if key in header.keys}
    needed = max(positions.values()) + 1
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    rows, short_line = [], None
    try:
        for row in reader:
            line = header.line + reader.line_num
            if row == header.cells or not any(map(str.strip, row)):
                continue
            if short_line is not None or any(map(str.strip, row[len(header.cells) :])):
                raise InputError(
                    f"{path}: line {short_line or line} does not have the header's "
                    f"{len(header.cells)} columns. {_REMEDY}"
                )
            if len(row) < needed:
                short_line = line
            else:
                rows.append((line, *(row[position].strip() for position in positions.values())))
    except csv.Error as error:
        raise InputError(
            f"{path}: line {header.line + reader.line_num}: {error}. {_REMEDY}"
        ) from None
    schema = {"line": pl.Int64} | dict.fromkeys(positions, pl.String)
    cells = pl.DataFrame(rows, schema, orient="row")
    absent = [pl.lit("").alias(key) for key in _OPTIONAL if key not in positions]
    return cells.with_columns(absent), [] if short_line is None else [_cut_off()]


def _last_name_is_cut(cells: pl.DataFrame) -> bool:
    last = cells["name"][-1] if cells.height else "?"
    earlier = cells["name"].head(-1)
    begins_another = last not in earlier and earlier.str.starts_with(last).any()
    is_open = any(last.count(left) > last.count(right) for left, right in ("()", "[]", "<>"))
    return not last or is_open or begins_another


def _cut_off() -> TraceWarning:
    message = "cut off: the last line is incomplete. The figures cover the lines before it."
    return TraceWarning(Code.CUT_OFF, message)


def _work(
    path: Path, cells: pl.DataFrame, header: _Header, warnings: list[TraceWarning]
) -> pl.DataFrame:
    start, length = _times(path, cells, header, warnings)

    def whole(key: str) -> pl.Expr:
        plain = pl.col(key).str.replace(r"[.,]0{1,2}$", "").str.replace_all(r"[\s.,'’]", "")
        return plain.cast(pl.Int64, strict=False)

    name = pl.col("name")
    work = cells.with_columns(
        start_ns=start,
        end_ns=start + length,
        stream=whole("strm"),
        correlation=whole("corrid"),
        grid=whole("grdx") * whole("grdy") * whole("grdz"),
        block=whole("blkx") * whole("blky") * whole("blkz"),
        device=pl.col("device").str.extract(r"(?:^|\()([0-9]{1,6})\)?$").cast(pl.Int64),
        model=pl.col("device").str.replace(r"\s*\(?[0-9]+\)$", ""),
        activity=pl.when(name.str.contains(r"(?i)^\[CUDA.*memcpy"))
        .then(pl.lit("memcpy"))
        .when(name.str.contains(r"(?i)^\[CUDA.*memset"))
        .then(pl.lit("memset"))
        .otherwise(pl.lit("kernel")),
    )
    one_device = cells["device"].n_unique() == 1 and "device" in header.keys
    for column, missing in (
        ("Strm", pl.col("stream").is_null()),
        ("Name", name == ""),
        ("Device", pl.col("device").is_null() & (not one_device)),
    ):
        if not (lacking := work.filter(missing)).is_empty():
            raise InputError(f"{path}: line {lacking['line'][0]} has no usable {column}. {_REMEDY}")
    return work.with_columns(pl.col("device").fill_null(0))


def _times(
    path: Path, cells: pl.DataFrame, header: _Header, warnings: list[TraceWarning]
) -> tuple[pl.Series, pl.Series]:
    columns = [cells["start"], cells["duration"]]
    units = [_unit(path, header.cells[header.keys.index(column.name)]) for column in columns]
    try:
        mark = decimal_mark(columns, units == [1, 1])
        (start, start_step), (length, length_step) = (
            nanoseconds(column, mark, unit) for column, unit in zip(columns, units, strict=True)
        )
    except BadNumberError as error:
        raise InputError(f"{path}: line {cells['line'][error.row]}: {error}. {_REMEDY}") from None
    if (step := max(start_step, length_step)) > 1:
        rounded = f"its times have no digits below {duration(step)}"
        if step > length.to_numpy().mean() / 10:
            raise InputError(f"{path}: {rounded}, too coarse for its kernels. {_REMEDY}")
        warnings.append(TraceWarning(Code.ROUNDED_TIMES, f"{rounded}, so they may be rounded."))
    return start, length


def _unit(path: Path, cell: str) -> int:
    match = re.search(r"[^a-z]([nuµμm]?)(?:ano|icro|illi)?s(?:ec(?:ond)?s?)?\W*$", cell.lower())
    if match is None:
        raise InputError(
            f"{path}: the column {cell.strip()!r} names no unit. Add (ns), (us), (ms) or (s) to it."
        )
    return 10**3 if "micro" in cell.lower() else _UNITS_NS[match[1]]
