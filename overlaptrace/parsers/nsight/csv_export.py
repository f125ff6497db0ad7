"""Reads the `cuda_gpu_trace` CSV of `nsys stats`, also after a trip through a spreadsheet."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import polars as pl

from overlaptrace.model.trace import DURATION, conform
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.parsers.content import BLOCK_BYTES, ByteStream
from overlaptrace.parsers.identity import Device, Identity
from overlaptrace.parsers.nsight.csv_numbers import BadNumberError, decimal_mark, nanoseconds
from overlaptrace.parsers.raw import NO_USABLE_TIME, WORK, RawProcess
from overlaptrace.parsers.reader import ReadOptions
from overlaptrace.support.errors import InputError
from overlaptrace.support.text import duration

_REQUIRED = ("start", "duration", "strm", "name")
_OPTIONAL = ("device", "corrid", "grdx", "grdy", "grdz", "blkx", "blky", "blkz")
_UNITS_NS = {"n": 1, "u": 10**3, "m": 10**6, "": 10**9}
# A µ that was saved in a code page is read as U+FFFD, and one saved as ASCII became "?".
_MICRO = re.compile(r"micro|[µμ\ufffd?](?=s)")
_HEADER_LINES = 50
_LONGEST_HEADER = 10_000
# Text in these, past the header's columns, shows a name whose commas were not quoted.
_SPARE_COLUMNS = 3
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

    @property
    def positions(self) -> dict[str, int]:
        """Where each column that we read is."""
        return {key: self.keys.index(key) for key in _REQUIRED + _OPTIONAL if key in self.keys}


def read_csv(path: Path, options: ReadOptions) -> list[RawProcess]:
    """The file has no process ids, so each device is taken for a rank."""
    stream = ByteStream(
        path, options.limits.max_trace_bytes, min(BLOCK_BYTES, options.limits.max_event_bytes)
    )
    header, rows = _split_header(path, _content(stream, options.limits.max_event_bytes))
    whole_rows = _without_cut_row(rows, header)
    cells = _read_cells(path, whole_rows, header)
    is_cut = len(whole_rows) < len(rows)
    if not is_cut and not rows.endswith(b"\n") and (stream.damage or _last_name_is_cut(cells)):
        cells, is_cut = cells.head(-1), True
    warnings = [_cut_off()] if is_cut or stream.damage else []
    if cells.is_empty():
        raise InputError.about(path, "incomplete", "it has a header but no rows.", _REMEDY)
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


def _content(stream: ByteStream, max_row_bytes: int) -> bytes:
    """The text with plain line ends. Stops at a row past the limit, before reading all of it."""
    blocks, row_bytes, is_quoted = [], 0, False
    for block in stream:
        blocks.append(block)
        # A row ends at a line end that is outside quotes.
        for part in block.replace(b"\r", b"\n").split(b'"'):
            end = -1 if is_quoted else part.find(b"\n")
            row_bytes += (len(part) if end < 0 else end) + 1
            if row_bytes > max_row_bytes:
                raise InputError.about(
                    stream.path,
                    "too_large",
                    f"a row is longer than {max_row_bytes:,} bytes, or a quote is never closed.",
                    "If that is expected, raise limits.max_event_bytes in the settings.",
                )
            row_bytes = row_bytes if end < 0 else len(part) - part.rfind(b"\n")
            is_quoted = not is_quoted
        is_quoted, row_bytes = not is_quoted, row_bytes - 1  # No quote follows the last part.
    return b"".join(blocks).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _cells_of(line: bytes, delimiter: str) -> list[str]:
    text = line[:_LONGEST_HEADER].decode(errors="replace")
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])


def _split_header(path: Path, content: bytes) -> tuple[_Header, bytes]:
    """The header, which may come after some lines of title, and the rows after it."""
    nearest: list[str] = list(_REQUIRED)
    lines = io.BytesIO(content)
    for number, line in enumerate(islice(lines, _HEADER_LINES), 1):
        for delimiter in ",;\t|":
            header = _Header(number, delimiter, _cells_of(line, delimiter))
            lacking = [key for key in _REQUIRED if key not in header.keys]
            repeated = [key for key in (*_REQUIRED, "device") if header.keys.count(key) > 1]
            if not lacking and repeated:
                raise InputError.about(
                    path, "damaged", f"it has two {repeated[0].title()} columns.", _REMEDY
                )
            if not lacking:
                return header, lines.read()
            nearest = min(nearest, lacking, key=len)
    raise InputError.about(path, "incomplete", f"it has no {nearest[0].title()} column.", _REMEDY)


def _without_cut_row(rows: bytes, header: _Header) -> bytes:
    """Leaves out a last row that ends inside quotes, or before a column that we read."""
    start = rows.rstrip(b" \n" + header.delimiter.encode()).rfind(b"\n") + 1
    last = rows[start:].partition(b"\n")[0]
    if last.count(b'"') % 2:
        return rows[:start] if rows.count(b'"') % 2 else rows
    cells = _cells_of(last, header.delimiter)
    is_short = len(last) < _LONGEST_HEADER and len(cells) <= max(header.positions.values())
    return rows[:start] if is_short and any(map(str.strip, cells)) else rows


def _read_cells(path: Path, rows: bytes, header: _Header) -> pl.DataFrame:
    """The text of each column that we read, and each row's line number."""
    width, delimiter = len(header.cells), header.delimiter.encode()
    # polars takes a quote for one only at the very edge of a cell.
    rows = re.sub(rb'" +(?=[%b\n])' % delimiter, b'"', rows)
    rows = re.sub(rb'[%b] +"' % delimiter, delimiter + b'"', rows) if b' "' in rows else rows
    names = [str(position) for position in range(width + _SPARE_COLUMNS)]
    try:
        cells = pl.read_csv(
            delimiter.join(name.encode() for name in names) + b"\n" + rows,
            separator=header.delimiter,
            infer_schema=False,
            encoding="utf8-lossy",
            truncate_ragged_lines=True,
        )
    except pl.exceptions.PolarsError:
        raise InputError.about(path, "damaged", f"{_bad_quote(rows, header)}.", _REMEDY) from None
    start = header.positions["start"]
    is_header = pl.col(names[start]) == header.cells[start].strip()
    cells = (
        cells.with_columns(pl.all().str.strip_chars().fill_null(""))
        .with_row_index("line", header.line + 1)
        .filter(pl.any_horizontal(pl.col(names) != "") & ~is_header)
    )
    if not (wide := cells.filter(pl.any_horizontal(pl.col(names[width:]) != ""))).is_empty():
        raise InputError.about(
            path,
            "damaged",
            f"line {wide['line'][0]} does not have the header's {width} columns.",
            _REMEDY,
        )
    absent = {key: pl.lit("") for key in _OPTIONAL}
    return cells.select("line", **absent | {k: str(at) for k, at in header.positions.items()})


def _bad_quote(rows: bytes, header: _Header) -> str:
    for number, line in enumerate(io.BytesIO(rows), header.line + 1):
        if line.count(b'"') % 2:
            return f"line {number} has a quote that is not closed"
    return "it has a quote in the middle of a cell"


def _last_name_is_cut(cells: pl.DataFrame) -> bool:
    last = cells["name"][-1] if cells.height else "?"
    earlier = cells["name"].head(-1)
    begins_another = last not in earlier and earlier.str.starts_with(last).any()
    is_open = any(last.count(left) > last.count(right) for left, right in ("()", "[]", "<>"))
    return not last or is_open or begins_another


def _cut_off() -> TraceWarning:
    message = "cut off: the file ends early. The figures cover its whole lines."
    return TraceWarning(Code.CUT_OFF, message)


def _work(
    path: Path, cells: pl.DataFrame, header: _Header, warnings: list[TraceWarning]
) -> pl.DataFrame:
    start, length = _times(path, cells, header, warnings)

    def whole(key: str) -> pl.Expr:
        plain = pl.col(key).str.replace(r"[.,]0{1,2}$", "").str.replace_all(r"[\s.,'’\ufffd]", "")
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
            raise InputError.about(
                path, "damaged", f"line {lacking['line'][0]} has no usable {column}.", _REMEDY
            )
    return work.with_columns(pl.col("device").fill_null(0))


def _times(
    path: Path, cells: pl.DataFrame, header: _Header, warnings: list[TraceWarning]
) -> tuple[pl.Series, pl.Series]:
    columns = [cells["start"], cells["duration"]]
    units = [_unit(path, header.cells[header.positions[column.name]]) for column in columns]
    try:
        mark = decimal_mark(columns, units == [1, 1])
        (start, start_step), (length, length_step) = (
            nanoseconds(column, mark, unit) for column, unit in zip(columns, units, strict=True)
        )
    except BadNumberError as error:
        raise InputError.about(
            path, "damaged", f"line {cells['line'][error.row]}: {error}.", _REMEDY
        ) from None
    if (step := max(start_step, length_step)) > 1:
        rounded = f"its times have no digits below {duration(step)}"
        if step > length.to_numpy().mean() / 10:
            raise InputError.about(
                path, "damaged", f"{rounded}, too coarse for its kernels.", _REMEDY
            )
        warnings.append(TraceWarning(Code.ROUNDED_TIMES, f"{rounded}, so they may be rounded."))
    return start, length


def _unit(path: Path, cell: str) -> int:
    text = _MICRO.sub("u", cell.lower())
    match = re.search(r"[^a-z]([num]?)(?:ano|illi)?s(?:ec(?:ond)?s?)?\W*$", text)
    if match is None:
        raise InputError.about(
            path,
            "incomplete",
            f"the column {cell.strip()!r} names no unit.",
            "Add (ns), (us), (ms) or (s) to it.",
        )
    return _UNITS_NS[match[1]]
