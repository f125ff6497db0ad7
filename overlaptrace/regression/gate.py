"""The verdict on one candidate, for CI."""

from collections.abc import Sequence

from overlaptrace.model.comparison import GateResult
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Analysis
from overlaptrace.regression.drift.removal import GraphSource
from overlaptrace.regression.kinds import deciding_kind_first, judge_sides
from overlaptrace.regression.statistics.pairing import Sampler, unique_names
from overlaptrace.support.errors import InputError


def gate_results(
    base: Analysis, candidate: Analysis, settings: GateSettings, graphs: Sequence[GraphSource] = ()
) -> GateResult:
    """Raises InputError for what it cannot judge, so the verdict is never null."""
    names = unique_names([base, candidate])
    result = judge_sides(base, candidate, names, settings, graphs, Sampler(settings.skip_steps))
    if result.refusals:
        raise InputError(
            "\n".join(["the gate cannot judge this.", *result.refusals]), code="not_judged"
        )
    return deciding_kind_first(result)
