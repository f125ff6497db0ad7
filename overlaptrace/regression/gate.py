"""The verdict on one candidate, for CI."""

from overlaptrace.model.comparison import GateResult
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Analysis
from overlaptrace.regression.pairing import sampled_pair, unique_names
from overlaptrace.regression.verdict import judge
from overlaptrace.support.errors import InputError


def gate_results(base: Analysis, candidate: Analysis, settings: GateSettings) -> GateResult:
    """Raises InputError for what it cannot judge, so the verdict is never null."""
    names = unique_names([base, candidate])
    result = judge(*sampled_pair(base, candidate, names, settings.skip_steps), settings)
    if result.refusals:
        raise InputError("\n".join(["the gate cannot judge this.", *result.refusals]))
    return result
