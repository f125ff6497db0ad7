"""`overlaptrace list`."""

import click

from overlaptrace.cli.common import format_option, print_result


@click.command("list")
@click.argument("names", metavar="[WORKLOAD]...", nargs=-1)
@format_option()
def command(names: tuple[str, ...], output_format: str) -> None:
    """Show the workloads, with their variants and settings."""
    from overlaptrace.profiling.workloads.catalogue import (
        catalogue,
        catalogue_csv,
        catalogue_document,
    )

    found = catalogue(names)
    print_result(
        output_format,
        found,
        found.warnings,
        document=lambda: catalogue_document(found),
        csv=lambda: catalogue_csv(found),
    )
