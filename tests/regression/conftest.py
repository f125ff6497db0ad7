import pytest

from overlaptrace.model.results import Link
from overlaptrace.output.render.data import to_json
from tests.regression.results import overlaps
from tests.traces import cli


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Works in a folder of saved results: against base.json, one for each verdict."""
    sides = {
        "base": (58, 62, 60, 59, 61),
        "pass": (59, 61, 60, 62, 58),
        "regression": (38, 42, 40, 39, 41),
        "inconclusive": (45, 65, 55, 50, 60),
    }
    for name, values in sides.items():
        result = overlaps(*values, name=name, link=Link(bytes_per_s=1e8))
        (tmp_path / f"{name}.json").write_text(to_json(result))
    (tmp_path / "other-link.json").write_text(to_json(overlaps(*sides["base"])))
    (tmp_path / ".git").mkdir()  # Ends the search for settings.
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run():
    """Runs the command line, and returns its exit code, output and errors."""

    def run(*arguments):
        done = cli(*arguments)
        return done.returncode, done.stdout, done.stderr

    return run
