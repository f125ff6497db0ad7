"""What the workers make of a rank does not depend on which ranks share its batch."""

from dataclasses import replace

import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import overlaptrace
from overlaptrace.analysis.explain import _reduce_batch
from overlaptrace.analysis.overlap.summary import analysis_of
from overlaptrace.analysis.overlap.timeline import on_timelines
from overlaptrace.model.trace import concat_traces, split_ranks, tables_of
from overlaptrace.support.errors import InputError
from tests.recordings.catalogue import FROZEN
from tests.simulator import DDP, FSDP, Graphed, Pipeline, simulate
from tests.traces import ADD, ALL_GATHER, ALL_REDUCE, GEMM, Builder, simple

pytestmark = pytest.mark.slow

RANKS = 12
DECADES_NS = 50 * 365 * 86_400 * 10**9


def two_devices():
    builder = Builder().step(1, -20, 300).range("forward", -15, 120).range("python:gc", 130, 290)
    for device in (0, 1):
        builder.kernel(GEMM, 0, 100 + device, launch=-10 + device, device=device)
        builder.kernel(ALL_REDUCE, 60, 160, launch=-5 + device, device=device)
    return builder.kernel("Memcpy PtoP", 5, 9, launch=-2, device=2, cat="gpu_memcpy")


def other_steps():
    """With a gap in their numbers, work from before the capture, and a thread of its own."""
    builder = Builder().kernel(ALL_GATHER, -50, 40)
    for number, start in ((7, 0), (8, 1000), (11, 2500)):
        builder.step(number, start, start + 400).range("DataLoader", start + 5, start + 900, 51)
        builder.kernel(ADD, start + 50, start + 300, launch=start + 10)
        builder.kernel(ALL_REDUCE, start + 300, start + 700, launch=start + 20, thread=52)
    return builder


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Unlike ranks. Most have the same threads, streams and ids, and all begin at the same time."""
    folder = tmp_path_factory.mktemp("pool")
    small = {"ranks": 2, "layers": 2, "steps": 3}
    jobs = [
        (DDP(**small, sync_after_layer=0, slow_loader={0: 3.0}), "recorded"),
        (FSDP(**small), "none"),
        (Graphed(**small), "stream"),
        (Pipeline(ranks=2, stages=2, layers=2, steps=2), "none"),
    ]
    builders = [
        simple(),
        two_devices(),
        other_steps(),
        Builder().kernel(GEMM, 0, 100),
    ]
    paths = [
        *(
            simulate(j).write(folder / str(at), waits=w, ranks=[0])
            for at, (j, w) in enumerate(jobs)
        ),
        *(builder.write(folder / f"{at}.json") for at, builder in enumerate(builders)),
        *(FROZEN / name for name in ("pipeline", "overlapped-linear/overlapped", "ddp-one-bucket")),
    ]
    ranks = [next(split_ranks(overlaptrace.load(path))) for path in paths]
    ranks.append(replace(ranks[4], intervals=ranks[4].intervals.clear()))  # It has no work.
    return [moved(rank, 10**18 - rank.steps["start_ns"][0]) for rank in ranks]


def changed(trace, change):
    return replace(trace, **{name: change(table) for name, table in tables_of(trace).items()})


def moved(trace, by):
    return changed(trace, lambda table: table.with_columns(pl.col("^.*_ns$") + by))


def as_rank(trace, number):
    return changed(trace, lambda table: table.with_columns(rank=pl.lit(number, pl.Int64)))


def with_kinds(trace):
    """As a server's, of which the odd steps count. Some ranks have no others."""
    first = pl.col("step") == pl.col("step").min()
    kind = pl.when((pl.col("step") % 2 == 1) | first).then(pl.lit("decode"))
    steps = trace.steps.with_columns(kind=kind.otherwise(pl.lit("prefill")))
    return replace(trace, steps=steps, step_kind="decode")


def results(batches):
    """All that the workers give for these batches, as if it were for one."""
    reduced = [each for batch in batches for each in on_timelines(_reduce_batch)(batch)]
    frames = {}
    for graph, kept in reduced:
        own = {
            **vars(graph),
            **graph.calls._asdict(),
            "idle": kept.idle,
            "stretches": kept.stretches,
        }
        for name, frame in (own | {"facts": graph.ranks}).items():
            if isinstance(frame, pl.DataFrame):
                if "owner" in frame.columns:
                    frame = frame.with_columns(owner=graph.ranks["rank"].gather(frame["owner"]))
                frames.setdefault(name, []).append(frame)
    figures = [entry for graph, _ in reduced for entry in graph.figures]
    analysis = analysis_of(figures, batches[0].source, [], [kept.breakdown for _, kept in reduced])
    frameworks = set().union(*(kept.frameworks for _, kept in reduced))
    return {name: pl.concat(own) for name, own in frames.items()}, analysis, frameworks


def assert_same_together_and_alone(ranks):
    ranks = [as_rank(trace, number) for number, trace in enumerate(ranks)]
    (frames, *rest), (alone, *expected) = results([concat_traces(ranks)]), results(ranks)
    for name, frame in frames.items():
        assert_frame_equal(frame, alone[name], check_exact=True, categorical_as_str=True)
    assert rest == expected


@settings(max_examples=4, deadline=None)
@given(st.lists(st.integers(0, RANKS - 1), min_size=2, max_size=4), st.booleans())
@example(list(range(RANKS)), False)
@example(list(reversed(range(RANKS))), True)
@example([1, 1, 8, 8, 9, 9], False)
def test_a_rank_is_the_same_in_any_batch(pool, chosen, serves):
    assert len(pool) == RANKS
    assert_same_together_and_alone([with_kinds(pool[at]) if serves else pool[at] for at in chosen])


def with_a_stray_range(trace):
    stray = trace.ranges.head(1).with_columns(pl.col("start_ns", "end_ns") + 4 * DECADES_NS)
    return replace(trace, ranges=pl.concat([trace.ranges, stray]))


def test_ranks_that_are_too_long_for_one_axis_are_taken_apart(pool):
    assert_same_together_and_alone([with_a_stray_range(pool[6])] * 3)


def test_devices_that_are_too_long_for_one_axis_are_refused(pool):
    with pytest.raises(InputError, match="rank 0 lie decades apart"):
        results([with_a_stray_range(pool[5])])


def test_the_order_of_a_loaded_traces_ranks_does_not_matter(pool):
    first, second = as_rank(pool[0], 0), as_rank(pool[1], 1)
    expected = overlaptrace.analyze(concat_traces([first, second])).ranks
    assert overlaptrace.analyze(concat_traces([second, first])).ranks == expected
