"""Writes the interval table and its small tables as Parquet or CSV, one rank at a time."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import polars as pl

from overlaptrace.model.results import Source
from overlaptrace.model.trace import TABLES, Trace, empty, tables_of
from overlaptrace.output.files import writing
from overlaptrace.output.render.data import FORMULA_START, link_cell
from overlaptrace.parsers.formats import PERFETTO_KEY
from overlaptrace.support.errors import InputError


def table_paths(folder: Path, suffix: str) -> dict[str, Path]:
    return {name: folder / f"{name}.{suffix}" for name in TABLES}


def refuse_foreign(path: Path) -> None:
    """The user names only the folder, so a `steps.csv` that is there may well be their own."""
    if not path.is_file() or not path.stat().st_size:
        return
    if path.suffix == ".parquet":
        try:
            is_ours = list(pl.read_parquet_schema(path))[:2] == ["launch", "rank"]
        except pl.exceptions.PolarsError:
            is_ours = False
    else:
        with path.open("rb") as file:
            is_ours = file.read(64).startswith((b"launch,rank,", f'{{"{PERFETTO_KEY}"'.encode()))
    if not is_ours:
        raise InputError.about(
            path,
            "would_overwrite",
            "this is not an earlier export, and is never written over.",
            "Choose another folder.",
        )


def write_parquet(traces: Iterable[Trace], source: Source, folder: Path) -> None:
    import pyarrow.parquet

    with ExitStack() as stack:
        writers = {}
        for name, path in table_paths(folder, "parquet").items():
            schema = empty(TABLES[name]).to_arrow().schema
            schema = schema.with_metadata({"link": link_cell(source) or "not emulated"})
            file = stack.enter_context(stack.enter_context(writing(path)).open("wb"))
            writers[name] = stack.enter_context(pyarrow.parquet.ParquetWriter(file, schema))
        for trace in traces:
            for name, table in tables_of(trace).items():
                writers[name].write_table(table.to_arrow())


def write_csv(traces: Iterable[Trace], source: Source, folder: Path) -> None:
    link = [pl.lit(link_cell(source)).alias("link")] if link_cell(source) else []
    with ExitStack() as stack:
        files: dict[str, BinaryIO] = {
            name: stack.enter_context(stack.enter_context(writing(path)).open("wb"))
            for name, path in table_paths(folder, "csv").items()
        }
        for position, trace in enumerate(traces):
            for name, table in tables_of(trace).items():
                lists = [pl.col(pl.List(pl.Int64)).cast(pl.List(pl.String)).list.join(" ")]
                inert = pl.col(pl.String).str.replace(FORMULA_START, "'${0}")
                table.with_columns(inert, *link, *lists).write_csv(
                    files[name], include_header=not position
                )
