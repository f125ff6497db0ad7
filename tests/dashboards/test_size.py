"""What a page keeps when it cannot keep everything."""

from contextlib import ExitStack
from hashlib import sha256

import pytest
from playwright.sync_api import expect

from dashboards import detail as detail_module
from dashboards import report as report_module
from dashboards.detail import keep_detail
from dashboards.ranks import Ranks
from dashboards.runs import Owner, read_run
from dashboards.steps import step_grid
from overlaptrace.model.settings import Settings
from overlaptrace.output.render.data import to_json
from tests.dashboards.pages import COMM_LANE, chosen, hover, point_at, report, shown_range
from tests.dashboards.traces import (
    ALL_REDUCE,
    COMM,
    COMPUTE,
    EPOCH,
    GEMM,
    Kernel,
    write_run,
    write_trace,
)
from tests.regression.results import MS, Step, analysis

pytestmark = pytest.mark.slow

LONG_STEP = 20_000


def busy_step(exposed, kernels=200, name=lambda position: GEMM):
    compute = [Kernel(name(at), COMPUTE, 10 + 5 * at, 4, "layer") for at in range(kernels)]
    return [*compute, Kernel(ALL_REDUCE, COMM, 10 + 5 * kernels, exposed, "sync")]


def detail_of(path, most_bytes):
    """What is kept, and the links that the tables would have."""
    with ExitStack() as stack:
        run = read_run([path], Settings(), stack)
        ranks = Ranks(run.explained)
        scenes = [ranks.scene(each.longest) for each in run.explanation.exposed]
        assert scenes
        return keep_detail(run, ranks, [ranks.opening], scenes, [], most_bytes), scenes


def test_the_worst_and_the_typical_step_are_kept_whole(tmp_path):
    # Step 17 has the most exposed time, and step 29 the median.
    steps = [busy_step(exposed) for exposed in [50] * 17 + [900] + [500] * 11 + [300] + [500] * 5]
    path = write_trace(tmp_path / "trace.json", steps, step_length=LONG_STEP)
    detail, places = detail_of(path, 14_000)
    (track,) = detail.tracks.values()
    assert len(track.packed) <= 14_000
    assert 2 * 201 <= track.kept_rows < track.rows == 35 * 201
    for step in (17, 29):
        start = (EPOCH + step * LONG_STEP) * 1000
        assert any((track.kept.starts <= start) & (track.kept.ends >= start + LONG_STEP * 1000))
    assert all(map(detail.link, places))


@pytest.mark.parametrize(
    "name", [lambda at: GEMM, lambda at: sha256(str(at).encode()).hexdigest()], ids=["one", "many"]
)
def test_one_huge_step_keeps_its_evidence_whatever_its_names(tmp_path, name):
    path = write_trace(tmp_path / "trace.json", [busy_step(900, 3000, name)], step_length=LONG_STEP)
    detail, places = detail_of(path, 8000)
    (track,) = detail.tracks.values()
    assert len(track.packed) <= 8000
    assert 20 < track.kept_rows < track.rows
    assert all(map(detail.link, places))


def test_many_ranks_keep_the_worst_and_say_what_is_left_out(visit, tmp_path, monkeypatch):
    folder = write_run(tmp_path / "run", ranks=8)
    monkeypatch.setattr(report_module, "_TIMELINE_BYTES", 60_000)
    detail, _ = detail_of(folder, 60_000)
    assert detail.roles == {Owner(0, 7, 0): "most exposed", Owner(0, 3, 0): "median"}
    view = visit(report(tmp_path / "page.html", folder))
    expect(view.locator(".left-out")).to_contain_text("3 of 8 timelines")
    expect(view.locator("[data-table=ranks] .not-kept")).to_have_count(5)
    expect(hover(view, 800, COMM_LANE, pane=-1)).to_contain_text("Duration150 µs")
    kept = {int(text.split()[1]) for text in view.locator(".pane option").all_inner_texts()}
    missing = min(set(range(8)) - kept)
    expect(point_at(view.locator("[data-chart=heatmap]"), 0, missing)).to_contain_text("left out")
    view.locator(
        "[data-table=ranks] tr", has=view.page.get_by_role("cell", name="3", exact=True)
    ).click()
    expect(view.locator(".pane option:checked").last).to_have_text("rank 3 (median)")


def test_a_comparison_of_many_launches_opens_on_whole_steps(visit, tmp_path, monkeypatch):
    """An even share of the room would hold a third of one step of each timeline."""
    for variant, calls in (("a", 1), ("b", 2), ("c", 3)):
        step = busy_step(300, 600)
        step += [Kernel(ALL_REDUCE, COMM, 5000 + 400 * at, 300, "sync") for at in range(calls)]
        for launch in range(3):
            for rank in range(2):
                path = tmp_path / variant / f"launch-{launch}" / f"rank-{rank}.json"
                write_trace(path, [step] * 4, rank, 2, step_length=LONG_STEP)
    monkeypatch.setattr(report_module, "_TIMELINE_BYTES", 90_000)
    monkeypatch.setattr(detail_module, "_LEAST_TRACK_BYTES", 2000)
    view = visit(report(tmp_path / "page.html", *(tmp_path / name for name in "abc")))
    expect(view).to_contain_text("Some detail was left out")
    assert shown_range(view) == (0, LONG_STEP)
    steps = chosen(view, "Step")
    assert len(steps) == 3
    assert not any("in part" in text for text in steps)


def test_one_bad_rank_shows_among_a_thousand(visit, tmp_path):
    ranks = [[Step(exposed=rank / 7 + step) for step in range(3)] for rank in range(1000)]
    ranks[537] = [Step(exposed=500)] * 3
    saved = tmp_path / "saved.json"
    saved.write_text(to_json(analysis([ranks])))
    page = report(tmp_path / "page.html", saved)
    assert page.stat().st_size < 12e6
    view = visit(page)
    tooltip = point_at(view.locator("[data-chart=heatmap]"), 1, 53)
    expect(tooltip).to_contain_text("rank 537, step 1")
    expect(tooltip).to_contain_text("Exposed500 ms")
    expect(view.locator("[data-table=ranks] td").first).to_have_text("537")


def test_too_many_cells_keep_the_most_exposed_steps():
    ranks = [[Step(exposed=value + rank) for value in (1, 9, 3, 7)] for rank in range(2)]
    grid = step_grid(analysis([ranks]).ranks, most_cells=4)
    assert (grid.columns, grid.all_columns) == ([(0, 1), (0, 3)], 4)
    assert grid.data()["cells"]["exposed"] == [[9 * MS, 7 * MS], [10 * MS, 8 * MS]]
