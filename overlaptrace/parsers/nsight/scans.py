"""Reads an export's large tables into frames through ADBC, a range of row ids at a time."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import adbc_driver_manager as adbc
import adbc_driver_sqlite
import polars as pl

from overlaptrace.parsers.nsight.database import Database, damaged

_ROWS_PER_BATCH = 1 << 18
_LEAST_BYTES_PER_ROW = 4
_WHOLE_NUMBER = "CASE WHEN ({0}) = CAST(({0}) AS INTEGER) THEN CAST(({0}) AS INTEGER) END"
_BYTES = "CAST(nullif({0}, '') AS BLOB)"


@dataclass(frozen=True)
class Scan:
    """A query of one table. Its SQL expressions name the table's columns in [brackets]."""

    table: str
    numbers: Mapping[str, str]
    """The frame's integer columns. A value that is no whole number is null."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """The frame's text columns. Empty text is null."""
    where: str = "1"
    optional: Collection[str] = ()
    """Columns that read as null if the table lacks them. Lacking any other is damage."""

    def empty(self) -> pl.DataFrame:
        numbers = dict.fromkeys(self.numbers, pl.Int64)
        return pl.DataFrame(schema=numbers | dict.fromkeys(self.texts, pl.String))


def batches(database: Database, scan: Scan) -> Iterator[Callable[[], pl.DataFrame]]:
    """Functions that each read the next part of the table, and that can run in parallel."""
    if scan.table not in database.tables:
        return
    present = database.columns(scan.table)

    def column(match: re.Match[str]) -> str:
        if match[1] in present:
            return match[0]
        if match[1] in scan.optional:
            return "NULL"
        raise damaged(database.shown, f"{scan.table} has no column {match[1]}")

    def select(number: str) -> str:
        values = [f'{number.format(sql)} AS "{name}"' for name, sql in scan.numbers.items()]
        values += [f'{_BYTES.format(sql)} AS "{name}"' for name, sql in scan.texts.items()]
        sql = f"SELECT {', '.join(values)} FROM {scan.table} WHERE ({scan.where})"
        return re.sub(r"\[(\w+)\]", column, sql)

    plain, checked = select("{0}"), select(_WHOLE_NUMBER)
    ((encoding,),) = database.query("PRAGMA encoding")

    def read(first: int, last: int) -> pl.DataFrame:
        most_rows = min(last - first + 1, database.size // _LEAST_BYTES_PER_ROW)
        part = f" AND rowid BETWEEN {first} AND {last}"
        # Any column can hold any type. Testing each value is slow, so it waits until one is odd.
        rows = None
        with suppress(adbc.Error):
            rows = _fetch(database, plain + part, most_rows)
        if rows is None or any(rows.schema[name] != pl.Int64 for name in scan.numbers):
            try:
                rows = _fetch(database, checked + part, most_rows)
            except adbc.Error as error:
                cause = str(error).splitlines()[0].rpartition("] ")[2]
                raise damaged(database.shown, f"{scan.table}: {cause}") from None
        return rows.with_columns(_decoded(rows[name], encoding) for name in scan.texts)

    for first, last in _row_id_ranges(database, scan.table):
        yield partial(read, first, last)


def _fetch(database: Database, sql: str, most_rows: int) -> pl.DataFrame:
    """Runs a query as one Arrow batch, so that ADBC infers types from every row, off the GIL."""
    with (
        adbc_driver_sqlite.connect(database.address) as opened,
        adbc.AdbcConnection(opened) as connection,
        adbc.AdbcStatement(connection) as statement,
    ):
        batch_rows = adbc_driver_sqlite.StatementOptions.BATCH_ROWS.value
        statement.set_options(**{batch_rows: str(most_rows + 1)})
        statement.set_sql_query(f"{sql} LIMIT {most_rows}")
        stream, _ = statement.execute_query()
        return pl.DataFrame(stream)


def _decoded(raw: pl.Series, encoding: str) -> pl.Series:
    distinct = raw.drop_nulls().unique()
    texts = pl.Series([value.decode(encoding, "replace") for value in distinct], dtype=pl.String)
    if distinct.is_empty():
        return texts.clear(len(raw)).alias(raw.name)
    return raw.replace_strict(distinct, texts)


def _row_id_ranges(database: Database, table: str) -> Iterator[tuple[int, int]]:
    ((first, last),) = database.query(
        f"SELECT (SELECT min(rowid) FROM {table}), (SELECT max(rowid) FROM {table})"
    )
    if first is None:
        return
    if type(first) is not int or type(last) is not int or last < first:
        raise damaged(database.shown, f"the rows of {table} are out of order")
    # Row ids can be far apart, but the file's size bounds their number.
    most_rows = min(last - first + 1, database.size // _LEAST_BYTES_PER_ROW)
    width = (last - first) // (most_rows // _ROWS_PER_BATCH + 1) + 1
    for start in range(first, last + 1, width):
        yield start, min(start + width - 1, last)
