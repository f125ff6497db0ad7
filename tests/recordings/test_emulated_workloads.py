"""Each rank of each workload, emulated, makes the calls that it made in a real job over gloo."""

import gzip
import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from overlaptrace.profiling.emulation import launcher_variables, plan_emulation
from overlaptrace.profiling.in_job.emulation.start import Emulator
from tests.profiling.commands import finish, job_path, started
from tests.recordings.catalogue import FROZEN, WORKLOADS, variants_of, workload_named
from tests.recordings.test_freshness import calls_in
from tests.workloads.dependencies import fields_of
from tests.workloads.ranks import profiler

pytestmark = pytest.mark.slow

VARIANTS = [
    (name, each) for name in WORKLOADS if name != "own-workload" for each in variants_of(name)
]
RANKS = (0, 1)


def plan_of(rank):
    return plan_emulation(2, rank, ["100GB/s"])


def trace_one_step_of_each(rank, folder):
    emulator = Emulator(plan_of(rank), print)
    dist.init_process_group("gloo")
    for name, variant in VARIANTS:
        workload = workload_named(name)
        with workload.build(variant, workload.defaults("cpu"), torch.device("cpu"), None) as step:
            with profiler() as profile, torch.profiler.record_function("ProfilerStep#0"):
                step()
            profile.export_chrome_trace(f"{folder}/{name}-{variant}-{rank}.json.gz")
    assert emulator.problem() is None


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    with ExitStack() as stack:
        processes = []
        for rank in RANKS:
            env = launcher_variables(plan_of(rank)) | {"PYTHONPATH": job_path(real_torch=True)}
            command = [sys.executable, "-m", __name__, rank, folder]
            processes.append(stack.enter_context(started(*command, env=env)))
        for done in map(finish, processes):
            assert done.returncode == 0, done.stderr
    return lambda name, variant, rank: folder / f"{name}-{variant}-{rank}.json.gz"


def ranges_in(trace, prefix):
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    found = [each for each in events if "dur" in each and each["name"].startswith(prefix)]
    return sorted(found, key=lambda each: each["ts"])


def bytes_of(event):
    return int(fields_of(event["name"])["bytes"])


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_the_same_calls_bytes_and_order(emulated, name, variant, rank):
    real = FROZEN / name / variant / f"launch-0/rank-{rank}.json.gz"
    own = emulated(name, variant, rank)
    assert calls_in(own) == calls_in(real)
    # A rank dispatches exactly its own tokens. How many come back depends on its peers' routers.
    routed, truly = (list(map(bytes_of, ranges_in(t, "comm:all_to_all"))) for t in (own, real))
    assert routed[:1] == truly[:1]
    assert sum(routed) == pytest.approx(sum(truly[: len(routed)]), rel=0.05)


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_the_process_group_is_asked_for_what_the_workload_says(emulated, name, variant):
    """The ranges above are the workload's own. Those of the group decide the time."""

    def totals(prefix):
        sums = {}
        for event in ranges_in(emulated(name, variant, 0), prefix):
            kind = event["name"].split()[0].removeprefix(prefix)
            if kind not in ("recv", "barrier"):  # An exchange is a send and a receive of one size.
                kind = kind.removesuffix("_recv")
                sums[kind] = sums.get(kind, 0) + bytes_of(event)
        return sums

    assert totals("emulated:") == totals("comm:") != {}


if __name__ == "__main__":
    trace_one_step_of_each(int(sys.argv[1]), Path(sys.argv[2]))
