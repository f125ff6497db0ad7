"""Jobs whose only collective has a root, so that only its waiting can align the clocks."""

import pytest

import overlaptrace
from tests.analysis.test_matching import matching, reasons
from tests.traces import GEMM, Builder, message, nccl

US = 1000
APART = 3_777_777
STEP = 20_000
LATE, EARLY = (4000, 4020), (1000, 4020)


def write(folder, *calls, kind="broadcast", size=4096, clocks=None, named=True, backend="nccl"):
    """Each of `calls` is a step, with every rank's (arrival, end). Clocks are seconds apart."""
    ranks = len(calls[0])
    for rank in range(ranks):
        offset = clocks[rank] if clocks else rank * APART
        builder = Builder(rank, ranks, offset=offset, backend=backend)
        for step, call in enumerate(calls):
            start = STEP * step
            arrival, end = (start + time for time in call[rank])
            builder.step(step, start, start + STEP)
            if backend == "gloo":
                builder.op("aten::mm", start, arrival).range(f"gloo:{kind}", arrival, end, thread=9)
                continue
            args = message(kind, size, ranks) if named else {}
            builder.kernel(GEMM, start, arrival, launch=start)
            builder.kernel(nccl(kind.title()), arrival, end, launch=start + 1, args=args)
        builder.write(folder / f"{rank}.json")
    return folder


def split(folder):
    """Each rank's waiting in µs, and the ranks that came last."""
    calls = matching(folder).calls
    assert calls["unmatched"].null_count() == calls.height
    waits = calls.select("rank", "peer_wait_ns").group_by("rank").sum().sort("rank")["peer_wait_ns"]
    return [time / US for time in waits], set(calls["last_rank"])


@pytest.mark.parametrize(
    ("kind", "ranks", "late"),
    [("broadcast", 2, 0), ("reduce", 2, 1), ("gather", 3, 1), ("scatter", 4, 3)],
)
def test_the_others_wait_for_one_late_rank(tmp_path, kind, ranks, late):
    call = [LATE if rank == late else EARLY for rank in range(ranks)]
    write(tmp_path, call, call, call, kind=kind)
    assert split(tmp_path) == ([9000 * (rank != late) for rank in range(ranks)], {late})


def test_a_late_root_is_named_and_a_faster_link_gains_next_to_nothing(tmp_path):
    """Each rank computes on when the broadcast ends, and the root, rank 1, takes 3 ms longer."""
    for rank, arrival in enumerate((1000, 4000)):
        builder = Builder(rank, 2, offset=rank * APART)
        for step in range(3):
            start = 4020 * step
            builder.step(step, 10 * step - 100, 10 * step - 90)
            builder.kernel(GEMM, start, start + arrival, launch=10 * step - 99)
            times = start + arrival, start + 4020
            args = message("broadcast", 4096)
            builder.kernel(nccl("Broadcast"), *times, stream=7, launch=10 * step - 98, args=args)
        builder.write(tmp_path / f"{rank}.json")
    trace = overlaptrace.load(tmp_path)
    explanation = overlaptrace.explain(trace)
    (row,) = explanation.collectives
    assert (row.transfer_ns, row.wait_ns, row.straggler) == (6 * 20 * US, 3 * 3000 * US, 1)
    assert [list(each.ranks) for each in explanation.findings if each.code == "straggler"] == [[1]]
    assert 0 <= overlaptrace.predict(trace, link="2x").gain_ns <= 10 * US


SHOWN = {
    "the root of a large message waits for a receiver": (
        [[(1000, 5000), (3000, 5030)]] * 3,
        {"size": 256 << 20},
        ([5910, 0], {1}),
    ),
    "ranks take turns": (
        [[LATE, EARLY, EARLY], [EARLY, LATE, EARLY], [EARLY, EARLY, LATE]],
        {},
        ([6000] * 3, {0, 1, 2}),
    ),
    "the root's whole node is late": (
        [[EARLY, EARLY, (3995, 4020), LATE]] * 3,
        {"clocks": [0, 0, APART, APART]},
        ([9000, 9000, 15, 0], {3}),
    ),
    "the root is late once": (
        [[LATE, (3995, 4020)]] * 4 + [[LATE, EARLY]],
        {},
        ([0, 3020], {0}),
    ),
    "on one host, early senders leave a gather": (
        [[EARLY, (900, 920), LATE, (2000, 2020)]] * 3,
        {"kind": "gather", "clocks": [0] * 4},
        ([9000, 0, 0, 0], {2}),
    ),
    "on one host, a receiver comes after the wait for the root": (
        [[LATE, EARLY, (6000, 6020)]] * 3,
        {"clocks": [0] * 3},
        ([0, 9000, 0], {0}),
    ),
    "a sender that is moving data when the last one comes does not wait for it": (
        [[(0, 3300), (1000, 2500), (1800, 3300)]] * 3,
        {"kind": "gather", "size": 256 << 20, "clocks": [0] * 3},
        ([5400, 0, 0], {2}),
    ),
    "no group is named": ([[EARLY, LATE, EARLY]] * 3, {"named": False}, ([9000, 0, 9000], {1})),
    "over gloo, the root's thread once closes its range late": (
        [[LATE, (0, 4020)]] * 2 + [[(9000, 12_000), (0, 9020)]],
        {"backend": "gloo"},
        ([0, 2 * 4000 + 6020], {0}),
    ),
}


@pytest.mark.parametrize("case", SHOWN)
def test_waiting_aligns_the_clocks(tmp_path, case):
    calls, options, expected = SHOWN[case]
    assert split(write(tmp_path, *calls, **options)) == expected


GONE = (1000, 1020)
NOT_SHOWN = {
    "the root leaves before a late receiver comes": ([[GONE, (4000, 4200)]] * 3, {}),
    "a message that fits the buffer crosses a slow link": (
        [[GONE, (4000, 5500)]] * 3,
        {"size": 2 << 20},
    ),
    "a late receiver stalls once": ([[GONE, LATE]] * 4 + [[GONE, (4000, 9000)]], {}),
    "either of two senders may be the late one": ([[EARLY, GONE, LATE]] * 3, {"kind": "reduce"}),
    "the ends keep no distance": (
        [[(1000, end), LATE] for end in (4000, 6000, 9000, 5000)],
        {},
    ),
    "only two of three clocks agree": (
        [[LATE, EARLY, (6000, 6020)]] * 3,
        {"clocks": [0, 0, APART]},
    ),
}


@pytest.mark.parametrize("case", NOT_SHOWN)
def test_calls_stay_unmatched_where_the_trace_does_not_show_the_clocks(tmp_path, case):
    calls, options = NOT_SHOWN[case]
    assert set(reasons(matching(write(tmp_path, *calls, **options)))) == {"no_clock"}
