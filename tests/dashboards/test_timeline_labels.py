"""A timeline's labels, links and details panel follow what it shows."""

import pytest
from playwright.sync_api import expect

from dashboards import report as report_module
from overlaptrace.support.text import duration
from tests.dashboards.pages import (
    COMM_LANE,
    address,
    callouts,
    chosen,
    position,
    report,
    result_of,
    shown_range,
)
from tests.dashboards.traces import ALL_REDUCE, COMM, COMPUTE, GEMM, Kernel, schedule, write_trace

pytestmark = pytest.mark.slow


def steps_listed(view):
    shown_range(view)
    return view.get_by_label("Step", exact=True).locator("option").all_inner_texts()


def test_a_link_gives_the_time_of_the_axis_and_says_what_it_marked(
    visit, straggling_page, straggling
):
    view = visit(straggling_page)
    finding = result_of("explain", straggling)["findings"][0]
    moment, panel = finding["evidence"][0], view.locator(".selection")
    link, offset = view.locator(".findings [data-jump]").first, duration(moment["offset_ns"])
    expect(link).to_have_text(f"rank {moment['rank']}, {offset} into step {moment['step']}")
    for move in (link.click, view.page.reload):
        move()
        expect(panel).to_contain_text(f"Evidence for: {finding['message']}")
        expect(panel).to_contain_text(offset)
        zero = f"from rank {moment['rank']}'s step start"
        expect(view.locator(".axis")).to_have_attribute("data-zero", zero)

    for each in view.locator("[data-jump][title]").all():
        each.dispatch_event("click")
        shown_range(view)
        when = each.get_attribute("title").partition(", ")[2].split()
        assert " ".join(when[:2]) in panel.locator("ul").inner_text()

    view.locator("[data-table=path] [data-jump]").first.click()
    (callout,) = callouts(view)
    assert callout.startswith("On the critical path: host, ")
    assert "DataLoader" in callout


def test_labels_and_the_panel_follow_the_view(visit, blocking, tmp_path):
    view = visit(report(tmp_path / "page.html", blocking), address="#run-0?rank=1&step=1")
    panel, panes, rank = map(view.locator, (".selection", ".panes", "[aria-label=Rank]"))
    view.locator(".pane canvas").click(position=position(view, 800, COMM_LANE))
    expect(panel).to_contain_text("all_reduce on rank 1")
    rank.select_option("0")
    expect(panel).to_contain_text("all_reduce on rank 0")
    expect(panel).to_contain_text("Duration 110 µs")

    for key in ["+"] + ["ArrowRight"] * 9:
        panes.press(key)
    assert shown_range(view) == pytest.approx((150, 650))
    assert chosen(view, "Step") == ["step 2 (job's most exposed)"]
    assert address(view)["step"] == "2"
    expect(view.locator(".pane header")).to_contain_text("Step 2: 1.00 ms, with 320 µs exposed")
    expect(view.locator(".axis")).to_have_attribute("data-steps", "2")
    expect(panel).to_have_text("The mark is out of view. Go to it")
    panel.get_by_role("button").click()
    assert address(view)["step"] == "1"
    expect(panel).to_contain_text("Starts at 750 µs")

    panes.press("n")
    expect(panel).to_contain_text("all_gather on rank 0 Label fetch weights", use_inner_text=True)
    rank.select_option("1")
    expect(panel).to_have_text("The mark is on rank 0, which is not shown. Show rank 0")
    panel.get_by_role("button").click()
    expect(panel).to_contain_text("Starts at 300 µs")


def test_no_step_is_called_the_most_exposed_without_cause(visit, tmp_path):
    """Rank 1 did not record step 2, so a sum over ranks would make that the least exposed."""
    for rank, lates in enumerate([(0, 10, 50), (0, 10)]):
        steps = [schedule(late=late) for late in lates]
        write_trace(tmp_path / "uneven" / f"rank-{rank}.json", steps, rank, 2)
    view = visit(report(tmp_path / "a.html", tmp_path / "uneven"), address="#run-0?rank=0&step=0")
    assert steps_listed(view)[1:3] == [
        "step 1 (job's median exposed time)",
        "step 2 (job's most exposed)",
    ]
    view.get_by_label("Add a rank").select_option("1")
    shown_range(view)
    view.get_by_label("Step", exact=True).select_option("2")
    expect(view.locator(".pane header").last).to_contain_text("Step 2 of rank 1 was not recorded.")

    alike = write_trace(tmp_path / "alike.json", [schedule()] * 3)
    assert "most exposed" not in " ".join(steps_listed(visit(report(tmp_path / "b.html", alike))))


def test_a_step_that_was_left_out_is_said_to_be(visit, tmp_path, monkeypatch):
    compute = [Kernel(GEMM, COMPUTE, 10 + 5 * at, 4) for at in range(200)]
    steps = [[*compute, Kernel(ALL_REDUCE, COMM, 1010, 100 + at)] for at in range(21)]
    trace = write_trace(tmp_path / "trace.json", steps, step_length=2000)
    monkeypatch.setattr(report_module, "_TIMELINE_BYTES", 12_000)
    view = visit(report(tmp_path / "page.html", trace), address="#run-0?rank=0&step=15")
    expect(view.locator(".missing")).to_have_text(
        "Step 15 of rank 0 was left out to keep this file small. Step 10 is shown instead."
    )
    assert any(text.endswith("(left out)") for text in steps_listed(view))
    view.get_by_label("Step", exact=True).select_option("20")
    expect(view.locator(".missing")).to_be_hidden()
    view.page.evaluate("location.hash = '#run-0?rank=0&step=99'")
    expect(view.locator(".missing")).to_contain_text("Step 99 of rank 0 was not recorded.")
