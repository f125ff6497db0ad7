"""The pages of a comparison and a gate, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from overlaptrace.support.errors import InputError
from overlaptrace.support.text import duration, percent
from tests.dashboards.pages import (
    COMPUTE_LANE,
    hover,
    report,
    result_of,
    rows,
    run,
    save_result,
    shown_range,
    shown_view,
    text_of,
)
from tests.dashboards.traces import ALL_GATHER, COMM, Kernel, schedule, write_trace

pytestmark = pytest.mark.slow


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
            "fetch weights: 0 ns of 200 µs exposed; 100 % hidden, 100 % by second layer",
        ]
    )
    expect(view.locator(".pane canvas").last).to_be_in_viewport(ratio=1)
    # Time 0 is the start of the second gather on both sides.
    expect(hover(view, 300, COMPUTE_LANE, pane=0)).to_contain_text("Starts at200 µs")
    expect(hover(view, 100, COMPUTE_LANE, pane=1)).to_contain_text("Starts at0 ns")

    (judged,) = result_of("compare", blocking, overlapped)["candidates"]
    side = judged["candidate"]["typical"]
    assert view.locator("[data-table=sides] tbody tr").last.locator(
        ".figure"
    ).all_inner_texts() == [
        percent(side["overlap_pct"]),
        duration(side["exposed_ns"]),
        duration(side["step_ns"]),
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
    expect(story(view)).to_have_count(0)

    view.page.get_by_role("navigation").get_by_text("overlapped").press("Enter")
    expect(view).to_have_attribute("data-view", "run-1")
    expect(shown_view(view.page).locator("[data-figure]")).to_have_text(
        [percent(side["overlap_pct"]), "130 µs", duration(side["step_ns"])]
    )
    view.page.go_back()
    expect(view).to_have_attribute("data-view", "comparison")
    view.page.go_back()
    expect(story(view)).to_contain_text("sync is exposed for just as long")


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
    expect(view.locator(".next")).to_contain_text("The gate exited with 1.")
    view.get_by_role("link", name="Advice for blocking").click()
    finding = result_of("explain", blocking)["findings"][0]
    expect(view.locator(".findings li").first).to_contain_text(finding["message"])
    expect(view.locator(".findings li").first).to_be_in_viewport()


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ([], 3, "With --on-inconclusive pass it would exit with 0"),
        (["--on-inconclusive", "pass"], 0, "--on-inconclusive pass counted this verdict as a pass"),
        (["--on-inconclusive", "fail"], 1, "counted this verdict as a failure"),
    ],
)
def test_an_inconclusive_gate_says_what_to_do(tmp_path, flags, code, words):
    for name, late in (("base", 0), ("candidate", 30)):
        write_trace(tmp_path / name / "rank-0.json", [schedule(late=late)] * 3)
    page = tmp_path / "gate.html"
    sides = tmp_path / "base", tmp_path / "candidate"
    assert run("gate", *sides, *flags, "--html", page).exit_code == code
    advice = text_of(page).partition("Next step")[2]
    assert "launches a side with --repeats" in advice
    assert f"The gate exited with {code}." in advice
    assert words in advice


def test_each_reason_not_to_judge_stands_once_on_its_own_line(visit, blocking, tmp_path):
    text = (blocking / "rank-0.json").read_text()
    for name in ("cut_short.json", "cut_too.json"):
        (tmp_path / name).write_text(text[: -len(text) // 5])
    sides, page = (tmp_path / "cut_too.json", tmp_path / "cut_short.json"), tmp_path / "gate.html"
    with pytest.raises(InputError):
        run("gate", *sides, "--html", page)
    lines = re.findall("<p>(.*?)</p>", page.read_text("utf-8"))
    assert [line.partition(" is cut off. ")[0] for line in lines[:-1]] == [s.name for s in sides]
    assert "\\n" not in text_of(page)

    # A comparison goes on without a verdict, and does not repeat the reason as a warning.
    run("compare", blocking / "rank-0.json", sides[1], "--html", page)
    view = visit(page)
    (reason,) = view.locator(".reason p").all_inner_texts()
    assert reason.startswith("cut_short.json is cut off. ")
    assert view.text_content().count(reason[-60:]) == 1


def test_calls_that_changed_label_are_one_move(real_traces, tmp_path):
    sides = [real_traces / "kineto" / f"nanogpt_{name}.json.gz" for name in ("before", "hooks")]
    result = result_of("gate", *sides, "--html", tmp_path / "gate.html")
    move = min(result["moves"], key=lambda each: each["change_ns"])
    assert move["change_ns"] == pytest.approx(-140_000, abs=10_000)
    text = text_of(tmp_path / "gate.html")
    assert f"{duration(-move['change_ns'])} less" in text
    assert "reduce_scatter changed its label" in text
    assert "897 µs less" not in text


def test_a_broken_budget_gets_the_terminals_next_step(blocking, tmp_path):
    arguments = "gate", blocking, blocking, "--max-exposed", "0.2ms"
    printed = " ".join(run(*arguments, "--html", tmp_path / "gate.html").stdout.split())
    advice = text_of(tmp_path / "gate.html").partition("Next step ")[2].partition(" Advice for")[0]
    assert advice == printed.partition(" Next ")[2]
    cause = result_of(*arguments)["checks"][-1]["cause"]
    assert cause.startswith('all_gather under "fetch weights" has 200 µs exposed a step')
    assert advice.startswith(f'"Budget: exposed time" is broken, at 330 µs against 200 µs: {cause}')
    assert "new base" not in advice
