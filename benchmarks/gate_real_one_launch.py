"""Measures the gate with one real launch a side, on a CPU, in about four minutes.

    python benchmarks/gate_real_one_launch.py DIR

A first launch sizes four changes to 10 % of the step. Then all take turns, and each launch is
judged against each launch of the unchanged job. If DIR has launches, they are only judged again.
The peer is emulated. With --real-peer, the transfers are gloo's, and much shorter than planned.
The machine must be quiet. Exits 1 if a row misses its target.
"""

import argparse
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import fmean, median, stdev

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import overlaptrace
from benchmarks.gate_one_launch import Launch, verdict
from benchmarks.gate_workload import LINK_RATE
from overlaptrace.api import load_simulation

ROOT = Path(__file__).resolve().parents[1]
UNCHANGED = ("base", "unchanged")
CHANGES = ("new-call", "lost-overlap", "slower-kernel", "host-stall")
SHARE = 0.1


def run(folder: Path, *options: str) -> None:
    command = [sys.executable, "-m", "overlaptrace", "run", "benchmarks.gate_workload:WORKLOAD"]
    command += ["--device=cpu", "--no-report", "--warmup=2", "--steps=10", f"--out={folder}"]
    subprocess.run([*command, *options], check=True, cwd=ROOT, stdout=subprocess.DEVNULL)


def collect(folder: Path, seconds: float, real_peer: bool) -> None:
    peer = [] if real_peer else ["--emulate=2", f"--link={LINK_RATE / 1e6:g}MB/s"]
    began = time.monotonic()
    run(folder / "first", "--variant=base", *peer)
    launch_s = time.monotonic() - began
    first = overlaptrace.analyze(folder / "first")
    cost_ms = SHARE * first.summary.typical.step_ns / 1e6
    sine_ms = next(each.time_ns for each in first.kernels if each.name == "aten::sin") / 1e6
    rounds = max(int((seconds / launch_s - 1) / len(UNCHANGED + CHANGES)), 1)
    sizes = f"--set=cost_ms={cost_ms:.3f}", f"--set=sine_ms={sine_ms:.3f}"
    run(folder / "launches", f"--repeats={rounds}", *sizes, *peer)


def launches_of(folder: Path, *variants: str) -> list[Launch]:
    paths = [path for name in variants for path in sorted((folder / name).glob("launch-*"))]
    traces = (overlaptrace.load(path, settings={}) for path in paths)
    return [Launch(overlaptrace.analyze(each), load_simulation(each)) for each in traces]


def evaluate(folder: Path) -> int:
    def steps(launches: list[Launch]) -> list[float]:
        return [each.analysis.summary.typical.step_ns for each in launches]

    bases = launches_of(folder, *UNCHANGED)
    usual = median(steps(bases))
    spread = 100 * stdev(steps(bases)) / fmean(steps(bases))
    print(f"{len(bases)} unchanged launches: steps of {usual / 1e6:.0f} ms vary by {spread:.1f} %")
    print(f"{'':14}launches  median step  pairs  regression  inconclusive")
    missed = False
    for name in ("no change", *CHANGES):
        own = launches_of(folder, name) if name in CHANGES else bases
        counts = Counter(verdict(a, b, 0) for a in bases for b in own if a is not b)
        failed, open_ = (100 * counts[k] / counts.total() for k in ("regression", "inconclusive"))
        met = failed >= 90 if name in CHANGES else failed <= 5
        missed |= not met
        longer = 100 * (median(steps(own)) / usual - 1)
        row = f"{name:14}{len(own):8}{longer:+11.1f} %{counts.total():7}"
        row += f"{failed:10.0f} %{open_:12.0f} %"
        print(row if met else f"{row}  MISSED", flush=True)
    return int(missed)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=190, help="to spend on launches")
    parser.add_argument("--real-peer", action="store_true", help="run two ranks over gloo")
    options = parser.parse_args()
    folder = options.folder.resolve()
    if not (folder / "launches").exists():
        collect(folder, options.seconds, options.real_peer)
    return evaluate(folder / "launches")


if __name__ == "__main__":
    sys.exit(main())
