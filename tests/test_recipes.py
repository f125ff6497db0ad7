"""The manual's commands on the public traces and a simulated server print what it shows."""

import re
import shlex

import pytest

from tests.simulator.jobs.serving import Server
from tests.simulator.run import simulate
from tests.test_docs import PAGES, blocks
from tests.traces import cli

WIDTH = "100"
"""That of the terminal in which the manual's output was taken. It decides where names are cut."""


def examples(page):
    """Each command of the page's console blocks, as its arguments and the output that is shown."""
    text = "".join(blocks(page, "console")).replace("\\\n", " ")
    for entry in re.split(r"^\$ overlaptrace ", text, flags=re.MULTILINE)[1:]:
        command, _, shown = entry.partition("\n")
        yield shlex.split(command), shown


def first_missing(shown, printed):
    """The first stretch between two `...` that is not printed in its turn, spacing apart."""
    rest = " ".join(printed.split())
    for stretch in (" ".join(own.split()) for own in shown.split("...")):
        if stretch not in rest:
            return stretch
        rest = rest[rest.index(stretch) + len(stretch) :]
    return None


def each_reading(prefix):
    cases = [
        pytest.param(arguments, shown, id=f"{page.name}:{number}")
        for page in PAGES
        for number, (arguments, shown) in enumerate(examples(page))
        if arguments[1].startswith(prefix)
    ]
    assert cases, prefix
    return pytest.mark.parametrize(("arguments", "shown"), cases)


def assert_prints(arguments, shown, folder, monkeypatch):
    monkeypatch.setenv("COLUMNS", WIDTH)
    done = cli(*arguments, cwd=folder)
    assert done.returncode == 0, done.stderr
    assert first_missing(shown, done.stdout) is None, done.stdout


@pytest.mark.slow
@each_reading(".traces/")
def test_a_recipe_on_a_public_trace(arguments, shown, real_traces, tmp_path, monkeypatch):
    (tmp_path / ".traces").symlink_to(real_traces)
    assert_prints(arguments, shown, tmp_path, monkeypatch)


@each_reading("simulated-server")
def test_the_simulated_server(arguments, shown, tmp_path, monkeypatch):
    simulate(Server(engine="vllm", ranks=2)).write(tmp_path / "simulated-server")
    assert_prints(arguments, shown, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("shown", "missing"),
    [
        ("...\nIt gains\n  7 ms. ... Done.\n", None),
        ("It gains 8 ms. ...", "It gains 8 ms."),
        ("Done. ... It gains", "It gains"),
    ],
)
def test_a_changed_figure_or_order_is_noticed(shown, missing):
    assert first_missing(shown, "First.\nIt gains 7 ms. Then more.\nDone.") == missing
