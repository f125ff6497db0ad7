"""`explain` finds each upstream fix from a baseline's trace alone, on real gloo runs."""

import pytest

import overlaptrace
from tests.traces import cli

pytestmark = [pytest.mark.slow, pytest.mark.alone]
FIXES = [
    ("overlapped-linear", "overlapped", "blocking_tp_collective"),
    ("mxfp8-linear", "overlapped", "gather_between_dgrad_and_wgrad"),
    ("moe-reduce-scatter", "reduce-scatter", "all_reduce_then_all_to_all"),
    ("layernorm-sm-margin", "margin", "kernel_fills_device"),
    ("mtp-1f1b", "reordered", "small_kernel_blocks_queue"),
]
SLOW_RANK = """
import contextlib, time
import torch, torch.distributed as dist

class Workload:
    variants = {"only": "rank 1 loads its data slowly"}

    @contextlib.contextmanager
    def build(self, variant, settings, device, link_rate):
        values = torch.ones(256, 256)

        def step():
            time.sleep(0.25 if dist.get_rank() == 1 else 0)
            dist.all_reduce(values @ values)

        yield step

WORKLOAD = Workload()
"""


def run(*arguments, **options):
    done = cli("run", *arguments, "--device", "cpu", "--warmup", 1, "--no-report", **options)
    assert done.returncode == 0, done.stderr


def run_on_even_cores(workload, optimised, folder):
    """Runs both variants, again while the baseline's ranks differ by over 10 % in compute time.

    A shared machine can slow one core by a third for seconds, which makes a real straggler.
    The findings have no say in which run is kept, and the sixth is kept whatever it is like.
    """
    for attempt in range(6):
        out = folder / str(attempt)
        run(workload, "--variant", "baseline", "--variant", optimised, "--steps", 4, "--out", out)
        compute_ns = [rank.compute_ns for rank in overlaptrace.analyze(out / "baseline").ranks]
        print(f"Compute of each rank in run {attempt}, in ns: {compute_ns}")
        if max(compute_ns) <= 1.1 * min(compute_ns):
            break
    return out


@pytest.mark.parametrize(("workload", "optimised", "code"), FIXES)
def test_the_finding_leads_and_goes_with_the_fix(tmp_path, workload, optimised, code):
    out = run_on_even_cores(workload, optimised, tmp_path)
    before, after = (overlaptrace.explain(out / each) for each in ("baseline", optimised))
    first, *others = before.findings
    assert first.code == code
    assert not {each.code for each in others} & {fix[2] for fix in FIXES}
    left = sum(each.at_stake_ns for each in after.findings if each.code == code)
    assert left < first.at_stake_ns / 2
    # Two launches differ by more than the gain, so benchmarks/predict_reruns.py measures that.
    assert first.limit is None
    assert 0 < first.predicted_gain_ns < before.summary.budget.exposed_ns


def test_a_slow_rank_is_named(tmp_path):
    (tmp_path / "slow_rank.py").write_text(SLOW_RANK)
    run("slow_rank:WORKLOAD", "--ranks", 3, "--steps", 4, "--out", "out", cwd=tmp_path)
    explanation = overlaptrace.explain(tmp_path / "out" / "only")
    (row,) = explanation.collectives
    assert (row.straggler, row.bytes_per_call) == (1, 256 * 256 * 4)
    assert row.wait_ns > row.transfer_ns
    assert explanation.findings[0].message.startswith("Rank 1 is a straggler")
