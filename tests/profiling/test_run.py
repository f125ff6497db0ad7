import json
import shlex
import sys

import pytest

import overlaptrace
from tests.conftest import ROOT
from tests.profiling.commands import (
    OVERLAPTRACE,
    TOY,
    finish,
    free_port,
    manifest,
    named,
    started,
    steps_in,
    torchrun,
    trace_names,
)

SHORT = ("--device", "cpu", "--warmup", "2", "--steps", "3")


@pytest.mark.slow
def test_variants_take_turns_and_are_compared_with_the_baseline(cli, tmp_path):
    out, log = tmp_path / 'it\'s a "run" 100%', tmp_path / "log"
    out.mkdir()
    (out / "report.html").write_text("earlier")
    options = ("--repeats", 2, "--set", "size=4", "--set", f"log={log}", "--format", "json")
    code, result, err = cli("run", TOY, *SHORT, *options, "--out", out)
    assert code == 0, err

    launched = [line.split() for line in log.read_text().splitlines()]
    assert [variant for variant, rank, *_ in launched if rank == "0"] == ["once", "twice"] * 2
    assert len({pid for _, _, pid, _ in launched}) == 8
    for variant, transfers in (("once", 3), ("twice", 6)):
        run = out / variant
        assert sorted(each.name for each in run.iterdir()) == [
            "launch-0",
            "launch-1",
            "manifest.json",
        ]
        assert trace_names(run, 1) == ["rank-0.json", "rank-1.json"]
        assert steps_in(run / "launch-1/rank-1.json") == [2, 3, 4]
        # No barrier of the runner's own is in the trace.
        assert named(run / "launch-1/rank-1.json", "gloo:") == ["gloo:all_reduce"] * transfers
        described = manifest(run)
        assert (described["variant"], described["baseline"]) == (variant, "once")
        assert (described["settings"]["size"], described["world_size"]) == (4, 2)
        assert described["notes"] == ["A toy on cpu."]

    assert len(json.loads(result)["candidates"]) == 1
    assert "[rank 1] built twice" in err
    assert shlex.split(err.splitlines()[-1]) == ["overlaptrace", "explain", str(out / "twice")]
    assert (out / "report.html").read_text() == "earlier"
    assert "<html" in (out / "report-2.html").read_text()
    assert "report-2.html" in err


@pytest.mark.slow
def test_a_report_that_fails_does_not_lose_the_run(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("dashboards.write_report", lambda *_, **__: 1 / 0, raising=False)
    toy = (TOY, "--variant", "once")
    code, out, err = cli("run", *toy, "--ranks", 1, "--warmup", 0, "--steps", 1, *SHORT[:2])
    assert code == 0, err
    assert "ZeroDivisionError" in err
    [run] = tmp_path.glob("runs/*/once")
    assert steps_in(run / "launch-0/rank-0.json") == [0]
    assert f"overlaptrace explain {run.relative_to(tmp_path)}" in out


@pytest.mark.slow
def test_nsight_records_the_same_steps_and_ranges(cli, tmp_path, nsys):
    out = tmp_path / "100%h"
    options = ("--variant", "twice", "--profiler", "nsight", "--no-report", "--format", "json")
    code, result, err = cli("run", TOY, *SHORT, *options, "--out", out)
    assert code == 0, err
    ranks = json.loads(result)["ranks"]
    assert [(each["rank"], [step["step"] for step in each["steps"]]) for each in ranks] == [
        (0, [2, 3, 4]),
        (1, [2, 3, 4]),
    ]
    # Three steps of two 16 x 16 float matrices, and nothing of the warm-up.
    assert [each["comm_bytes"] for each in ranks] == [3 * 2 * 16 * 16 * 4] * 2
    assert "Collecting data" not in err
    assert not (out / "report.html").exists()


@pytest.mark.slow
@pytest.mark.real_torch
def test_two_torchrun_nodes_write_one_run(tmp_path):
    port = free_port()
    arguments = (*OVERLAPTRACE[1:], "run", TOY, *SHORT, "--no-report", "--format", "json")
    arguments += ("--out", tmp_path)
    with (
        started(*torchrun(port, nodes=2, node=0), *arguments) as first,
        started(*torchrun(port, nodes=2, node=1), *arguments) as second,
    ):
        leader, other = finish(first), finish(second)
    assert (leader.returncode, other.returncode) == (0, 0), leader.stderr + other.stderr
    assert len(json.loads(leader.stdout)["candidates"]) == 1
    assert other.stdout == ""
    assert [each.rank for each in overlaptrace.analyze(tmp_path / "twice").ranks] == [0, 1]
    assert named(tmp_path / "twice/launch-0/rank-1.json", "gloo:") == ["gloo:all_reduce"] * 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["list"],
        ["run", "mtp-1f1b", "--set", "layers=0"],
        ["run", TOY, "--variant", "once", "--no-report"],
        ["record", "--", sys.executable, ROOT / "tests/profiling/job.py", 20],
    ],
    ids=lambda arguments: " ".join(arguments[:2]),
)
def test_only_ranks_import_torch(tmp_path, arguments):
    script = (
        "import atexit, sys\n"
        "atexit.register(lambda: print('\\ntorch:', 'torch' in sys.modules))\n"
        "from overlaptrace.cli.main import main\n"
        "main()"
    )
    with started(sys.executable, "-c", script, *arguments, cwd=tmp_path) as process:
        done = finish(process)
    assert done.stdout.endswith("\ntorch: False\n")
    assert done.returncode == 0 or "layers must be at least 1" in done.stderr, done.stderr
    assert "warning: workload" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mtp"], "Choose from: layernorm-sm-margin"),
        (["no_such_module:X"], "No module named 'no_such_module'"),
        (["json:dumps"], "is not a workload"),
        ([TOY, "--variant", "onec"], "Did you mean 'once'? Choose from: twice, once"),
        ([TOY, "--set", "sise=2"], "Did you mean 'size'?"),
        ([TOY, "--set", "size=0"], "size must be at least 1"),
        ([TOY, "--link", "1GB/s"], "--link"),
        ([TOY, "--device", "cuda", "--ranks", "999"], "needs one GPU for each"),
        ([TOY, "--profiler", "nsight"], "/no/nsys is not a program"),
    ],
)
def test_unusable_requests_start_nothing(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setenv("OVERLAPTRACE_NSYS", "/no/nsys")
    code, out, err = cli("run", *arguments)
    assert (code, out) == (2, "")
    assert message in err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("installed", "accepted"), [("2.10.1", False), ("2.11.0a0+nv", True)])
def test_run_checks_the_version_of_torch(cli, monkeypatch, installed, accepted):
    monkeypatch.setattr("overlaptrace.profiling.workloads.plan.version", lambda name: installed)
    _, _, err = cli("run", TOY, "--set", "size=0")
    assert ("size must be" if accepted else f"2.11 or later, and {installed} is installed") in err


def test_an_earlier_run_is_never_written_over(cli, tmp_path):
    (tmp_path / "twice").mkdir()
    (tmp_path / "twice/manifest.json").write_text("earlier")
    code, _, err = cli("run", TOY, "--out", tmp_path)
    assert code == 2
    assert "never written over" in err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["manifest.json", "twice"]
    assert (tmp_path / "twice/manifest.json").read_text() == "earlier"


def test_list_shows_variants_and_settings(cli):
    _, out, _ = cli("list", TOY, "--format", "json")
    [entry] = json.loads(out)["workloads"]
    assert [variant["name"] for variant in entry["variants"]] == ["twice", "once"]
    size = {"name": "size", "cpu": 16, "cuda": 1024, "description": "Rows of the matrix."}
    assert entry["settings"][0] == size
    assert f"{TOY},setting,size,16,1024," in cli("list", TOY, "--format", "csv")[1]
    assert "once (base)" in cli("list", TOY)[1]


def test_a_broken_workload_hides_no_other(cli, monkeypatch):
    installed = {"broken": "no_such_module:X", "toy": TOY}
    for module in ("catalogue", "workload"):
        monkeypatch.setattr(
            f"overlaptrace.profiling.workloads.{module}.installed_workloads", lambda: installed
        )
    code, out, err = cli("list")
    assert code == 0
    assert "Two all-reduces." in out
    assert "workload broken" in err


@pytest.mark.slow
@pytest.mark.real_torch
def test_one_process_stands_for_every_rank(cli, tmp_path):
    out, log = tmp_path / "run", tmp_path / "log"
    options = ("--emulate", 64, "--emulate-rank", 9, "--link", "h100+ib400", "--variant", "twice")
    code, _, err = cli("run", TOY, *SHORT, *options, "--set", f"log={log}", "--out", out)
    assert code == 0, err
    assert "emulated rank 9 of 64 on cpu" in err
    assert [line.split()[1] for line in log.read_text().splitlines()] == ["9"]
    analysis = overlaptrace.analyze(out / "twice")
    assert (analysis.source.emulation.links, analysis.source.link) == (["h100+ib400"], None)
    assert [step.comm_rows for entry in analysis.ranks for step in entry.steps] == [2, 2, 2]


@pytest.mark.parametrize(
    ("arguments", "variables", "said"),
    [
        ([TOY, "--emulate", 8], {}, "--emulate needs the link"),
        (["--emulate", 2, "--ranks", 2], {}, "Leave --ranks out"),
        (["--emulate-rank", 1], {}, "needs --emulate"),
        (["--link", "h100"], {}, "need --emulate"),
        (["--emulate", 8], {}, "experts must be a multiple of 8"),
        (["--emulate", 2], {"WORLD_SIZE": "2"}, "without torchrun"),
    ],
)
def test_an_emulation_that_cannot_run(cli, monkeypatch, arguments, variables, said):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    code, _, err = cli("run", *arguments, "--device", "cpu")
    assert (code, said in " ".join(err.split())) == (2, True), err
