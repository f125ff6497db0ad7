"""Once `gate` starts, an output file holds this call's outcome or is gone."""

import json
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
    ],
)
def test_a_mistake_leaves_no_earlier_verdict(run, arguments):
    assert run("gate", "base.json", "pass.json", *FILES.split())[0] == 0
    assert run("gate", *arguments.split())[0] == 2
    assert [name for name in NAMES if Path(name).exists()] == []


def test_a_crash_leaves_no_earlier_verdict(run, monkeypatch):
    run("gate", "base.json", "pass.json", "--json", "v.json")
    monkeypatch.setattr("overlaptrace.regression.gate.judge", None)
    assert run("gate", "base.json", "pass.json", "--json", "v.json")[0] == 2
    assert not Path("v.json").exists()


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


def test_one_refused_output_does_not_leave_the_others_stale(run):
    run("gate", "base.json", "pass.json", "--junit", "v.xml")
    assert run("gate", "base.json", "pass.json", "--json", "base.json", "--junit", "v.xml")[0] == 2
    assert not Path("v.xml").exists()


def test_an_output_inside_an_input_folder_is_written_again(run, saved):
    simple().write(saved / "a" / "trace.json")
    arguments = "gate", "a", "a", "--json", "a/v.json"
    assert [run(*arguments)[0], run(*arguments, "--min-overlap", 99)[0]] == [0, 1]
    assert json.loads(Path("a/v.json").read_text())["verdict"] == "regression"
