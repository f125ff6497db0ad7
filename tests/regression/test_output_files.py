"""A usage error touches no file. Past that, no output file shows an earlier verdict."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.traces import simple

pytestmark = pytest.mark.usefixtures("saved")
FILES = "--json v.json --markdown=v.md --junit v.xml --html v.html"
NAMES = ("v.json", "v.md", "v.xml", "v.html")


@pytest.mark.parametrize(
    "arguments",
    [
        f"base.json pass.json {FILES} --nonsense",
        f"--nonsense base.json pass.json {FILES}",
        f"base.json pass.json --strict=yes {FILES}",
        f"base.json pass.json --skip-steps many {FILES}",
        f"base.json pass.json {FILES} --format",
        f"base.json {FILES}",
        f"base.json pass.json {FILES} --config absent.toml",
        f"base.json pass.json {FILES} --step-marker (",
        f"base.json pass.json {FILES} --max-exposed soon",
        f"base.json pass.json {FILES} --json base.json",
    ],
)
def test_a_usage_error_touches_no_file(run, arguments):
    for name in NAMES:
        Path(name).write_text("mine")
    assert run("gate", *arguments.split())[0] == 2
    assert [Path(name).read_text() for name in NAMES] == ["mine"] * 4


@pytest.mark.parametrize(("candidate", "code"), [("pass.json", 0), ("other-link.json", 2)])
def test_a_crash_leaves_no_earlier_verdict(run, monkeypatch, candidate, code):
    assert run("gate", "base.json", candidate, *FILES.split())[0] == code
    monkeypatch.setattr("overlaptrace.api.gate", None)
    assert run("gate", "base.json", "pass.json", *FILES.split())[0] == 2
    assert [name for name in NAMES if Path(name).exists()] == []


def test_a_crash_removes_nothing_but_a_verdict(run, monkeypatch):
    Path("notes.md").write_text("### Gate\n\nMy notes on it")
    monkeypatch.setattr("overlaptrace.api.gate", None)
    assert run("gate", "base.json", "pass.json", "--markdown", "notes.md")[0] == 2
    assert Path("notes.md").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (f"gate base.json pass.json {FILES}", NAMES),
        ("compare base.json pass.json --html v.html", ["v.html"]),
        ("export trace.json -o . --format perfetto", ["perfetto.json"]),
    ],
)
def test_files_are_written_though_nobody_reads_the_output(saved, arguments, names):
    simple(0, 2).write(saved / "trace.json")  # A missing rank gives a warning to print.
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "overlaptrace", *arguments.split()]
    code = subprocess.call(command, stdout=writing, stderr=writing)
    os.close(writing)
    assert (code, [name for name in names if not Path(name).exists()]) == (141, [])


def test_help_removes_nothing(run):
    run("gate", "base.json", "pass.json", "--json", "v.json")
    assert run("gate", "--json", "v.json", "--help")[0] == 0
    assert Path("v.json").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        "base.json --json pass.json",
        "base.json pass.json --json trace.json --nonsense",
        "base.json pass.json --junit link.json --nonsense",
        "notes.txt pass.json --markdown notes.txt",
        "base.json pass.json --config=notes.txt --markdown notes.txt",
    ],
)
def test_traces_and_inputs_are_never_removed(run, saved, arguments):
    Path("link.json").symlink_to(simple().write(saved / "trace.json"))
    Path("notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in saved.glob("*.*") if path.is_file()}
    assert run("gate", *arguments.split())[0] == 2
    assert {path: path.read_bytes() for path in before} == before


def test_an_output_inside_an_input_folder_is_written_again(run, saved):
    simple().write(saved / "a" / "trace.json")
    arguments = "gate", "a", "a", "--json", "a/v.json"
    assert [run(*arguments)[0], run(*arguments, "--min-overlap", 99)[0]] == [0, 1]
    assert json.loads(Path("a/v.json").read_text())["verdict"] == "regression"
