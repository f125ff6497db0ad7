"""`overlaptrace gate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from overlaptrace.cli.common import PATH, format_option, print_result, reading_options
from overlaptrace.cli.compare import judging_options

if TYPE_CHECKING:
    from overlaptrace.model.comparison import GateResult
    from overlaptrace.model.settings import Settings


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
    base: Path,
    candidate: Path,
    output_format: str,
    markdown: Path | None,
    json: Path | None,
    junit: Path | None,
    html: Path | None,
    settings: "Settings",
    **options: Any,
) -> None:
    """Fail if CANDIDATE is worse than BASE, beyond tolerance and beyond noise.

    Each is a trace, a folder of traces, a run folder or a saved `analyze --format json` result.

    \b
    Exit codes: 0 pass, 1 regression, 2 cannot be judged, 3 inconclusive.
    """
    from overlaptrace.api import gate
    from overlaptrace.model.comparison import Refusal
    from overlaptrace.output.data import to_json
    from overlaptrace.output.files import refuse_to_overwrite, write_text
    from overlaptrace.output.junit import refusal_junit, to_junit
    from overlaptrace.output.markdown import to_markdown
    from overlaptrace.output.verdict import refusal_document, verdict_document
    from overlaptrace.support.errors import InputError

    for output in filter(None, (markdown, json, junit, html)):
        refuse_to_overwrite(output, [base, candidate, *base.rglob("*"), *candidate.rglob("*")])
    try:
        result = gate(base, candidate, settings=settings, **options)
    except InputError as error:
        # Files left from an earlier call would go on showing its verdict.
        if markdown:
            write_text(markdown, to_markdown(refusal_document(str(error))))
        if json:
            write_text(json, to_json(Refusal(message=str(error))))
        if junit:
            write_text(junit, refusal_junit(str(error)))
        if html:
            from dashboards.page import write_refusal

            write_refusal(html, str(error))
        raise
    _print(result, output_format)
    if markdown:
        write_text(markdown, to_markdown(verdict_document(result), result.warnings))
    if json:
        write_text(json, to_json(result))
    if junit:
        write_text(junit, to_junit(result))
    if html:
        from dashboards import write_report

        write_report([[base], [candidate]], html, settings=settings, gate=result)
    click.get_current_context().exit(result.exit_code)


def _print(result: "GateResult", output_format: str) -> None:
    from overlaptrace.output.junit import to_junit
    from overlaptrace.output.terminal import print_warnings
    from overlaptrace.output.verdict import verdict_csv, verdict_document

    if output_format == "junit":
        print_warnings(result.warnings)
        click.echo(to_junit(result), nl=False)
    else:
        print_result(
            output_format,
            result,
            result.warnings,
            document=lambda: verdict_document(result),
            csv=lambda: verdict_csv(result),
        )
