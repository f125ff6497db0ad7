"""`overlaptrace list`."""

import click

from overlaptrace.cli.common import format_option, print_result


@click.command("list")
@click.argument("names", metavar="[WORKLOAD]...", nargs=-1)
@format_option(brief=False)
def command(names: tuple[str, ...], output_format: str) -> None:
    """Show the workloads, with their variants and settings."""
    from overlaptrace.profiling.workloads.catalogue import (
        catalogue,
        catalogue_csv,
        catalogue_document,
    )

    print_result(output_format, catalogue(names), catalogue_document, catalogue_csv)
