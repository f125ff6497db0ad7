"""Collectives inside one node, from the measured tables in `nodes.toml`."""

import math
import tomllib
from functools import cache
from importlib.resources import files

import msgspec

from overlaptrace.links.curve import Curve
from overlaptrace.links.link import bus_factor


class Node(msgspec.Struct, frozen=True):
    """A kind of node. `nodes.toml` explains the fields."""

    usual_gbps: float
    ceiling_bytes_per_s: float
    switch_reduces: bool
    two_ranks_us: dict[str, list[float]]
    eight_ranks_us: dict[str, list[float]]


class Tables(msgspec.Struct, frozen=True):
    sizes_mib: list[float]
    nodes: dict[str, Node]


@cache
def tables() -> Tables:
    text = files(__package__).joinpath("nodes.toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text), Tables)


def node_of(gpu: str) -> Node:
    # An H200 is an H100 with other memory: the links are the same.
    return tables().nodes["h100" if gpu == "h200" else gpu]


def inside_node_ns(gpu: str, collective: str, size_bytes: float, ranks: int) -> float:
    """The time of a tabulated collective, between the two tables' times for as many bus bytes."""
    if ranks < 2:
        return 0.0
    bus_bytes = size_bytes * bus_factor(collective, ranks)
    weight = min(math.log(ranks / 2, 4), 1.0)
    few, many = _curve(gpu, collective, 2), _curve(gpu, collective, 8)
    return (1 - weight) * few(bus_bytes) + weight * many(bus_bytes)


@cache
def _curve(gpu: str, collective: str, ranks: int) -> Curve:
    node = node_of(gpu)
    times_us = (node.two_ranks_us if ranks == 2 else node.eight_ranks_us)[collective]
    bus_bytes = (mib * 2**20 * bus_factor(collective, ranks) for mib in tables().sizes_mib)
    return Curve({size: us * 1e3 for size, us in zip(bus_bytes, times_us, strict=True)})
