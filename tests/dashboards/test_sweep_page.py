"""The page of a sweep, against the ranking that `record` prints."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from overlaptrace.cli.experiment import print_experiment
from overlaptrace.model.settings import Settings
from overlaptrace.output.render.data import to_json
from overlaptrace.profiling.experiments.recording import Recorded
from overlaptrace.profiling.launch.supervisor import Variant
from overlaptrace.runs.failures import FailedVariant, write_failures
from overlaptrace.runs.folder import RunFolder
from overlaptrace.runs.manifest import Manifest, read_manifest
from overlaptrace.support.text import duration, percent
from tests.dashboards.pages import point_at, report, result_of, rows, text_of
from tests.dashboards.traces import schedule, write_trace

pytestmark = pytest.mark.slow

CRASH = FailedVariant("MB=400", {"MB": "400"}, "the job exited with 1 after <b>MemoryError.")


def write_sweep(root, steps):
    for value, launches in steps.items():
        folder = root / f"MB={value}"
        for launch, length in enumerate(launches):
            path = folder / f"launch-{launch}" / "rank-0.json"
            write_trace(path, [schedule()] * 2, step_length=length)
        manifest = Manifest(variant=folder.name, profiler="torch", swept={"MB": value})
        (folder / "manifest.json").write_text(to_json(manifest))
    return root


def recorded_ranking(root, capsys):
    variants = [
        Variant(name=each.name, folder=RunFolder(each), manifest=read_manifest(each))
        for each in root.glob("MB=*")
    ]
    print_experiment(Recorded(root, variants, {}, True), Settings(), "json", judges=False)
    return json.loads(capsys.readouterr().out)["variants"]


def test_a_sweep_is_step_time_against_its_value(visit, tmp_path):
    steps = {"100": [1500, 1520, 1480], "5": [1200, 1210, 1190], "25": [1000, 1030, 970]}
    view = visit(report(tmp_path / "page.html", write_sweep(tmp_path / "sweep", steps)))
    expect(view.locator(".ties")).to_contain_text("MB=25 is the fastest")
    chart = view.locator("[data-chart=sweep]")
    expect(chart.locator(".xtick text")).to_have_text(["5", "25", "100"])
    means, margins = chart.evaluate("chart => [chart.data[0].y, chart.data[0].error_y.array]")
    assert means == pytest.approx([1.2, 1.0, 1.5])
    # Student's t for 2 degrees of freedom is 4.303, and the deviations are 10, 30 and 20 µs.
    assert margins == pytest.approx([4.303 * ms / 3**0.5 for ms in (0.01, 0.03, 0.02)], rel=1e-3)
    expect(point_at(chart, 2, 1.5)).to_contain_text("MB=100Step time1.50 ms")
    chart.press("ArrowRight")
    chart.press("Enter")
    expect(view.locator("h1")).to_have_text("MB=25")


def test_every_variant_has_the_state_that_record_and_the_gate_give(visit, tmp_path, capsys):
    steps = {"1": [900] * 3, "5": [1020] * 3, "25": [1000] * 3, "50": [1000, 1200, 1100]}
    root = write_sweep(tmp_path / "sweep", steps | {"100": [1500] * 3, "200": [900]})
    cut = root / "MB=1/launch-2/rank-0.json"
    cut.write_text(cut.read_text()[:-500])
    (root / "MB=200/launch-0/rank-0.json").write_text("")
    write_failures(root, [CRASH])
    ranking = recorded_ranking(root, capsys)
    view = visit(report(tmp_path / "page.html", root), width=390)
    *shown, crashed = sorted(rows(view, "sweep"), key=lambda row: row[0] == CRASH.name)
    states = ["tied", "tied", "undecided", "slower", "damaged", "failed"]
    assert [row[1] for row in shown] == [row["state"] for row in ranking] == states
    assert [row[0] for row in shown] == [row["name"] for row in ranking]
    assert crashed[:2] == ["MB=400", "failed"]
    ties = view.locator(".ties")
    expect(ties).to_contain_text("MB=25 and MB=5 tie for the fastest.")
    expect(ties).to_contain_text(f"MB=400 failed: {CRASH.reason}")
    expect(ties).to_contain_text(ranking[4]["failure"])
    outcomes = "pass", "inconclusive", "regression"
    for row, own, outcome in zip(shown[1:4], ranking[1:4], outcomes, strict=True):
        check = result_of("gate", root / "MB=25", root / row[0])["checks"][2]
        assert (check["outcome"], check["change_pct"]) == (outcome, own["slower_pct"])
        assert row[3].startswith(duration(check["candidate"]))
        assert row[4] == percent(check["change_pct"], decimals=1)
    chart = view.locator("[data-chart=sweep]")
    assert chart.evaluate("chart => chart.data[0].y") == [None, 1.02, 1, 1.1, 1.5, None, None]
    assert chart.evaluate("chart => chart.data[0].marker.symbol")[1:4] == [*["star"] * 2, "diamond"]


@pytest.mark.parametrize(("left", "zipped"), [(["5"], False), (["5"], True), (["5", "9"], True)])
def test_a_crash_is_shown_beside_one_variant_and_from_an_archive(tmp_path, left, zipped):
    root = write_sweep(tmp_path / "sweep", {value: [1000] for value in left})
    write_failures(root, [CRASH])
    given = shutil.make_archive(root, "zip", tmp_path, "sweep") if zipped else root
    assert f"MB=400 failed: {CRASH.reason}" in text_of(report(tmp_path / "page.html", given))
