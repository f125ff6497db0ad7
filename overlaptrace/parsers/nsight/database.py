"""Read-only access to an SQLite export, whose tables and columns vary with the version."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from overlaptrace.support.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from overlaptrace.parsers.nsight.pages import Condition

_NSIGHT_TABLE_PREFIXES = ("CUPTI_", "NVTX_", "TARGET_INFO_", "META_DATA_EXPORT", "EXPORT_META")
_ROWS_PER_QUERY = 100_000
_SEPARATOR = 31
_WHOLE_NUMBER = 'CASE WHEN "{0}" = CAST("{0}" AS INTEGER) THEN CAST("{0}" AS INTEGER) END'
_TEXT = f"""replace(CAST("{{0}}" AS TEXT), char({_SEPARATOR}), ' ')"""


@contextmanager
def _connection(path: Path, shown: Path) -> Iterator[sqlite3.Connection]:
    # `immutable` stops SQLite from making lock or journal files beside the input.
    address = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
    try:
        with closing(sqlite3.connect(address, uri=True)) as connection:
            yield connection
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise damaged(shown, str(error)) from None


def damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path}: cannot read this SQLite file: {cause}. It is corrupt, incomplete or still "
        "compressed; export the report again with `nsys export --type=sqlite`."
    )


def is_nsight_export(path: Path) -> bool:
    return any(table.startswith(_NSIGHT_TABLE_PREFIXES) for table in Database(path, path).tables)


class Database:
    """Table and column names come from this package, never from the file."""

    def __init__(self, path: Path, shown: Path) -> None:
        self._path = path
        self.shown = shown
        """The file that the user gave."""
        # Only stored tables: a view or a virtual table could compute without end.
        stored = "SELECT name, rootpage FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        self.tables = {str(name): root for name, root in self.query(stored) if type(root) is int}
        """Each table's first page."""

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with _connection(self._path, self.shown) as connection:
            try:
                return connection.execute(sql, parameters).fetchall()
            except sqlite3.OperationalError:  # Perhaps a name that is not UTF-8; else it recurs.
                connection.text_factory = lambda raw: raw.decode(errors="replace")
                return connection.execute(sql, parameters).fetchall()

    def columns(self, table: str) -> set[str]:
        if table not in self.tables:
            return set()
        return {row[1] for row in self.query(f"PRAGMA table_info({table})")}

    def rows(self, table: str, *columns: str, where: str = "1") -> list[Any]:
        """Nothing for a table that lacks the first column; null for any other that it lacks."""
        present = self.columns(table)
        if columns[0] not in present:
            return []
        chosen = ", ".join(f'"{name}"' if name in present else "NULL" for name in columns)
        return self.query(f"SELECT {chosen} FROM {table} WHERE {where}")

    def integers(
        self, table: str, columns: Sequence[str], where: "Condition | None" = None
    ) -> "pl.DataFrame":
        """A large table as a frame. A value that is no whole number is null."""
        import polars as pl

        from overlaptrace.parsers.nsight.pages import NotPlainError, read_integers

        if table not in self.tables:
            return pl.DataFrame(schema=dict.fromkeys(columns, pl.Int64))
        described = self.query(f"PRAGMA table_xinfo({table})")
        stored = [name for _, name, *_ in described]
        needed = [*columns, *([where.column] if where else [])]
        if lacking := [name for name in needed if name not in stored]:
            raise damaged(self.shown, f"{table} has no column {lacking[0]}")
        # A primary key or a generated column is not where its position says.
        if not any(is_key or is_generated for *_, is_key, is_generated in described):
            with suppress(NotPlainError):
                return read_integers(self._path, self.tables[table], stored, columns, where)
        return self.frame(table, columns, (), where)

    def frame(
        self, table: str, numbers: Sequence[str], texts: Sequence[str], where: "Condition | None"
    ) -> "pl.DataFrame":
        """Any table, through SQLite. Null stands for a column that it lacks, and for empty text.

        SQLite joins each column's values into one string, which polars parses. That is several
        times faster than a Python object for each value, and it runs outside the GIL.
        """
        import polars as pl

        schema = dict.fromkeys(numbers, pl.Int64) | dict.fromkeys(texts, pl.String)
        parts, present = [pl.DataFrame(schema=schema)], self.columns(table)
        if not present or (where is not None and where.column not in present):
            return parts[0]
        values = [(_WHOLE_NUMBER if name in numbers else _TEXT).format(name) for name in schema]
        joined = ", ".join(
            f"group_concat(ifnull({value if name in present else 'NULL'}, ''), char({_SEPARATOR}))"
            for name, value in zip(schema, values, strict=True)
        )
        sql = f"SELECT count(*), {joined} FROM {table} WHERE rowid BETWEEN ? AND ?"
        for row_ids in self._row_id_ranges(table):
            ((height, *strings),) = self.query(f"{sql} AND {where.sql if where else 1}", *row_ids)
            columns = [pl.Series([text or ""]).str.split(chr(_SEPARATOR))[0] for text in strings]
            if height and any(len(column) != height for column in columns):
                raise damaged(self.shown, f"{table} holds text that cannot be read")
            if height:
                rows = pl.DataFrame(dict(zip(schema, columns, strict=True)))
                parts.append(
                    rows.select(pl.all().replace("", None)).cast(pl.Schema(schema), strict=False)
                )
        return pl.concat(parts, rechunk=True)

    def _row_id_ranges(self, table: str) -> Iterator[tuple[int, int]]:
        ((first, last),) = self.query(
            f"SELECT (SELECT min(rowid) FROM {table}), (SELECT max(rowid) FROM {table})"
        )
        if type(first) is int and type(last) is int:
            # Row ids can be far apart, but a row takes at least a few bytes of the file.
            count = min(last - first + 1, self._path.stat().st_size // 4)
            width = max(1, (last - first) // (max(count, 0) // _ROWS_PER_QUERY + 1) + 1)
            for start in range(first, last + 1, width):
                yield start, min(start + width - 1, last)
