"""A page's predictions, paths and advice, against what `predict` and `explain` give."""

import re

import pytest
from playwright.sync_api import expect

from overlaptrace.support.text import duration, percent
from tests.dashboards.pages import (
    chosen,
    copied_by,
    point_at,
    report,
    result_of,
    rows,
    run,
    shown_range,
    text_of,
)
from tests.dashboards.traces import COMPUTE, GEMM, Kernel, write_trace
from tests.simulator import Pipeline, simulate

pytestmark = pytest.mark.slow

UNITS = {"ns": 1, "µs": 1e3, "ms": 1e6, "s": 1e9}


def drawn_gains(view):
    """What each predicted pane says that its step gains, in nanoseconds."""
    shown_range(view)
    texts = view.locator(".pane.predicted header .quiet").all_inner_texts()
    found = [re.search(r"It (gains|loses) ([\d.]+) (\w+)", text).groups() for text in texts]
    return [(1 if verb == "gains" else -1) * float(n) * UNITS[unit] for verb, n, unit in found]


def back_to_back(path, steps):
    """A trace of steps of (label, microseconds), in which the GPU never waits for the host."""
    time, host_step, kernels = 30, 50, []
    for number, step in enumerate(steps):
        kernels.append([])
        for label, length in step:
            kernels[-1].append(Kernel(GEMM, COMPUTE, time - number * host_step, length, label))
            time += length
    return write_trace(path, kernels, step_length=host_step)


def open_finding(view, position):
    view.locator(f".findings [data-fix='{position}']").dispatch_event("click")
    shown_range(view)
    return view.locator(".fix-story:not([hidden])")


def terminal_table(*arguments):
    """The rows of the last table that a command prints."""
    text = run(*arguments, "--format", "markdown").stdout
    lines = re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)[-1].splitlines()[2:]
    return [re.sub(r"\\(.)", r"\1", line)[2:-2].split(" | ") for line in lines]


def test_a_finding_says_what_to_change_and_what_it_assumes(visit, straggling_page, straggling):
    view = visit(straggling_page)
    finding = result_of("explain", straggling)["findings"][0]
    predicted = result_of("predict", straggling, *finding["change"])
    expect(view.locator(".pane.predicted")).to_have_count(0)
    story = open_finding(view, 0)
    low, high = map(duration, predicted["gain_range_ns"])
    expect(story).to_contain_text(f"gains {duration(predicted['gain_ns'])} (range {low} to {high})")
    expect(story.locator("[data-remedy]")).to_have_text(finding["remedy"])
    assert story.locator(".assumptions li").all_inner_texts() == predicted["assumptions"] != []
    expect(story).to_contain_text("It was not measured")
    assert drawn_gains(view) == pytest.approx([predicted["gain_ns"]] * 2, rel=0.1)
    assert copied_by(story.get_by_role("button", name="Copy")) == finding["command"]


def test_a_prediction_stays_until_it_is_closed(visit, straggling_page):
    view = visit(straggling_page)
    story, gains, step = open_finding(view, 0), drawn_gains(view), chosen(view, "Step")
    steps, back = view.get_by_label("Step", exact=True), view.locator("[data-action=predicted]")
    other = next(text for text in steps.locator("option").all_inner_texts() if [text] != step)
    for move in (
        view.locator("[data-table=path] [data-jump]").first.click,
        lambda: view.get_by_label("Rank", exact=True).select_option("0"),
        lambda: steps.select_option(""),
        lambda: steps.select_option(label=other),
        view.page.reload,
    ):
        move()
        assert drawn_gains(view) == gains
        expect(story).to_be_visible()
    back.first.click()
    assert chosen(view, "Step") == step
    expect(back.first).to_be_hidden()
    story.get_by_role("button", name="Close").click()
    expect(view.locator(".pane.predicted")).to_have_count(0)


def test_the_step_that_is_drawn_gains_what_the_headline_says(visit, tmp_path):
    """Dropping a kernel gains its length, which is 500 µs in the mean, and in step 3 alone."""
    steps = [[("needed", 5000), ("spare", length)] for length in (300, 700, 900, 500, 100)]
    trace, page = back_to_back(tmp_path / "trace.json", steps), tmp_path / "page.html"
    words = ["--drop", "spare"]
    predicted = result_of("predict", trace, *words, "--html", page)
    view = visit(page)
    assert chosen(view, "Step") == ["step 3"]
    assert drawn_gains(view) == [500_000] == pytest.approx([predicted["gain_ns"]], rel=0.05)


def test_every_finding_of_a_real_trace_is_drawn_as_a_gain(visit, real_page):
    page, explained = real_page("kineto/dlrm_8_ranks")
    view, findings = visit(page), explained["findings"]
    assert "straggler" in [each["code"] for each in findings]
    for position, finding in enumerate(findings):
        open_finding(view, position)
        gains = drawn_gains(view)
        assert gains
        assert all(0.5 < gain / finding["predicted_gain_ns"] < 1.5 for gain in gains)


@pytest.mark.parametrize(("link", "verb"), [("4x", "gains"), ("0.5x", "loses")])
def test_the_first_screen_answers_predict(visit, straggling, tmp_path, link, verb):
    page, command = tmp_path / "page.html", ["predict", straggling, "--link", link]
    predicted = result_of(*command, "--html", page)
    assert predicted == result_of(*command)
    view = visit(page)
    answer, reason = (view.locator(f"[data-predicted={name}]") for name in ("answer", "reason"))
    before, after = (duration(predicted[f"{key}_step_ns"]) for key in ("base", "predicted"))
    expect(answer).to_contain_text(f"{before} → {after}")
    expect(answer).to_contain_text(f"It {verb} {duration(abs(predicted['gain_ns']))} (range ")
    old, new = (
        duration(sum(each["time_ns"] for each in predicted[key] if each["kind"] == "transfer"))
        for key in ("critical_path", "predicted_critical_path")
    )
    expect(reason).to_contain_text(f"transfer time goes from {old} to {new}")
    shares = {}
    for each in predicted["predicted_critical_path"]:
        shares[each["kind"]] = shares.get(each["kind"], 0) + each["share_pct"]
    limit = max(shares, key=shares.get)
    expect(reason).to_contain_text(f"by {limit} time, with {percent(shares[limit], decimals=0)}")
    printed = " ".join(run(*command).stdout.split())
    assert f"{answer.inner_text()} {reason.inner_text()}" in printed
    card = view.get_by_label("Prediction", exact=True)
    expect(card).to_be_in_viewport(ratio=1)
    assert card.locator(".assumptions li").all_inner_texts() == predicted["assumptions"]
    assert rows(view, "predicted-path") == terminal_table(*command)
    assert [row[:-1] for row in rows(view, "path")] == terminal_table("predict", straggling)
    assert drawn_gains(view) == pytest.approx([predicted["gain_ns"]] * 2, rel=0.1)


def test_step_time_and_efficiency_are_drawn_against_world_size(visit, straggling, tmp_path):
    page, step_ns = tmp_path / "page.html", result_of("predict", straggling)["replayed_step_ns"]
    words = ["--world-size", "8,64", "--unprofiled-step", f"{round(0.9 * step_ns)}ns"]
    predicted = result_of("predict", straggling, *words, "--html", page)
    view, sizes = visit(page), predicted["scaling"]
    assert [each["world_size"] for each in sizes] == [3, 8, 64]
    expect(view.locator("[data-predicted=answer]")).to_contain_text(
        f"without the profiler: {duration(0.9 * step_ns)}"
    )
    assert [row[1] for row in rows(view, "scaling")] == [duration(e["step_ns"]) for e in sizes]
    assert drawn_gains(view) == pytest.approx([predicted["gain_ns"]] * 2, rel=0.25)

    def drawn(name):
        chart = view.locator(f"[data-chart={name}-by-size]")
        expect(chart).to_be_in_viewport(ratio=1)
        band, line = chart.evaluate("chart => chart.data.map(trace => trace.y)")
        return chart, line, band[:2:-1], band[:3]

    shortest, longest = zip(*(each["step_range_ns"] for each in sizes), strict=True)
    steps = [each["step_ns"] for each in sizes]
    assert shortest[-1] < steps[-1] < longest[-1]
    chart, *lines = drawn("step")
    assert lines == [pytest.approx([ns / 1e6 for ns in own]) for own in (steps, shortest, longest)]
    expect(point_at(chart, 6, lines[0][-1] / 2)).to_contain_text(
        f"64 ranksStep{duration(steps[-1])}Range{duration(shortest[-1])} to "
    )
    _, line, low, high = drawn("efficiency")
    assert line == pytest.approx([each["efficiency_pct"] for each in sizes])
    assert (low[-1], high[-1]) == pytest.approx(
        (100 * steps[0] / longest[-1], 100 * steps[0] / shortest[-1])
    )


def test_the_path_keeps_digits_unless_labels_differ_only_in_them(tmp_path):
    labels = ["all2all fp8", "head 7", "layer 1", "layer 2"]
    trace = back_to_back(tmp_path / "trace.json", [[(label, 200) for label in labels]] * 3)
    path = result_of("predict", trace)["critical_path"]
    times = {each["label"]: each["time_ns"] for each in path if each["kind"] == "compute"}
    assert times == {"all2all fp8": 200_000, "head 7": 200_000, "layer #": 400_000}
    text = text_of(report(tmp_path / "page.html", trace))
    assert all(label in text for label in times)


def test_a_heavy_stage_gets_the_advice_of_explain(tmp_path):
    job = Pipeline(ranks=3, layers=1, steps=2, micro_batches=3, heavy_stage={1: 1.6})
    traces = simulate(job).write(tmp_path / "traces")
    findings = result_of("explain", traces)["findings"]
    assert "stage_imbalance" in [each["code"] for each in findings]
    printed = " ".join(run("explain", traces, "--all").stdout.split())
    text = text_of(report(tmp_path / "page.html", traces))
    for finding in findings:
        gain = re.search(rf"{re.escape(finding['message'])} (.*? a step\.)", printed)[1]
        assert f"{finding['message']} {gain} What to change{finding['remedy']}" in text
    assert "left out to keep" not in text


def test_without_a_finding_the_page_says_what_explain_does(tmp_path):
    traces = back_to_back(tmp_path / "trace.json", [[("layer", 5000)]] * 3)
    assert result_of("explain", traces)["findings"] == []
    printed = run("explain", traces, "--format", "markdown").stdout
    advice = printed.partition("### What to do\n\n")[2].partition("\n")[0]
    assert advice.startswith("No known pattern")
    assert f"{advice} Timeline" in text_of(report(tmp_path / "page.html", traces))
