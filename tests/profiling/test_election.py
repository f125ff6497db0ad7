from overlaptrace.profiling.in_job.election import Candidate, wins


def winners(**candidates):
    return {name for name, own in candidates.items() if wins(own, candidates.values())}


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
