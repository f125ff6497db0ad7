"""Measures `record --max-repeats` on simulated launches: python benchmarks/stopping_rule.py

Each experiment draws 10 launches a side as gate_simulated.py does, and is judged three ways: at
10 launches, with the stopping rule, and by stopping at the gate's first verdict. Exits 1 if the
stopping rule calls an unchanged job a regression more often than the gate's stated rate.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
from gate_simulated import Scenario, as_analysis, draw_launches

from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.regression.experiments.stopping import FIRST_LOOK, verdict_is_clear
from overlaptrace.regression.gate import gate_results

MAX_REPEATS = 10
SETTINGS = GateSettings()
RULES = ("always 10", "--max-repeats 10", "first verdict")
_QUIET = Scenario(
    "no change, spread 2 %",
    overlap_spread=1.2,
    comm_spread=0.03,
    time_spread=0.016,
    step_spread=0.02,
    stall_ns=33e6,
)
UNCHANGED = [Scenario("no change, independent launches", drift=0), _QUIET]
CHANGED = [
    Scenario("10-point drop, spread 3", drop=10, overlap_spread=3),
    replace(_QUIET, name="step 10 % slower, spread 2 %", step_factor=1.1),
]


def experiment(random: np.random.Generator, scenario: Scenario) -> list[tuple[str | None, int]]:
    """For each rule, the gate's verdict and the launches a side that it took."""
    launches = draw_launches(random, scenario, [False, True] * MAX_REPEATS)

    @cache
    def sides(count: int) -> tuple:
        return as_analysis(launches[0 : 2 * count : 2]), as_analysis(launches[1 : 2 * count : 2])

    @cache
    def verdict(count: int) -> str | None:
        return gate_results(*sides(count), SETTINGS).verdict

    looks = range(FIRST_LOOK, MAX_REPEATS)
    decided = (count for count in looks if verdict(count) != "inconclusive")
    clear = (
        count
        for count in looks
        if verdict(count) != "inconclusive"
        and verdict_is_clear(sides(count)[0], sides(count)[1:], SETTINGS, len(looks))
    )
    counts = MAX_REPEATS, next(clear, MAX_REPEATS), next(decided, MAX_REPEATS)
    return [(verdict(count), count) for count in counts]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--experiments", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="run the rows whose name has this in it")
    options = parser.parse_args()
    missed = False
    print(f"{'':52} regression  inconclusive      pass  launches")
    for scenario in (each for each in UNCHANGED + CHANGED if options.only in each.name):
        random = np.random.default_rng(options.seed)
        results = [experiment(random, scenario) for _ in range(options.experiments)]
        for rule, outcomes in zip(RULES, zip(*results, strict=True), strict=True):
            counts = Counter(verdict for verdict, _ in outcomes)
            shares = [
                counts[each] / len(outcomes) for each in ("regression", "inconclusive", "pass")
            ]
            launches = np.mean([count for _, count in outcomes])
            cells = "".join(f"{100 * share:10.2f} %" for share in shares)
            print(f"{scenario.name:33} {rule:17}{cells}{launches:10.1f}", flush=True)
            if scenario in UNCHANGED and rule == RULES[1]:
                missed |= shares[0] > SETTINGS.significance
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
