"""Read-only access to an SQLite export, whose tables and columns vary with the version."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from overlaptrace.parsers.head import STORED_TABLES, read_only_address
from overlaptrace.support.errors import InputError


def damaged(path: Path, cause: str) -> InputError:
    return InputError.about(
        path,
        "damaged",
        f"cannot read this SQLite file: {cause}.",
        "It is corrupt, incomplete or still "
        "compressed; export the report again with `nsys export --type=sqlite`.",
    )


class Database:
    """Small queries. Table and column names come from this package, never from the file."""

    def __init__(self, path: Path, shown: Path) -> None:
        self.shown = shown
        """The file that the user gave."""
        self.size = path.stat().st_size
        self.address = read_only_address(path)
        self.tables = {str(name) for (name,) in self.query(STORED_TABLES)}

    def query(self, sql: str) -> list[Any]:
        try:
            with closing(sqlite3.connect(self.address, uri=True)) as connection:
                connection.text_factory = lambda raw: raw.decode(errors="replace")
                return connection.execute(sql).fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise damaged(self.shown, str(error)) from None

    def columns(self, table: str) -> set[str]:
        if table not in self.tables:
            return set()
        return {row[1] for row in self.query(f"PRAGMA table_xinfo({table})")}

    def rows(self, table: str, *columns: str, where: str = "1") -> list[Any]:
        """Nothing for a table that lacks the first column; null for any other that it lacks."""
        present = self.columns(table)
        if columns[0] not in present:
            return []
        chosen = ", ".join(f'"{name}"' if name in present else "NULL" for name in columns)
        return self.query(f"SELECT {chosen} FROM {table} WHERE {where}")
