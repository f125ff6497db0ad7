"""The table of where communication is exposed, and its sums."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from overlaptrace.model.explanation import Exposure, Location
from overlaptrace.model.results import RankFigures
from overlaptrace.model.trace import DURATION
from overlaptrace.support.grouping import grouped

Owners = Mapping[tuple[int, int, int | None], RankFigures]
"""By launch, rank and device."""

_KEY = (
    *("launch", "rank", "device", "label", "collective", "group", "axis", "phase", "cause"),
    *("module", "source"),
)
_NUMBER = re.compile(r"(?<![A-Za-z0-9])\d+(?![A-Za-z0-9])|(?<=[A-Za-z]{3})\d+$")
GROUPINGS: Mapping[str, tuple[str, ...]] = {
    "label": ("collective", "label", "axis", "phase", "cause"),
    "collective": ("collective",),
    "axis": ("axis",),
    "phase": ("phase",),
    "rank": ("rank",),
}


def locate(
    figures: RankFigures, start_ns: int, end_ns: int, kernels: Iterable[str | None]
) -> Location:
    """A stretch of a rank's timeline, in the step that the device was then running."""
    position = bisect_right(figures.steps, start_ns, key=lambda step: step.start_ns or 0) - 1
    step = figures.steps[max(position, 0)]
    offset = start_ns - (step.start_ns or 0)
    is_inside = 0 <= offset <= step.duration_ns
    return Location(
        launch=figures.launch,
        rank=figures.rank,
        device=figures.device,
        step=step.step if is_inside else None,
        start_ns=start_ns,
        end_ns=end_ns,
        offset_ns=offset if is_inside else start_ns - (figures.steps[0].start_ns or 0),
        kernels=[name for name in kernels if name is not None],
    )


def exposures(stretches: pl.DataFrame, owners: Owners) -> list[Exposure]:
    """Exposed time by rank, label, collective and cause, largest first."""
    rows = (
        stretches.group_by(_KEY)
        .agg(
            pl.col("start_ns", "end_ns", "name", "next_kernel").get(DURATION.arg_max()),
            exposed_ns=DURATION.sum(),
        )
        .sort(-pl.col("exposed_ns"), *_KEY)
    )
    return [
        Exposure(
            **{key: row[key] for key in (*_KEY, "exposed_ns", "next_kernel")},
            longest=locate(
                owners[row["launch"], row["rank"], row["device"]],
                row["start_ns"],
                row["end_ns"],
                (row["name"], row["next_kernel"]),
            ),
        )
        for row in rows.iter_rows(named=True)
    ]


def label_family(label: str | None) -> str | None:
    """The label with `#` for each number, such as a layer's. It is a selector for `predict` too."""
    return label and _NUMBER.sub("#", label)


def label_names(labels: Iterable[str | None]) -> dict[str | None, str | None]:
    """What each label is called: its family if another differs from it only in a number."""
    families = grouped(set(labels), label_family)
    return {
        label: family if len(own) > 1 else label
        for family, own in families.items()
        for label in own
    }


@dataclass(frozen=True)
class ExposedSum:
    key: Mapping[str, Any]
    rows: Sequence[Exposure]
    """Largest first."""

    @property
    def exposed_ns(self) -> int:
        return sum(row.exposed_ns for row in self.rows)

    def most(self, field: str) -> Any:
        """The value of a field that holds most of the time."""
        totals = Counter[Hashable]()
        for row in self.rows:
            totals[getattr(row, field)] += row.exposed_ns
        return totals.most_common(1)[0][0]


def exposed_by(
    exposed: Sequence[Exposure], fields: Sequence[str], *, each_label: bool = False
) -> list[ExposedSum]:
    """Sums over all other fields, largest first. Labels that differ only in a number are one."""
    names = label_names(row.label for row in exposed)

    def key(row: Exposure) -> tuple[Any, ...]:
        label = row.label if each_label else names[row.label]
        return tuple(label if name == "label" else getattr(row, name) for name in fields)

    sums = [
        ExposedSum(dict(zip(fields, values, strict=True)), rows)
        for values, rows in grouped(exposed, key).items()
    ]
    return sorted(sums, key=lambda each: -each.exposed_ns)
