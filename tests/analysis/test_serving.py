"""Servers: their steps, and figures, findings, predictions and verdicts for each kind of step."""

import gzip
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

import overlaptrace
from overlaptrace.cli.main import cli
from overlaptrace.output.analysis.figures import analysis_document
from overlaptrace.output.render.data import to_json
from overlaptrace.support.errors import InputError
from overlaptrace.tables.rows.classifier import category_of
from tests.parsers.test_nsight import Export
from tests.simulator import DDP, Machine, run_programs, simulate
from tests.simulator.jobs.serving import Batch, Server, decodes
from tests.simulator.training import GEMM
from tests.traces import ALL_REDUCE, SEND_RECV, Builder

US = 1000
SERVER = Server(ranks=2)


def prefill(tokens, **more):
    return Batch("prefill", tokens, **more)


VARIED = (*decodes(3), prefill(512), *decodes(3), prefill(4096), prefill(512), *decodes(3))


def written(job, folder):
    run = simulate(job)
    run.write(folder)
    if job.engine == "python":
        for rank in range(job.ranks):
            (folder / f"rank{rank}.pt.trace.json").rename(folder / f"1.5-TP-{rank}.trace.json")
    return run


def by_kind(result):
    return {own.source.step_kind: own for own in result.kinds or [result]}


def printed(*words, exits=0):
    done = CliRunner().invoke(cli, list(map(str, words)), env={"COLUMNS": "1000"})
    assert done.exit_code == exits, done.output
    return done.output


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    folder, job = tmp_path_factory.mktemp("varied"), replace(SERVER, batches=VARIED, overlap=True)
    return folder, job, written(job, folder)


def steps_of(folder, program):
    """Kind, batch and compute in µs of each step that a program of one rank makes."""
    run = run_programs(
        Machine(ranks=1, jitter=0), lambda host: (host.start_profiler(), program(host))
    )
    steps = overlaptrace.analyze(run.write(folder)).ranks[0].steps
    return [(step.kind, step.batch, round(step.compute_ns / US)) for step in steps]


def forward(host, name, us=100):
    with host.range(name):
        host.work(5)
        host.launch(GEMM, us)
    host.work(5)


@pytest.mark.parametrize(
    ("name", "kind", "batch"),
    [
        ("step[EXTEND bs=2 toks=700]", "prefill", 700),
        ("step[EXTEND bs=2 toks=700 c_sq=700 c_sk=900 forward_id=4]", "prefill", 700),
        ("step[DECODE bs=16]", "decode", 16),
        ("step[MIXED bs=9]", "mixed", None),
        ("step[IDLE bs=0]", "idle", None),
        ("step[TARGET_VERIFY bs=3]", "verify", 3),
        ("execute_context_2(700)_generation_0(0)", "prefill", 700),
        ("execute_context_1(700)_generation_9(9)", "mixed", 709),
        ("execute_context_0(0)_generation_9(36)", "verify", 9),
        (
            "execute_9_context_0(sq0sk0sqsq0sqsk0)_generation_9(sq9sk500sqsq9sqsk500)",
            "decode",
            9,
        ),
        ("execute_new_0_cached_5", "decode", 5),
        ("execute_new_2_cached_0", "prefill", None),
        ("scheduler.run_batch", None, None),
    ],
)
def test_a_range_names_its_kind_and_batch(tmp_path, name, kind, batch):
    found = steps_of(tmp_path, lambda host: [forward(host, name) for _ in range(2)])
    assert found == [(kind, batch, 100)] * 2


@pytest.mark.parametrize(
    ("names", "scheduled"),
    [
        (["draft", "step[VERIFY bs=4]", "draft_extend"], False),
        (["step[DRAFT bs=4]", "step[VERIFY bs=4]", "step[DRAFT_EXTEND bs=4]"], False),
        (["step[DECODE bs=4]", "step[TARGET_VERIFY bs=4]", "step[DRAFT_EXTEND bs=4]"], False),
        (["step[TARGET_VERIFY bs=4]", "step[TARGET_VERIFY bs=4]", "step[EXTEND bs=4]"], True),
    ],
)
def test_drafts_are_part_of_the_step_that_verifies_them(tmp_path, names, scheduled):
    def program(host):
        for _ in range(3):
            with host.range("scheduler.run_batch" if scheduled else None):
                for name, us in zip(names, (20, 300, 10), strict=True):
                    forward(host, name, us)

    assert steps_of(tmp_path, program) == [("verify", 4, 330)] * 3


def test_a_capture_that_begins_and_ends_inside_the_schedulers_range(tmp_path):
    def program(host):
        forward(host, "step[EXTEND bs=1 toks=64]", 900)
        with host.range("scheduler.run_batch"):
            forward(host, "step[DECODE bs=1]")
        with host.range("scheduler.run_batch"):
            host.work(5)

    assert steps_of(tmp_path, program) == [("prefill", 64, 900), ("decode", 1, 100)]


def test_nvtx_ranges_whose_kernels_run_after_they_have_closed(tmp_path):
    export = Export(tmp_path / "job.sqlite")
    export.range("step[EXTEND bs=1 toks=64]", 0, 10).kernel(GEMM, 5, 900, 2)
    export.range("step[DECODE bs=1]", 20, 30).kernel(GEMM, 900, 1000, 22)
    export.range("step[DECODE bs=1]", 910, 920).kernel(GEMM, 1000, 1100, 912)
    kinds = by_kind(overlaptrace.analyze(export.save()))
    times = {kind: own.summary.step_time_ns for kind, own in kinds.items()}
    assert times == {"prefill": 900, "decode": 100}


DECODE, PREFILL = "execute_context_0(0)_generation_1(1)", "execute_context_1(9)_generation_0(0)"


def test_a_pipelines_receive_belongs_to_the_step_that_it_feeds(tmp_path):
    trace = Builder().range(DECODE, 0, 10).kernel(GEMM, 5, 100, launch=2)
    trace.kernel(SEND_RECV, 100, 110, launch=12).kernel(SEND_RECV, 125, 900, launch=120)
    trace.range(PREFILL, 122, 130).kernel(GEMM, 900, 1700, launch=124)
    steps = overlaptrace.analyze(trace.write(tmp_path / "t.json")).ranks[0].steps
    assert [step.comm_ns for step in steps] == [10 * US, 775 * US]


def test_dummy_batches_are_in_no_step(tmp_path):
    trace = Builder().range(DECODE, 0, 100).range(DECODE, 300, 400)
    for start in range(0, 400, 10):
        trace.kernel(ALL_REDUCE, start + 2, start + 8, launch=start + 1)
    analysis = overlaptrace.analyze(trace.write(tmp_path / "t.json"))
    assert analysis.summary.step_time_ns == 100 * US
    assert [step.comm_rows for step in analysis.ranks[0].steps] == [10, 10]


def test_the_last_step_keeps_all_its_launches(tmp_path):
    trace = Builder()
    for start in (0, 20_000):
        trace.range("gpu_model_runner: preprocess", start, start + 10)
        for at in range(start + 20, start + 19_000, 1000):
            trace.kernel(GEMM, at + 5, at + 105, launch=at)
    steps = overlaptrace.analyze(trace.write(tmp_path / "t.json")).ranks[0].steps
    assert [step.compute_ns for step in steps] == [1900 * US] * 2


def test_an_iteration_without_a_batch_is_no_step(tmp_path):
    def program(host):
        forward(host, "execute_context_0(0)_generation_1(1)")
        with host.range("execute_context_0(0)_generation_0(0)"):
            host.work(5)
        forward(host, "execute_context_0(0)_generation_2(2)")

    assert steps_of(tmp_path, program) == [("decode", 1, 100), ("decode", 2, 100)]


def test_one_profiler_step_around_many_is_not_the_step(tmp_path):
    def program(host):
        with host.range("ProfilerStep#3"):
            forward(host, "step[EXTEND bs=1 toks=64]", 900)
            forward(host, "step[DECODE bs=1]")

    assert steps_of(tmp_path, program) == [("prefill", 64, 900), ("decode", 1, 100)]


def test_a_job_that_trains_keeps_its_steps_around_an_engines(tmp_path):
    def program(host):
        for number in range(2):
            with host.range(f"ProfilerStep#{number}"):
                for _ in range(3):
                    forward(host, "execute_context_0(0)_generation_8(8)")
                forward(host, "Optimizer.step#AdamW.step", 50)

    assert steps_of(tmp_path, program) == [(None, None, 350)] * 2


@pytest.mark.parametrize("name", ["step[3]", "step[TRAIN]", "execute_model", "run_batch", "draft"])
def test_like_names_are_not_an_engines(tmp_path, name):
    steps_of(tmp_path, lambda host: [forward(host, name) for _ in range(3)])
    assert overlaptrace.analyze(tmp_path).source.steps_from == "ranges"


def test_training_has_no_kinds(tmp_path):
    folder = simulate(DDP(ranks=2, layers=2, steps=2)).write(tmp_path)
    analysis = overlaptrace.analyze(folder)
    assert (analysis.kinds, analysis.source.step_kind) == ([], None)
    with pytest.raises(InputError, match="no kinds of step"):
        overlaptrace.predict(folder, unprofiled_step="decode=5ms")


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"overlap": True, "scheduler_ranges": True},
        {"engine": "vllm", "overlap": True, "mark_steps": True},
        {"engine": "python", "overlap": True},
    ],
    ids=str,
)
def test_each_kind_has_its_true_step(tmp_path, how):
    job = replace(SERVER, batches=VARIED, **how)
    run, analysis = written(job, tmp_path), overlaptrace.analyze(tmp_path)
    kinds = by_kind(analysis)
    assert {kind: own.summary.steps for kind, own in kinds.items()} == {"decode": 9, "prefill": 3}
    for kind, own in kinds.items():
        assert own.summary.step_time_ns == pytest.approx(job.step_ns(run, kind), rel=0.015)
    assert analysis.ranks[0].steps[0].step == (10 if job.mark_steps else 0)
    assert analysis.summary.step_time_ns == kinds["decode"].summary.step_time_ns
    assert analysis.summary.comm_ns == sum(own.summary.comm_ns for own in kinds.values())
    assert analysis.warnings == []
    assert "stalled" not in str(analysis_document(analysis))


def test_each_size_of_batch_has_a_row(varied):
    rows = re.findall(r"^([\d,]+) tokens +(\d) +([\d.]+) ms", printed("analyze", varied[0]), re.M)
    done = [row.done.time for row in varied[2].hosts[0].last_rows]
    assert [row[:2] for row in rows] == [("512", "2"), ("4,096", "1")]
    assert 1e6 * float(rows[1][2]) == pytest.approx(done[7] - done[6], rel=0.01)


def test_a_step_marker_keeps_the_kinds(varied):
    analysis = overlaptrace.analyze(varied[0], step_marker=r"^step\[")
    assert [own.summary.steps for own in analysis.kinds] == [9, 3]


@pytest.mark.parametrize("scheduler_ranges", [False, True])
def test_waiting_for_requests_is_in_no_step(tmp_path, scheduler_ranges):
    batches = (prefill(512), *decodes(2), prefill(512, wait_ms=300), *decodes(2)) * 2
    job = Server(ranks=1, batches=batches, scheduler_ranges=scheduler_ranges)
    run, analysis = written(job, tmp_path), overlaptrace.analyze(tmp_path)
    true_ns = job.step_ns(run, "prefill")
    assert analysis.of_kind("prefill").summary.budget.step_ns == pytest.approx(true_ns, rel=0.02)
    assert "waited_for_requests" in {warning.code for warning in analysis.warnings}


def test_a_stall_among_its_own_kind_is_still_one(tmp_path):
    batches = (*VARIED, Batch("decode", 8, stall_ms=30), *decodes(2))
    written(Server(ranks=1, batches=batches), tmp_path)
    decode, _, prefills = printed("analyze", tmp_path).partition("== Prefill")
    assert "Step 12 stalled" in decode
    assert "stalled" not in prefills


def test_a_rank_that_waits_for_anothers_prefill_is_in_no_decode_step(tmp_path):
    own = tuple(Batch("idle", 0) if at == 3 else Batch("decode", 8) for at in range(12))
    job = replace(SERVER, batches=VARIED, batches_of={1: own})
    run, kinds = written(job, tmp_path), by_kind(overlaptrace.analyze(tmp_path))
    counts = {kind: [len(entry.steps) for entry in own.ranks] for kind, own in kinds.items()}
    assert counts == {"decode": [9, 9], "mixed": [2, 2], "prefill": [1, 1]}
    true_ns = job.step_ns(run, "decode")
    assert kinds["decode"].summary.budget.step_ns == pytest.approx(true_ns, rel=0.015)


def test_a_first_step_begins_once_unrecorded_work_has_ended(real_traces):
    # Its range opens 8.4 ms before its first copy starts, and its last kernel ends at 19.1 ms.
    prediction = overlaptrace.predict(real_traces / "kineto/vllm_graph_no_comm.json.gz")
    assert prediction.source.step_kind == "decode"
    assert prediction.measured_step_ns == pytest.approx(10_700 * US, rel=0.01)
    assert prediction.replayed_step_ns == pytest.approx(10_700 * US, rel=0.01)


def test_each_kinds_gain_is_that_of_a_rerun(varied):
    folder, job, run = varied
    rerun = simulate(replace(job, kernel_time={"gemm": 0.5}))
    kinds = by_kind(overlaptrace.predict(folder, scale={"gemm": 0.5}))
    assert list(kinds) == ["decode", "prefill"]
    for kind, own in kinds.items():
        true_ns = job.step_ns(run, kind) - job.step_ns(rerun, kind)
        assert own.gain_ns == pytest.approx(true_ns, rel=0.02)
        assert own.gain_range_ns == pytest.approx((true_ns, true_ns), rel=0.12)


def test_a_straggler_is_priced_in_each_kind(tmp_path):
    job = replace(SERVER, batches=VARIED, slow_gpu={1: 1.3})
    run, rerun = written(job, tmp_path), simulate(replace(job, slow_gpu={}))
    for kind, own in by_kind(overlaptrace.predict(tmp_path, fix_straggler=1)).items():
        true_ns = job.step_ns(run, kind) - job.step_ns(rerun, kind)
        assert own.gain_ns == pytest.approx(true_ns, rel=0.1)


def test_a_fault_of_one_kind_is_found_in_that_kind_alone(tmp_path):
    slow = tuple(each._replace(stall_ms=3.0 * (each.kind == "decode")) for each in VARIED)
    job = replace(SERVER, batches=VARIED, batches_of={1: slow})
    written(job, tmp_path)
    kinds = by_kind(overlaptrace.explain(tmp_path))
    found = {kind: {each.code: each for each in own.findings} for kind, own in kinds.items()}
    assert found["decode"]["straggler"].predicted_gain_ns == pytest.approx(3000 * US, rel=0.1)
    assert "straggler" not in found["prefill"]
    for own in kinds.values():
        exposed_ns = sum(row.exposed_ns for row in own.exposed) / own.rank_steps
        assert exposed_ns == pytest.approx(own.summary.budget.exposed_ns, rel=0.001)


def test_picking_a_batch_is_no_data_loading(tmp_path):
    slow = {"scheduler.get_next": 50}
    written(Server(ranks=1, batches=decodes(3), scheduler_ranges=True, range_time=slow), tmp_path)
    first = overlaptrace.explain(tmp_path).findings[0]
    assert "scheduler.get_next_batch_to_run" in first.message
    assert first.code != "slow_data_loading"


def test_a_loaded_trace_and_a_saved_result_give_the_same(varied, tmp_path):
    folder, file = varied[0], tmp_path / "saved.json"
    file.write_text(printed("analyze", folder, "--format", "json"))
    analysis = overlaptrace.analyze(folder)
    assert overlaptrace.analyze(file) == overlaptrace.analyze(overlaptrace.load(folder)) == analysis


def test_an_unprofiled_step_names_its_kind(varied):
    folder = varied[0]
    with pytest.raises(InputError, match=r"decode and prefill steps.*decode=6ms"):
        overlaptrace.predict(folder, unprofiled_step="1.9ms")
    decode, prefills = overlaptrace.predict(folder, unprofiled_step="decode=1.94ms").kinds
    assert decode.base_step_ns == 1940 * US
    assert prefills.base_step_ns == prefills.replayed_step_ns


@pytest.mark.slow
@pytest.mark.parametrize("command", ["analyze", "explain", "predict"])
def test_every_format_has_every_kind(varied, command):
    for form in ("table", "csv"):
        text = printed(command, varied[0], "--format", form)
        assert "decode" in text
        assert "prefill" in text


@pytest.mark.slow
def test_the_page_says_which_kind_it_shows(varied, tmp_path):
    folder, page = varied[0], tmp_path / "page.html"
    times = [line.split()[-8:-6] for line in printed("analyze", folder).splitlines()[5:7]]
    decode, prefills = (" ".join(each) for each in times)
    for words in (["report", folder, "-o"], ["predict", folder, "--link", "2x", "--html"]):
        printed(*words, page)
        assert f'data-figure="step-time">{decode}<' in page.read_text()
        assert f">{prefills}<" in page.read_text().partition('data-table="kinds"')[2]


def side(folder, batches, launches=3, seed=0, **how):
    for launch in range(launches):
        job = replace(SERVER, batches=batches, layers=2, seed=seed + launch, **how)
        written(job, folder / f"launch-{launch}")
    return folder


def saved(folder):
    """Its result as a file, which is quicker to judge again."""
    path = folder / "saved.json"
    path.write_text(to_json(overlaptrace.analyze(folder)))
    return path


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved(side(tmp_path_factory.mktemp("base"), VARIED))


def outcomes(result):
    return {check.title: check.outcome for check in result.checks if check.name == "step_time"}


def test_a_heavier_mix_is_no_regression(base, tmp_path):
    heavier = (*decodes(3), *[prefill(4096)] * 4, prefill(512), *decodes(2, size=64))
    result = overlaptrace.gate(base, side(tmp_path, heavier, seed=10))
    assert (result.verdict, set(outcomes(result).values())) == ("pass", {"pass"})


def test_a_lighter_mix_hides_no_regression(base, tmp_path):
    lighter = (*decodes(8), *[prefill(512)] * 5, prefill(4096))
    candidate = saved(side(tmp_path / "candidate", lighter, seed=10, slower={"prefill": 1.3}))
    result = overlaptrace.gate(base, candidate)
    assert outcomes(result) == {"Decode: Step time": "pass", "Prefill: Step time": "regression"}
    # Four GEMMs a step, of a microsecond for each token, at the base's mix of 512, 512 and 4096.
    assert result.base.source.step_kind == "prefill"
    change = result.candidate.typical.step_ns - result.base.typical.step_ns
    assert change == pytest.approx(0.3 * 4 * (512 + 512 + 4096) / 3 * US, rel=0.1)
    files = ["--junit", tmp_path / "junit.xml", "--html", tmp_path / "page.html"]
    assert "Prefill steps: Step time rose" in printed("gate", base, candidate, *files, exits=1)
    failed = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in failed] == ["Prefill: Step time"]
    assert "Prefill: Step time" in (tmp_path / "page.html").read_text()


def test_unlike_batches_leave_the_verdict_open(base, tmp_path):
    candidate = saved(side(tmp_path, (*decodes(4), prefill(9000)), seed=10))
    result = overlaptrace.gate(base, candidate)
    assert (result.verdict, result.exit_code) == ("inconclusive", 3)
    assert outcomes(result) == {"Decode: Step time": "pass", "Prefill: Step time": "inconclusive"}
    assert overlaptrace.gate(base, candidate, allow=["steps"]).verdict == "regression"


def test_a_kind_that_one_side_lacks(base, tmp_path):
    decoding = saved(side(tmp_path / "decoding", decodes(5), seed=10))
    result = overlaptrace.gate(base, decoding)
    assert (result.verdict, outcomes(result)["Prefill: Step time"]) == ("pass", "skipped")
    assert overlaptrace.gate(decoding, base).verdict == "inconclusive"
    prefilling = side(tmp_path / "prefilling", (prefill(512),) * 3, launches=1)
    with pytest.raises(InputError, match="no kind of step in common"):
        overlaptrace.gate(decoding, prefilling)
    text = printed("compare", base, decoding, prefilling, "--html", tmp_path / "page.html")
    assert "The typical prefill step of one rank" in text


def as_sglang_writes(folder, stages, labels=("TP00", "TP01")):
    """A file for each rank and stage, three seconds apart, and their merged copy."""
    merged = []
    for number, (stage, batches) in enumerate(stages.items()):
        simulate(replace(SERVER, batches=batches)).write(folder)
        for rank, label in enumerate(labels):
            path = folder / f"rank{rank}.pt.trace.json"
            trace = json.loads(path.read_text())
            path.unlink()
            for event in trace["traceEvents"]:
                event["ts"] = event.get("ts", 0) + 3e6 * number
                if "correlation" in event.get("args", {}):
                    event["args"]["correlation"] += 100_000 * number
            name = f"7.5-TP-{rank}-{stage}.trace.json.gz"
            (folder / name).write_bytes(gzip.compress(json.dumps(trace).encode(), 1))
            events = [each | {"pid": f"[{label}] {each['pid']}"} for each in trace["traceEvents"]]
            merged.append(trace | {"traceEvents": events})
    whole = merged[0] | {"traceEvents": [e for each in merged for e in each["traceEvents"]]}
    path = folder / "merged-7.5.trace.json.gz"
    path.write_bytes(gzip.compress(json.dumps(whole).encode(), 1))
    return path


@pytest.mark.parametrize("labels", [("TP00-DP00", "TP01-DP01"), ("TP00-PP00", "TP00-PP01")])
def test_a_merged_file_counts_each_rank_once(tmp_path, labels):
    stages = {"EXTEND": (prefill(512),) * 2, "DECODE": decodes(3)}
    merged = as_sglang_writes(tmp_path, stages, labels)

    def figures(*paths):
        analysis = overlaptrace.analyze(*paths)
        assert [len(entry.steps) for entry in analysis.ranks] == [5, 5]
        by_rank = [(entry.rank, entry.compute_ns) for entry in analysis.ranks]
        return by_rank, [own.summary.step_time_ns for own in analysis.kinds]

    own = figures(*tmp_path.glob("7.5-*"))
    assert figures(tmp_path) == own
    ranks, times = figures(merged)
    assert (ranks, times) == (own[0], pytest.approx(own[1], rel=0.02))
    (tmp_path / "7.5-TP-1-EXTEND.trace.json.gz").unlink()
    assert figures(tmp_path)[0] == own[0]


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("bmm_Bfloat16_E2m1E2m1_Fp32_t128x8x256_s6_et128x8_TN_transOut_dynB_sm100f", "gemm"),
        ("bmm_E2m1_E2m1E2m1_Fp32_t128x32x512u2_clmp_swiGlu_dynB_sm100f", "gemm"),
        (
            "void cutlass::device_kernel<gemm::kernel::GemmUniversal<ColumnMajorTranspose>>(P)",
            "gemm",
        ),
        ("void cutlass::device_kernel<flashinfer::gemm::DeviceGemmFp4GemmSm100>(P)", "gemm"),
        ("void cutlass::device_kernel<cutlass::conv::kernel::ConvUniversal<F>>(P)", "convolution"),
        ("triton_poi_fused_bmm_transpose_2", "elementwise"),
    ],
)
def test_the_gemms_of_serving_libraries(name, category):
    assert category_of(name) == category
