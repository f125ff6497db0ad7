"""What is read from a large table in batches is what was stored."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlaptrace import InputError
from overlaptrace.parsers.nsight import scans
from overlaptrace.parsers.nsight.database import Database
from overlaptrace.parsers.nsight.scans import Scan, batches

NUMBERS = st.none() | st.integers(-(2**63), 2**63 - 1)
ODD = st.sampled_from([2.0, 2.5, 1e300, "", "7", "x", b"", b"\xff"])
BOTH = Scan("t", {"first": "[a]", "second": "[b]"})
TEXT = Scan("t", {"a": "[a]"}, texts={"b": "[b]"})


def stored(tmp_path, rows, columns="a, b", first="", then=""):
    path = tmp_path / "t.sqlite"
    path.unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.executescript(
            f"PRAGMA page_size = 512; PRAGMA synchronous = OFF; {first}; CREATE TABLE t ({columns})"
        )
        database.executemany("INSERT INTO t VALUES (?, ?)", rows)
        database.commit()
        database.executescript(then)
    return path


def scanned(path, scan=BOTH):
    return pl.concat(
        [scan.empty(), *(read() for read in batches(Database(path, path), scan))]
    ).rows()


@given(st.lists(st.tuples(NUMBERS, NUMBERS | ODD)))
def test_only_whole_numbers_are_read_and_none_loses_a_digit(tmp_path, rows):
    whole = [(a, int(b) if type(b) is int or b in (2.0, "7") else None) for a, b in rows]
    assert scanned(stored(tmp_path, rows)) == whole


@pytest.mark.parametrize("row_ids", ["rowid", "rowid << 40", "rowid - 90000"])
def test_many_batches_with_holes_and_a_late_odd_value(tmp_path, monkeypatch, row_ids):
    monkeypatch.setattr(scans, "_ROWS_PER_BATCH", 2000)
    rows = [(number, number % 7) for number in range(9000)]
    changes = f"DELETE FROM t WHERE a % 1000 < 300; UPDATE t SET rowid = {row_ids}"
    path = stored(tmp_path, [*rows, (9999, "x")], then=changes)
    left = [row for row in rows if row[0] % 1000 >= 300]
    assert scanned(path) == [*left, (9999, None)]
    some = Scan("t", {"twice": "2 * [a]"}, where="[b] = 2 OR [b] = 5")
    assert scanned(path, some) == [(2 * a,) for a, b in left if b in (2, 5)]


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16le"])
def test_text_of_any_type(tmp_path, encoding):
    rows = [(1, None), (2, ""), (3, "µs, \x1f"), (4, 7)]
    path = stored(tmp_path, rows, first=f"PRAGMA encoding = '{encoding}'")
    assert scanned(path, TEXT) == [(1, None), (2, None), (3, "µs, \x1f"), (4, "7")]


def test_text_that_is_not_utf_8(tmp_path):
    path = stored(tmp_path, [(1, b"a\xff")], then="UPDATE t SET b = CAST(b AS TEXT)")
    assert scanned(path, TEXT) == [(1, "a\ufffd")]


def test_a_missing_column_is_null_or_is_named(tmp_path):
    path = stored(tmp_path, [(1, 2)], columns="a INTEGER PRIMARY KEY, other")
    assert scanned(path, Scan("t", {"a": "[a]"}, {"b": "[b]"}, optional=["b"])) == [(1, None)]
    with pytest.raises(InputError, match=r"t\.sqlite.*t has no column b"):
        scanned(path)


@pytest.mark.parametrize("damage", [bytes(512), b"\x05" + bytes(7) + b"\0\0\0\2" + bytes(500)])
@pytest.mark.parametrize("page", [3, 6, -1], ids=["early", "middle", "last"])
def test_a_lost_page_or_a_loop_is_refused(tmp_path, damage, page):
    path = stored(tmp_path, [(number, 0) for number in range(500)])
    content = path.read_bytes()
    pages = [content[at : at + 512] for at in range(0, len(content), 512)]
    pages[page] = damage
    path.write_bytes(b"".join(pages))
    with pytest.raises(InputError, match=r"t\.sqlite.*corrupt"):
        scanned(path)
