"""Ranks that a script merged into one file, and files that claim one rank."""

import pytest

import overlaptrace
from tests.traces import Builder, codes, simple

HIDDEN = (10, 70, 40)


def by_rank_argument(event, rank):
    return event | {"args": event["args"] | {"rank": rank}}


def by_pid_offset(event, rank):
    return event | {"pid": event["pid"] + 1000 * rank}


def by_pid_name(event, rank):
    return event | {"pid": f"rank{rank} {event['pid']}"}


def by_rank_on_kernels(event, rank):
    event = by_pid_offset(event, rank)
    return by_rank_argument(event, rank) if event["cat"] == "kernel" else event


@pytest.mark.parametrize("mark", [by_rank_argument, by_pid_offset, by_pid_name, by_rank_on_kernels])
def test_merged_ranks_give_the_figures_of_their_own_files(tmp_path, mark):
    merged = Builder(0, len(HIDDEN))
    for rank, hidden in enumerate(HIDDEN):
        own = simple(rank, len(HIDDEN), hidden, offset=rank)
        own.write(tmp_path / "apart" / f"{rank}.json")
        merged.events += [mark(event, rank) for event in own.events]
    merged.events.sort(key=lambda event: event["ts"])
    analysis = overlaptrace.analyze(merged.write(tmp_path / "merged.json"))
    assert [entry.hidden_ns // 1000 for entry in analysis.ranks] == list(HIDDEN)
    assert analysis.ranks == overlaptrace.analyze(tmp_path / "apart").ranks
    assert codes(analysis) == ({"rank_guessed"} if mark is by_pid_offset else set())


def test_merged_cpu_ranks_are_told_apart_by_process(tmp_path):
    merged = Builder(None, backend="gloo")
    for pid, start in [(70, 60), (71, 90)]:
        own = Builder(pid=pid).op("aten::mm", 0, 100).range("gloo:all_reduce", start, 160, 9)
        merged.events += own.events
    ranks = overlaptrace.analyze(merged.write(tmp_path / "t.json")).ranks
    assert [entry.hidden_ns for entry in ranks] == [40_000, 10_000]


def test_one_process_with_two_gpus_or_one_rank_argument_is_not_merged(tmp_path):
    builder = simple().kernel("k", 0, 5, launch=-3, device=1)
    builder.events = [by_rank_argument(event, 0) for event in builder.events]
    ranks = overlaptrace.analyze(builder.write(tmp_path / "t.json")).ranks
    assert [(entry.rank, entry.device) for entry in ranks] == [(0, 0), (0, 1)]


def test_files_that_claim_one_rank_are_not_pooled_in_silence(tmp_path):
    before = simple(pid=1).write(tmp_path / "before.json")
    after = simple(pid=2, offset=10_000).write(tmp_path / "after.json")
    (warning,) = overlaptrace.analyze(before, after).warnings
    assert (warning.code, "before.json" in warning.message) == ("files_pooled", True)
    # In a container, two jobs can well have one process id.
    assert codes(overlaptrace.analyze(before, simple(pid=1, offset=10_000).write(after))) == {
        "steps_renumbered"
    }
    for launch in range(2):
        simple(pid=launch).write(tmp_path / "run" / f"launch-{launch}" / "t.json")
    assert not overlaptrace.analyze(tmp_path / "run").warnings


def test_merged_ranks_whose_kernels_all_lack_a_time_are_refused_with_that_cause(tmp_path):
    merged = Builder(0, 2)
    for rank in range(2):
        kernels = (event for event in simple(rank).events if event["cat"] == "kernel")
        merged.events += [by_pid_name(event, rank) | {"ts": 0} for event in kernels]
    with pytest.raises(
        overlaptrace.InputError, match=r"merged\.json: none of its GPU kernels has a"
    ):
        overlaptrace.analyze(merged.write(tmp_path / "merged.json"))
