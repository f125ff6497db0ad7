"""What the gate says to do about a broken budget."""

import pytest

from overlaptrace.model.gate_settings import Budget
from overlaptrace.output.regression.next_step import next_steps
from tests.regression.results import Step, gate, steady


def exposing(gather, reduce):
    split = {("all_gather", "fetch"): gather, ("all_reduce", "grads"): reduce}
    return steady(Step(exposed=gather + reduce, split=split))


def test_it_names_what_grew_and_not_what_is_largest():
    (step,) = next_steps(gate(exposing(1, 39), exposing(2, 39), max_exposed="40.5ms"))
    assert step == (
        '"Budget: exposed time" is broken, at 41.0 ms against 40.5 ms: all_gather under "fetch" '
        "went from 1.00 ms to 2.00 ms exposed a step. Undo that or, if it is meant, raise "
        "max_exposed."
    )


@pytest.mark.parametrize(
    ("budget", "remedy"),
    [({"max_exposed": "30ms"}, "raise max_exposed"), ({"min_overlap": 70}, "lower min_overlap")],
)
def test_a_budget_that_the_base_breaks_too_blames_no_change(budget, remedy):
    (step,) = next_steps(gate(exposing(1, 39), exposing(1, 39), **budget))
    assert step.endswith(
        ': all_reduce under "grads" has 39.0 ms exposed a step. The base breaks it too. '
        f"Reduce that, or {remedy}."
    )


def test_a_budget_on_one_collective_blames_no_other():
    budget = Budget(collective="all_gather", max_exposed="1.5ms")
    own, general = next_steps(gate(exposing(1, 39), exposing(2, 60), budgets=(budget,)))
    assert "all_gather under" in own
    assert "all_reduce" not in own
    assert "mends no fixed budget" in general


def test_only_a_budget_that_follows_the_base_is_mended_by_a_new_one():
    sides = steady(Step(calls=1)), steady(Step(calls=2))
    assert "new base" in next_steps(gate(*sides, max_calls="base"))[0]
    assert next_steps(gate(*sides, max_calls=1.5))[0].endswith("raise max_calls.")
    assert next_steps(gate(*sides, max_calls=2)) == []
