"""Saved results and run folders outlive the release that wrote them."""

import json
import shutil
from statistics import mean

import pytest

from tests.conftest import ROOT

V1 = ROOT / "tests" / "fixtures" / "v1"


def test_a_saved_result_stands_in_for_its_run(run):
    status, out, _ = run("gate", V1 / "result.json", V1 / "run", "--format", "json")
    result = json.loads(out)
    # Every rank has two steps, whose median is their mean.
    ranks = json.loads((V1 / "result.json").read_text())["ranks"]
    exposed_ns = mean(step["exposed_ns"] for rank in ranks for step in rank["steps"])
    assert (status, result["basis"]) == (0, "launches")
    assert result["base"]["exposed_ns"] == pytest.approx(exposed_ns)
    assert result["candidate"]["exposed_ns"] == pytest.approx(exposed_ns, rel=0.01)
    assert result["candidate"]["source"]["link"] == {"bytes_per_s": 5e6}


@pytest.mark.parametrize(
    ("side", "file", "key"),
    [
        ("result.json", "result.json", "schema_version"),
        ("run", "run/manifest.json", "format_version"),
    ],
)
def test_a_newer_version_is_refused(run, tmp_path, side, file, key):
    copy = shutil.copytree(V1, tmp_path / "copy")
    (copy / file).write_text((V1 / file).read_text().replace(f'"{key}": 1', f'"{key}": 99'))
    status, _, err = run("gate", V1 / "result.json", copy / side)
    assert status == 2
    assert "version 99" in err
    assert "Upgrade" in err


def test_a_cut_off_trace_is_refused_also_through_a_saved_result(run, tmp_path):
    copy = shutil.copytree(V1 / "run", tmp_path / "run")
    trace = copy / "launch-1" / "rank-0.json.gz"
    trace.write_bytes(trace.read_bytes()[:-1500])
    (tmp_path / "saved.json").write_text(run("analyze", copy, "--format", "json")[1])
    for candidate in (copy, tmp_path / "saved.json"):
        status, _, err = run("gate", V1 / "result.json", candidate)
        assert status == 2
        assert "is cut off" in err


@pytest.mark.slow
def test_the_dashboard_carries_the_verdict(run, tmp_path):
    page = tmp_path / "gate.html"
    status, *_ = run("gate", V1 / "result.json", V1 / "run", "--min-overlap", 99, "--html", page)
    assert status == 1
    assert "Budget: overlap is" in page.read_text()
