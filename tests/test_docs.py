"""The manual's links lead somewhere, and its examples work."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import click
import pytest

from overlaptrace.analysis.findings.host.host_stalls import STALLS
from overlaptrace.cli.main import cli
from overlaptrace.model.warnings import Code
from overlaptrace.settings import parse_settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for kind, text in found if kind == language]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def each(name, find):
    """One case for each thing that `find` gives on any page. Finding none is an error."""
    cases = [
        pytest.param(page, found, id=f"{page.name}:{number}")
        for page in PAGES
        for number, found in enumerate(find(page))
    ]
    assert cases, name
    return pytest.mark.parametrize(("page", name), cases)


def commands(page):
    text = "".join(own for kind in ("sh", "console", "") for own in blocks(page, kind))
    # A command that is shown with its error is meant to be wrong.
    pattern = r"^(?:\$ )?overlaptrace ([a-z]+ .*)\n(?![Ee]rror)"
    return re.findall(pattern, text.replace("\\\n", " "), re.MULTILINE)


def test_links():
    links = [
        (page, page.parent / path if path else page, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > len(PAGES)
    assert [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@each("line", commands)
def test_a_command_parses(page, line):
    name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
    cli.get_command(click.Context(cli), name).make_context(name, arguments)


@each("text", lambda page: [own for own in blocks(page, "toml") if "[project" not in own])
def test_settings_load(page, text):
    table = tomllib.loads(text)
    parse_settings(table.get("tool", {}).get("overlaptrace", table), page)


@pytest.mark.slow
def test_the_python_example_runs(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "tests/fixtures/v1/run", tmp_path / "runs/first/reordered")
    shutil.copytree(ROOT / "tests/fixtures/v1/run", tmp_path / "runs/first/serial")
    monkeypatch.chdir(tmp_path)
    (example,) = blocks(ROOT / "docs/python.md", "python")
    exec(example, {})
    assert capsys.readouterr().out.endswith("pass\n")


def test_every_warning_is_documented():
    page = (ROOT / "docs/inputs.md").read_text()
    assert [code for code in Code if f"`{code}`" not in page] == []


def test_every_finding_is_documented():
    sources = (ROOT / "overlaptrace/analysis/findings").rglob("*.py")
    codes = {code for path in sources for code in re.findall(r'code="(\w+)"', path.read_text())}
    page = (ROOT / "docs/explain.md").read_text()
    assert len(codes) > 15
    codes |= {code for code, _ in STALLS.values()}
    assert [code for code in codes if f"`{code}`" not in page] == []


def test_the_table_of_layers_follows_the_contracts():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    outer, inner = (own["layers"] for own in contracts["contracts"] if own["type"] == "layers")
    held = []
    for layer in outer:
        rows, prefix = (inner, "analysis/") if layer == "overlaptrace.analysis" else ([layer], "")
        held += [{prefix + name.split(".")[-1] for name in row.split(" | ")} for row in rows]
    table = (ROOT / "docs/architecture.md").read_text().split("\n## Layers")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    assert [set(re.findall(r"`([\w/]+)(?:\.py)?`", cell)) for cell in cells] == held


def test_the_paths_in_the_architecture_exist():
    paths = re.findall(r"`(\w+/[\w/.]+)`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 20
    folders = ROOT, ROOT / "overlaptrace"
    assert [path for path in paths if not any((top / path).exists() for top in folders)] == []
