import sys

import pytest

from overlaptrace.profiling.in_job.election import ProcessSigns, wins
from tests.profiling.commands import named, overlaptrace, trace_names


def winners(**processes):
    return {name for name, own in processes.items() if wins(own, processes.values())}


def test_ranks_beat_their_launcher_and_their_data_loaders():
    assert winners(
        launcher=ProcessSigns(busy_s=0.3),
        loader=ProcessSigns(has_rank=True, rank=1, busy_s=0.3),
        first=ProcessSigns(in_process_group=True, has_rank=True, rank=0),
        second=ProcessSigns(in_process_group=True, has_rank=True, rank=1),
    ) == {"first", "second"}


def test_a_front_end_does_not_stand_in_for_a_rank_on_another_node():
    worker = ProcessSigns(in_process_group=True, has_rank=True, rank=8)
    assert winners(front_end=ProcessSigns(busy_s=0.3), worker=worker) == {"worker"}


def test_without_ranks_the_process_on_the_gpu_wins_and_else_the_busiest():
    assert winners(front_end=ProcessSigns(busy_s=0.3), engine=ProcessSigns(cuda=True)) == {"engine"}
    assert winners(idle=ProcessSigns(pid=2), busy=ProcessSigns(busy_s=0.1, pid=1)) == {"busy"}


@pytest.mark.slow
def test_of_five_processes_that_race_for_a_window_the_two_that_work_record(tmp_path):
    job = (sys.executable, "-m", "tests.profiling.servers")
    done = overlaptrace("record", "--duration", "1", "--stop", "--out", tmp_path, "--", *job)
    assert done.returncode == 0, done.stderr
    assert trace_names(tmp_path) == ["rank-0.json", "rank-1.json"]
    for rank in range(2):
        requests = named(tmp_path / f"launch-0/rank-{rank}.json", "request")
        assert set(requests) == {f"request on rank {rank}"}
