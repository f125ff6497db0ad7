"""Ranks on one clock, the critical path, predictions and links to a moment, in a browser."""

import pytest
from playwright.sync_api import expect

from overlaptrace.support.text import duration
from tests.dashboards.pages import (
    GUTTER,
    address,
    callouts,
    chosen,
    copied_by,
    report,
    result_of,
    rows,
    shown_range,
    shown_view,
)
from tests.simulator import Pipeline, simulate

pytestmark = pytest.mark.slow

WAITING = [0xB7, 0x9C, 0xF2, 255]
# The first and last pixel column of a canvas that holds a colour.
COLUMNS_OF = """(canvas, colour) => {
    const {data, width} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const found = new Set();
    for (let at = 0; at < data.length; at += 4) {
        if (colour.every((value, part) => data[at + part] === value)) found.add((at / 4) % width);
    }
    return found.size ? [Math.min(...found), Math.max(...found)] : null;
}"""


def ranks_shown(view):
    return [int(text.split()[1]) for text in chosen(view, "Rank")]


def left_edges(view):
    return view.locator(".callout").evaluate_all("all => all.map(each => each.offsetLeft)")


def test_the_straggler_lies_above_a_rank_that_waits_for_it(visit, straggling_page, straggling):
    view = visit(straggling_page, width=1400)
    assert chosen(view, "Rank")[0] == "rank 2 (straggler)"
    assert rows(view, "ranks")[0][0] == "2 straggler"
    (stats,) = result_of("explain", straggling)["collectives"]
    wait, transfer = (
        duration(stats[key] / stats["matched_calls"]) for key in ("wait_ns", "transfer_ns")
    )
    expect(view.locator(".waits li")).to_contain_text(
        f"Ranks wait {wait}, most of all for rank 2; the transfer takes {transfer}."
    )
    expect(view.locator(".waits li")).to_be_in_viewport()

    view.locator(".waits [data-jump]").click()
    waiter = stats["example"]["rank"]
    assert ranks_shown(view) == [2, waiter]
    late, early = callouts(view)
    assert late.startswith("rank 2 arrives last; transfer ")
    assert early.startswith(f"rank {waiter} waits ")
    assert early.endswith(f" for rank 2; transfer {late.rpartition('transfer ')[2]}")
    waited_ms = float(early.split()[3])
    assert waited_ms == pytest.approx(6, abs=0.5)

    # On the shared axis, and in spite of the clocks, rank 2 arrives as the other's waiting ends.
    view.locator(".panes").press("-")
    first, last = shown_range(view)
    canvases = view.locator(".pane canvas")
    px_per_ms = 1000 * (canvases.first.bounding_box()["width"] - GUTTER) / (last - first)
    arrives, begins = left_edges(view)
    assert (arrives - begins) / px_per_ms == pytest.approx(waited_ms, abs=0.05)
    assert canvases.last.evaluate(COLUMNS_OF, WAITING)[0] == pytest.approx(begins, abs=4)

    # Another rank keeps the zoom, and marks its own part in the same call.
    other, before = 1 - waiter, address(view)
    view.get_by_label("Rank", exact=True).last.select_option(str(other))
    assert shown_range(view) == (first, last)
    assert callouts(view)[1].startswith(f"rank {other} waits ")
    assert address(view) == before | {"rank": f"2,{other}"}

    view.get_by_role("button", name="Remove rank 2").click()
    assert ranks_shown(view) == [other]
    view.get_by_role("button", name="Show rank 2, which came last").click()
    assert ranks_shown(view) == [other, 2]
    view.get_by_label("Add a rank").select_option(str(waiter))
    assert len(callouts(view)) == 3

    # A click on a call marks it on every rank.
    view.locator(".panes").press("Escape")
    assert callouts(view) == []
    height = canvases.last.bounding_box()["height"]
    canvases.last.click(position={"x": begins + 30, "y": height - 50})
    assert callouts(view)[1:] == [late, early]


def test_following_the_straggler_of_a_real_trace_to_its_rank(visit, real_page):
    view = visit(real_page("kineto/dlrm_8_ranks")[0])
    view.locator(".findings ~ details summary").click()
    view.locator("[data-finding=straggler] [data-jump]").click()
    expected = [
        "rank 7 arrives last; transfer 10.0 µs",
        "rank 1 waits 7.62 ms for rank 7; transfer 10.0 µs",
    ]
    assert callouts(view) == expected
    zoom = shown_range(view)
    view.get_by_role("button", name="Remove rank 7").click()
    shown_range(view)
    view.get_by_label("Rank", exact=True).select_option(label="rank 7 (straggler)")
    assert (shown_range(view), callouts(view)) == (zoom, expected[:1])
    expect(view.locator(".callout")).to_be_visible()
    assert "at -" not in " ".join(view.locator("[data-jump]").all_text_contents())


def test_the_first_screen_and_the_path_are_those_of_the_json(visit, straggling_page, straggling):
    view = visit(straggling_page, width=1400)
    explained, predicted = result_of("explain", straggling), result_of("predict", straggling)
    budget = explained["summary"]["budget"]
    assert view.locator("[data-part] b").all_inner_texts() == [
        duration(budget[f"{part}_ns"]) for part in ("compute", "exposed", "copy", "idle")
    ]
    listed = view.locator(".findings li")
    assert listed.count() == len(explained["findings"])
    for row, finding in zip(listed.all(), explained["findings"], strict=True):
        expect(row).to_contain_text(finding["message"])
        if not finding["limit"]:
            expect(row.locator(".gain b")).to_contain_text(duration(finding["predicted_gain_ns"]))
            low, high = map(duration, finding["gain_range_ns"])
            assert (
                row.locator(".gain span").all_text_contents() == [f"{low} to {high}"][: low != high]
            )
    expect(listed.first).to_be_in_viewport(ratio=1)
    exposed = sum(each["exposed_ns"] for each in explained["exposed"] if each["axis"] == "dp")
    each_step = duration(exposed / explained["rank_steps"])
    assert rows(view, "axes") == [["dp", each_step, each_step, ""]]
    expect(view.locator("[data-table=axes] thead")).to_contain_text("Backward")

    path = predicted["critical_path"]
    assert (path[0]["rank"], path[0]["kind"]) == (2, "host")
    view.locator("[data-table=path] [data-jump]").first.click()
    assert ranks_shown(view) == [2]
    first, last = shown_range(view)
    canvas = view.locator(".pane canvas")
    box = canvas.bounding_box()
    canvas.hover(position={"x": (GUTTER + box["width"]) / 2, "y": box["height"] - 12})
    expect(view.page.locator("#tooltip")).to_contain_text("Critical path: host")
    expect(view.page.locator("#tooltip")).to_contain_text("DataLoader")
    view.get_by_label("Critical path").uncheck()
    assert shown_range(view) == (first, last)
    assert canvas.bounding_box()["height"] < box["height"]


def test_a_pipeline_shows_its_stages_and_the_path_across_them(visit, tmp_path):
    job = Pipeline(ranks=3, layers=1, steps=2, micro_batches=3, heavy_stage={1: 1.6})
    traces = simulate(job).write(tmp_path / "traces")
    view = visit(report(tmp_path / "page.html", traces))
    assert chosen(view, "Rank") == [
        "rank 0 (stage 0)",
        "rank 1 (stage 1, heavy stage)",
        "rank 2 (stage 2)",
    ]
    assert [row[2:5] for row in rows(view, "stages")] == [
        [duration(stage[key]) for key in ("busy_ns", "bubble_ns", "implied_bubble_ns")]
        for stage in result_of("explain", traces)["stages"]
    ]
    # Down through the stages and back, at the least.
    assert int(view.locator(".hops").get_attribute("data-hops")) >= 2
    view.get_by_label("Critical path").uncheck()
    expect(view.locator(".hops")).to_have_attribute("data-hops", "0")


def test_the_address_holds_the_moment(visit, straggling_page):
    view = visit(straggling_page)
    page = view.page

    def seen():
        return chosen(view, "Rank"), chosen(view, "Step"), callouts(view), address(view).get("zoom")

    opening = seen()
    view.locator(".waits [data-jump]").click()
    shown_range(view)
    page.keyboard.press("+")
    linked = seen()
    assert {"launch", "rank", "step", "zoom", "mark", "call"} <= address(view).keys()
    link = copied_by(view.get_by_role("button", name="Copy link"))
    assert link == page.url
    zoom = shown_range(view)

    view.get_by_label("Step", exact=True).select_option("")
    assert chosen(view, "Step") == ["whole trace"]
    page.go_back()
    expect(view.locator(".callout")).to_have_count(2)
    assert seen() == linked
    page.get_by_role("button", name="Dark theme").click()
    page.reload()
    shown_view(page)
    assert seen() == linked
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.go_back()
    expect(view.locator(".range")).not_to_have_text(f"{duration(1000 * (zoom[1] - zoom[0]))} shown")
    assert seen() == opening

    # On a phone the link shows the same, and `visit` sees that nothing scrolls sideways.
    phone = visit(straggling_page, address="#" + link.partition("#")[2], width=360)
    assert shown_range(phone) == pytest.approx(zoom, abs=0.001)
    assert callouts(phone) == linked[2]
    expect(phone.locator(".pane canvas").first).to_be_in_viewport()


def test_a_wrong_address_is_never_more_than_numbers(visit, straggling_page):
    markup = "<img src=x onerror=console.error(1)>"
    view = visit(straggling_page, address=f"#{markup}?rank={markup}&mark={markup}")
    expect(view.locator(".lost")).to_be_visible()
    assert ranks_shown(view)[0] == 2
    wrong = "step=99&zoom=9,1&mark=0,77,1,2&call=x&fix=99&move=constructor&lane=-4"
    for rank, rest in ((0, wrong), (1, "zoom=1,9999999999999999&mark=0,0,5,6&lane=9&fix=-1")):
        view.page.evaluate("hash => location.hash = hash", f"#run-0?rank={rank}&{rest}")
        expect(view.locator(".pane option:checked")).to_contain_text([f"rank {rank}"])
        first, last = shown_range(view)
        assert first < last
    expect(view.page.locator("img")).to_have_count(0)
