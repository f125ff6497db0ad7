"""`overlaptrace gate`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from overlaptrace.cli.common import PATH, format_option, print_result, reading_options
from overlaptrace.cli.compare import judging_options, with_gate_options
from overlaptrace.support.errors import InputError

if TYPE_CHECKING:
    from overlaptrace.model.comparison import GateResult
    from overlaptrace.model.settings import Settings

_OUTPUT_FLAGS = ("--markdown", "--json", "--junit", "--html")


@click.command("gate")
@click.argument("base", type=PATH)
@click.argument("candidate", type=PATH)
@format_option("junit")
@judging_options
@click.option(
    "--on-inconclusive", type=click.Choice(["pass", "fail"]), help="Exit 0 or 1 in place of 3."
)
@click.option("--markdown", type=PATH, metavar="FILE", help="Also write the result as Markdown.")
@click.option("--json", type=PATH, metavar="FILE", help="Also write it as JSON.")
@click.option("--junit", type=PATH, metavar="FILE", help="Also write it as JUnit XML.")
@click.option("--html", type=PATH, metavar="FILE", help="Also write a dashboard with the verdict.")
@reading_options
def command(
    base: Path, candidate: Path, output_format: str, settings: "Settings", **options: Any
) -> None:
    """Fail if CANDIDATE is worse than BASE, beyond tolerance and beyond noise.

    Each is a trace, a folder of traces, a run folder or a saved `analyze --format json` result.

    Overlap, exposed time and step time are judged for the typical step, overall and on the worst
    rank. A faster step excuses more exposed time, unless --strict. Nothing excuses a broken
    budget. Launches are the samples, so record several a side with `record --repeats`; with one,
    only a large change is certain. Flags win over [gate] in the settings file.

    \b
    Exit codes: 0 pass, 1 regression, 2 cannot be judged, 3 inconclusive.
    """
    from overlaptrace.api import gate
    from overlaptrace.output.files import refuse_to_overwrite, remove_earlier_verdict

    outputs = {flag: path for flag in _OUTPUT_FLAGS if (path := options.pop(flag.lstrip("-")))}
    if output_format in ("json", "brief") and outputs.get("--json") == Path("/dev/stdout"):
        del outputs["--json"]  # Standard output gets one document.
    # Every mistake in the command is found before any file is touched.
    settings = with_gate_options(settings, options)
    config = click.get_current_context().params["config"]
    for path in outputs.values():
        refuse_to_overwrite(path, filter(None, [base, candidate, config]))
    for path in outputs.values():
        remove_earlier_verdict(path)
    try:
        result = gate(base, candidate, settings=settings)
    except InputError as error:
        _write_refusal(outputs, str(error))
        raise
    try:  # The files come first, since a reader such as `head` may end this command.
        _write_verdict(outputs, result)
        if html := outputs.get("--html"):
            from dashboards import write_report

            write_report([[base], [candidate]], html, settings=settings, gate=result)
    finally:
        _print(result, [[base], [candidate]], output_format, sys.exception())
    click.get_current_context().exit(result.exit_code)


def _write_refusal(outputs: Mapping[str, Path], reason: str) -> None:
    from overlaptrace.model.comparison import Refusal
    from overlaptrace.output.files import write_text
    from overlaptrace.output.regression.junit import refusal_junit
    from overlaptrace.output.regression.verdict import refusal_document
    from overlaptrace.output.render.data import to_json
    from overlaptrace.output.render.markdown import to_markdown

    if path := outputs.get("--markdown"):
        write_text(path, to_markdown(refusal_document(reason)))
    if path := outputs.get("--json"):
        write_text(path, to_json(Refusal(message=reason)))
    if path := outputs.get("--junit"):
        write_text(path, refusal_junit(reason))
    if path := outputs.get("--html"):
        from dashboards.page import write_refusal

        write_refusal(path, reason)


def _write_verdict(outputs: Mapping[str, Path], result: "GateResult") -> None:
    from overlaptrace.output.files import write_text
    from overlaptrace.output.regression.junit import to_junit
    from overlaptrace.output.regression.verdict import verdict_document
    from overlaptrace.output.render.data import to_json
    from overlaptrace.output.render.markdown import to_markdown

    if path := outputs.get("--markdown"):
        write_text(path, to_markdown(verdict_document(result), result.warnings))
    if path := outputs.get("--json"):
        write_text(path, to_json(result))
    if path := outputs.get("--junit"):
        write_text(path, to_junit(result))


def _print(
    result: "GateResult", sides: list[list[Path]], output_format: str, error: BaseException | None
) -> None:
    from overlaptrace.output.regression.junit import to_junit
    from overlaptrace.output.regression.verdict import verdict_csv, verdict_document
    from overlaptrace.output.render.terminal import print_warnings

    if output_format == "junit":
        print_warnings(result.warnings)
        click.echo(to_junit(result), nl=False)
    else:
        print_result(output_format, result, verdict_document, verdict_csv, sides, error=error)
