"""The page of one run, in a browser."""

import json
import re

import pytest
from playwright.sync_api import expect

from dashboards.packing import told_apart
from dashboards.page import _STATIC
from overlaptrace.support.text import duration, percent
from tests.dashboards.pages import (
    COMM_LANE,
    COMPUTE_LANE,
    EXPOSED_LANE,
    chosen,
    copied_by,
    hover,
    point_at,
    position,
    report,
    result_of,
    rows,
    save_result,
    shown_range,
    shown_view,
    text_of,
)
from tests.dashboards.traces import ALL_REDUCE, COMM, COMPUTE, GEMM, Kernel, schedule, write_trace

pytestmark = pytest.mark.slow
# Its reductions are 40 µs shorter than rank 1's, so it is the last to arrive.
RANK_0 = "rank 0 (straggler)"


@pytest.fixture(scope="module")
def page_file(blocking, tmp_path_factory):
    return report(tmp_path_factory.mktemp("pages") / "run.html", blocking)


def figures(view):
    return view.locator("[data-figure]").all_inner_texts()


def test_the_first_screen_has_the_figures_worked_out_by_hand(visit, page_file):
    view = visit(page_file)
    # Of 430 µs of communication in the mean step, 100 µs are hidden.
    assert figures(view) == ["23.26 %", "330 µs", "1.00 ms"]
    parts = view.locator("[data-part] b").all_inner_texts()
    assert parts == ["450 µs", "330 µs", "220 µs"]
    causes = view.locator(".causes li")
    expect(causes.nth(0)).to_contain_text("fetch weights")
    assert causes.locator(".number").all_inner_texts() == ["200 µs", "130 µs"]
    expect(view.locator(".findings li").first).to_be_in_viewport()

    # Collectives: exposed and total time a step, calls, size, then waiting and transfer a call.
    assert rows(view, "collectives")[1][1:7] == [
        "130 µs",
        "130 µs",
        "6",
        "n/a",
        "20.0 µs",
        "110 µs",
    ]
    header = view.locator("[data-table=collectives] th", has_text="Calls")
    for order, calls in (("descending", ["12", "6"]), ("ascending", ["6", "12"])):
        header.get_by_role("button").press("Enter")
        expect(header).to_have_attribute("aria-sort", order)
        assert [row[3] for row in rows(view, "collectives")] == calls


def test_the_timeline_draws_describes_and_moves(visit, page_file):
    view = visit(page_file, address="#run-0?rank=1&step=1")
    assert chosen(view, "Rank") == ["rank 1 (most exposed)"]
    assert chosen(view, "Step") == ["step 1 (job's median exposed time)"]
    assert shown_range(view) == (0, 1000)

    def colour(time, lane):
        return view.locator(".pane canvas").evaluate(
            "(canvas, {x, y}) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]",
            position(view, time, lane),
        )

    assert colour(290, COMPUTE_LANE) == [0x5B, 0x9F, 0xE3, 255]
    assert colour(490, COMM_LANE) == [0xF7, 0xC1, 0x43, 255]
    # Its reduction takes 40 µs longer than rank 0's, so for that long it waits.
    assert colour(753, COMM_LANE) == [0xB7, 0x9C, 0xF2, 255]
    assert colour(897, COMM_LANE) == [0xF7, 0xC1, 0x43, 255]
    assert colour(490, EXPOSED_LANE) == [0xC0, 0x17, 0x4F, 255]
    assert colour(200, EXPOSED_LANE) == [0, 0, 0, 0]
    view.page.get_by_role("button", name="Dark theme").click()
    assert colour(490, EXPOSED_LANE) == [0xF0, 0x47, 0x7E, 255]

    tooltip = hover(view, 600, COMPUTE_LANE)
    expect(tooltip.locator("b")).to_have_text("cutlass::gemm_kernel")
    expect(tooltip.locator("p")).to_have_text(GEMM)
    expect(tooltip.locator("dd")).to_have_text(["second layer", "250 µs", "stream 7", "500 µs"])
    expect(hover(view, 200, COMM_LANE)).to_contain_text("Exposed0 ns")
    expect(hover(view, 800, COMM_LANE)).to_contain_text("Exposed150 µs")

    view.locator(".pane canvas").click(position=position(view, 600, COMPUTE_LANE))
    assert copied_by(view.get_by_role("button", name="Copy name")) == GEMM

    # The keys work with the focus still on the button, and a tooltip does not outlive its view.
    view.get_by_role("button", name="Zoom in").click()
    assert shown_range(view) == (250, 750)
    expect(hover(view, 600, COMPUTE_LANE)).to_be_visible()
    lanes = view.page.keyboard
    for key, edges in (("ArrowRight", (350, 850)), ("-", (100, 1100)), ("0", (0, 1000))):
        lanes.press(key)
        assert shown_range(view) == edges
    expect(tooltip).to_be_hidden()
    for middle in (400, 825):
        lanes.press("n")
        assert sum(shown_range(view)) / 2 == middle

    view.get_by_role("button", name="Whole step").click()
    canvas = view.locator(".pane canvas")
    start, end = (position(view, time, COMM_LANE) for time in (600, 400))
    canvas.drag_to(canvas, source_position=start, target_position=end)
    assert shown_range(view) == pytest.approx((200, 1200), abs=2)
    view.page.keyboard.down("Control")
    view.page.mouse.wheel(0, -200)
    expect(view.locator(".range")).not_to_contain_text("1.00 ms shown")
    view.page.keyboard.up("Control")

    first, last = shown_range(view)
    view.get_by_label("Rank", exact=True).focus()
    view.get_by_label("Rank", exact=True).select_option("0")
    assert shown_range(view) == (first, last)
    expect(view.get_by_label("Rank", exact=True)).to_be_focused()
    view.page.keyboard.press("ArrowRight")
    assert shown_range(view)[0] == pytest.approx(first + 0.2 * (last - first))
    assert chosen(view, "Rank") == [RANK_0]
    view.get_by_label("Step", exact=True).select_option("2")
    expect(view.locator(".pane header")).to_contain_text("320 µs exposed")
    expect(hover(view, 800, COMM_LANE)).to_contain_text("Duration120 µs")


def test_findings_rows_and_charts_lead_to_their_moment(visit, page_file, blocking):
    view = visit(page_file)
    explained = result_of("explain", blocking)

    def assert_shows(moment):
        first, last = shown_range(view)
        assert str(moment["rank"]) in [text.split()[1] for text in chosen(view, "Rank")]
        assert chosen(view, "Step")[0].split()[1] == str(moment["step"])
        start, length = moment["offset_ns"] / 1000, (moment["end_ns"] - moment["start_ns"]) / 1000
        assert first < start < start + length < last <= first + 4 * length
        assert last - first < 500
        expect(view.locator(".panes")).to_be_focused()
        expect(view.locator(".pane canvas").last).to_be_in_viewport()

    view.locator(".findings [data-jump]").first.click()
    assert_shows(explained["findings"][0]["evidence"][0])
    view.locator("[data-table=collectives] tbody tr").nth(1).locator("td").first.click()
    assert_shows(explained["collectives"][1]["example"])

    steps = view.locator("[data-chart=steps]")
    expect(point_at(steps, 2, 0.5)).to_contain_text("Exposed340 µs")
    heatmap = view.locator("[data-chart=heatmap]")
    assert heatmap.evaluate("chart => chart.data[0].z") == [[300, 310, 320], [340, 350, 360]]
    expect(point_at(heatmap, 0, 0)).to_contain_text("rank 0, step 0Overlap25.00 %Exposed300 µs")
    view.page.mouse.down()
    view.page.mouse.up()
    expect(view.locator(".pane option:checked")).to_have_text([RANK_0])
    assert chosen(view, "Step") == ["step 0"]
    view.get_by_label("Colour by").select_option("overlap")
    assert heatmap.evaluate("chart => chart.data[0].z[0][0]") == 25

    view.get_by_label("Colour by").press("Tab")
    expect(heatmap).to_be_focused()
    for key in ("ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight"):
        view.page.keyboard.press(key)
    expect(view.page.locator("#tooltip")).to_contain_text("rank 1, step 2")
    view.page.keyboard.press("Enter")
    expect(view.locator(".pane option:checked")).to_have_text(["rank 1 (most exposed)"])
    assert chosen(view, "Step") == ["step 2 (job's most exposed)"]


@pytest.mark.parametrize(
    "name",
    ["kineto/deepseek_dualpipe.json.gz", "kineto/dlrm_8_ranks", "nsight/ddp_2_ranks.sqlite"],
)
def test_real_traces_show_the_numbers_of_their_json(visit, real_page, name):
    page, explained = real_page(name)
    view = visit(page, color_scheme="dark")
    typical, steps = explained["summary"]["typical"], explained["rank_steps"]
    times = [duration(typical[key]) for key in ("exposed_ns", "step_ns")]
    assert figures(view) == [percent(typical["overlap_pct"]), *times]
    assert [row[1] for row in rows(view, "collectives")] == [
        duration(each["exposed_ns"] / steps) for each in explained["collectives"]
    ]
    warnings = " ".join(view.locator(".warnings li").all_text_contents())
    assert all(each["message"] in warnings for each in explained["warnings"] if "files" not in each)
    expect(view.locator(".not-kept")).to_have_count(0)
    expect(view.page.locator("html")).to_have_attribute("data-theme", "dark")


def test_one_step_without_communication_promises_nothing(visit, tmp_path):
    trace = write_trace(tmp_path / "trace.json", [[Kernel(GEMM, COMPUTE, 100, 200)]])
    view = visit(report(tmp_path / "page.html", trace))
    assert figures(view) == ["n/a", "n/a", "1.00 ms"]
    expect(view.locator(".warnings")).to_contain_text("communication")
    expect(view.get_by_role("button", name="Next exposed")).to_be_disabled()
    view.locator(".panes").press("n")
    assert shown_range(view) == (0, 1000)


def test_a_saved_result_has_figures_and_says_that_it_has_no_timeline(visit, blocking, tmp_path):
    saved = save_result(tmp_path / "saved.json", blocking, link={"bytes_per_s": 5e7})
    view = visit(report(tmp_path / "page.html", saved))
    assert figures(view) == ["23.26 %", "330 µs", "1.00 ms"]
    assert view.locator(".causes .number").all_inner_texts() == ["200 µs", "130 µs"]
    expect(view).to_contain_text("no timeline")
    expect(view.locator(".subtitle")).to_contain_text("emulated link 50.0 MB/s")
    expect(point_at(view.locator("[data-chart=heatmap]"), 1, 1)).to_contain_text("350 µs")


def test_names_stay_text(visit, tmp_path):
    markup = "</script><img src=x onerror=console.error(1)><!--'\"{{7*7}}"
    folders = [tmp_path / "<i id=injected>a", tmp_path / "<u id=injected>b"]
    for folder, start in zip(folders, (100, 400), strict=True):
        kernels = [
            Kernel(markup, COMPUTE, 100, 200, markup),
            Kernel(ALL_REDUCE + markup, COMM, start, 200, markup),
        ]
        write_trace(folder / "rank-0.json", [kernels] * 2)
    view = visit(report(tmp_path / "page.html", *folders))
    expect(view.locator("h1")).to_contain_text(folders[1].name)
    expect(view.locator("mark span")).to_have_attribute("title", markup)
    expect(hover(view, 100, COMPUTE_LANE).locator("dd").first).to_have_text(markup)
    view.page.get_by_role("link", name=folders[1].name).first.click()
    expect(view).to_have_attribute("data-view", "run-1")
    expect(hover(shown_view(view.page), 500, COMM_LANE)).to_contain_text(ALL_REDUCE + markup)
    expect(view.page.locator("img, #injected")).to_have_count(0)


def test_the_browser_writes_numbers_as_the_terminal_does(browser):
    times = [0, 0.5, 999, 999.5, 1125, 1375, 9994, 9995, 10250, 99950, 112500, 999499, 999500]
    times += [-0.4, -1125, 2.5e9, 4.2e12, *(round(1.37**power) for power in range(80))]
    shares = [0, -0.001, 0.125, 0.375, 99.995, 100, 100 / 3, None]
    page = browser.new_page()
    page.add_script_tag(content=(_STATIC / "format.js").read_text("utf-8").replace("export ", ""))
    assert page.evaluate("times => times.map(duration)", times) == list(map(duration, times))
    assert page.evaluate("shares => shares.map(percent)", shares) == list(map(percent, shares))
    page.close()


def test_causes_never_sum_to_more_than_the_budget(tmp_path):
    """The last reduction is launched after the last step has ended."""
    trace = write_trace(tmp_path / "trace.json", [schedule()] * 3)
    content = json.loads(trace.read_text())
    content["traceEvents"] = [e for e in content["traceEvents"] if e["name"] != "ProfilerStep#2"]
    trace.write_text(json.dumps(content))
    page = report(tmp_path / "page.html", trace)
    assert "Exposed 300 µs" in text_of(page)
    shares = re.findall(r'<b class="number">(.*?)</b>', page.read_text("utf-8"))
    # Of 900 µs: the gathers, the reductions in steps, and the one outside.
    assert shares == ["66.7 %", "22.2 %", "11.1 %"]


def test_kernels_of_one_short_name_are_told_apart():
    kernels = [
        f"void gemm<{size}, {kind}>(int)" for size in (64, 128) for kind in ("half", "float")
    ]
    kernels += ["void gemm<float, 64>(int)", "void relu<float>(int)"]
    names = told_apart(kernels, 44)
    assert len(set(names.values())) == len(kernels)
    assert (names[kernels[0]], names[kernels[-1]]) == ("gemm (64 half)", "relu")
    assert percent(-0.2, signed=True, decimals=0) == "+0 %"
