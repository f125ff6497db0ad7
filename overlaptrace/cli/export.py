from pathlib import Path
from typing import TYPE_CHECKING

import click

from overlaptrace.cli.common import PATH, reading_options

if TYPE_CHECKING:
    from overlaptrace.model.settings import Settings


@click.command("export", short_help="The interval table as Parquet or CSV, or a Perfetto trace.")
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")
@click.option("-o", "--out", required=True, type=PATH, metavar="DIR", help="Where to write.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["parquet", "csv", "perfetto"]),
    default="parquet",
    show_default=True,
)
@reading_options
def command(paths: tuple[Path, ...], out: Path, output_format: str, settings: "Settings") -> None:
    """Writes the tables, and prints the paths of the files.

    Parquet and CSV give one file for each table.
    Perfetto gives one slim trace of all ranks, with a track for exposed communication.
    """
    from overlaptrace.analysis.overlap.summary import analyze_job
    from overlaptrace.output.export import perfetto, tables
    from overlaptrace.output.files import refuse_to_overwrite
    from overlaptrace.output.render.terminal import print_warnings
    from overlaptrace.support.text import printable
    from overlaptrace.tables.job import open_job

    if output_format == "perfetto":
        written = [out / perfetto.FILE_NAME]
    else:
        written = list(tables.table_paths(out, output_format).values())
    for path in written:
        refuse_to_overwrite(path, paths)
        tables.refuse_foreign(path)
    with open_job(paths, settings) as job:
        for path in written:
            refuse_to_overwrite(path, job.files)
        analysis = analyze_job(job)
        if output_format == "perfetto":
            ranks = job.ranks(host=analysis.source.stacks)
            perfetto.write_perfetto(ranks, analysis, job.launch_starts, written[0])
        else:
            write = tables.write_parquet if output_format == "parquet" else tables.write_csv
            write(job.ranks(host=True), analysis.source, out)
    print_warnings(analysis.warnings)
    for path in written:
        click.echo(printable(str(path)))
