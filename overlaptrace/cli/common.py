"""Options and printing that several commands share."""

import ctypes
import functools
import gc
import os
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from overlaptrace.cli.failure import Reply, failure_of

if TYPE_CHECKING:
    from overlaptrace.output.brief.next_command import Invocation
    from overlaptrace.output.render.document import Document

Command = Callable[..., Any]
# M_MMAP_THRESHOLD and M_TRIM_THRESHOLD, as in mallopt(3).
_GLIBC_SETTINGS = {-3: 8 << 20, -1: 32 << 20}


class _GivenPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":  # An unset shell variable, which would stand for the working folder.
            self.fail("the path is empty.", param, ctx)
        return super().convert(value, param, ctx)


# Existence is checked by discovery, which can say more than click would.
PATH = _GivenPath(path_type=Path, readable=False)
FORMATS = ("table", "json", "csv", "markdown")

config_option = click.option(
    "--config", type=PATH, metavar="FILE", help="Settings file [default: the nearest one]."
)
unprofiled_step_option = click.option(
    "--unprofiled-step",
    metavar="[KIND=]TIME",
    multiple=True,
    help="The step without the profiler, such as 120ms, or decode=6ms for a server. `record` "
    "measures it.",
)
_READING_OPTIONS = (
    click.option("--step-marker", metavar="REGEX", help="Host ranges that are steps."),
    click.option("--jobs", type=click.IntRange(min=1), help="Processes [default: one a core]."),
    click.option("--scheduler", metavar="ADDRESS", help="Read the traces on a Dask cluster."),
    click.option("--no-cache", is_flag=True, help="Neither read nor write the cache."),
    config_option,
)


def stacked(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator for several options, which --help lists in this order."""
    return lambda command: functools.reduce(lambda own, add: add(own), reversed(options), command)


def format_option(*extra: str, brief: bool = True) -> Callable[[Command], Command]:
    """Adds `--format` and `--brief`, passed together as `output_format`."""
    options = [
        click.option(
            "--format",
            "output_format",
            type=click.Choice([*FORMATS, *extra]),
            help="With json, an error is JSON on standard output too [default: table].",
        ),
        click.option(
            "--brief",
            is_flag=True,
            help="JSON under 15 kB: the main figures and findings, and the command to run next.",
        ),
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_format(*, output_format: str | None, brief: bool = False, **others: Any) -> Any:
            Reply.current().output_format = chosen = "brief" if brief else output_format or "table"
            if brief and output_format not in (None, "json"):
                raise click.UsageError(f"--brief is JSON. Leave out --format {output_format}.")
            return command(output_format=chosen, **others)

        return stacked(*options[: 1 + brief])(with_format)

    return decorate


def reading_options(command: Command) -> Command:
    """Adds the flags that steer reading, and passes them merged into `settings`."""

    @functools.wraps(command)
    def with_settings(
        *,
        step_marker: str | None,
        jobs: int | None,
        scheduler: str | None,
        no_cache: bool,
        config: Path | None,
        **others: Any,
    ) -> Any:
        _trim_start_up()
        from overlaptrace.output.render.progress import show_reading_progress
        from overlaptrace.settings import load_settings, override

        settings = override(
            load_settings(config),
            step_marker=step_marker,
            jobs=jobs,
            scheduler=scheduler,
            cache=False if no_cache else None,
        )
        with show_reading_progress():
            return command(settings=settings, **others)

    return stacked(*_READING_OPTIONS)(with_settings)


def _trim_start_up() -> None:
    """Spares a command needless costs of numpy and polars. Call it before they are imported."""
    # OpenBLAS would start a spinning thread on every core, and nothing here multiplies matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)
    # polars and numpy have an allocator each, and neither can use what the other keeps in reserve.
    # So both give large blocks back soon, and polars' threads share what they free.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "narenas:1,dirty_decay_ms:30,muzzy_decay_ms:0")
    if platform.libc_ver()[0] == "glibc":
        for setting in _GLIBC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(*setting)


def print_result(
    output_format: str,
    result: Any,
    document: "Callable[[Any], Document]",
    csv: Callable[[Any], str],
    sides: Sequence[Sequence[Path]] = (),
    *,
    can_be_replayed: bool = True,
    error: BaseException | None = None,
) -> None:
    """The result on standard output, in the chosen format; its warnings on standard error.

    `sides` are the paths that it came from, for a brief. `error` is one that came after the result
    and is on its way out: in JSON it joins the result, as there may be only one document.
    """
    from msgspec.structs import asdict

    from overlaptrace.output.render.data import to_json
    from overlaptrace.output.render.markdown import to_markdown
    from overlaptrace.output.render.terminal import print_document, print_warnings

    print_warnings(result.warnings)
    failure = None if error is None else failure_of(error)
    match output_format:
        case "table":
            return print_document(document(result))
        case "markdown":
            text = to_markdown(document(result), result.warnings)
        case "csv":
            text = csv(result)
        case "json":
            text = to_json(asdict(result) | {"error": failure} if failure else result)
        case _:
            from overlaptrace.output.brief.summary import brief_of

            text = brief_of(result, _invocation(sides, can_be_replayed), failure)
    reply = Reply.current()
    reply.is_given |= sys.stdout is reply.stream  # `record` may print it elsewhere.
    return click.echo(text, nl=False)


def _invocation(sides: Sequence[Sequence[Path]], can_be_replayed: bool) -> "Invocation":
    from overlaptrace.output.brief.next_command import Invocation

    given, reading = click.get_current_context().params, []
    for name in ("step_marker", "config", "jobs", "scheduler"):
        if given.get(name) is not None:
            reading += [f"--{name.replace('_', '-')}", str(given[name])]
    reading += ["--no-cache"] * given.get("no_cache", False)
    times, skipped = given.get("unprofiled_step", ()), given.get("skip_steps")
    return Invocation(sides, reading, times, skipped, can_be_replayed)
