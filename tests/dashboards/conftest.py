"""A browser in which any console error or network request fails the test."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboards.pages import report, shown_view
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


@pytest.fixture
def visit(browser):
    """Opens a file, and gives its first view once that is ready."""
    context = browser.new_context(
        viewport={"width": 1024, "height": 900},
        offline=True,
        permissions=["clipboard-read", "clipboard-write"],
    )
    context.set_default_timeout(_PATIENCE_MS)
    trouble = []

    def open_page(path, color_scheme="light", address="", width=1024):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=color_scheme)
        page.on("pageerror", trouble.append)
        page.on("console", lambda said: said.type == "error" and trouble.append(said.text))
        page.on(
            "request",
            lambda sent: sent.url.partition("#")[0] != path.as_uri() and trouble.append(sent.url),
        )
        page.goto(path.as_uri() + address)
        view = shown_view(page)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return view

    yield open_page
    context.close()
    assert trouble == []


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
