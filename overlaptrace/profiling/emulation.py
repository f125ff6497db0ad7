"""Checks the options of `--emulate`, and asks the link model for all that the job could need."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from overlaptrace.analysis.changes.options import links_from
from overlaptrace.links.link import Layout, Link
from overlaptrace.links.measured import Measured
from overlaptrace.links.presets import GPUS_PER_NODE, Preset
from overlaptrace.model.results import Emulation
from overlaptrace.profiling.in_job.emulation.plan import EmulationPlan, GroupTimes, LinkTimes
from overlaptrace.profiling.in_job.plan import EMULATION_VARIABLE
from overlaptrace.support.errors import InputError, unknown_name
from overlaptrace.tables.training.axes import DESCRIPTION

_MOST_RANKS = 1 << 20
_COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce"),
    *("gather", "scatter", "barrier", "send_recv"),
)
# Eight to a doubling, up to where every link is a straight line.
_SIZES = [0.0, *(2 ** (eighth / 8) for eighth in range(8 * 10, 8 * 32 + 1)), 2.0**34, 2.0**36]
# NCCL's channels in public logs: with NVLink in one node and across nodes, and over PCIe.
_CHANNELS_IN_A_NODE, _CHANNELS_ACROSS_NODES, _CHANNELS_OVER_PCIE = 24, 16, 2


def plan_emulation(
    world_size: int | None, rank: int | None, links: Sequence[str]
) -> EmulationPlan | None:
    """From `--emulate`, `--emulate-rank` and each `--link`; None if none of them was given."""
    if world_size is None:
        if rank is not None or links:
            flag = "--link" if links else "--emulate-rank"
            raise InputError(f"{flag} needs --emulate N, the number of ranks to stand for.")
        return None
    if not 2 <= world_size <= _MOST_RANKS:
        raise InputError(f"--emulate {world_size}: expected from 2 to {_MOST_RANKS:,} ranks.")
    if not 0 <= (rank := rank or 0) < world_size:
        raise InputError(f"--emulate-rank {rank}: expected a rank from 0 to {world_size - 1}.")
    by_axis: dict[str | None, Link] = {}
    for axis, link in links_from(links):
        if isinstance(link, float):
            raise InputError(
                f"--link {link:g}x is a factor on a recorded link, and --emulate has none. Give a "
                "rate such as 50GB/s, nodes such as h100+ib400, or a file from nccl-tests."
            )
        if axis is not None and axis not in DESCRIPTION.groupindex:
            raise InputError(f"--link: {unknown_name('axis', axis, DESCRIPTION.groupindex)}")
        by_axis[axis] = link
    if None not in by_axis:
        raise InputError(
            "--emulate needs the link between the ranks, such as --link h100+ib400 or --link "
            "50GB/s" + (", for the groups that are on no axis." if by_axis else ".")
        )
    return EmulationPlan(
        world_size=world_size,
        rank=rank,
        link=_tabulated(by_axis.pop(None), world_size, rank, whole_job=True),
        axis_links={
            str(axis): _tabulated(by_axis[axis], world_size, rank, whole_job=False)
            for axis in sorted(by_axis, key=str)
        },
        axis_pattern=DESCRIPTION.pattern,
    )


def describe(plan: EmulationPlan) -> Emulation:
    """What the manifest, and so every result, says of it."""
    links = {"": plan.link} | {f"{axis}=": link for axis, link in plan.axis_links.items()}
    times = {axis: replace(link, name="") for axis, link in links.items()}
    return Emulation(
        world_size=plan.world_size,
        rank=plan.rank,
        links=[axis + link.name for axis, link in links.items()],
        link_digest=hashlib.sha256(msgspec.json.encode(times)).hexdigest()[:16],
    )


def launcher_variables(plan: EmulationPlan) -> dict[str, str]:
    """What torchrun would set. The one GPU is always local rank 0."""
    per_node = min(plan.link.gpus_per_node, plan.world_size)
    numbers = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), plan.rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), plan.world_size),
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_RANK": plan.rank // per_node,
        "GROUP_WORLD_SIZE": -(-plan.world_size // per_node),
    }
    variables = {name: str(number) for name, number in numbers.items()}
    variables[EMULATION_VARIABLE] = " ".join(map("=".join, variables.items()))
    return variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def _tabulated(link: Link, world_size: int, rank: int, *, whole_job: bool) -> LinkTimes:
    per_node = link.gpus_per_node if isinstance(link, Measured) else GPUS_PER_NODE
    layouts = {Layout.of(each, per_node): each for each in _groups(world_size, rank, per_node)}
    shape = link.shape if isinstance(link, Measured) else link
    if isinstance(link, Preset) and link.gbps is None and not whole_job:
        layouts = {layout: each for layout, each in layouts.items() if layout.nodes == 1}
    is_pcie = isinstance(shape, Preset) and shape.gpu == "pcie"
    groups = [
        GroupTimes(
            ranks=layout.ranks,
            nodes=layout.nodes,
            channels=_channels(layout, is_pcie),
            sizes=_SIZES,
            times_ns={
                name: [round(link.time_ns(name, size, members), 1) for size in _SIZES]
                for name in _COLLECTIVES
            },
        )
        for layout, members in sorted(layouts.items(), reverse=True)
    ]
    # A file's folder could tell more of the user than a published manifest should.
    name = f"file {link.path.name}" if isinstance(link, Measured) else link.name
    note = None
    if isinstance(link, Measured) and not link.spans_nodes:
        note = (
            "The file of nccl-tests measured one node, so the network between nodes is taken to be "
            f"that of {link.shape.name}. Run nccl-tests across nodes."
        )
    return LinkTimes(name=name, gpus_per_node=per_node, groups=groups, network_note=note)


def _channels(layout: Layout, is_pcie: bool) -> int:
    if is_pcie:
        return _CHANNELS_OVER_PCIE
    return _CHANNELS_IN_A_NODE if layout.nodes == 1 else _CHANNELS_ACROSS_NODES


def _groups(world_size: int, rank: int, per_node: int) -> Iterator[range]:
    """Every group of a device mesh that holds `rank`, each size in a node, and a distant pair."""
    divisors = [each for each in range(1, world_size + 1) if world_size % each == 0]
    for stride in divisors:
        for size in (each for each in divisors[1:] if world_size % (each * stride) == 0):
            first = rank - rank // stride % size * stride
            yield range(first, first + size * stride, stride)
    yield from (range(size) for size in range(2, min(per_node, world_size) + 1))
    if world_size > per_node:
        yield range(0, per_node + 1, per_node)
