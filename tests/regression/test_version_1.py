"""Saved results and run folders outlive the release that wrote them."""

import json
import shutil
from statistics import mean

import pytest
from msgspec.structs import replace

import overlaptrace
from overlaptrace.output.render.data import to_json
from tests.conftest import ROOT
from tests.traces import codes

V1 = ROOT / "tests" / "fixtures" / "v1"

# `analyze run --format json` before the first release, in the first, and in the second.
SAVED = ["result.json", "result-with-rows.json", "result-with-budget.json"]


@pytest.fixture(scope="module")
def fresh():
    return overlaptrace.analyze(V1 / "run")


@pytest.mark.parametrize("name", SAVED)
def test_what_is_filled_in_is_what_the_traces_give_and_the_rest_stays_unknown(fresh, name):
    loaded = overlaptrace.analyze(V1 / name)
    assert replace(loaded.summary, budget=None) == replace(fresh.summary, budget=None)
    gaps = [[s.gap_ns for entry in own.ranks for s in entry.steps] for own in (loaded, fresh)]
    assert gaps[0] == gaps[1]
    assert gaps[0].count(None) == len(gaps[0]) / 2  # The first of each rank's two steps.
    calls = {each.calls for entry in loaded.ranks for each in entry.operations}
    if name == "result-with-budget.json":
        assert (loaded.summary.budget, codes(loaded)) == (fresh.summary.budget, codes(fresh))
    else:
        assert (loaded.summary.budget, loaded.kernels, calls) == (None, [], {None})
        assert codes(loaded) == codes(fresh) | {"left_out"}


@pytest.mark.parametrize("name", SAVED)
def test_a_migrated_result_can_be_saved_and_loaded_again(tmp_path, name):
    loaded = overlaptrace.analyze(V1 / name)
    (tmp_path / name).write_text(to_json(loaded))
    assert overlaptrace.analyze(tmp_path / name) == loaded


@pytest.mark.parametrize("name", SAVED)
def test_a_page_shows_a_step_budget_only_if_one_was_measured(run, tmp_path, name):
    assert run("report", V1 / name, "-o", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    assert ("<h2>Step budget" in page) == (name == "result-with-budget.json")


def test_a_step_that_begins_at_time_zero_gives_the_next_its_gap(tmp_path):
    saved = json.loads((V1 / "result.json").read_text())
    first, second = saved["ranks"][0]["steps"]
    first["start_ns"], second["start_ns"] = 0, first["duration_ns"] + 70
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    assert overlaptrace.analyze(tmp_path / "saved.json").ranks[0].steps[1].gap_ns == 70


def test_a_number_of_calls_is_no_limit_on_rows_because_the_base_counts_only_those(fresh):
    ranks = [
        replace(entry, steps=[replace(step, comm_rows=1000) for step in entry.steps])
        for entry in fresh.ranks
    ]
    result = overlaptrace.gate(V1 / SAVED[1], replace(fresh, ranks=ranks), max_calls=999)
    assert result.verdict == "pass"


def test_a_damaged_summary_is_refused(run, tmp_path):
    saved = json.loads((V1 / "result.json").read_text())
    saved["summary"]["comm_ns"] = "much"
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    status, _, err = run("analyze", tmp_path / "saved.json")
    assert (status, "saved.json: its summary is damaged" in err) == (2, True)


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
