"""Runs of different commits are not pooled in silence."""

import json

import pytest

import overlaptrace
from tests.traces import codes, simple


@pytest.mark.parametrize(
    ("second", "warnings", "commit"),
    [("b" * 40, {"different_commits"}, None), ("a" * 40, set(), "a" * 40), (None, set(), "a" * 40)],
)
def test_pooled_runs(tmp_path, second, warnings, commit):
    for name, own in {"one": "a" * 40, "two": second}.items():
        simple().write(tmp_path / name / "launch-0" / "t.json")
        manifest = json.dumps({"format_version": 1, "git_commit": own})
        (tmp_path / name / "manifest.json").write_text(manifest, encoding="utf-16")
    for paths in ([tmp_path], [tmp_path / "one/launch-0", tmp_path / "two/launch-0"]):
        analysis = overlaptrace.analyze(paths)
        assert (codes(analysis), analysis.source.git_commit) == (warnings, commit)
