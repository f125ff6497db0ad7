"""Figures by rank and step, for the charts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overlaptrace.analysis.overlap.steps import step_time_ns
from overlaptrace.model.results import RankFigures

_MOST_COLUMNS = 1000
_MOST_BANDS = 100
_FIGURES = ("exposed", "hidden", "compute", "duration")


def _split(exposed: Any, hidden: Any, compute: Any, duration: Any) -> dict[str, Any]:
    """Each step's time in four parts."""
    # Another step's compute can hide this step's communication, so a remainder can be negative.
    alone = np.maximum(compute - hidden, 0)
    idle = np.maximum(duration - alone - hidden - exposed, 0)
    return {"compute": alone, "hidden": hidden, "exposed": exposed, "idle": idle}


@dataclass(frozen=True)
class StepGrid:
    """A row for each (rank, device) and a column for each (launch, step) that is shown."""

    rows: list[tuple[int, int | None]]
    columns: list[tuple[int, int]]
    all_columns: int
    values: NDArray[np.float64]
    """By figure, row and column; NaN where a rank has no such step."""

    @property
    def band(self) -> int:
        """How many ranks share a line of the heatmap: one thinner than a pixel would vanish."""
        return -(-len(self.rows) // _MOST_BANDS)

    def data(self) -> dict[str, Any]:
        means = np.nanmean(self.values, axis=1)
        return {
            "rows": self.rows,
            "band": self.band,
            "columns": self.columns,
            "cells": {name: self._cells(name) for name in ("exposed", "hidden", "duration")},
            "split": {name: part.tolist() for name, part in _split(*means).items()},
            "duration": means[_FIGURES.index("duration")].tolist(),
        }

    def _cells(self, figure: str) -> Any:
        values = self.values[_FIGURES.index(figure)]
        cells = np.nan_to_num(values).astype(np.int64).astype(object)
        cells[np.isnan(values)] = None
        return cells.tolist()


def step_grid(entries: Sequence[RankFigures], most_cells: int) -> StepGrid:
    """Where there are too many steps, it keeps those with the most exposed time."""
    several_devices = len({(entry.launch, entry.rank) for entry in entries}) < len(entries)
    keys = [(entry.rank, entry.device if several_devices else None) for entry in entries]
    rows = {key: row for row, key in enumerate(sorted(set(keys), key=lambda k: (k[0], k[1] or 0)))}
    columns = sorted({(entry.launch, step.step) for entry in entries for step in entry.steps})
    column_of = {key: column for column, key in enumerate(columns)}
    row = np.repeat([rows[key] for key in keys], [len(entry.steps) for entry in entries])
    column = np.array(
        [column_of[each.launch, step.step] for each in entries for step in each.steps]
    )
    figures = np.array(
        [
            (step.exposed_ns, step.hidden_ns, step.compute_ns, step_time_ns(step))
            for entry in entries
            for step in entry.steps
        ],
        np.float64,
    ).T
    exposure = np.bincount(column, figures[0]) / np.bincount(column)
    count = min(max(most_cells // len(rows), 1), _MOST_COLUMNS)
    shown = np.sort(np.argsort(-exposure, kind="stable")[:count])
    chosen = np.isin(column, shown)
    values = np.full((len(_FIGURES), len(rows), len(shown)), np.nan)
    values[:, row[chosen], np.searchsorted(shown, column[chosen])] = figures[:, chosen]
    return StepGrid(list(rows), [columns[at] for at in shown], len(columns), values)
