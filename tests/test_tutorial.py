"""The tutorial's commands, run as written, print what it shows and end with its verdicts.

In place of each `record` stands the frozen recording that the same command made.
"""

import shutil

import pytest

from tests.conftest import ROOT
from tests.recordings.catalogue import EXAMPLES, FROZEN
from tests.test_recipes import WIDTH, examples, first_missing
from tests.traces import cli


def copy_recording(arguments, folder):
    out = arguments[arguments.index("--out") + 1]
    name = out.replace("runs/", "tutorial-")
    example = EXAMPLES[name]
    assert arguments == ["record", *example.options.split(), "--out", out, "--", *example.command]
    shutil.copytree(FROZEN / name, folder / out)


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", WIDTH)
    statuses = []
    for arguments, shown in examples(ROOT / "docs/tutorial.md"):
        if arguments[0] == "record":
            copy_recording(arguments, tmp_path)
            continue
        done = cli(*arguments, cwd=tmp_path)
        assert first_missing(shown, done.stdout) is None, done.stdout
        statuses.append((arguments[0], done.returncode))
    assert statuses == [
        ("analyze", 0),
        ("explain", 0),
        ("predict", 0),
        ("gate", 0),  # The fix passes,
        ("gate", 1),  # and undoing it is a regression.
        ("report", 0),
    ]
    assert (tmp_path / "runs/before.html").stat().st_size > 10_000
