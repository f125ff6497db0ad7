"""Lists of results as polars frames, and frames as pandas takes them."""

from collections.abc import Collection, Iterable, Mapping
from html import escape
from typing import TYPE_CHECKING, Any

from msgspec import Struct, inspect

from overlaptrace.model.warnings import TraceWarning, one_of_each_kind
from overlaptrace.support.errors import unknown_name

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

_SCALARS: Mapping[type, type] = {
    inspect.BoolType: bool,
    inspect.IntType: int,
    inspect.FloatType: float,
    inspect.StrType: str,
}


def _scalar_fields(model: type[Struct]) -> dict[str, type]:
    """The fields that hold one value or null, so that a column has its type even when empty."""
    info = inspect.type_info(model)
    assert isinstance(info, inspect.StructType)
    return {
        field.name: _SCALARS[type(member)]
        for field in info.fields
        for member in getattr(field.type, "types", [field.type])
        if type(member) in _SCALARS
    }


def frame_of(model: type[Struct], rows: Iterable[Struct]) -> "pl.DataFrame":
    import polars as pl

    schema = _scalar_fields(model)
    values = [[getattr(row, name) for name in schema] for row in rows]
    return pl.DataFrame(values, schema, orient="row")


def check_table(table: str, tables: Collection[str]) -> None:
    if table not in tables:
        raise ValueError(unknown_name("table", str(table), tables))


def for_pandas(frame: "pl.DataFrame") -> "pd.DataFrame":
    """Arrow-backed columns keep nanoseconds exact beside nulls."""
    return frame.to_pandas(use_pyarrow_extension_array=True)


def tables_html(result: Any, *tables: str) -> str:
    """How a notebook shows a result: its warnings, and the first rows of each table."""
    frames = {name: result.to_polars(name) for name in tables}
    return html_of(frames, result.warnings)


def html_of(frames: "Mapping[str, pl.DataFrame]", warnings: Iterable[TraceWarning]) -> str:
    import polars as pl

    parts = [f"<p>Warning: {escape(each.message)}</p>" for each in one_of_each_kind(warnings)]
    with pl.Config(fmt_str_lengths=400, tbl_hide_column_data_types=True):
        parts += [
            f"<h4>{escape(name)}</h4>{frame._repr_html_()}"
            for name, frame in frames.items()
            if frame.height
        ]
    return "".join(parts)


def kinds_html(kinds: Iterable[Any]) -> str:
    """The results for a server's kinds of step, each under its name."""
    return "".join(
        f"<h3>{escape(own.source.step_kind)} steps</h3>{own._repr_html_()}" for own in kinds
    )
