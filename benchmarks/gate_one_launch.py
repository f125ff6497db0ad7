"""Measures the gate with one launch a side: python benchmarks/gate_one_launch.py

Each launch is a job of tests/simulator on a machine drawn at random, and its traces go through the
real gate at its default settings. Nothing here ran on a GPU. Exits 1 if a row misses its target.
"""

import argparse
import math
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import overlaptrace
from overlaptrace.analysis.graph.simulation import Simulation
from overlaptrace.api import load_simulation
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Analysis
from overlaptrace.regression.gate import gate_results
from tests.simulator import DDP, FSDP, Job, TensorParallel, simulate

LONGER = 1.1
DRIFT = 0.06
UNCHANGED = "no change"
_SHARED = {"layers": 2, "steps": 5, "rank_jitter": 0.005, "overlap_slowdown": 1.1}
_SHARED |= {"slowdown_mode": "while_covered"}
# Each job, and what takes its overlap away.
JOBS = {
    "ddp": (DDP(ranks=2, bucket_mb=12, **_SHARED), {"blocking_buckets": True}),
    "fsdp": (FSDP(ranks=2, **_SHARED), {"prefetch": False}),
    "tp": (TensorParallel(ranks=4, bucket_mb=6, **_SHARED), {"blocking_buckets": True}),
}


def alike(job: Job, random: Random) -> Job:
    """All GPUs of a launch are slower alike."""
    return replace(job, slow_gpu=dict.fromkeys(range(job.ranks), random.lognormvariate(0, DRIFT)))


def apart(job: Job, random: Random) -> Job:
    """Each GPU drifts on its own, and so do the hosts, the link and, by 1 %, kinds of kernel."""
    kinds = ("gemm", "flash", "elementwise", "norm", "multi_tensor")
    return replace(
        job,
        slow_gpu={rank: random.lognormvariate(0, DRIFT) for rank in range(job.ranks)},
        slow_host={rank: random.lognormvariate(0, 0.1) for rank in range(job.ranks)},
        link_gb_s=job.link_gb_s * random.lognormvariate(0, 0.03),
        kernel_time={each: random.lognormvariate(0, 0.01) for each in kinds} | job.kernel_time,
    )


def clock(job: Job, random: Random) -> Job:
    """GEMMs and attention drift, as with a GPU's clock. The memory-bound kernels do not."""
    factor = random.lognormvariate(0, DRIFT)
    return replace(job, kernel_time={"gemm": factor, "flash": factor} | job.kernel_time)


def gemms(job: Job, random: Random) -> Job:
    """Only the GEMMs drift. One launch cannot tell that from a change, so it has no target."""
    return replace(job, kernel_time={"gemm": random.lognormvariate(0, DRIFT)} | job.kernel_time)


MACHINES = {"alike": alike, "apart": apart, "clock": clock, "gemms": gemms}


def solved(pair: Callable[[float], tuple[Job, Job]], low: float, high: float) -> tuple[Job, Job]:
    """The base and the candidate at the value where the true step is 10 % longer."""
    for _ in range(10):
        middle = math.sqrt(low * high)
        before, after = (simulate(replace(job, steps=2)).step_ns for job in pair(middle))
        low, high = (middle, high) if after < LONGER * before else (low, middle)
    assert abs(after / before - LONGER) < 0.005, "no value makes the step 10 % longer"
    return pair(middle)


def changes_of(job: Job, loss: dict) -> dict[str, tuple[Job, Job]]:
    """One base for all, with as much traffic as makes the lost overlap cost 10 %."""
    base, serial = solved(
        lambda mb: (replace(job, layer_mb=mb), replace(job, layer_mb=mb, **loss)), 4, 100
    )
    call = {"statistics": "blocking"}
    return {
        UNCHANGED: (base, base),
        "a new call": solved(lambda mb: (base, replace(base, statistics_mb=mb, **call)), 0.1, 50),
        "a lost overlap": (base, serial),
        "one slower kernel": solved(
            lambda factor: (base, replace(base, kernel_time={"flash_bwd": factor})), 1, 4
        ),
        "a host stall": solved(lambda ms: (base, replace(base, chore_ms=ms)), 0.1, 5),
    }


class Launch(NamedTuple):
    analysis: Analysis
    graph: Simulation


def launch(job: Job, machine: Callable[[Job, Random], Job], random: Random) -> Launch:
    run = simulate(machine(replace(job, seed=random.getrandbits(32)), random))
    with tempfile.TemporaryDirectory() as folder:
        # As the profiler does by default, it records no waits between streams.
        trace = overlaptrace.load(run.write(folder, waits="none"), settings={})
    return Launch(overlaptrace.analyze(trace), load_simulation(trace))


def verdict(base: Launch, candidate: Launch, saved: int) -> str | None:
    """The first `saved` sides stand for saved results."""
    graphs = [lambda: None if saved else base.graph, lambda: None if saved > 1 else candidate.graph]
    return gate_results(base.analysis, candidate.analysis, GateSettings(), graphs).verdict


def five_a_side(changes: list[dict[str, tuple[Job, Job]]], count: int, random: Random) -> int:
    """The same comparisons with the control and without, which is what `drift = 0` gives."""
    rates = {}
    for change in (UNCHANGED, "one slower kernel"):
        counts = Counter(), Counter()
        for number in range(count):
            with tempfile.TemporaryDirectory() as folder:
                sides = [Path(folder, side) for side in ("base", "candidate")]
                for side, job in zip(sides, changes[number % len(changes)][change], strict=True):
                    for at in range(5):
                        run = simulate(apart(replace(job, seed=random.getrandbits(32)), random))
                        run.write(side / f"launch-{at}", waits="none")
                traces = [overlaptrace.load(side, settings={}) for side in sides]
            for own, rules in zip(counts, ({}, {"drift": 0}), strict=True):
                own[overlaptrace.gate(*traces, settings={}, **rules).verdict] += 1
        print(f"{change}: {dict(counts[0])}; without the control {dict(counts[1])}", flush=True)
        rates[change] = counts[0]["regression"] - counts[1]["regression"]
    return int(rates[UNCHANGED] > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--launches", type=int, default=10, help="of each job and change")
    parser.add_argument("--bases", type=int, default=2, help="that each is judged against")
    parser.add_argument("--machine", action="append", choices=list(MACHINES))
    parser.add_argument("--seed", type=int, default=2, help="the rules were tuned on 0 and 1")
    parser.add_argument("--five", type=int, metavar="N", help="N comparisons of 5 launches a side")
    options = parser.parse_args()
    changes = [changes_of(*each) for each in JOBS.values()]
    if options.five:
        return five_a_side(changes, options.five, Random(options.seed))
    sides = ("traces", "saved base", "both saved")
    print(f"Per cent regression / inconclusive\n{'':28}" + "".join(f"{s:>16}" for s in sides))
    missed = False
    for name in options.machine or MACHINES:
        random = Random(f"{options.seed} {name}")

        def launches(job: Job, machine=MACHINES[name], random=random) -> list[Launch]:
            return [launch(job, machine, random) for _ in range(options.launches)]

        bases = [launches(own[UNCHANGED][0]) for own in changes]
        for change in [UNCHANGED] if name == "gemms" else changes[0]:
            pairs = [
                (earlier[at - turn], candidate)
                for earlier, own in zip(bases, changes, strict=True)
                for at, candidate in enumerate(launches(own[change][1]))
                for turn in range(options.bases)
            ]
            counts = [Counter(verdict(*pair, saved) for pair in pairs) for saved in range(3)]
            failed, open_ = (
                [100 * own[key] / len(pairs) for own in counts]
                for key in ("regression", "inconclusive")
            )
            met = name == "gemms" or (failed[0] <= 5 if change == UNCHANGED else failed[0] >= 90)
            missed |= not met
            cells = "".join(f"{a:9.0f} / {b:4.0f}" for a, b in zip(failed, open_, strict=True))
            print(
                f"{name:8}{change:20}{cells}  of {len(pairs)}{'' if met else '  MISSED'}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
