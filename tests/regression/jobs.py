"""Writes the traces of a small data-parallel job. Times are microseconds."""

from dataclasses import dataclass

from tests.traces import ALL_GATHER, ALL_REDUCE, COMM, GEMM, Builder, message


@dataclass(frozen=True)
class Iteration:
    """The host loads data, a GEMM runs, and an all-reduce ends `exposed` after that GEMM."""

    gap: int = 0
    """Before the step's range."""
    load: int = 50
    compute: int = 4000
    comm: int = 2000
    exposed: int = 500
    gather: int = 0
    """The length of one more collective, which is wholly exposed."""
    size: int = 1_000_000
    label: str = "sync"
    kernel: str = ALL_REDUCE
    stream: int = COMM


def build(iterations, rank=0, world_size=1, step_name="ProfilerStep#{}"):
    builder, now = Builder(rank, world_size), 0
    for number, each in enumerate(iterations):
        start = now + each.gap
        first = start + each.load
        end = first + each.compute + each.exposed
        now = end + each.gather
        if step_name:
            builder.range(step_name.format(number), start, now)
        builder.range("load data", start, first).range("backward", first, first + 1)
        builder.kernel(GEMM, first, first + each.compute, launch=first)
        builder.range(each.label, first + 2, first + 4)
        arguments = message("allreduce", each.size) if each.kernel == ALL_REDUCE else {}
        builder.kernel(
            each.kernel, end - each.comm, end, launch=first + 3, stream=each.stream, args=arguments
        )
        if each.gather:
            builder.kernel(ALL_GATHER, end, now, launch=first + 5, args=message("allgather", 8000))
    return builder


def write(folder, *launches, **options):
    """A launch is the iterations of its one rank, or a tuple of those of each rank."""
    for number, launch in enumerate(launches):
        ranks = launch if isinstance(launch, tuple) else (launch,)
        for rank, iterations in enumerate(ranks):
            builder = build(iterations, rank, len(ranks), **options)
            builder.write(folder / f"launch-{number}" / f"rank{rank}.json")
    return folder
