"""Options and printing that several commands share."""

import functools
import gc
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from msgspec import Struct

    from overlaptrace.model.warnings import TraceWarning
    from overlaptrace.output.render.document import Document

Command = Callable[..., Any]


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
_READING_OPTIONS = (
    click.option("--step-marker", metavar="REGEX", help="Host ranges that are steps."),
    click.option("--jobs", type=click.IntRange(min=1), help="Processes [default: one a core]."),
    click.option("--scheduler", metavar="ADDRESS", help="Read the traces on a Dask cluster."),
    click.option("--no-cache", is_flag=True, help="Neither read nor write the cache."),
    config_option,
)


def format_option(*extra: str) -> Callable[[Command], Command]:
    """Adds `--format`, passed as `output_format`."""
    return click.option(
        "--format",
        "output_format",
        type=click.Choice([*FORMATS, *extra]),
        default="table",
        show_default=True,
    )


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

    decorated: Command = with_settings
    for option in reversed(_READING_OPTIONS):
        decorated = option(decorated)
    return decorated


def _trim_start_up() -> None:
    """Spares a command needless costs of numpy and polars. Call it before they are imported."""
    # OpenBLAS would start a spinning thread on every core, and nothing here multiplies matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)
    # polars' allocator would keep what one thread frees from the others.
    os.environ.setdefault("_RJEM_MALLOC_CONF", "narenas:1,dirty_decay_ms:500")


def print_result(
    output_format: str,
    result: "Struct",
    warnings: "Sequence[TraceWarning]",
    *,
    document: "Callable[[], Document]",
    csv: Callable[[], str],
) -> None:
    """The result on standard output, in the chosen format; its warnings on standard error."""
    from overlaptrace.output.render.data import to_json
    from overlaptrace.output.render.markdown import to_markdown
    from overlaptrace.output.render.terminal import print_document, print_warnings

    print_warnings(warnings)
    if output_format == "table":
        print_document(document())
    elif output_format == "markdown":
        click.echo(to_markdown(document(), warnings), nl=False)
    else:
        click.echo(to_json(result) if output_format == "json" else csv(), nl=False)


unprofiled_step_option = click.option(
    "--unprofiled-step",
    metavar="[KIND=]TIME",
    multiple=True,
    help="The step without the profiler, such as 120ms. `record` measures it.",
)
