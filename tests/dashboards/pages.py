"""Runs the command, and reads a page as a user sees it."""

import html
import json
import re
from urllib.parse import parse_qsl

from click.testing import CliRunner
from playwright.sync_api import expect

from overlaptrace.cli.main import cli

GUTTER = 112
# Heights in a pane whose two lanes both have labels.
COMPUTE_LANE, COMM_LANE, EXPOSED_LANE = 30, 74, 96


def run(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def result_of(*arguments):
    return json.loads(run(*arguments, "--format", "json").stdout)


def report(output, *arguments):
    assert run("report", *arguments, "-o", output).exit_code == 0
    return output


def save_result(path, traces, **source):
    result = result_of("analyze", traces)
    result["source"] |= source
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(result))
    return path


def shown_view(page):
    view = page.locator(".view:not([hidden])")
    expect(view).to_have_attribute("data-ready", "")
    return view


def rows(view, table):
    return view.locator(f"[data-table={table}] tbody tr").evaluate_all(
        r"""rows => rows.map(row =>
            [...row.cells].map(cell => cell.textContent.replace(/\s+/g, " ").trim()))"""
    )


def shown_range(view):
    """The timeline's edges in microseconds, once it has settled."""
    expect(view.locator(".timeline")).to_have_attribute("aria-busy", "false")
    readout = view.locator(".range")
    return tuple(float(readout.get_attribute(f"data-{edge}")) / 1000 for edge in ("from", "to"))


def chosen(view, label):
    """What the timeline's lists of that name say."""
    shown_range(view)
    return view.get_by_label(label, exact=True).locator("option:checked").all_inner_texts()


def callouts(view):
    shown_range(view)
    return view.locator(".callout").all_inner_texts()


def address(view):
    shown_range(view)
    return dict(parse_qsl(view.page.evaluate("location.hash").partition("?")[2]))


def copied_by(button):
    """Clicks it, and gives the clipboard. It says that it has copied only for a moment."""
    button.evaluate(
        """button => void (window.said = new Promise(resolve =>
            new MutationObserver(() => resolve(button.textContent))
                .observe(button, {childList: true})))"""
    )
    button.click()
    assert button.page.evaluate("said") == "Copied"
    return button.page.evaluate("navigator.clipboard.readText()")


def text_of(page):
    """The words of a page that need no script."""
    body = page.read_text("utf-8").partition("<body")[2].partition("</main>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", body)).split())


def position(view, time, lane):
    """Where a time in microseconds lies on the timeline's canvases."""
    first, last = shown_range(view)
    width = view.locator(".pane canvas").first.bounding_box()["width"] - GUTTER
    return {"x": GUTTER + width * (time - first) / (last - first), "y": lane}


def hover(view, time, lane, pane=0):
    canvas = view.locator(".pane canvas").nth(pane)
    canvas.scroll_into_view_if_needed()
    canvas.hover(position=position(view, time, lane))
    return view.page.locator("#tooltip")


def point_at(chart, x, y):
    """Moves the mouse to a point in a plotly chart's own coordinates."""
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    left, top = chart.evaluate(
        """({_fullLayout: {xaxis, yaxis}}, [x, y]) =>
            [xaxis._offset + xaxis.l2p(x), yaxis._offset + yaxis.l2p(y)]""",
        [x, y],
    )
    chart.page.mouse.move(box["x"] + left, box["y"] + top)
    return chart.page.locator("#tooltip")
