"""How checks are run, stopped and reported, with small programs in place of the jobs."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from gpu_check import __main__ as cli
from gpu_check.checks import CHECKS, select
from gpu_check.report import Machine, Report
from gpu_check.results import CheckError, Result, UnavailableError
from gpu_check.session import ROOT, Check, Session, python


def raising(error):
    def run(session):
        raise error

    return run


def programs(*sources):
    def run(session):
        session.run(*(python(["-c", code], session.log(str(n))) for n, code in enumerate(sources)))
        return "fine"

    return run


@pytest.fixture
def session(tmp_path):
    return Session(tmp_path, tmp_path / "traces", "cpu")


@pytest.fixture
def run_checks(monkeypatch):
    def run(checks, *words):
        monkeypatch.setattr(cli, "CHECKS", checks)
        monkeypatch.setattr(cli, "_describe_machine", lambda device: Machine("1 x GPU", device, 1))
        return cli.main(list(map(str, words)))

    return run


def statuses(folder):
    return {result.name: result.status for result in Report.load(folder).results}


def test_it_goes_on_past_a_failure_and_exits_1(run_checks, tmp_path, capsys):
    checks = [
        Check("wrong", raising(CheckError("2 is not 3"))),
        Check("dependent", lambda session: "fine", ("wrong",)),
        Check("faulty", raising(KeyError("summary"))),
        Check("lacking", raising(UnavailableError("no nsys"))),
        Check("last", lambda session: "fine"),
    ]
    assert run_checks(checks, "--out", tmp_path) == 1
    table = (tmp_path / "report.md").read_text()
    assert table in capsys.readouterr().out
    rows = [line.split(" | ") for line in table.splitlines() if line.startswith("| ")][1:]
    assert [(row[0], row[1], row[3]) for row in rows] == [
        ("| wrong", "FAILED", "2 is not 3 |"),
        ("| dependent", "skipped", "needs wrong to pass |"),
        ("| faulty", "FAILED", "KeyError('summary') |"),
        ("| lacking", "skipped", "no nsys |"),
        ("| last", "passed", "fine |"),
    ]
    assert "their times, overlap and replay mean nothing" in table
    assert "never run on hardware" in table


def test_an_interrupt_keeps_the_table_so_far(run_checks, tmp_path):
    checks = [Check("first", lambda session: "fine"), Check("second", raising(KeyboardInterrupt()))]
    assert run_checks(checks, "--out", tmp_path) == 130
    assert statuses(tmp_path) == {"first": "passed"}


def test_another_machine_completes_the_table_from_the_traces(run_checks, tmp_path):
    def capture(session):
        session.traces.mkdir()
        (session.traces / "trace").write_text("kernels")
        return "saved"

    def read(session):
        if session.torch_only:
            raise UnavailableError("needs more")
        return (session.traces / "trace").read_text()

    checks = [Check("capture", capture), Check("read", read, ("capture",), reads_traces_only=True)]
    there, here = tmp_path / "there", tmp_path / "here"
    assert run_checks(checks, "--out", there, "--torch-only") == 0
    assert run_checks(checks, "--out", here, "--analyse", there) == 0
    assert statuses(there) == {"capture": "passed", "read": "skipped"}
    assert [result.detail for result in Report.load(here).results] == ["saved", "kernels"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out", "used"], "used is not empty"),
        (["--only", "ncl"], "no check begins with 'ncl'"),
        (["--analyse", "used"], "give the folder that an earlier run"),
        (["--analyse", "missing"], "give the folder that an earlier run"),
    ],
)
def test_bad_options_are_refused(run_checks, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "results.json").write_text("[]")
    assert run_checks(CHECKS, *words) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["used", "results.json"]


def test_a_selection_brings_what_it_needs():
    chosen = select(CHECKS, ["read-trace", "predict-f"])
    assert [check.name for check in chosen] == [
        "rerun",
        "predict-faster-host",
        "nccl",
        "trace-mtp-1f1b",
        "read-trace-mtp-1f1b",
    ]


def test_a_check_that_time_no_longer_allows_is_a_failure(session):
    session.deadline = time.monotonic() + 1
    result = session.perform(Check("late", lambda session: "fine"))
    assert (result.status, result.is_failure) == ("NOT RUN", True)


def test_a_hung_job_is_stopped_at_its_limit(session):
    result = session.perform(Check("hang", programs("import time; time.sleep(600)"), limit_s=0.2))
    assert (result.status, result.detail) == ("FAILED", "no result after 0 s (see logs/hang.0)")


def test_a_rank_that_fails_ends_its_peer_even_one_that_ignores_sigterm(session, monkeypatch):
    monkeypatch.setattr("gpu_check.processes.GRACE_S", 0.1)
    marker = str(session.out / "pid")
    peer = (
        "import os, signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        f"os.symlink(str(os.getpid()), {marker!r}); time.sleep(600)"
    )
    failing = (
        f"import os, time\nwhile not os.path.islink({marker!r}): time.sleep(0.01)\n"
        "raise RuntimeError('NCCL refused')"
    )
    result = session.perform(Check("pair", programs(peer, failing)))
    assert result.detail == "RuntimeError: NCCL refused (see logs/pair.1)"
    assert not psutil.pid_exists(int((session.out / "pid").readlink().name))


def test_a_crash_is_named_by_its_signal(session):
    result = session.perform(Check("crash", programs("import os; os.kill(os.getpid(), 9)")))
    assert result.detail == "ended by SIGKILL (see logs/crash.0)"


def test_text_from_a_log_stays_in_its_cell():
    detail = "a|b\n<script>\x1b[31m" + "x" * 1000 + " (see logs/a.log)"
    table = Report(Machine("GPUs", "cuda", 8), [Result("a", "FAILED", detail)]).markdown()
    (row,) = (line for line in table.splitlines() if line.startswith("| a |"))
    assert row.startswith(r"| a | FAILED | 0 | a\|b \<script> \[31mxxx")
    assert row.endswith("x (see logs/a.log) |")
    assert len(row) < 400
    assert "mean nothing" not in table


def gpu_check(*words, **variables):
    return subprocess.run(
        [sys.executable, "-m", "gpu_check", *map(str, words)],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.slow
def test_with_no_gpu_it_says_so_and_exits_2(tmp_path):
    done = gpu_check("--out", tmp_path / "out", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert done.stderr.startswith("error: no GPU can be used, so nothing was checked: ")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_capture_with_torch_alone_is_analysed_elsewhere(tmp_path, monkeypatch):
    there, here, hidden = tmp_path / "there", tmp_path / "here", tmp_path / "hidden"
    hidden.mkdir()
    for name in ("polars", "msgspec", "nvtx", "click", "psutil", "rich"):
        (hidden / f"{name}.py").write_text("raise ImportError('not on this machine')")
    options = ["--rehearse", "--torch-only", "--only", "read-recorder", "--out", there]
    done = gpu_check(*options, PYTHONPATH=str(hidden))
    assert statuses(there) == {"recorder": "passed", "read-recorder": "skipped"}, done.stdout

    assert cli.main(["--analyse", str(there), "--out", str(here), "--only", "read-recorder"]) == 0
    assert statuses(here) == {"recorder": "passed", "read-recorder": "passed"}
    analysis = json.loads((here / "logs" / "read-recorder.analyze.json").read_text())
    assert [len(rank["steps"]) for rank in analysis["ranks"]] == [4, 4]
