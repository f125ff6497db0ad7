"""Measures the gate's error rates on simulated launches: python benchmarks/gate_simulated.py

The figures of each step are drawn at random and go through the real gate, at its default
settings unless a row says that it calibrates. Exits 1 if a row misses its target.
"""

import argparse
import re
import sys
import tomllib
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from overlaptrace.analysis.overlap.typical import series_of, typical_fields, weighted_steps
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Analysis, RankFigures, StepFigures, Summary, overlap_pct
from overlaptrace.output.regression.calibration import settings_text
from overlaptrace.regression.calibration import calibrate_result
from overlaptrace.regression.gate import gate_results
from overlaptrace.settings import parse_settings

OVERLAP_PCT = 45
COMM_NS = 100e6
STEP_NS = 250e6
MESSAGE_BYTES = 10e6
STEPS = 8
ACCUMULATION_STEPS = 4
SHORT_CAPTURE = 6
STEP_CORRELATION = 0.6
STRAY_STEPS = 0.05
# What the noise of 8 steps alone adds to a launch's overlap, in points.
SPREAD_FROM_STEPS = 1.1
CALIBRATION_LAUNCHES = 10
# Where two figures stand in a drawn launch.
COMM, TIME = 0, 2


@dataclass(frozen=True)
class Scenario:
    name: str
    drop: float = 0
    """Points of overlap that the candidate really loses."""
    removed: float = 0
    """The share of its communication that the candidate no longer has, all of it hidden."""
    sizes_known: bool = False
    """Without sizes the gate must tell removed traffic from noise by time, which is harder."""
    step_factor: float = 1
    """What the candidate's step time is multiplied by."""
    exposed_factor: float = 1
    """What its exposed time is multiplied by. The step grows by as much."""
    slowed_by: Literal["", "every third step", "a step in each launch", "gaps"] = ""
    """What costs the candidate a fifth of its throughput."""
    one_stall: bool = False
    """One step of one launch of the candidate waits for as long as 2 to 20 steps."""
    accumulation: bool = False
    """Every fourth step has one more collective, and one side is captured for 6 steps."""
    launches: int = 5
    ranks: int = 2
    overlap_spread: float = 2.5
    """Between launches, in points. The spreads of times are those of their logarithms."""
    comm_spread: float = 0.2
    time_spread: float = 0.14
    step_spread: float = 0.06
    stall_ns: float = COMM_NS
    """The scale of the stalls that hit 1 step in 20."""
    drift: float = 0.5
    """The correlation of one launch with the next."""
    alternated: bool = True
    calibrated: bool = False
    regressions_pct: tuple[float, float] = (0, 100)
    """The target."""


_UNCHANGED = Scenario("no change", regressions_pct=(0, 1))
_DROP = Scenario("10-point drop, spread 2", drop=10, overlap_spread=2, regressions_pct=(95, 100))
_ONE_LAUNCH = Scenario("no change, 1 launch", launches=1, regressions_pct=(0, 5))
_STEADY = Scenario(
    "no change, spread 2 %",
    overlap_spread=1.2,
    comm_spread=0.03,
    time_spread=0.016,
    step_spread=0.02,
    stall_ns=COMM_NS / 3,
    regressions_pct=(0, 1),
)
_CAUGHT = replace(_STEADY, regressions_pct=(95, 100))
SCENARIOS = [
    _UNCHANGED,
    replace(_UNCHANGED, name="no change, calibrated", calibrated=True),
    replace(_UNCHANGED, name="no change, 8 ranks", ranks=8),
    replace(_UNCHANGED, name="no change, independent launches", drift=0),
    Scenario("no change, 3 launches", launches=3),
    Scenario("no change, sides not alternated", alternated=False),
    _ONE_LAUNCH,
    replace(_ONE_LAUNCH, name="no change, 1 launch, independent launches", drift=0),
    replace(_ONE_LAUNCH, name="no change, 1 launch, calibrated", calibrated=True),
    replace(_UNCHANGED, name="no change, one stall", one_stall=True),
    replace(_UNCHANGED, name="no change, accumulation, 6 and 8 steps", accumulation=True),
    _STEADY,
    replace(_STEADY, name="no change, one stall, spread 2 %", one_stall=True),
    replace(_STEADY, name="no change, accumulation, spread 2 %", accumulation=True),
    replace(_STEADY, name="faster compute, spread 2 %", drop=15, step_factor=0.9),
    replace(_CAUGHT, name="every third step slow, spread 2 %", slowed_by="every third step"),
    replace(_CAUGHT, name="a slow step a launch, spread 2 %", slowed_by="a step in each launch"),
    replace(_CAUGHT, name="gaps between steps, spread 2 %", slowed_by="gaps"),
    Scenario("three times the exposed time, 1 launch", exposed_factor=3, launches=1),
    Scenario("10-point drop, spread 2, 1 launch", drop=10, overlap_spread=2, launches=1),
    _DROP,
    replace(_DROP, name="10-point drop, spread 2, calibrated", calibrated=True),
    replace(_DROP, name="10-point drop, spread 2, independent launches", drift=0),
    Scenario("10-point drop, spread 3", drop=10, overlap_spread=3),
    Scenario("5-point drop, spread 2", drop=5, overlap_spread=2),
    Scenario("30 % of traffic removed, calibrated", removed=0.3, sizes_known=True, calibrated=True),
    Scenario("30 % of traffic removed, sizes unknown", removed=0.3, calibrated=True),
]


def heavy_noise(random: np.random.Generator, count: int, correlation: float) -> np.ndarray:
    """An autoregressive series of unit variance, driven by Student's t (4 degrees of freedom)."""
    values = random.standard_t(4, count) / np.sqrt(2)
    for at in range(1, count):
        values[at] = correlation * values[at - 1] + np.sqrt(1 - correlation**2) * values[at]
    return values


def draw_launches(random: np.random.Generator, scenario: Scenario, changed: list[bool]) -> list:
    """One launch for each of `changed`, in the order of time, as an array [figure, rank, step]."""
    offsets, loads, others = (heavy_noise(random, len(changed), scenario.drift) for _ in range(3))
    offsets *= np.sqrt(scenario.overlap_spread**2 - SPREAD_FROM_STEPS**2)
    candidates = [at for at, is_changed in enumerate(changed) if is_changed]
    stalled = random.choice(candidates) if scenario.one_stall and candidates else None
    short_side = scenario.accumulation and random.random() < 0.5
    launches = []
    for at, (is_changed, *noise) in enumerate(zip(changed, offsets, loads, others, strict=True)):
        launch = _draw_launch(random, scenario, is_changed, *noise)
        if at == stalled:
            launch[[COMM, TIME], :, random.integers(STEPS)] += STEP_NS * random.uniform(2, 20)
        if scenario.accumulation and is_changed == short_side:
            launch = launch[:, :, :SHORT_CAPTURE]
        launches.append(launch)
    return launches


def _draw_launch(
    random: np.random.Generator,
    scenario: Scenario,
    is_changed: bool,
    offset: float,
    load: float,
    other: float,
) -> np.ndarray:
    shape = scenario.ranks, STEPS
    # A rank that waits less makes the others wait more.
    lead = random.normal(0, 1.5, (scenario.ranks, 1)) + random.normal(0, 1.5, shape)
    overlap = OVERLAP_PCT - is_changed * scenario.drop + offset + lead - lead.mean(axis=0)
    overlap += 2 * heavy_noise(random, STEPS, STEP_CORRELATION)
    pace = np.exp(scenario.step_spread * heavy_noise(random, STEPS, STEP_CORRELATION))
    comm = COMM_NS * np.exp(scenario.comm_spread * load) * pace * np.ones(shape)
    time = STEP_NS * np.exp(scenario.time_spread * (0.8 * load + 0.6 * other)) * pace
    stall = scenario.stall_ns * random.pareto(2, STEPS)
    stall *= random.random(STEPS) < STRAY_STEPS
    hidden = comm * np.clip(overlap, 0, 100) / 100
    reduces = scenario.accumulation * ((np.arange(STEPS) + 1) % ACCUMULATION_STEPS == 0)
    extra, gap, gone = stall + reduces * comm, 0.0, 0.0
    if is_changed:
        extra = extra + (scenario.exposed_factor - 1) * (comm - hidden)
        slow_steps, gap = _slowdown(random, scenario, time)
        time, gone = scenario.step_factor * time + slow_steps, scenario.removed
    size = scenario.sizes_known * MESSAGE_BYTES * (1 - gone)
    hidden = np.maximum(hidden - comm * gone, 0)
    figures = comm * (1 - gone) + extra, hidden, time + extra, size, 4 + reduces, gap
    return np.stack(np.broadcast_arrays(*figures))


def _slowdown(random: np.random.Generator, scenario: Scenario, time: np.ndarray) -> tuple:
    """Idle time in the steps and between them, a quarter of the step time in the long run."""
    steps = np.arange(STEPS)
    if scenario.slowed_by == "every third step":
        return 0.75 * time * (steps % 3 == random.integers(3)), 0.0
    if scenario.slowed_by == "a step in each launch":
        return 0.25 * STEPS * time * (steps == random.integers(STEPS)), 0.0
    return 0.0, 0.25 * time * (scenario.slowed_by == "gaps")


def _figures(comm_ns: int, hidden_ns: int) -> dict:
    return {
        "comm_ns": comm_ns,
        "compute_ns": hidden_ns,
        "hidden_ns": hidden_ns,
        "exposed_ns": comm_ns - hidden_ns,
        "overlap_pct": overlap_pct(hidden_ns, comm_ns),
    }


def _total(parts: list) -> dict:
    return _figures(sum(part.comm_ns for part in parts), sum(part.hidden_ns for part in parts))


def as_analysis(launches: list) -> Analysis:
    entries = []
    for number, launch in enumerate(launches):
        for rank, rows in enumerate(launch.astype(int).transpose(1, 2, 0).tolist()):
            steps = []
            for step, (comm, hidden, time, size, calls, gap) in enumerate(rows):
                figures = _figures(comm, hidden) | {"comm_bytes": size or None, "comm_rows": calls}
                known = gap if step else None
                steps.append(StepFigures(step=step, gap_ns=known, duration_ns=time, **figures))
            entries.append(RankFigures(launch=number, rank=rank, steps=steps, **_total(steps)))
    return Analysis(summary=Summary(**_total(entries), **typical_fields(entries)), ranks=entries)


def one_verdict(random: np.random.Generator, scenario: Scenario) -> str | None:
    settings = GateSettings()
    if scenario.calibrated:
        earlier = as_analysis(draw_launches(random, scenario, [False] * CALIBRATION_LAUNCHES))
        found = calibrate_result(earlier, settings, drop=10, launches=max(scenario.launches, 5))
        settings = parse_settings(tomllib.loads(settings_text(found)), "calibration").gate
    roles = [False, True] * scenario.launches
    if not scenario.alternated:
        roles.sort()
    launches = draw_launches(random, scenario, roles)
    base, candidate = (
        as_analysis([launch for launch, role in zip(launches, roles, strict=True) if role == side])
        for side in (False, True)
    )
    return gate_results(base, candidate, settings).verdict


def verdicts(scenario: Scenario, comparisons: int, seed: int = 0) -> Counter:
    random = np.random.default_rng(seed)
    return Counter(one_verdict(random, scenario) for _ in range(comparisons))


def realised_spreads(scenario: Scenario, seed: int = 0) -> list[float]:
    """Between launches: overlap in points, and exposed time and step time in per cent.

    Launches are weighed five at a time, as the gate weighs a side.
    """
    launches = draw_launches(np.random.default_rng(seed), scenario, [False] * 2000)
    sides = [as_analysis(launches[at : at + 5]) for at in range(0, len(launches), 5)]
    series = [series_of(weighted_steps(side.ranks)) for side in sides]
    overlap, exposed, time = (
        np.array([np.mean(launch) for each in series for launch in getattr(each, figure)])
        for figure in ("overlap_pct", "exposed_ns", "step_ns")
    )
    return [overlap.std(), 100 * exposed.std() / exposed.mean(), 100 * time.std() / time.mean()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--comparisons", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="run the rows whose name matches this")
    options = parser.parse_args()
    missed = False
    for scenario in () if options.only else (_UNCHANGED, _DROP, _STEADY):
        overlap, exposed, time = realised_spreads(scenario, options.seed)
        print(
            f"{scenario.name}: launches vary by {overlap:.2f} points of overlap, "
            f"{exposed:.0f} % of exposed time and {time:.1f} % of step time"
        )
    print(f"{'':46} regression  inconclusive     pass")
    for scenario in SCENARIOS:
        if not re.search(options.only, scenario.name):
            continue
        counts = verdicts(scenario, options.comparisons, options.seed)
        regression, inconclusive, passed = (
            100 * counts[verdict] / options.comparisons
            for verdict in ("regression", "inconclusive", "pass")
        )
        low, high = scenario.regressions_pct
        met = low <= regression <= high
        missed |= not met
        row = f"{scenario.name:46} {regression:8.2f} % {inconclusive:11.2f} % {passed:6.2f} %"
        print(row if met else f"{row}  MISSED: {low} to {high} %", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
