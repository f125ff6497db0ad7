"""Reads the times of a CSV in whatever way a spreadsheet has spelt them."""

from collections.abc import Sequence

import polars as pl

_FRACTION_DIGITS = 9


class BadNumberError(ValueError):
    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def _without_spacing(texts: pl.Series) -> pl.Series:
    """A no-break space or an apostrophe that was saved in a code page is read as U+FFFD."""
    return texts.str.replace_all(r"[\s'’_]|\ufffd([0-9]{3})\b", "$1")


def decimal_mark(columns: Sequence[pl.Series], in_nanoseconds: bool) -> str:
    """Whether `1,234` is one and a bit or over a thousand is decided once, from all values."""
    values = _without_spacing(pl.concat(list(columns)))
    for mark, other in ((".", ","), (",", ".")):
        # Not a thousands separator if it stands where none could; not a decimal mark if repeated.
        is_decimal = (
            rf"(^-?0?|\d{{4}}|[{other}]\d+)[{mark}]\d|[{mark}](\d{{1,2}}|\d{{4,}})([eE].*)?$"
        )
        if (
            values.str.contains(is_decimal).any()
            or values.str.contains(rf"[{other}]\d+[{other}]").any()
        ):
            return mark
    marked = values.str.contains("[.,]").arg_true()
    if marked.is_empty():
        return "."
    example = values[marked[0]]
    if in_nanoseconds:
        return "," if "." in example else "."
    raise BadNumberError(
        marked[0] % len(columns[0]),
        f"{example!r} could have a decimal mark or a thousands separator",
    )


def nanoseconds(texts: pl.Series, mark: str, unit_ns: int) -> tuple[pl.Series, int]:
    """Exact values, and the finest step in nanoseconds that their digits could express."""
    separator = "," if mark == "." else "."
    pattern = (
        rf"^\+?(?<sign>-?)(?<whole>[0-9]*|[0-9]{{1,3}}(?:[{separator}][0-9]{{2,3}})*[{separator}][0-9]{{3}})"
        rf"(?:[{mark}](?<fraction>[0-9]*))?(?:[eE](?<exponent>[-+]?[0-9]{{1,2}}))?$"
    )
    parts = _without_spacing(texts).str.extract_groups(pattern).struct.unnest()
    fraction = pl.col("fraction").fill_null("").str.head(2 * _FRACTION_DIGITS)
    digits = (pl.col("whole").str.replace_all(separator, "", literal=True) + fraction).cast(
        pl.Int128, strict=False
    )
    power = (
        pl.col("exponent").cast(pl.Int64).fill_null(0)
        - fraction.str.len_chars().cast(pl.Int64)
        + (len(str(unit_ns)) - 1)
    )
    ten = pl.lit(10, pl.Int128)
    up, down = (
        ten.pow(power.clip(0, 18).cast(pl.UInt32)),
        ten.pow((-power).clip(0, 30).cast(pl.UInt32)),
    )
    fits = (digits.cast(pl.Float64) * pl.lit(10.0).pow(power)) < 4e18
    sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    parsed = parts.select(
        value=pl.when(fits).then(sign * ((digits * up + down // 2) // down)).cast(pl.Int64),
        power=power,
        rounded=pl.col("exponent").is_not_null() & (power > 0) & (digits > 9999),
    )
    for rows, cause in (
        (parsed["value"].is_null(), "is not a time"),
        (parsed["rounded"], "has lost digits to scientific notation"),
    ):
        if rows.any():
            row = rows.arg_true()[0]
            raise BadNumberError(row, f"{texts[row]!r} {cause}")
    return parsed["value"], 10 ** max(0, int(parsed["power"].to_numpy().min()))
