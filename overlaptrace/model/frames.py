"""Lists of results as polars frames, and frames as pandas takes them."""

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from msgspec import Struct, inspect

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
