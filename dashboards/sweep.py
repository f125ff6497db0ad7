"""A sweep as step time against the swept value."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dashboards.packing import shown
from dashboards.runs import Run, Side, first_path, read_runs
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.ranking import RankedVariant, Ranking
from overlaptrace.model.settings import Settings
from overlaptrace.regression.experiments.ranking import (
    MeasuredVariant,
    rank_variants,
    unreadable_variant,
)
from overlaptrace.regression.statistics.pairing import unique_names
from overlaptrace.runs.discovery import natural_order
from overlaptrace.runs.failures import read_failures
from overlaptrace.runs.manifest import Manifest, read_manifest
from overlaptrace.support.errors import InputError
from overlaptrace.support.grouping import grouped


@dataclass(frozen=True)
class Sweep:
    ranking: Ranking
    names: list[str]
    """Of the sides, in their order. A variant that failed at once is none of them."""

    @property
    def variable(self) -> str:
        """The one with the most values, which gets the axis. The others tell lines apart."""
        swept = [row.swept for row in self.ranking.variants]
        return max(swept[0], key=lambda name: len({each[name] for each in swept}))

    def data(self) -> dict[str, Any]:
        variable = self.variable
        rows = sorted(self.ranking.variants, key=lambda row: natural_order(Path(row.name)))
        values = list(dict.fromkeys(row.swept[variable] for row in rows))
        numbers = {value: _number(value) for value in values}
        if None not in numbers.values():
            values.sort(key=lambda value: numbers[value] or 0)

        def others(row: RankedVariant) -> str:
            return ", ".join(f"{k}={v}" for k, v in row.swept.items() if k != variable)

        return {
            "variable": shown(variable),
            "values": list(map(shown, values)),
            "lines": list(map(shown, grouped(rows, others))),
            "points": [
                {
                    "name": shown(row.name),
                    "side": self.names.index(row.name) if row.name in self.names else None,
                    "line": line,
                    "value": values.index(row.swept[variable]),
                    "mean": row.step and row.step.mean_ns,
                    "interval": row.step and row.step.interval_ns,
                    "launches": len(row.launches),
                    "state": row.state,
                    "reason": shown(row.reason or row.failure or ""),
                }
                for line, own in enumerate(grouped(rows, others).values())
                for row in own
            ],
        }


def read_sides(
    sides: Sequence[Side], settings: Settings, stack: ExitStack
) -> tuple[list[Run], list[MeasuredVariant]]:
    """The runs, and the variants of their sweep that failed or cannot be read."""
    # With several variants left, the sides lie in the sweep's folder. With one, they are it.
    folders = {path.parent if len(sides) > 1 else path for path in map(first_path, sides) if path}
    failures = read_failures(folders.pop(), settings.limits) if len(folders) == 1 else []
    lost = {
        each.name: MeasuredVariant(each.name, Manifest(swept=each.swept), failure=each.reason)
        for each in failures
    }
    runs, errors = [], []
    for side in sides:
        try:
            runs += read_runs(side, settings, stack)
        except InputError as error:
            path = first_path(side)
            if path is None or (manifest := read_manifest(path)) is None or not manifest.swept:
                raise
            errors.append(error)
            lost.setdefault(path.name, unreadable_variant(path.name, manifest, error))
    if errors and not (runs and _is_sweep(runs, list(lost.values()))):
        raise errors[0]
    return runs, list(lost.values())


def _is_sweep(runs: Sequence[Run], lost: Sequence[MeasuredVariant]) -> bool:
    """Whether they were recorded with different values of the same variables."""
    swept = [run.manifest.swept if run.manifest else {} for run in runs]
    values = {frozenset(each.items()) for each in swept}
    variables = {frozenset(each) for each in (*swept, *(own.manifest.swept for own in lost))}
    return len(variables) == 1 and len(values) == len(runs) and len(runs) + len(lost) > 1


def sweep_of(
    runs: Sequence[Run], lost: Sequence[MeasuredVariant], settings: GateSettings
) -> Sweep | None:
    """The ranking that `record` printed. None unless the runs are those of a sweep."""
    if not _is_sweep(runs, lost):
        return None
    names = unique_names([run.whole for run in runs])
    variants = {
        name: MeasuredVariant(name, run.manifest or Manifest(), run.whole, run.graph)
        for name, run in zip(names, runs, strict=True)
    }
    # A variant has failed even if its earlier launches did not.
    variants |= {each.name: each for each in lost}
    return Sweep(rank_variants(list(variants.values()), settings, None), names)


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
