"""The reading commands, as a user runs them."""

import csv
import io
import json
import os
import pty
import re
import subprocess
import sys

import polars as pl
import pytest

from overlaptrace.cli import main
from tests.traces import ALL_REDUCE, GEMM, Builder, cli, cli_process, simple

pytestmark = pytest.mark.slow

HOSTILE = "=cmd|[red]<img src=x>`*\x1b[2J\n@you"


@pytest.fixture
def job(tmp_path):
    for rank in range(2):
        simple(rank, 2, hidden=40 + 20 * rank).write(tmp_path / "job" / f"{rank}.json")
    return tmp_path / "job"


@pytest.fixture
def hostile(tmp_path):
    builder = Builder().range(HOSTILE, -9, 0).kernel(ALL_REDUCE, 0, 500, launch=-5)
    return builder.kernel(HOSTILE, 500, 600, launch=-4).write(tmp_path / "t.json")


def test_a_long_capture_shows_its_most_exposed_steps_and_the_share_of_mere_waiting(tmp_path):
    builder, barrier = Builder(), "void deep_ep::intranode::barrier<8>(int**, int)"
    for step in range(20):  # Step n has a transfer of 100 + n µs, and a barrier as long.
        at = 1000 * step
        builder.step(step, at, at + 1000).kernel(GEMM, at + 10, at + 100, launch=at + 1)
        builder.kernel(ALL_REDUCE, at + 100, at + 200 + step, launch=at + 2)
        builder.kernel(barrier, at + 300, at + 400 + step, launch=at + 3)
    shown = cli("analyze", builder.write(tmp_path / "t.json")).stdout
    assert "Kernels that only wait or signal: 50 % of communication" in shown
    steps = re.findall(r"^(\d+) ", shown.rpartition("─")[2], re.MULTILINE)
    assert sorted(map(int, steps)) == list(range(4, 20))


def test_every_format_gives_the_same_figures(job):
    shown = {
        name: cli("analyze", job, "--format", name).stdout
        for name in ("table", "json", "csv", "markdown")
    }
    result = json.loads(shown["json"])
    assert (result["schema_version"], result["summary"]["overlap_pct"]) == (1, 50)
    assert [(rank["rank"], rank["steps"][0]["exposed_ns"]) for rank in result["ranks"]] == [
        (0, 60_000),
        (1, 40_000),
    ]
    rows = list(csv.DictReader(io.StringIO(shown["csv"])))
    assert [(row["scope"], row["exposed_ns"]) for row in rows[:3]] == [
        ("summary", "100000"),
        ("rank", "60000"),
        ("step", "60000"),
    ]
    assert "| 1 | 60.00 % | 40.0 µs |" in shown["markdown"]
    assert ["1", "60.00", "%", "40.0", "µs"] in [
        line.split()[:5] for line in shown["table"].splitlines()
    ]


def test_warnings_go_to_standard_error(job):
    done = cli("analyze", job / "1.json", "--format", "json")
    assert json.loads(done.stdout)["warnings"][0]["code"] == "missing_ranks"
    assert done.stderr.startswith("warning: only 1 of 2 ranks")


def test_text_from_a_trace_stays_text(hostile, tmp_path):
    table, markdown, rows = (
        cli_process(
            "explain", hostile, "--all", "--format", name, env={**os.environ, "COLUMNS": "250"}
        ).stdout
        for name in ("table", "markdown", "csv")
    )
    assert "[red]<img src=x>`*\\x1b[2J\\n@you" in table
    assert "=cmd\\|\\[red\\]&lt;img src=x&gt;\\`\\*" in markdown
    assert "\x1b" not in table + markdown + rows
    assert next(csv.DictReader(io.StringIO(rows)))["label"].startswith("'=cmd")
    cli("export", hostile, "-o", tmp_path / "out", "--format", "csv")
    assert pl.read_csv(tmp_path / "out" / "intervals.csv")["label"][0] == f"'{HOSTILE}"


@pytest.mark.parametrize(("suffix", "read"), [("parquet", pl.read_parquet), ("csv", pl.read_csv)])
def test_export_tables(job, tmp_path, suffix, read):
    done = cli("export", job, "-o", tmp_path / "out", "--format", suffix)
    assert done.stdout.splitlines()[0] == str(tmp_path / "out" / f"intervals.{suffix}")
    rows = read(tmp_path / "out" / f"intervals.{suffix}").filter(kind="comm")
    assert rows.select("rank", "start_ns").rows() == [(0, 1_000_060_000), (1, 1_000_040_000)]


def test_export_for_perfetto(job):
    for _ in range(2):  # The second time, the folder holds the first export.
        assert cli("export", job, "-o", job, "--format", "perfetto").returncode == 0
    events = json.loads((job / "perfetto.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = [event for event in events if event["ph"] == "X"]
    exposed = [(e["ts"], e["dur"]) for e in slices if tracks[e["tid"]] == "exposed communication"]
    assert exposed == [(120, 60), (120, 40)]
    assert sum(event["name"] == GEMM for event in slices) == 2


def test_input_is_never_overwritten(tmp_path):
    path = simple().write(tmp_path / "perfetto.json")
    done = cli("export", path, "-o", tmp_path, "--format", "perfetto")
    assert (done.returncode, path.read_text()) == (2, simple().text())


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["analyze", "nowhere"], "nowhere: no such file"),
        (["analyze", "."], "no traces were found"),
        (["analyze", ".", "--step-marker", "("], "not a regular expression"),
        (["analyze", ".", "--config", "absent.toml"], "absent.toml"),
        (["gate", ".", ""], "the path is empty"),
        (["analyse"], "No such command"),
        (["export", "."], "Missing option"),
    ],
)
def test_unusable_input_exits_2(tmp_path, arguments, said):
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("error", [ZeroDivisionError(), MemoryError(), SystemExit(1), OSError()])
def test_no_error_exits_1(monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr("overlaptrace.api.analyze", fail)
    assert main._exit_code(["analyze", "."]) == 2


def test_a_closed_pipe_is_not_a_regression(job):
    reader, writer = os.pipe()
    os.close(reader)
    for path in (job, "nowhere"):
        command = [sys.executable, "-m", "overlaptrace", "analyze", path]
        assert subprocess.run(command, stdout=writer, stderr=writer, check=False).returncode in (
            2,
            141,
        )
    os.close(writer)


def test_progress_shows_on_a_terminal_only(job):
    script = (
        "import sys, overlaptrace.output.render.progress as p, overlaptrace.cli.main as m\n"
        "p._QUIET_SECONDS = -1; m.main(['analyze', sys.argv[1]])"
    )
    command = [sys.executable, "-c", script, job]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, env=environment, check=True)
    os.close(terminal)
    assert b"Reading traces" in os.read(screen, 65536)
    os.close(screen)


@pytest.mark.parametrize(
    ("command", "unneeded"),
    [
        ("--help", {"torch", "plotly", "polars", "numpy"}),
        ("analyze", {"torch", "plotly", "pandas", "scipy"}),
    ],
)
def test_heavy_imports_are_lazy(job, command, unneeded):
    done = cli_process(command, job, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & unneeded


def test_a_refusal_replaces_the_page_of_an_earlier_verdict(job, tmp_path):
    page = tmp_path / "gate.html"
    page.write_text("pass")
    assert cli("gate", job, tmp_path / "<b>", "--html", page).returncode == 2
    assert "&lt;b&gt;: no such file" in page.read_text()
