"""Measures the gate's error rates on real launches of mtp-1f1b.

    python benchmarks/gate_real.py collect DIR --variant reordered --repeats 8
    python benchmarks/gate_real.py collect DIR --repeats 20    # both variants; may be split up
    python benchmarks/gate_real.py evaluate DIR

The launches of the first `collect` calibrate the gate, and are never judged. `evaluate` exits 1
if a target is missed, or if there are too few launches to tell.
"""

import argparse
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

import overlaptrace
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.results import Analysis
from overlaptrace.output.regression.calibration import calibration_document
from overlaptrace.output.render.terminal import print_document
from overlaptrace.regression.calibration import calibrate_result
from overlaptrace.regression.gate import gate_results

KEPT, UNDONE = "reordered", "baseline"
UNCHANGED_COMPARISONS = 20
UNDONE_COMPARISONS = 10
RANDOM_DRAWS = 1000


class Launch(NamedTuple):
    batch: int
    number: int
    variant: str


Pair = tuple[Sequence[Launch], Sequence[Launch]]


class Launches:
    """All that was collected, in the order of time."""

    def __init__(self, folder: Path) -> None:
        self._runs = {
            (int(run.parent.name.removeprefix("batch-")), run.name): overlaptrace.analyze(run)
            for run in folder.glob("batch-*/*")
            if run.name in (KEPT, UNDONE)
        }

    def of(self, variant: str) -> list[Launch]:
        return sorted(
            Launch(batch, number, name)
            for (batch, name), run in self._runs.items()
            for number in {entry.launch for entry in run.ranks}
            if name == variant
        )

    def joined(self, launches: Sequence[Launch]) -> Analysis:
        """A verdict needs only the ranks' steps, so the first run's summary can stay."""
        runs = [self._runs[launch.batch, launch.variant] for launch in launches]
        entries = [
            replace(entry, launch=position)
            for position, (launch, run) in enumerate(zip(launches, runs, strict=True))
            for entry in run.ranks
            if entry.launch == launch.number
        ]
        return replace(runs[0], ranks=entries, kernels=[], idle=[])

    def report(self, title: str, pairs: Sequence[Pair], settings: GateSettings) -> Counter:
        counts = Counter(gate_results(*map(self.joined, pair), settings).verdict for pair in pairs)
        distinct = len({launch for pair in pairs for side in pair for launch in side})
        print(
            f"{title:44} {len(pairs):4} comparisons of {distinct} distinct launches: "
            + ", ".join(f"{counts[name]} {name}" for name in ("regression", "inconclusive", "pass"))
        )
        return counts


def windows(items: Sequence, width: int, count: int) -> list[Sequence]:
    """Up to `count` different stretches of consecutive items, spread evenly."""
    room = len(items) - width
    if room < 0:
        sys.exit(f"Collect {-room} more rounds of launches first.")
    starts = {round(position * room / (count - 1)) for position in range(count)}
    return [items[start : start + width] for start in sorted(starts)]


def evaluate(folder: Path, per_side: int | None) -> int:
    launches = Launches(folder)
    kept = launches.of(KEPT)
    earlier = [each for each in kept if each.batch == 0]
    judged = kept[len(earlier) :]
    if not (earlier and judged):
        sys.exit(f"Collect launches of {KEPT} twice: once to calibrate, and once to judge.")
    found = calibrate_result(launches.joined(earlier), GateSettings(), drop=6, launches=per_side)
    print_document(calibration_document(found))
    print()
    calibrated = GateSettings(**{noise.setting: noise.tolerance for noise in found.noise})
    count = found.launches

    # As `run --repeats` would record them: neighbours in time, taking turns. The tests are
    # one-sided, so each half serves once as the base.
    unchanged = [
        (stretch[first::2], stretch[1 - first :: 2])
        for stretch in windows(judged, 2 * count, UNCHANGED_COMPARISONS // 2)
        for first in (0, 1)
    ]
    undone_launches = launches.of(UNDONE)
    rounds = [each for each in judged if each._replace(variant=UNDONE) in undone_launches]
    undone = [
        (stretch, [each._replace(variant=UNDONE) for each in stretch])
        for stretch in windows(rounds, count, UNDONE_COMPARISONS)
    ]
    no_change = launches.report("no change", unchanged, calibrated)
    caught = launches.report("reorder undone", undone, calibrated)
    launches.report("no change, default tolerances", unchanged, GateSettings())
    launches.report("reorder undone, default tolerances", undone, GateSettings())

    draw = random.Random(0).sample
    drawn = [draw(judged, 2 * count) for _ in range(RANDOM_DRAWS)]
    shuffled = [(each[:count], each[count:]) for each in drawn]
    launches.report("no change, drawn at random", shuffled, calibrated)
    shuffled = [(each[:count], draw(undone_launches, count)) for each in drawn]
    launches.report("reorder undone, drawn at random", shuffled, calibrated)
    launches.report("the same, default tolerances", shuffled, GateSettings())

    if len(unchanged) < UNCHANGED_COMPARISONS or len(undone) < UNDONE_COMPARISONS:
        print(f"The targets need {2 * count + 9} rounds of launches; there are {len(rounds)}.")
        return 1
    met = no_change["regression"] <= 1 and no_change["inconclusive"] <= 2
    met &= caught["regression"] >= 9
    print("Targets met." if met else "A target was MISSED.")
    return int(not met)


def collect(folder: Path, variants: Sequence[str], repeats: int) -> int:
    batch = folder / f"batch-{len(list(folder.glob('batch-*')))}"
    command = [sys.executable, "-m", "overlaptrace", "run", "mtp-1f1b", "--no-report"]
    command += ["--warmup=3", "--steps=8"]
    command += [f"--variant={variant}" for variant in variants]
    return subprocess.call([*command, f"--repeats={repeats}", f"--out={batch}"])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["collect", "evaluate"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--variant", action="append", choices=[KEPT, UNDONE])
    parser.add_argument("--repeats", type=int, default=4, help="launches of a variant to collect")
    parser.add_argument("--launches", type=int, help="launches a side (default: as calibrated)")
    options = parser.parse_args()
    if options.action == "collect":
        return collect(options.folder, options.variant or [KEPT, UNDONE], options.repeats)
    return evaluate(options.folder, options.launches)


if __name__ == "__main__":
    sys.exit(main())
