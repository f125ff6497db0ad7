"""Releases of nsys that lack options which later ones have."""

import sys

import pytest

import overlaptrace
from tests.conftest import ROOT
from tests.profiling.commands import nsight_report

# It answers as 2024.3 does, and leaves the work to the installed release.
OLD = """#!/bin/sh
case "$*" in
  *--help*) "{nsys}" "$@" | grep -v -e --include-json -e --cuda-event-trace; exit ;;
  *--include-json*|*--cuda-event-trace*) echo "unrecognised option" >&2; exit 1 ;;
esac
exec "{nsys}" "$@"
"""


@pytest.mark.slow
def test_a_job_is_recorded_and_its_report_read(cli, tmp_path, monkeypatch, nsys):
    (tmp_path / "nsys").write_text(OLD.format(nsys=nsys))
    (tmp_path / "nsys").chmod(0o755)
    monkeypatch.setenv("OVERLAPTRACE_NSYS", str(tmp_path / "nsys"))
    options = ("--profiler", "nsight", "--sync-events", "--skip", 2, "--steps", 3, "--out", "run")
    job = (sys.executable, ROOT / "tests/profiling/job.py", 10**9)
    code, _, err = cli("record", *options, "--stop", "--", *job)
    assert code == 0, err
    assert overlaptrace.analyze(nsight_report(tmp_path / "run", "rank-0", err)).summary.steps == 3
