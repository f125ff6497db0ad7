import os
import subprocess
import sys

import pytest

import overlaptrace
from overlaptrace.model.settings import Rule, Settings
from overlaptrace.model.trace import tables_of
from overlaptrace.tables import cache, per_file
from tests.traces import cli, codes, simple


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OVERLAPTRACE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """The files that were really parsed."""
    seen, read_file = [], per_file.read_file
    monkeypatch.setattr(
        per_file, "read_file", lambda f, *a, **k: seen.append(f) or read_file(f, *a, **k)
    )
    return seen


def test_a_second_read_comes_from_the_cache_unchanged(tmp_path, folder, reads):
    path = simple().wait(7, on=20).write(tmp_path / "t.json")
    path.write_text(path.read_text()[:-30])
    first, second = overlaptrace.load(path), overlaptrace.load(path)
    assert len(reads) == 1
    assert "cut_off" in codes(second)
    assert all(table.equals(tables_of(second)[name]) for name, table in tables_of(first).items())


def test_the_key_covers_file_rules_and_reader(tmp_path, folder, reads, monkeypatch):
    path = simple(hidden=10).write(tmp_path / "t.json")
    overlaptrace.analyze(path)
    before = path.stat()
    simple(hidden=20).write(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert overlaptrace.analyze(path).summary.hidden_ns == 20_000
    ruled = Settings(rules=(Rule(pattern="nccl", kind="compute"),))
    assert overlaptrace.analyze(path, settings=ruled).summary.comm_ns == 0
    monkeypatch.setattr(cache, "_reader_version", lambda: b"next")
    overlaptrace.analyze(path)
    assert len(reads) == 4


@pytest.mark.parametrize("place", [0, 0.1, 0.5, 0.99])
def test_a_damaged_entry_is_rebuilt(tmp_path, folder, reads, place):
    path = simple().write(tmp_path / "t.json")
    expected = overlaptrace.analyze(path)
    (entry,) = folder.iterdir()
    content = entry.read_bytes()
    at = int(place * len(content))
    for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
        entry.write_bytes(damaged)
        assert overlaptrace.analyze(path) == expected
    overlaptrace.analyze(path)
    assert len(reads) == 3


def test_the_least_recently_used_entries_go_first(tmp_path, folder, reads):
    paths = [simple().write(tmp_path / f"{name}.json") for name in "abc"]
    for age, path in enumerate(paths[:2]):
        overlaptrace.analyze(path)
        os.utime(cache.entry_path(path, Settings()), (age, age))
    bound = int(2.5 * next(folder.iterdir()).stat().st_size)
    (folder / "notes.txt").write_text("not ours")
    abandoned = folder / f"{'0' * 40}-abc.tmp"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    for path in (paths[0], paths[2]):
        overlaptrace.analyze(path, settings=Settings(max_cache_bytes=bound))
    kept = {cache.entry_path(path, Settings()) for path in (paths[0], paths[2])}
    assert set(folder.iterdir()) == {*kept, folder / "notes.txt"}


def test_no_cache_and_a_cache_that_cannot_be_written(tmp_path, folder):
    path = simple().write(tmp_path / "t.json")
    assert cli("analyze", path, "--no-cache").returncode == 0
    assert not folder.exists()
    folder.write_text("a file in the way")
    analysis = overlaptrace.analyze(path)
    assert (analysis.summary.hidden_ns, codes(analysis)) == (40_000, {"cache_unavailable"})


def test_concurrent_commands_and_a_kill_in_mid_write(tmp_path, folder):
    path = simple().write(tmp_path / "t.json")
    killed = (
        "import os, pathlib, sys, overlaptrace\n"
        "def write_half(self, data):\n"
        "    open(self, 'wb', 0).write(data[:999]); os.kill(os.getpid(), 9)\n"
        "pathlib.Path.write_bytes = write_half\n"
        "overlaptrace.analyze(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", killed, path], check=False).returncode == -9
    command = [sys.executable, "-m", "overlaptrace", "analyze", path, "--format", "json"]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    outputs = {process.communicate()[0] for process in running}
    assert outputs == {cli("analyze", path, "--format", "json", "--no-cache").stdout}
    assert len(list(folder.glob("*.parquet"))) == 1
