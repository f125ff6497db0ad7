"""Modules and lines, kinds of step, the mark of an emulated run, and pages on a phone."""

import shutil

import pytest
from playwright.sync_api import expect

from overlaptrace.model.results import Emulation
from overlaptrace.output.render.data import to_json
from overlaptrace.runs.manifest import Manifest
from overlaptrace.support.text import duration, percent
from tests.analysis.test_user_code import layers
from tests.dashboards.pages import report, result_of, rows, run, shown_view, text_of
from tests.dashboards.traces import schedule, write_trace
from tests.simulator import DDP, simulate
from tests.simulator.jobs.serving import Server

pytestmark = pytest.mark.slow

CLIPPED = """() => [...document.querySelectorAll(".view:not([hidden]) .scroll")]
    .filter(frame => frame.scrollWidth > frame.clientWidth + 1)
    .map(frame => frame.firstElementChild.dataset.table)"""


def test_exposed_time_by_module_and_line_is_that_of_explain(visit, blocking, tmp_path):
    trace = layers().write(tmp_path / "trace.json")
    view, explained = visit(report(tmp_path / "page.html", trace)), result_of("explain", trace)
    for by in ("module", "source"):
        assert [(row[0], row[-2]) for row in rows(view, f"by-{by}")] == [
            (each[by] or "-", duration(each["exposed_ns"] / explained["rank_steps"]))
            for each in explained[f"by_{by}"]
        ]
    assert rows(view, "by-source")[0][0] == "mlp.py:26"
    assert "by module" not in text_of(report(tmp_path / "plain.html", blocking))


def test_each_kind_of_step_has_a_tab_with_its_own_figures(visit, tmp_path):
    traces = simulate(Server(ranks=2)).write(tmp_path / "server")
    view, kinds = (
        visit(report(tmp_path / "page.html", traces)),
        result_of("analyze", traces)["kinds"],
    )
    typical = {own["source"]["step_kind"]: own["summary"]["typical"] for own in kinds}
    assert [(row[0], *row[3:6]) for row in rows(view, "kinds")] == [
        (kind, duration(own["step_ns"]), duration(own["exposed_ns"]), percent(own["overlap_pct"]))
        for kind, own in typical.items()
    ]
    step_time = view.locator("[data-figure=step-time]")
    expect(step_time).to_have_text(duration(typical["decode"]["step_ns"]))
    view.get_by_role("link", name="prefill").click()
    expect(step_time).to_have_text(duration(typical["prefill"]["step_ns"]))


def test_an_emulated_run_is_marked_on_every_view(visit, tmp_path):
    emulation = Emulation(world_size=8, rank=0, links=["1GB/s"], link_digest="0")
    for name in "ab":
        write_trace(tmp_path / name / "launch-0/rank-0.json", [schedule()] * 2, world_size=8)
        manifest = Manifest(profiler="torch", emulation=emulation, profiled_ranks=[0])
        (tmp_path / name / "manifest.json").write_text(to_json(manifest))
    a, b, page = tmp_path / "a", tmp_path / "b", tmp_path / "page.html"
    mark = "Emulated rank 0 of 8 on 1GB/s."
    for views, arguments in [
        (1, ("report", "--history", a, b, "-o")),
        (1, ("predict", a, "--link", "2x", "--html")),
        (3, ("gate", a, b, "--html")),
    ]:
        run(*arguments, page)
        assert text_of(page).count(mark) == views
    view = visit(page)
    view.locator(".candidate").scroll_into_view_if_needed()
    expect(view.locator(".emulated")).to_be_in_viewport()
    real = shutil.copytree(a / "launch-0", tmp_path / "real")
    assert "Emulated in part" in text_of(report(page, a, real))
    assert "Emulated" not in text_of(report(page, real))


def test_the_drift_that_the_gate_took_out_is_on_its_page_and_in_a_comparison(visit, tmp_path):
    sides = [
        simulate(DDP(ranks=2, layers=4, steps=3, **more)).write(tmp_path / name)
        for name, more in (("base", {}), ("candidate", {"slow_gpu": {0: 1.04, 1: 1.04}}))
    ]
    result = result_of("gate", *sides, "--html", tmp_path / "gate.html")
    check, view = result["checks"][2], visit(tmp_path / "gate.html")
    assert rows(view, "checks")[2][4] == duration(check["drift"], signed=True)
    words = f"Drift taken out: {percent(result['drift']['compute_pct'], signed=True, decimals=1)}"
    expect(view.locator(".reason")).to_contain_text(words)
    assert view.locator(".reason").inner_text().split("\n")[-1] in text_of(
        report(tmp_path / "both.html", *sides)
    )


def test_on_a_phone_no_table_is_cut_off(visit, blocking, overlapped, tmp_path):
    view = visit(report(tmp_path / "page.html", overlapped, blocking), width=360)
    step_time = view.locator("[data-table=sides] [data-check=step_time]").last
    expect(step_time).to_have_attribute("data-title", "Step time")
    view.page.wait_for_function(f"({CLIPPED})().length === 0")
    view.page.get_by_role("navigation").get_by_text("blocking").click()
    expect(shown_view(view.page).locator(".folded [data-table=collectives]")).to_be_visible()
    view.page.wait_for_function(f"({CLIPPED})().length === 0")
    view.page.set_viewport_size({"width": 1400, "height": 900})
    expect(view.locator(".folded")).to_have_count(0)


def test_on_a_phone_the_heatmap_keeps_the_worst_step_and_a_tap_reads_it(browser, tmp_path):
    folder = tmp_path / "run"
    for rank in range(2):
        steps = [schedule(late=90 * ((rank, step) == (1, 101))) for step in range(200)]
        write_trace(folder / f"rank-{rank}.json", steps, rank, 2)
    size = {"width": 360, "height": 800}
    with browser.new_context(viewport=size, has_touch=True, is_mobile=True) as phone:
        page = phone.new_page()
        page.goto(report(tmp_path / "page.html", folder).as_uri())
        view = shown_view(page)
        chart = view.locator("[data-chart=heatmap]")
        cells = chart.evaluate("chart => chart.data[0].z")[1]
        assert len(cells) < 80
        chart.scroll_into_view_if_needed()
        x, y = chart.evaluate(
            """({_fullLayout: {xaxis, yaxis}}, at) =>
                [xaxis._offset + xaxis.l2p(at), yaxis._offset + yaxis.l2p(1)]""",
            cells.index(390),
        )
        chart.tap(position={"x": x, "y": y})
        expect(page.locator("#tooltip")).to_contain_text("rank 1, step 101")
        assert "step=101" not in page.url
        chart.tap(position={"x": x, "y": y})
        page.wait_for_url("**step=101*")
