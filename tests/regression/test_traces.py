"""The gate from traces to what it prints: what grew, what moved, exact counts, and lost data."""

import json
from dataclasses import replace

import pytest

import overlaptrace
from tests.regression.jobs import Iteration, build, write
from tests.traces import ALL_GATHER, ALL_REDUCE, COMPUTE, GEMM, Builder

pytestmark = pytest.mark.slow

USUAL = Iteration()
US = 1000


@pytest.fixture
def pair(tmp_path):
    """Folders of 3 launches of 4 steps. A side is an iteration, or a tuple of one for each rank."""

    def side(name, steps):
        launch = tuple([each] * 4 for each in steps) if isinstance(steps, tuple) else [steps] * 4
        return write(tmp_path / name, *[launch] * 3)

    return lambda candidate, base=USUAL: (side("base", base), side("candidate", candidate))


@pytest.mark.parametrize(
    ("change", "part", "name"),
    [
        ({"compute": 5000}, "compute", GEMM),
        ({"load": 1050}, "idle", "load data"),
        ({"gap": 1000}, "idle", "(between steps)"),
        ({"exposed": 1500}, "exposed", 'all_reduce under "sync"'),
    ],
)
def test_a_slower_step_says_what_grew(pair, change, part, name):
    result = overlaptrace.gate(*pair(Iteration(**change)))
    grown = [(p.part, p.change_ns, p.name, p.name_change_ns) for p in result.by_part if p.change_ns]
    assert (result.verdict, grown) == ("regression", [(part, 1000 * US, name, 1000 * US)])
    assert "grew by 1.00 ms, most of all" in result.message


def test_the_rank_that_got_slower_is_named_and_not_those_that_wait(pair):
    waiting, slow = Iteration(comm=3000, exposed=1500), Iteration(load=1050)
    result = overlaptrace.gate(*pair((waiting, waiting, slow, waiting), (USUAL,) * 4))
    assert [(p.part, p.rank) for p in result.by_part if p.rank is not None] == [("idle", 2)]
    assert "idle time grew by 1.00 ms on rank 2, most of all in load data" in result.message


def test_a_one_off_is_not_named_as_what_grew(tmp_path):
    gapped = [Iteration(gap=1000)] * 6
    stalled = [*gapped[:3], Iteration(gap=1000, load=10**6), *gapped[:2]]
    base = write(tmp_path / "a", *[[USUAL] * 6] * 3)
    result = overlaptrace.gate(base, write(tmp_path / "b", gapped, stalled, gapped))
    assert (result.by_part[3].name, result.by_part[3].change_ns) == ("(between steps)", 1000 * US)


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        (500, 2000, "no longer overlaps backward: 1.50 ms more"),
        (500, 1200, "overlaps backward less: 700 µs more"),
        (2000, 500, "now overlaps backward: 1.50 ms less"),
    ],
)
@pytest.mark.parametrize("command", ["gate", "compare"])
def test_which_collective_moved_and_under_what(run, pair, command, before, after, text):
    sides = pair(Iteration(exposed=after), Iteration(exposed=before))
    for output_format in ("table", "markdown"):
        assert text in " ".join(run(command, *sides, "--format", output_format)[1].split())


def test_a_longer_collective_did_not_move(pair):
    (move,) = overlaptrace.gate(*pair(Iteration(comm=3000, exposed=1500))).moves
    assert (move.change_ns, move.overlap, move.compute) == (1000 * US, None, None)


def test_calls_that_only_changed_label_are_no_move(run, pair):
    sides = pair(Iteration(label="hook"))
    (move,) = overlaptrace.gate(*sides).moves
    assert (move.base_labels, move.candidate_labels, move.change_ns) == (["sync"], ["hook"], 0)
    assert "moved" not in run("gate", *sides)[1]


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("", 0),
        ("--max-calls base", 1),
        ("--max-calls 1", 1),
        ("--max-calls 2", 0),
        ("--max-bytes base", 1),
        ("--max-bytes 1004kB", 0),
        ("--max-bytes 1003999", 1),
        ("--max-bytes 1MiB", 0),
        ("--max-bytes lots", 2),
        ("--max-calls=-1", 2),
    ],
)
def test_calls_and_bytes_are_reported_and_can_fail_one_launch(run, tmp_path, flags, code):
    base = write(tmp_path / "a", [USUAL] * 3)
    candidate = write(tmp_path / "b", [Iteration(gather=5)] * 5)
    status, out, err = run("gate", base, candidate, *flags.split())
    assert status == code
    assert ("is not a" in err) if code == 2 else ("all_gather went from 0 to 1 calls" in out)


def test_a_budget_on_the_bytes_of_one_collective(pair):
    sides = pair(Iteration(size=1_000_002))
    budgets = [{"collective": "all_reduce", "max_bytes": "base", "max_calls": "base"}]
    result = overlaptrace.gate(*sides, budgets=budgets)
    assert result.message == "Budget: bytes of all_reduce is 1,000,002 B, above 1,000,000 B."


def test_a_limit_on_sizes_that_were_not_recorded_is_refused(pair):
    unsized = Iteration(kernel=ALL_GATHER)
    with pytest.raises(overlaptrace.InputError, match="does not record the size"):
        overlaptrace.gate(*pair(unsized, unsized), max_bytes="1GB")


@pytest.mark.parametrize("stream", [20, 33, COMPUTE])
@pytest.mark.parametrize("gather", [0, 100])
def test_a_collective_that_became_an_unknown_kernel_is_refused(run, pair, stream, gather):
    base = Iteration(comm=500, gather=gather)
    sides = pair(replace(base, kernel="void zeta::shuttle<4>(int)", stream=stream), base)
    status, _, err = run("gate", *sides)
    assert (status, "zeta::shuttle" in err) == (2, True)
    # The rule works as it is printed.
    rule = sides[0].parent / "rule.toml"
    rule.write_text(err[err.index("[[rules]]") : err.index("If it is not")])
    assert run("gate", *sides, "--config", rule)[0] == 0
    assert run("gate", *sides, "--allow", "kernels")[0] == (0 if gather else 2)


def test_a_collective_that_was_removed_is_no_unknown_kernel(tmp_path):
    def side(name, gather):
        builder = build([Iteration(gather=gather)] * 4)
        for step in range(4):
            start = step * (4550 + gather) + 60
            builder.kernel("own_kernel", start, start + 300, launch=start, stream=9)
        return builder.write(tmp_path / name)

    assert overlaptrace.gate(side("a.json", 400), side("b.json", 0)).verdict == "pass"


@pytest.mark.parametrize("around", ["nccl:all_reduce", "comm:all_reduce", "ncclAllReduce"])
@pytest.mark.parametrize(("lost", "refused"), [([3, 11], True), ([39], False)])
def test_collectives_without_a_kernel_are_lost_data(tmp_path, around, lost, refused):
    builder = Builder().step(0, 0, 5000)
    for call in range(40):
        start = 100 * call
        for kernel in range(10):
            builder.kernel(GEMM, start + 5 * kernel, start + 5 * kernel + 5, launch=start)
        builder.range(around, start + 1, start + 3)
        builder.kernel(ALL_REDUCE, start + 50, start + 60, launch=start + 2)
        del builder.events[len(builder.events) - (call in lost) :]
    path = builder.write(tmp_path / "t.json")
    (result,) = overlaptrace.compare(path, path).candidates
    assert ("2 of 40 collectives were launched" in result.message) == refused
    assert (result.verdict is None) == refused


@pytest.mark.parametrize("launches", [1, 4])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_profiler_that_started_late_is_no_regression(tmp_path, launches, ranks):
    early = [Iteration(comm=902_000, exposed=900_500), *[USUAL] * 3]
    base = write(tmp_path / "a", *[([USUAL] * 4,) * ranks] * launches)
    result = overlaptrace.gate(
        base, write(tmp_path / "b", *[(early, [USUAL] * 4)[:ranks]] * launches)
    )
    assert (result.verdict, result.checks[1].change) == ("pass", 0)
    assert "profiler started late" in result.notes[0]


def test_with_one_step_a_late_profiler_leaves_the_verdict_open(tmp_path):
    usual = write(tmp_path / "a", ([USUAL], [USUAL]))
    late = write(tmp_path / "b", ([Iteration(comm=902_000, exposed=900_500)], [USUAL]))
    worse = write(tmp_path / "c", ([Iteration(exposed=2000)],) * 2)
    verdicts = [overlaptrace.gate(*pair).verdict for pair in ((usual, late), (late, worse))]
    assert verdicts == ["inconclusive", "inconclusive"]
    assert overlaptrace.gate(usual, worse).verdict == "regression"


def test_a_side_without_steps_is_compared_with_the_other_s_whole_trace(tmp_path):
    unmarked = build([USUAL] * 6, step_name="").write(tmp_path / "a.json")
    found = build([USUAL] * 6, step_name="iteration {}").write(tmp_path / "b.json")
    whole = overlaptrace.analyze(unmarked, step_marker="nothing")
    whole = type(whole)(summary=whole.summary, ranks=whole.ranks)
    for sides in ((whole, found), (found, whole)):
        result = overlaptrace.gate(*sides, max_calls="base", max_bytes="base")
        assert (result.verdict, [c.change for c in result.checks[:3]]) == ("pass", [0, 0, 0])
        assert (result.checks[2].base, result.traffic) == ((6 * 4550 - 50) * US, [])
    with pytest.raises(overlaptrace.InputError, match="what a step is"):
        overlaptrace.gate(whole, found, step_marker="iteration")


def test_an_old_result_is_a_base_that_says_what_it_lacks(run, pair, tmp_path):
    base, candidate = pair(Iteration(gap=3000, gather=5))
    saved = json.loads(run("analyze", base, "--format", "json")[1])
    del saved["kernels"], saved["idle"], saved["summary"]["budget"], saved["summary"]["typical"]
    for entry in saved["ranks"]:
        for step in entry["steps"]:
            del step["budget"], step["gap_ns"]
        kept = "collective", "label", "exposed_ns", "step_exposed_ns"
        entry["operations"] = [{key: each[key] for key in kept} for each in entry["operations"]]
    (old := tmp_path / "old.json").write_text(json.dumps(saved))
    budgets = [{"collective": "all_reduce", "max_calls": "base"}]
    result = overlaptrace.gate(old, candidate, max_calls="base", budgets=budgets)
    assert [check.outcome for check in result.checks[2:]] == ["regression", "regression", "skipped"]
    assert (result.checks[2].change, result.by_part) == (3005 * US, [])
    assert (result.checks[3].base, result.checks[3].candidate) == (1, 2)
    assert [warning.code for warning in result.warnings] == ["left_out"] * 2
    assert "Typical step: 4.55 ms" in run("analyze", old)[1]


def test_every_output_shows_one_step_time(run, tmp_path):
    launches = [[Iteration(gap=gap), Iteration(gap=gap, load=2050)] * 3 for gap in (100, 200, 900)]
    side, page = write(tmp_path / "a", *launches), tmp_path / "page.html"
    # 4.55 ms and 6.55 ms in turns, with a mean gap of 0.4 ms.
    for command in (["analyze"], ["explain"], ["compare", side], ["gate", side, "--html", page]):
        assert "5.95 ms" in run(*command, side)[1]
    assert page.read_text("utf-8").count('data-figure="step-time">5.95 ms') == 2


def test_nanogpt_s_reduce_scatters_moved_for_a_small_gain(real_traces):
    sides = (real_traces / "kineto" / f"nanogpt_{name}.json.gz" for name in ("before", "hooks"))
    result = overlaptrace.gate(*sides)
    move = result.moves[-1]
    assert (result.verdict, result.traffic) == ("pass", [])
    assert (move.base_collectives, move.candidate_labels) == (["reduce_scatter"], [None])
    # Every second step exposes 2153 and 1435 µs before, and 1247 and 1777 µs after.
    assert move.change_ns == pytest.approx(-141 * US, abs=US)


def test_smaller_ddp_buckets_pass_unless_calls_are_limited(real_traces):
    sides = [
        real_traces / "nsight" / f"ddp_h100_{name}.sqlite" for name in ("before", "small_buckets")
    ]
    result = overlaptrace.gate(*sides, max_calls="base")
    assert [check.outcome for check in result.checks] == ["pass", "pass", "pass", "regression"]
    assert [(each.base_calls, each.candidate_calls) for each in result.traffic] == [(5, 15)]
