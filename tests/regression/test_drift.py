"""One launch a side: the machines' drift is taken out, and what is left is judged.

The truth for a pair is what the simulator gives for both jobs on one machine.
"""

import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

import overlaptrace
from overlaptrace.api import graph_sources
from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.settings import Settings
from overlaptrace.output.regression.verdict import verdict_csv, verdict_document
from overlaptrace.output.render.data import to_json
from overlaptrace.output.render.markdown import to_markdown
from overlaptrace.output.render.terminal import print_document
from overlaptrace.regression.drift.control import factor_of, factor_of_kernels
from overlaptrace.regression.experiments.ranking import MeasuredVariant, rank_variants
from overlaptrace.runs.manifest import Manifest
from tests.regression import jobs
from tests.regression.results import outcomes
from tests.simulator import DDP, Pipeline, Serving, simulate
from tests.simulator.jobs.serving import Batch, Server, decodes
from tests.simulator.training import ADD, ATTENTION, NORM

BASE = DDP(ranks=2, layers=2, steps=4, bucket_mb=12, layer_mb=24)


def on_gpus(job, *factors):
    return replace(job, slow_gpu=dict(enumerate(factors)), seed=job.seed + 1)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """Writes a launch of each job, once, and returns the folder."""
    known = {}

    def write(*launches, ranks=None):
        if (key := repr((launches, ranks))) not in known:
            known[key] = tmp_path_factory.mktemp("side")
            for number, job in enumerate(launches):
                simulate(job).write(known[key] / f"launch-{number}", waits="none", ranks=ranks)
        return known[key]

    return write


@pytest.fixture(scope="module")
def gate(traces):
    load = cache(overlaptrace.load)
    return lambda *sides, **rules: overlaptrace.gate(*(load(traces(s)) for s in sides), **rules)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"statistics": "blocking", "statistics_mb": 6}, "exposed communication grew"),
        ({"blocking_buckets": True}, "Overlap fell"),
        ({"kernel_time": {"flash_bwd": 2}}, "flash_bwd"),
        ({"sync_after_layer": 0, "log_ms": 1.1}, "log_activations"),
    ],
)
def test_a_faster_machine_hides_no_change(gate, change, says):
    changed = replace(BASE, **change)
    result = gate(BASE, on_gpus(changed, 0.85, 0.88))
    step_time = result.checks[2]
    assert step_time.candidate < step_time.base * 1.05  # As measured, it is within tolerance.
    assert (result.verdict, step_time.outcome) == ("regression", "regression")
    truth = simulate(changed).step_ns - simulate(BASE).step_ns
    assert step_time.change == pytest.approx(truth, rel=0.1)
    assert step_time.base + step_time.drift + step_time.change == pytest.approx(step_time.candidate)
    assert says in result.message


def test_a_sweep_does_not_put_first_the_variant_that_had_the_faster_machine(traces):
    lucky = on_gpus(replace(BASE, kernel_time={"flash_bwd": 2}), 0.8, 0.8)
    sides = [traces(lucky), traces(BASE)]
    graphs = graph_sources(sides, Settings(), None)
    variants = [
        MeasuredVariant(name, Manifest(), overlaptrace.analyze(side), graph)
        for name, side, graph in zip(("lucky", "plain"), sides, graphs, strict=True)
    ]
    first, second = rank_variants(variants, GateSettings(), None).variants
    assert second.step.mean_ns < first.step.mean_ns
    assert (second.name, second.state, second.step.tied_with) == ("lucky", "slower", [])


def test_waiting_for_a_slower_gpu_is_drift_too(gate):
    result = gate(BASE, on_gpus(BASE, 0.88, 1.0))
    exposed = result.checks[1]
    assert exposed.candidate > 1.5 * exposed.base
    assert exposed.outcome == "pass"
    # On the rank that waits, the little that is left can exceed the tolerance.
    worst = result.checks[3]
    assert (result.verdict != "regression", worst.change < 0.1 * worst.drift) == (True, True)
    assert result.drift.compute_range_pct == pytest.approx((-12, 0), abs=0.6)


@pytest.mark.parametrize(
    ("changed", "verdict", "says"),
    [
        (on_gpus(BASE, 1.12, 1.12), "inconclusive", "every kernel is 1"),
        (on_gpus(BASE, 1.0, 1.12), "inconclusive", "every kernel of one rank is 1"),
        (replace(BASE, link_gb_s=20), "inconclusive", "every collective is 2"),
        (replace(BASE, kernel_time={"gemm": 1.1, "flash": 1.1}), "inconclusive", "every kernel"),
        (replace(BASE, kernel_time={"gemm": 1.15}), "regression", "compute grew"),
        (on_gpus(BASE, 1.7, 1.7), "regression", "compute grew"),  # No drift is that large.
        (replace(BASE, link_gb_s=12), "regression", "Exposed time rose"),
    ],
)
def test_what_is_slower_alike_is_no_pass(gate, changed, verdict, says):
    result = gate(BASE, changed)
    assert (result.verdict, says in result.message) == (verdict, True), result.message


def test_a_stated_drift_limits_what_is_taken_out(gate):
    assert gate(BASE, on_gpus(BASE, 1.12, 1.12), drift=2).verdict == "regression"


def test_a_slower_host_is_measured_where_it_limits_the_step(gate):
    host_bound = replace(BASE, compute_scale=0.05, layer_mb=1, bucket_mb=1)
    result = gate(host_bound, replace(host_bound, host_speed=0.8, seed=1))
    assert result.drift.host_pct == pytest.approx(25, abs=2)
    assert (result.verdict, "host's work is" in result.message) == ("inconclusive", True)


def test_a_faster_host_does_not_shorten_a_wait_for_data(gate):
    waiting = replace(BASE, slow_loader={0: 10, 1: 10})
    # The simulator's host divides the loader's time too, so that is made longer to stay the same.
    result = gate(waiting, replace(BASE, host_speed=1.3, slow_loader={0: 13, 1: 13}, seed=1))
    assert result.drift.host_pct == pytest.approx(-23, abs=2)
    assert (result.verdict, abs(result.checks[2].change_pct) < 2) == ("pass", True)


def test_a_lucky_machine_is_no_improvement_and_a_faster_kernel_is(gate):
    lucky = gate(BASE, on_gpus(BASE, 0.85, 0.85))
    assert (lucky.verdict, any(check.improved for check in lucky.checks)) == ("pass", False)
    traded = replace(BASE, kernel_time={"gemm": 0.7}, statistics="blocking", statistics_mb=2)
    result = gate(BASE, on_gpus(traded, 1.05, 1.05))
    assert (result.verdict, result.checks[2].improved) == ("pass", True)
    assert "the rise in exposed time passes" in result.notes[0]


def test_kernels_of_another_shape_are_no_control(gate):
    result = gate(BASE, replace(BASE, compute_scale=1.2))
    assert (result.drift, result.verdict) == (None, "inconclusive")


@pytest.mark.parametrize(("saved", "method"), [(1, "replay"), (2, "bounds")])
def test_saved_results_have_a_control_too(traces, tmp_path, saved, method):
    def verdict(job):
        sides = [traces(BASE), traces(job)]
        for at in range(saved):
            (path := tmp_path / f"{at}.json").write_text(to_json(overlaptrace.analyze(sides[at])))
            sides[at] = path
        result = overlaptrace.gate(*sides)
        assert (result.drift.method, result.drift.link_pct) == (method, None)
        return result.verdict

    assert verdict(on_gpus(replace(BASE, chore_ms=1.2), 1.08, 1.08)) == "regression"
    assert verdict(on_gpus(BASE, 1.12, 1.12)) == "inconclusive"
    assert verdict(on_gpus(BASE, 0.85, 0.85)) == "pass"


def test_a_wait_for_a_rank_that_was_not_traced_is_no_regression(traces):
    def gate(job):
        return overlaptrace.gate(traces(BASE, ranks=[0]), traces(job, ranks=[0]))

    unseen = gate(on_gpus(BASE, 1.0, 1.12))
    assert (unseen.drift.method, outcomes(unseen)["step_time"]) == ("some_ranks", "inconclusive")
    assert outcomes(gate(replace(BASE, chore_ms=1.2)))["step_time"] == "regression"


def test_three_launches_a_side_show_no_less_than_one(traces):
    def side(job):
        return traces(*(on_gpus(job, each, each) for each in (0.92, 1.0, 1.08)))

    result = overlaptrace.gate(side(BASE), side(replace(BASE, chore_ms=1.2)))
    assert (result.basis, result.verdict) == ("launches", "regression")


@pytest.mark.parametrize(
    "job", [Pipeline(ranks=2, layers=2, steps=3), Serving(ranks=2, layers=2)], ids=type
)
def test_jobs_that_the_rules_were_not_tuned_on(gate, job):
    assert gate(job, on_gpus(job, 0.9, 0.96)).verdict == "pass"
    slower = replace(job, kernel_time={"flash": 3})
    assert gate(job, on_gpus(slower, 0.9, 0.96)).verdict == "regression"


class ServerWithAttention(Server):
    def _forward(self, host, group, batch, shared):
        for kernel in (NORM.kernel, ATTENTION.kernel, ADD):
            host.launch(kernel, 5 * batch.size)
        super()._forward(host, group, batch, shared)


def test_each_kind_of_step_has_its_own_control_at_like_batches(gate):
    def server(small, large, **more):
        batches = (*[Batch("prefill", 256)] * 3, *decodes(small, 8), *decodes(large, 32))
        return ServerWithAttention(ranks=2, layers=2, batches=batches, **more)

    result = gate(server(8, 4), on_gpus(server(4, 8, slower={"decode": 1.2}), 0.88, 0.88))
    kinds = {own.base.source.step_kind: own for own in result.kinds}
    assert {kind: own.verdict for kind, own in kinds.items()} == {
        "decode": "regression",
        "prefill": "pass",
    }
    for own in result.kinds:
        assert (own.drift.method, own.drift.compute_pct) == ("replay", pytest.approx(-12, abs=1))


@pytest.mark.parametrize(
    ("change", "verdict"), [({"gather": 200}, "regression"), ({"exposed": 700}, "inconclusive")]
)
def test_a_new_call_has_no_noise_even_without_a_control(tmp_path, change, verdict):
    """Both expose 0.2 ms more, and the step is 10 % shorter by luck."""
    base = jobs.write(tmp_path / "base", [jobs.Iteration(comm=20_000, compute=40_000)] * 4)
    changed = jobs.Iteration(comm=20_000, compute=36_000, **change)
    result = overlaptrace.gate(base, jobs.write(tmp_path / "candidate", [changed] * 4))
    assert (result.drift, result.verdict, result.checks[2].improved) == (None, verdict, False)


def test_every_format_reports_the_drift(gate, capsys):
    result = gate(BASE, on_gpus(BASE, 1.12, 1.12))
    saved = json.loads(to_json(result))
    assert saved["drift"]["compute_pct"] == pytest.approx(12, abs=0.5)
    print_document(verdict_document(result))
    markdown = to_markdown(verdict_document(result), []).replace("\\", "")
    for text in (capsys.readouterr().out, markdown):
        assert f"Drift taken out: +{saved['drift']['compute_pct']:.1f} % in the" in text
    drift_cell = verdict_csv(result).splitlines()[3].split(",")[-1]
    assert float(drift_cell) == pytest.approx(saved["checks"][2]["drift"])


@given(st.floats(0.7, 1.4), st.floats(0.1, 10), st.floats(1, 1000))
def test_one_kernel_cannot_move_the_control_however_long_it_is(drift, change, time):
    ratios, times = [drift * change, *[drift] * 6], [time, *[30] * 6]
    assert factor_of(ratios, times).factor == pytest.approx(drift)


def test_a_clock_that_slows_only_matrix_kernels_counts_by_their_time():
    kinds = ["gemm", "attention", "norm", "softmax", "elementwise"]
    drift = factor_of_kernels([1.1, 1.1, 1, 1, 1], [55, 33, 4, 4, 4], kinds)
    assert drift.factor == pytest.approx(100 / 92)


def test_a_slower_kernel_does_not_hide_a_faster_clock():
    kinds = [*["gemm"] * 3, "attention", "attention", "norm", "softmax", "elementwise"]
    drift = factor_of_kernels([0.9] * 4 + [1.8, 1, 1, 1], [18] * 5 + [4, 3, 3], kinds)
    assert drift.factor == pytest.approx(100 / 110)
