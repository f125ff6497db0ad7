import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import overlaptrace
from overlaptrace.model.settings import Rule, Settings
from overlaptrace.model.trace import tables_of
from overlaptrace.tables.storage import cache, store
from tests.traces import cli, codes, simple


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OVERLAPTRACE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """The files that were really parsed."""
    seen, read_file = [], store.read_file
    monkeypatch.setattr(
        store, "read_file", lambda f, *a, **k: seen.append(f) or read_file(f, *a, **k)
    )
    return seen


def test_a_second_read_comes_from_the_cache_unchanged(tmp_path, folder, reads):
    path = simple().wait(7, on=20).write(tmp_path / "t.json")
    path.write_text(path.read_text()[:-30])
    first, second = overlaptrace.load(path), overlaptrace.load(path)
    assert len(reads) == 1
    assert "cut_off" in codes(second)
    assert all(table.equals(tables_of(second)[name]) for name, table in tables_of(first).items())


def test_the_key_covers_file_and_reader(tmp_path, folder, reads, monkeypatch):
    path = simple(hidden=10).write(tmp_path / "t.json")
    overlaptrace.analyze(path)
    before = path.stat()
    simple(hidden=20).write(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert overlaptrace.analyze(path).summary.hidden_ns == 20_000
    monkeypatch.setattr(cache, "_reader_version", lambda: b"next")
    overlaptrace.analyze(path)
    assert len(reads) == 3


@pytest.mark.parametrize("category", ["user_annotation", "cpu_op", "python_function"])
def test_other_rules_and_steps_parse_nothing_again(tmp_path, folder, reads, category):
    builder = simple().event(category, "app::turn 4", -11, -8).event(category, "app::turn 9", -8, 0)
    path = builder.write(tmp_path / "t.json")
    assert overlaptrace.load(path).intervals.height == 2
    ruled = Settings(rules=(Rule(pattern="nccl", kind="compute"),))
    assert overlaptrace.analyze(path, settings=ruled).summary.comm_ns == 0
    assert overlaptrace.load(path, step_marker="turn").intervals["step"].to_list() == [4, 9]
    assert len(reads) == 1


@pytest.mark.parametrize(("category", "parses"), [("user_annotation", 1), ("cpu_op", 2)])
def test_ops_are_parsed_when_first_needed_and_then_kept(tmp_path, folder, reads, category, parses):
    builder = simple().event(category, "app::turn 4", -11, -8).event(category, "app::turn 9", -8, 0)
    path = builder.op("aten::mm", -11, -9).wait(7, on=20).write(tmp_path / "t.json")
    first = overlaptrace.analyze(path)
    (rank,) = overlaptrace.analyze(path, step_marker="turn").ranks
    assert ([step.step for step in rank.steps], len(reads)) == ([4, 9], parses)
    trace = overlaptrace.load(path)
    assert (trace.calls["op"].drop_nulls().to_list(), trace.waits.height) == (["aten::mm"], 1)
    assert overlaptrace.analyze(path) == first
    assert len(reads) == 2


@pytest.mark.slow
def test_figures_are_the_same_without_the_host_events(real_traces, folder):
    for name in (
        "kineto/resnet_2021_format.json.gz",
        "kineto/ddp_collective_args.json.gz",
        "nsight/ddp_2_ranks.sqlite",
        "nsight/sendrecv_on_compute_stream.sqlite",
    ):
        without = overlaptrace.analyze(real_traces / name)
        assert overlaptrace.analyze(overlaptrace.load(real_traces / name)) == without


def test_without_the_cache_a_file_is_still_parsed_once(tmp_path, folder, reads):
    overlaptrace.explain(simple().write(tmp_path / "t.json"), settings=Settings(cache=False))
    assert len(reads) == 1


@pytest.mark.parametrize("place", [0, 0.1, 0.5, 0.99])
@pytest.mark.parametrize("name", ["index.json", "0-work.parquet"])
def test_a_damaged_entry_is_rebuilt(tmp_path, folder, reads, place, name):
    path = simple().write(tmp_path / "t.json")
    expected = overlaptrace.analyze(path)
    (entry,) = folder.glob(f"*/{name}")
    content = entry.read_bytes()
    at = int(place * len(content))
    for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
        entry.write_bytes(damaged)
        assert overlaptrace.analyze(path) == expected
    overlaptrace.analyze(path)
    assert len(reads) == 3


def test_the_least_recently_used_entries_go_first(tmp_path, folder, reads):
    paths = [simple().write(tmp_path / f"{name}.json") for name in "abc"]
    entries = []
    for age, path in enumerate(paths[:2]):
        overlaptrace.analyze(path)
        (entry,) = set(folder.iterdir()) - set(entries)
        entries.append(entry)
        os.utime(entry, (age, age))
    bound = int(2.5 * sum(file.stat().st_size for file in entries[0].iterdir()))
    (folder / "notes.txt").write_text("not ours")
    abandoned = folder / f".overlaptrace-{'0' * 16}.tmp"
    abandoned.mkdir()
    os.utime(abandoned, (0, 0))
    for path in (paths[0], paths[2]):
        overlaptrace.analyze(path, settings=Settings(max_cache_bytes=bound))
    (newest,) = set(folder.iterdir()) - {*entries, folder / "notes.txt"}
    assert set(folder.iterdir()) == {entries[0], newest, folder / "notes.txt"}
    assert newest != abandoned


def test_nothing_of_anyone_elses_is_trimmed(tmp_path, folder):
    theirs = [
        f"{'a' * 40}/model.safetensors",
        f"{'b' * 40}/index.json",
        f"{'b' * 40}/0-work.parquet",
        f"{'c' * 40}.parquet",
        "d" * 40,
        f".{'e' * 16}.tmp",
        "export-model.tmp/weights",
    ]
    for name in theirs:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("[1,[]]")
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    overlaptrace.analyze(simple().write(tmp_path / "t.json"), settings=Settings(max_cache_bytes=1))
    left = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    assert sorted(left) == sorted(theirs)


def test_damage_is_survived_where_msgspecs_error_is_no_value_error(tmp_path, monkeypatch):
    """As in msgspec 0.19 and 0.20."""

    class DecodeError(Exception):
        pass

    def decode(*arguments, **options):
        raise DecodeError

    monkeypatch.setattr(store.msgspec, "DecodeError", DecodeError)
    monkeypatch.setattr(store.msgspec.json, "decode", decode)
    (tmp_path / "index.json").write_text("[")
    assert store._read_index(tmp_path, host=False) is None


@pytest.mark.slow
def test_no_cache_and_a_cache_that_cannot_be_written(tmp_path, folder):
    path = simple().write(tmp_path / "t.json")
    assert cli("analyze", path, "--no-cache").returncode == 0
    assert not folder.exists()
    folder.write_text("a file in the way")
    analysis = overlaptrace.analyze(path)
    assert (analysis.summary.hidden_ns, codes(analysis)) == (40_000, {"cache_unavailable"})


def test_losing_the_race_for_an_entry_is_no_trouble(tmp_path, folder, monkeypatch):
    path = simple().write(tmp_path / "t.json")
    rename = Path.replace

    def meet_another_commands_entry(self, target):
        (target / "theirs").mkdir(parents=True)
        try:
            return rename(self, target)
        finally:  # A third command, which found no entry either, has just made room for its own.
            shutil.rmtree(target)

    monkeypatch.setattr(Path, "replace", meet_another_commands_entry)
    assert overlaptrace.analyze(path).warnings == []


@pytest.mark.slow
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
    assert len(list(folder.glob("[0-9a-f]*"))) == 1
