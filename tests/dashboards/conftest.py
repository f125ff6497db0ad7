"""A browser in which any console error or network request fails the test."""

import shutil
from contextlib import ExitStack
from functools import cache

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboards.pages import report, result_of, shown_view
from tests.dashboards.traces import write_run
from tests.simulator import DDP, simulate

_PATIENCE_MS = 60_000
# Chromium would otherwise load pages of its own, for the address bar, with every new window.
_NO_BROWSER_UI = "--disable-features=InitialWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup"


@pytest.fixture(scope="package")
def browser(chromium):
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=[_NO_BROWSER_UI])
        yield launched
        launched.close()


@pytest.fixture(scope="package")
def window(browser):
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(_PATIENCE_MS)
    return context


@pytest.fixture
def visit(window, tmp_path_factory):
    """Opens a file, and gives its first view once that is ready.

    A tab spends over a second compiling plotly for each new address. So tabs pass from test to
    test, and each always shows a copy of the file at the same place.
    """
    trouble, free = [], list(window.pages)
    with ExitStack() as cleanup:

        def open_page(path, color_scheme="light", address="", width=1024):
            page = free.pop(0) if free else window.new_page()
            cleanup.callback(_clear, page)
            page.bring_to_front()
            page.set_viewport_size({"width": width, "height": 900})
            page.emulate_media(color_scheme=color_scheme)
            copy = tmp_path_factory.getbasetemp() / f"tab-{window.pages.index(page)}.html"
            own = shutil.copyfile(path, copy).as_uri()
            listeners = {
                "pageerror": lambda error: trouble.append(error),
                "console": lambda said: said.type == "error" and trouble.append(said.text),
                "request": lambda sent: (
                    sent.url.partition("#")[0] != own and trouble.append(sent.url)
                ),
            }
            for event, listener in listeners.items():
                page.on(event, listener)
                cleanup.callback(page.remove_listener, event, listener)
            page.goto(own + address)
            view = shown_view(page)
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            return view

        yield open_page
    assert trouble == []


def _clear(page):
    page.evaluate("localStorage.clear()")
    page.mouse.move(0, 0)
    page.goto("about:blank")


@pytest.fixture(scope="package")
def blocking(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("runs") / "blocking")


@pytest.fixture(scope="package")
def overlapped(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("runs") / "overlapped", hidden=True)


@pytest.fixture(scope="package")
def straggling(tmp_path_factory):
    """Rank 2 loads its data 6 ms late, and the ranks' clocks are up to 50 ms apart."""
    job = DDP(ranks=3, layers=2, steps=3, slow_loader={2: 6.0}, clock_skew_us=50_000)
    return simulate(job).write(tmp_path_factory.mktemp("runs") / "straggling")


@pytest.fixture(scope="package")
def straggling_page(straggling, tmp_path_factory):
    return report(tmp_path_factory.mktemp("pages") / "straggling.html", straggling)


@pytest.fixture(scope="package")
def real_page(real_traces, tmp_path_factory):
    """Gives the named real trace's page and what `explain` says of it, each made once."""

    @cache
    def made(name):
        page = report(tmp_path_factory.mktemp("pages") / "real.html", real_traces / name)
        return page, result_of("explain", real_traces / name)

    return made
