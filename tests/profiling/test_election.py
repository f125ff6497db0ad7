import json
import multiprocessing
import sys
from dataclasses import astuple
from types import SimpleNamespace

import pytest

from overlaptrace.profiling.in_job import election
from overlaptrace.profiling.in_job.election import Candidate, wins


def winners(**processes):
    return {name for name, own in processes.items() if wins(own, processes.values())}


def test_ranks_beat_their_launcher_and_their_data_loaders():
    assert winners(
        launcher=Candidate(busy_s=0.3),
        loader=Candidate(has_rank=True, rank=1, busy_s=0.3),
        first=Candidate(in_process_group=True, has_rank=True, rank=0),
        second=Candidate(in_process_group=True, has_rank=True, rank=1),
    ) == {"first", "second"}


def test_a_front_end_does_not_stand_in_for_a_rank_on_another_node():
    worker = Candidate(in_process_group=True, has_rank=True, rank=8)
    assert winners(front_end=Candidate(busy_s=0.3), worker=worker) == {"worker"}


def test_without_ranks_the_process_on_the_gpu_wins_and_else_the_busiest():
    assert winners(front_end=Candidate(busy_s=0.3), engine=Candidate(cuda=True)) == {"engine"}
    assert winners(idle=Candidate(pid=2), busy=Candidate(busy_s=0.1, pid=1)) == {"busy"}


@pytest.fixture
def elect(tmp_path, monkeypatch):
    """Holds an election in this process, as rank 1, beside rivals who post their signs late."""
    monkeypatch.setenv("RANK", "1")
    monkeypatch.delitem(sys.modules, "torch.distributed.run", raising=False)
    monkeypatch.setattr(multiprocessing, "active_children", list)
    posted = tmp_path / "election"

    def hold(busy_s, *rivals):
        def sleep(seconds):
            if posted.exists():
                with posted.open("a") as file:
                    file.writelines(json.dumps(astuple(rival)) + "\n" for rival in rivals)

        clock = SimpleNamespace(process_time=iter([5, 5 + busy_s]).__next__, sleep=sleep)
        monkeypatch.setattr(election, "time", clock)
        return election.is_elected(tmp_path)

    return hold


@pytest.mark.parametrize(
    ("busy_s", "rival_rank", "elected"), [(0.25, 1, True), (0, 1, False), (0, 0, True)]
)
def test_of_two_processes_of_one_rank_the_busier_records(elect, busy_s, rival_rank, elected):
    assert elect(busy_s, Candidate(has_rank=True, rank=rival_rank, busy_s=0.1)) == elected


@pytest.mark.parametrize(("busy_s", "elected"), [(0, False), (0.25, True)])
def test_a_parent_of_ranks_stands_down_only_if_it_is_idle(elect, monkeypatch, busy_s, elected):
    monkeypatch.setattr(multiprocessing, "active_children", lambda: [SimpleNamespace(daemon=False)])
    assert elect(busy_s) == elected


def test_torchrun_and_a_loaders_worker_stand_down(elect, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch.distributed.run", object())
        assert not elect(0.25)
    monkeypatch.setattr("torch.utils.data.get_worker_info", object)
    assert not elect(0.25)


def test_a_process_that_outlives_record_stands_down(elect, tmp_path):
    tmp_path.rmdir()
    assert not elect(0.25)
