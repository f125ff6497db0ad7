"""Puts a template, the styles, the scripts and the data into one file."""

import re
from collections.abc import Mapping
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from dashboards.packing import pack, shown, told_apart
from overlaptrace.model.explanation import CAUSE_MEANINGS
from overlaptrace.model.prediction import describe_range
from overlaptrace.model.results import Source
from overlaptrace.model.warnings import one_of_each_kind
from overlaptrace.output.analysis import explanation, figures, prediction, user_code
from overlaptrace.output.files import write_text
from overlaptrace.output.regression import changes, ranking, verdict
from overlaptrace.output.regression.next_step import next_steps
from overlaptrace.output.render.document import as_text
from overlaptrace.regression.differences.moves import collectives_text, overlap_text
from overlaptrace.support import text
from overlaptrace.tables.rows.kernel_names import short_name

_HERE = Path(__file__).parent
_STATIC = _HERE / "static"
# Found without importing plotly, which would take longer than most reports do.
_PLOTLY = "plotly/package_data/plotly.min.js"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)


def write_refusal(output: Path, reason: str) -> None:
    """Stands in for the page of a gate that could give no verdict."""
    lines = reason.split("\n")
    # Several lines begin with what the page's heading says.
    reasons = [
        line for line in lines[len(lines) > 1 and lines[0].startswith("the gate ") :] if line
    ]
    write_text(output, _environment().get_template("refusal.html").render(reasons=reasons))


def write_page(output: Path, template: str, context: Mapping[str, object], data: object) -> None:
    """`context` is for the template and `data` for the scripts."""
    page = (
        _environment()
        .get_template(template)
        .render(
            context,
            data=Markup(pack(data)),
            styles=Markup("\n".join(map(_read, sorted((_HERE / "styles").glob("*.css"))))),
            scripts=Markup(_bundle("main.js", set())),
            plotly=Markup(_read(Path(str(distribution("plotly").locate_file(_PLOTLY))))),
        )
    )
    write_text(output, page)


def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: shown(value) if type(value) is str else value,
    )
    # The terminal's own formatting, so that a number reads the same in both.
    environment.globals |= {
        "verdict": verdict,
        "analysis": figures,
        "changes": changes,
        "meanings": CAUSE_MEANINGS,
        "code_text": user_code.code_text,
        "gain_text": explanation.gain_text,
        "without_a_finding": explanation.without_a_finding,
        "predict": prediction,
        "describe_range": describe_range,
        "ranking": ranking,
        "user_code": user_code,
        "next_steps": next_steps,
    }
    for function in (
        text.duration,
        text.percent,
        text.size,
        text.rate,
        text.count_of,
        text.shorten,
        text.printable,
        text.number_ranges,
        told_apart,
        short_name,
        as_text,
        figures.kind_name,
        collectives_text,
        overlap_text,
        one_of_each_kind,
    ):
        environment.filters[function.__name__] = function
    environment.filters["emulation_mark"] = _emulation_mark
    environment.filters["largest_first"] = partial(sorted, key=lambda shift: -abs(shift.change_ns))
    environment.tests["block"] = lambda block, kind: type(block).__name__ == kind
    return environment


def _emulation_mark(source: Source) -> str | None:
    if source.emulation:
        return figures.emulation_text(source.emulation).removeprefix("emulated ")
    return f"link of {text.rate(source.link.bytes_per_s)}" if source.link else None


def _bundle(name: str, seen: set[str]) -> str:
    """A module after those that it imports. They share a scope, so top-level names must differ."""
    if name in seen:
        return ""
    seen.add(name)
    source = _read(_STATIC / name)
    imported = (_bundle(each, seen) for each in _IMPORT.findall(source))
    return "".join([*imported, _IMPORT.sub("", source)])


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")
