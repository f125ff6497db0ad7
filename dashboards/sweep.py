"""A sweep as step time against the swept value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dashboards.packing import shown
from dashboards.runs import Run
from overlaptrace.model.ranking import RankedVariant, Ranking
from overlaptrace.regression.ranking import measured_variant, rank_variants
from overlaptrace.runs.folder import Manifest
from overlaptrace.support.grouping import grouped


@dataclass(frozen=True)
class Sweep:
    ranking: Ranking
    names: list[str]
    """Of the sides, in their order."""

    @property
    def variable(self) -> str:
        """The one with the most values, which gets the axis. The others tell lines apart."""
        swept = [row.swept for row in self.ranking.variants]
        return max(swept[0], key=lambda name: len({each[name] for each in swept}))

    def data(self) -> dict[str, Any]:
        variable = self.variable
        rows = sorted(self.ranking.variants, key=lambda row: self.names.index(row.name))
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
                    "side": self.names.index(row.name),
                    "line": line,
                    "value": values.index(row.swept[variable]),
                    "mean": row.step.mean_ns,
                    "interval": row.step.interval_ns,
                    "launches": len(row.launches),
                    "fastest": row is self.ranking.variants[0],
                }
                for line, own in enumerate(grouped(rows, others).values())
                for row in own
                if row.step
            ],
        }


def sweep_of(runs: Sequence[Run], names: Sequence[str]) -> Sweep | None:
    """None unless the sides were recorded with different values of the same variables."""
    manifests = [run.manifest or Manifest() for run in runs]
    variables = {frozenset(each.swept) for each in manifests}
    values = {frozenset(each.swept.items()) for each in manifests}
    if len(variables) > 1 or not len(values) == len(runs) > 1:
        return None
    variants = [
        measured_variant(name, manifest, run.analysis)
        for name, manifest, run in zip(names, manifests, runs, strict=True)
    ]
    return Sweep(rank_variants(variants, None), list(names))


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
