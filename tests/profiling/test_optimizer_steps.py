from hypothesis import given
from hypothesis import strategies as st

from overlaptrace.profiling.in_job.iterations import IterationEnds


class Optimizer:
    pass


def ends(sequence):
    """The positions in `sequence`, a letter for each optimiser, at which an iteration ends."""
    optimizers = {letter: Optimizer() for letter in sequence}
    found, done = [], []
    watcher = IterationEnds(lambda: found.append(len(done)))
    for letter in sequence:
        watcher.before_step(optimizers[letter])
        watcher.after_step(optimizers[letter])
        done.append(letter)
    return found


@given(st.integers(1, 200), st.integers(2, 6))
def test_each_iteration_counts_once_however_many_optimisers_it_has(optimizers, iterations):
    found = ends(list(range(optimizers)) * iterations)
    assert found[1:] == [optimizers * (n + 1) - 1 for n in range(1, iterations)]


def test_a_critic_that_steps_more_often_belongs_to_the_generators_iteration():
    assert ends("DDDG" * 4)[-3:] == [7, 11, 15]


def test_an_optimiser_that_retires_does_not_stop_the_count():
    assert ends("AB" + "A" * 30)[-10:] == list(range(22, 32))


def test_an_optimiser_made_anew_for_each_iteration():
    found = []
    watcher = IterationEnds(lambda: found.append(None))
    for _ in range(5):
        optimizer = Optimizer()
        watcher.before_step(optimizer)
        watcher.after_step(optimizer)
    assert len(found) == 5


def test_a_subclass_that_calls_its_parents_step_counts_once():
    found, optimizer = [], Optimizer()
    watcher = IterationEnds(lambda: found.append(None))
    for hook in [watcher.before_step] * 2 + [watcher.after_step] * 2:
        hook(optimizer)
    assert len(found) == 1
