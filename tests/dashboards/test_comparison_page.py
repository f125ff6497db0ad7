"""The pages of a comparison, a gate and a history, in a browser."""

from playwright.sync_api import expect

from overlaptrace.support.text import duration, percent
from tests.dashboards.pages import (
    COMPUTE_LANE,
    hover,
    point_at,
    report,
    result_of,
    rows,
    run,
    save_result,
    shown_range,
    shown_view,
)
from tests.dashboards.traces import ALL_GATHER, COMM, Kernel, schedule, write_trace


def story(view):
    return view.locator(".story:not([hidden]) h2")


def test_a_comparison_opens_on_the_call_that_moved(visit, blocking, overlapped, tmp_path):
    view = visit(report(tmp_path / "page.html", blocking, overlapped))
    expect(story(view)).to_have_text(
        "fetch weights now overlaps second layer in overlapped: 200 µs less exposed a step"
    )
    expect(view.locator(".callout")).to_have_text(
        [
            "fetch weights: 200 µs of 200 µs exposed",
            "fetch weights: 0 ns of 200 µs exposed; 100 % hidden, mainly by second layer",
        ]
    )
    expect(view.locator(".pane canvas").last).to_be_in_viewport(ratio=1)
    # Time 0 is the start of the second gather on both sides.
    expect(hover(view, 300, COMPUTE_LANE, pane=0)).to_contain_text("Starts at200 µs")
    expect(hover(view, 100, COMPUTE_LANE, pane=1)).to_contain_text("Starts at0 ns")

    (judged,) = result_of("compare", blocking, overlapped)["candidates"]
    side = judged["candidate"]
    assert view.locator("[data-table=sides] tbody tr").last.locator(
        ".figure"
    ).all_inner_texts() == [
        percent(side["overlap_pct"]),
        duration(side["exposed_ns"]),
        duration(side["duration_ns"]),
    ]
    low, high = judged["checks"][1]["interval"]
    margin = f"±{duration((high - low) / 2)}"
    assert rows(view, "checks")[1][2:6] == ["330 µs", "130 µs", "-200 µs (-60.6 %)", margin]
    assert rows(view, "moves")[0][:4] == ["fetch weights all_gather", "200 µs", "0 ns", "-200 µs"]

    view.locator("[data-table=moves] tr", has_text="sync").get_by_text("Show").press("Enter")
    expect(story(view)).to_contain_text("sync is exposed for just as long")
    expect(view.locator(".callout").first).to_contain_text("sync")
    view.get_by_label("Step", exact=True).first.select_option("0")
    assert shown_range(view) == (0, 1000)
    expect(view.locator(".callout")).to_have_count(0)

    view.page.get_by_role("navigation").get_by_text("overlapped").press("Enter")
    expect(view).to_have_attribute("data-view", "run-1")
    expect(shown_view(view.page).locator("[data-figure=exposed]")).to_have_text("130 µs")
    view.page.go_back()
    expect(view).to_have_attribute("data-view", "comparison")


def test_whole_steps_are_shown_when_the_calls_cannot_be_paired(visit, tmp_path):
    halves = [Kernel(ALL_GATHER, COMM, start, 100, "fetch weights") for start in (300, 400)]
    chunked = schedule(hidden=True)
    chunked[2:3] = halves
    for name, kernels in (("whole", schedule()), ("chunked", chunked)):
        write_trace(tmp_path / name / "rank-0.json", [kernels] * 2)
    view = visit(report(tmp_path / "page.html", tmp_path / "whole", tmp_path / "chunked"))
    assert shown_range(view) == (0, 1000)
    expect(view.locator(".callout")).to_contain_text(
        ["2 calls, 200 µs of 300 µs exposed", "3 calls, 0 ns of 300 µs exposed"]
    )


def test_a_collective_that_was_replaced_is_one_change(tmp_path):
    scattered = schedule()
    scattered[-1] = Kernel("ncclDevKernel_ReduceScatter_Sum_f32_RING_LL", COMM, 750, 70, "sync")
    for name, kernels in (("before", schedule()), ("after", scattered)):
        write_trace(tmp_path / name / "rank-0.json", [kernels])
    page = report(tmp_path / "page.html", tmp_path / "before", tmp_path / "after")
    text = " ".join(page.read_text("utf-8").partition("</main>")[0].split())
    assert "<mark>sync</mark> is exposed for 30.0 µs less a step in after" in text
    assert "all_reduce became reduce_scatter, all calls: 100 µs → 70.0 µs" in text


def test_lost_communication_is_not_shown_as_a_gain(blocking, overlapped, tmp_path):
    silent = write_trace(tmp_path / "silent" / "rank-0.json", [schedule()[:1]] * 3).parent
    page = report(tmp_path / "page.html", blocking, silent, overlapped).read_text("utf-8")
    assert '<span class="change quiet">-330 µs' in page
    assert '<span class="change good">-200 µs' in page
    assert "in overlapped" in page.partition("<mark>")[2].partition("</h2>")[0]


def test_the_gate_adds_its_own_verdict(visit, blocking, overlapped, tmp_path):
    base = save_result(tmp_path / "base.json", overlapped)
    page = tmp_path / "gate.html"
    assert run("gate", base, blocking, "--max-exposed", "0.2ms", "--html", page).exit_code == 1
    view = visit(page)
    expect(view.locator("[data-table=sides] .badge")).to_have_text("regression")
    assert rows(view, "checks")[-1][6] == "≤ 200 µs"
    expect(story(view)).to_contain_text("200 µs more")
    expect(view.locator(".pane header b")).to_have_text(["blocking"])
    expect(view).to_contain_text("No timeline for overlapped.")


def test_history_orders_by_time_and_marks_the_regression(visit, blocking, overlapped, tmp_path):
    markup = "<b>a&amp;b"
    results = [("c", overlapped, "first"), ("a", overlapped, markup), ("d", blocking, "slow")]
    for day, (name, traces, commit) in enumerate([*results, ("b", overlapped, "fixed")], 1):
        created = f"2026-01-0{day}T00:00:00+00:00"
        save_result(
            tmp_path / "results" / f"{name}.json", traces, git_commit=commit, created=created
        )
    view = visit(report(tmp_path / "page.html", "--history", tmp_path / "results"))
    expect(view.locator("h1")).to_have_text("1 regression in 4 results")
    expect(view.locator(".subtitle")).to_contain_text("no timeline")
    assert [(row[0], row[2], row[5]) for row in rows(view, "history")] == [
        ("fixed", "pass", "130 µs"),
        ("slow", "regression", "330 µs"),
        (markup, "pass", "130 µs"),
        ("first", "first", "130 µs"),
    ]
    exposed, step_time = (view.locator("[data-chart=history]").nth(at) for at in (1, 2))
    symbols = "chart => chart.data[0].marker.symbol"
    assert exposed.evaluate(symbols) == ["circle", "circle", "x", "circle"]
    assert step_time.evaluate(symbols) == ["circle"] * 4
    expect(exposed.locator(".xtick text").nth(1)).to_have_text(markup)
    expect(point_at(exposed, 1, 130)).to_contain_text(f"{markup}Exposed time a step130 µs")
