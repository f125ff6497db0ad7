"""Measure the dashboard on large inputs, or take the manual's pictures.

    python benchmarks/dashboard.py events TRACE [--events N] [--work DIR]
    python benchmarks/dashboard.py ranks FOLDER [--ranks N] [--work DIR]
    python benchmarks/dashboard.py load PAGE
    python benchmarks/dashboard.py picture RUN... [-o FILE]
    python benchmarks/dashboard.py straggler [-o FILE]

Needs Chromium on PATH or in CHROMIUM. Run it on an otherwise idle machine.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from statistics import median

import click
from playwright.sync_api import Browser, sync_playwright
from processes import measure
from tiling import repeat_ranks, tile_kineto

from overlaptrace.support.text import size

ROOT = Path(__file__).parent.parent
IMAGES = ROOT / "docs" / "images"
EXISTING = click.Path(exists=True, path_type=Path)
LOADS = 3
READY = ".view[data-ready]"
NOTE_TIMES = """
window.drawn = {};
new MutationObserver((changes) => {
  for (const change of changes) drawn[change.attributeName] = performance.now();
}).observe(document, { subtree: true, attributeFilter: ["aria-busy", "data-ready"] });
"""

work_option = click.option(
    "--work", type=click.Path(path_type=Path), help="Keep the input here, and reuse it."
)
repeats_option = click.option("--repeats", default=3, show_default=True, type=click.IntRange(min=1))


@contextmanager
def chromium() -> Iterator[Browser]:
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if path is None:
        raise click.UsageError("chromium is not on PATH and CHROMIUM is not set.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def folder_for(work: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = work or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        yield folder.resolve()


def seconds_of(*arguments: str | Path) -> float:
    """A whole command, from an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "overlaptrace", *arguments]
        return measure(command, {"OVERLAPTRACE_CACHE_DIR": cache}, memory=False).seconds


def seconds_to_load(browser: Browser, file: Path) -> tuple[float, float]:
    """Until the figures and the timeline are drawn, and until every chart is."""
    with browser.new_page() as page:
        page.add_init_script(NOTE_TIMES)
        page.goto(file.as_uri())
        page.wait_for_selector(READY)
        return tuple(page.evaluate("[drawn['aria-busy'] / 1000, drawn['data-ready'] / 1000]"))


def print_figures(title: str, traces: Path, repeats: int) -> None:
    file = traces.with_suffix(".html")
    pairs = [
        (seconds_of("analyze", traces), seconds_of("report", traces, "-o", file))
        for _ in range(repeats)
    ]
    analyze, report = map(median, zip(*pairs, strict=True))
    click.echo(f"{title}: analyze {analyze:.2f} s, report {report:.2f} s")
    print_load(file)


def print_load(file: Path) -> None:
    with chromium() as browser:
        loads = [seconds_to_load(browser, file) for _ in range(LOADS)]
    timeline, charts = map(median, zip(*loads, strict=True))
    click.echo(
        f"file {size(file.stat().st_size)}, timeline after {timeline:.2f} s, "
        f"charts after {charts:.2f} s"
    )


def take_picture(runs: Sequence[Path], output: Path, press: str | None = None) -> None:
    """The report of `runs`, down to the end of its timeline."""
    with folder_for(None) as folder, chromium() as browser:
        seconds_of("report", *runs, "-o", folder / "page.html")
        page = browser.new_page(viewport={"width": 1280, "height": 2000}, device_scale_factor=1.25)
        page.goto((folder / "page.html").as_uri())
        page.wait_for_selector(READY)
        if press is not None:
            page.locator(press).first.click()
            page.wait_for_selector(".timeline[aria-busy=false]")
            page.mouse.move(0, 0)
        bottom = page.locator(".card:has(.timeline)").first.evaluate(
            "card => card.getBoundingClientRect().bottom"
        )
        page.screenshot(path=output, clip={"x": 0, "y": 0, "width": 1280, "height": bottom + 11})
    click.echo(f"{output}: {size(output.stat().st_size)}")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("trace", type=EXISTING)
@click.option("--events", default=1_000_000, show_default=True)
@work_option
@repeats_option
def events(trace: Path, events: int, work: Path | None, repeats: int) -> None:
    """One rank: a torch.profiler TRACE, repeated until it has this many events."""
    with folder_for(work) as folder:
        tiled = folder / f"events-{events}.json"
        once = tile_kineto(trace, folder / "once.json", 1)
        times = -(-events // once)
        if not tiled.exists():
            tile_kineto(trace, tiled, times)
        print_figures(f"{once * times:,} events", tiled, repeats)


@main.command()
@click.argument("launch", type=EXISTING, metavar="FOLDER")
@click.option("--ranks", default=1000, show_default=True)
@work_option
@repeats_option
def ranks(launch: Path, ranks: int, work: Path | None, repeats: int) -> None:
    """Copies of the ranks in FOLDER."""
    with folder_for(work) as folder:
        copies = folder / f"ranks-{ranks}"
        if not copies.exists():
            repeat_ranks(launch, copies, ranks)
        print_figures(f"{ranks:,} ranks", copies, repeats)


@main.command()
@click.argument("page", type=EXISTING)
def load(page: Path) -> None:
    """How soon a page that is already written can be used."""
    print_load(page.resolve())


@main.command()
@click.argument("runs", nargs=-1, required=True, type=EXISTING, metavar="RUN...")
@click.option("-o", "--output", default=IMAGES / "mtp-1f1b-comparison.png", type=Path)
def picture(runs: tuple[Path, ...], output: Path) -> None:
    """The comparison of the given runs as it opens."""
    take_picture(runs, output)


@main.command()
@click.option("-o", "--output", default=IMAGES / "straggler.png", type=Path)
def straggler(output: Path) -> None:
    """A simulated job with one slow data loader, opened on its first finding."""
    sys.path.insert(0, str(ROOT))
    from tests.simulator import DDP, simulate

    output = output.resolve()
    # The page shows the path that it was given, in a command.
    with folder_for(None) as folder, chdir(folder):
        job = DDP(ranks=4, layers=3, slow_loader={2: 6.0}, labels=True)
        take_picture([simulate(job).write(Path("ddp"))], output, press="[data-fix]")


if __name__ == "__main__":
    main()
