"""Sets any number of candidates beside a base."""

from collections.abc import Sequence

from overlaptrace.model.comparison import Comparison
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Analysis
from overlaptrace.regression.drift.removal import GraphSource
from overlaptrace.regression.kinds import judge_sides
from overlaptrace.regression.statistics.pairing import Sampler, unique_names
from overlaptrace.regression.verdict import PAIR_CODES, side_warnings


def compare_results(
    base: Analysis,
    candidates: Sequence[Analysis],
    settings: GateSettings,
    graphs: Sequence[GraphSource] = (),
) -> Comparison:
    """Never refuses: a candidate that the gate would not judge has no verdict, and says why.

    `graphs` has one for each side, the base first. Without them the sides count as saved results.
    """
    first, *names = unique_names([base, *candidates])
    sampler, pairs, results = Sampler(settings.skip_steps), [], []
    for at, (candidate, name) in enumerate(zip(candidates, names, strict=True), start=1):
        own_graphs = graphs and (graphs[0], graphs[at])
        results.append(judge_sides(base, candidate, (first, name), settings, own_graphs, sampler))
        pairs.append(sampler.pair(base.of_kind(), candidate.of_kind(), (first, name)))
    sides = [pairs[0][0], *(candidate for _, candidate in pairs)]
    of_pairs = [each for result in results for each in result.warnings if each.code in PAIR_CODES]
    warnings = list(dict.fromkeys([*side_warnings(sides), *of_pairs]))
    return Comparison(base=results[0].base, candidates=results, warnings=warnings)
