"""The page of figures across results."""

import pytest
from playwright.sync_api import expect

from dashboards.results import read_results
from overlaptrace.model.settings import Settings
from overlaptrace.model.warnings import Code, TraceWarning
from overlaptrace.output.render.data import to_json
from tests.dashboards.pages import point_at, report, result_of, rows, run, save_result, text_of
from tests.regression.results import Step, steady

pytestmark = pytest.mark.slow

SYMBOLS = "chart => chart.data[0].marker.symbol"


def history(folder, *results):
    for number, result in enumerate(results):
        (folder / f"r{number}.json").write_text(to_json(result))
    return report(folder / "page.html", "--history", folder)


def hiding(percent, **more):
    return steady(Step(exposed=100 - percent, hidden=percent), **more)


def test_history_orders_by_time_and_marks_the_regression(visit, blocking, overlapped, tmp_path):
    markup = "<b>a&amp;b"
    results = [("c", overlapped, "first"), ("a", overlapped, markup), ("d", blocking, "slow")]
    for day, (name, traces, commit) in enumerate([*results, ("b", overlapped, "fixed")], 1):
        created = f"2026-01-0{day}T00:00:00+00:00"
        save_result(
            tmp_path / "results" / f"{name}.json", traces, git_commit=commit, created=created
        )
    view = visit(report(tmp_path / "page.html", "--history", tmp_path / "results"), width=390)
    expect(view.locator("h1")).to_have_text("1 regression in 4 results")
    expect(view.locator(".subtitle")).to_contain_text("no timeline")
    assert [(row[0], row[2], row[6]) for row in rows(view, "history")] == [
        ("fixed", "pass", "130 µs"),
        ("slow", "regression", "330 µs"),
        (markup, "pass", "130 µs"),
        ("first", "first", "130 µs"),
    ]
    exposed, step_time = (view.locator("[data-chart=history]").nth(at) for at in (1, 2))
    assert exposed.evaluate(SYMBOLS) == ["circle", "circle", "x", "circle"]
    assert step_time.evaluate(SYMBOLS) == ["circle"] * 4
    expect(exposed.locator(".xtick text").nth(1)).to_have_text(markup)
    expect(point_at(exposed, 1, 130)).to_contain_text(f"{markup}Exposed time a step130 µs")


def test_a_cut_off_result_is_neither_a_base_nor_drawn(visit, tmp_path):
    cut = hiding(95, warnings=[TraceWarning(Code.CUT_OFF, "The file ends early.")])
    view = visit(history(tmp_path, hiding(80), cut, hiding(31)))
    expect(view.locator("h1")).to_contain_text("1 regression in 3 results")
    worse, damaged, _ = rows(view, "history")
    assert worse[2:4] == ["regression", "r0"]
    assert "49.0 points" in worse[4]
    assert damaged[2:] == ["not judged", "", "r1 is cut off. The file ends early.", *["n/a"] * 3]
    overlap = view.locator("[data-chart=history]").first
    assert overlap.evaluate("chart => chart.data[0].y") == [80, None, 31]
    assert overlap.evaluate(SYMBOLS)[2] == "x"


def test_a_slow_drift_is_marked_against_the_best(visit, tmp_path):
    # Each is 2 % slower than the one before, and the tolerance is 5 %.
    view = visit(history(tmp_path, *(steady(Step(time=ms)) for ms in (204, 200, 204, 208, 212))))
    expect(view.locator("h1")).to_have_text("A slow drift in 5 results")
    assert [row[2:4] for row in rows(view, "history")][:2] == [["drift", "r1"], ["pass", "r2"]]
    step_time = view.locator("[data-chart=history]").nth(2)
    assert step_time.evaluate(SYMBOLS) == [*["circle"] * 4, "triangle-up"]


def test_a_regression_that_stays_is_marked_once(tmp_path):
    text = text_of(history(tmp_path, hiding(80), hiding(31), hiding(31), hiding(31)))
    assert "1 regression in 4 results" in text


def test_results_on_new_hardware_are_judged_among_themselves(tmp_path):
    old, new = hiding(80, device="A100"), hiding(60, device="H100")
    text = text_of(history(tmp_path, old, new, new, hiding(30, device="H100")))
    assert "1 regression in 4 results, 1 inconclusive or not judged" in text
    assert "Latest regression: r3 against r2" in text


def one_launch(ms, **more):
    return steady(Step(time=ms), launches=1, **more)


def test_a_change_that_no_pair_can_show_is_found_from_all_results(visit, tmp_path):
    times = (204, 196, 202, 198, 256, 264, 258, 262)
    view = visit(history(tmp_path, *map(one_launch, times)))
    assert result_of("gate", tmp_path / "r3.json", tmp_path / "r4.json")["verdict"] != "regression"
    expect(view.locator("h1")).to_have_text("1 lasting change in 8 results")
    expect(view.locator("[data-list=lasting] li")).to_have_text(
        "r4: Step time went from 200 ms to 260 ms (+30.0 %) and stayed there: "
        "the means of 4 results before, and 4 from then on."
    )
    step_time = view.locator("[data-chart=history]").nth(2)
    assert step_time.evaluate(SYMBOLS) == [*["circle"] * 4, "square", *["circle"] * 3]


@pytest.mark.parametrize(
    "later",
    [
        one_launch(260, device="H100"),
        one_launch(150, device="A100"),
        steady(Step(time=100, exposed=50, hidden=50), device="A100"),
    ],
    ids=["new hardware", "a gain", "more exposed in a faster step"],
)
def test_what_is_no_lasting_regression(tmp_path, later):
    text = text_of(history(tmp_path, *[one_launch(200, device="A100")] * 4, *[later] * 4))
    assert "No regression in 8 results" in text


def test_a_row_has_the_gates_verdict_and_words(blocking, overlapped, tmp_path):
    text = text_of(report(tmp_path / "page.html", "--history", overlapped, blocking))
    result = result_of("gate", overlapped, blocking)
    assert f"Latest {result['verdict']}: blocking against overlapped {result['message']}" in text


def test_what_cannot_be_read_is_listed_and_skipped(tmp_path):
    whole = to_json(hiding(80))
    damaged = {"empty.json": "", "cut.json": whole[: len(whole) // 2], "log.json": "error: <b>"}
    for name, text in {**damaged, "a.json": whole, "b.json": whole, "notes.txt": ""}.items():
        (tmp_path / name).write_text(text)
    for name, file in (("running", "UNFINISHED"), ("broken/launch-0", "../manifest.json")):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / file).write_text('{"format_version": 1, ')
    done = run("report", "--history", tmp_path, "-o", tmp_path / "page.html")
    text = text_of(tmp_path / "page.html")
    assert "No regression in 2 results; 5 more cannot be read" in text
    for name in (*damaged, "running", "broken"):
        assert f"Skipped {tmp_path / name}" in text
    assert "skipped" in done.stderr


def test_no_two_results_share_a_label(tmp_path):
    long = "a-long-name-that-differs-in-{}-its-middle-and-nowhere-else.json"
    commits = {"mon.json": "abc", "tue.json": "abc", "x/r.json": None, "y/r.json": None}
    commits |= {long.format(1): None, long.format(2): None}
    for name, commit in commits.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(to_json(hiding(80, git_commit=commit)))
    results, _ = read_results([[tmp_path / name] for name in commits], Settings())
    elided = "a-long-nam…-nowhere-else"
    expected = ["abc mon", "abc tue", "r x", "r y", f"{elided} #1", f"{elided} #2"]
    assert [result.name for result in results] == expected
