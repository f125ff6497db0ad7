"""`overlaptrace gate`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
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


class _GateCommand(click.Command):
    """Sees to it that no output file goes on showing the verdict of an earlier call."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Click stops at the first mistake, so the output files are found before it starts.
        if not set(args) & set(ctx.help_option_names):
            _remove_earlier_outputs(args)
        return super().parse_args(ctx, args)


def _remove_earlier_outputs(words: Sequence[str]) -> None:
    outputs = dict(_output_paths(words))
    if not outputs:
        return
    from overlaptrace.output.files import refuse_to_overwrite

    others = [word.rpartition("=")[2] if word.startswith("--") else word for word in words]
    inputs = [Path(word) for at, word in enumerate(others) if at not in outputs]
    for path in outputs.values():
        # What may not be written over is refused later, with the reason.
        with suppress(InputError):
            refuse_to_overwrite(path, inputs)
            # /dev/stdout leads to a regular file when the output is redirected.
            if path.is_file() and not path.absolute().is_relative_to("/dev"):
                path.resolve().unlink()


def _output_paths(words: Sequence[str]) -> Iterator[tuple[int, Path]]:
    """The position of each word that names an output file, and that file."""
    options = words[: words.index("--")] if "--" in words else words
    for at, word in enumerate(options):
        flag, equals, value = word.partition("=")
        if flag in _OUTPUT_FLAGS and equals:
            yield at, Path(value)
        elif flag in _OUTPUT_FLAGS and at + 1 < len(words):
            yield at + 1, Path(words[at + 1])


@click.command("gate", cls=_GateCommand)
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

    \b
    Exit codes: 0 pass, 1 regression, 2 cannot be judged, 3 inconclusive.
    """
    from overlaptrace.api import gate
    from overlaptrace.output.files import refuse_to_overwrite

    outputs = {flag: path for flag in _OUTPUT_FLAGS if (path := options.pop(flag.lstrip("-")))}
    for path in outputs.values():
        refuse_to_overwrite(path, [base, candidate])
    try:
        result = gate(base, candidate, settings=settings, **options)
    except InputError as error:
        _write_refusal(outputs, str(error))
        raise
    _print(result, output_format)
    _write_verdict(outputs, result)
    if html := outputs.get("--html"):
        from dashboards import write_report

        write_report(
            [[base], [candidate]], html, settings=with_gate_options(settings, options), gate=result
        )
    click.get_current_context().exit(result.exit_code)


def _write_refusal(outputs: Mapping[str, Path], reason: str) -> None:
    from overlaptrace.model.comparison import Refusal
    from overlaptrace.output.data import to_json
    from overlaptrace.output.files import write_text
    from overlaptrace.output.junit import refusal_junit
    from overlaptrace.output.markdown import to_markdown
    from overlaptrace.output.verdict import refusal_document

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
    from overlaptrace.output.data import to_json
    from overlaptrace.output.files import write_text
    from overlaptrace.output.junit import to_junit
    from overlaptrace.output.markdown import to_markdown
    from overlaptrace.output.verdict import verdict_document

    if path := outputs.get("--markdown"):
        write_text(path, to_markdown(verdict_document(result), result.warnings))
    if path := outputs.get("--json"):
        write_text(path, to_json(result))
    if path := outputs.get("--junit"):
        write_text(path, to_junit(result))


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
