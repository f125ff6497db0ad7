"""How long a collective or a transfer takes once all its members have arrived."""

from collections import Counter
from functools import cache
from math import log2

GPUS_PER_NODE = 8
# NCCL's latencies for its LL128 protocol, in microseconds (src/graph/tuning.cc of 2.30).
_BASE_US = 14.0
_RING_HOP_US, _RING_NETWORK_HOP_US = 1.9, 4.0
_TREE_HOP_US, _TREE_NETWORK_HOP_US = 1.25, 8.5
# NCCL derates a tree by size, to between 0.4 and 1 of a ring's rate.
_TREE_SHARE = 0.7
# Ten nodes of H100s reach 321 GB/s, where one reaches about 360.
_NVLINK_SHARE_ACROSS_NODES = 0.9


def collective_us(machine, group, kind, size):
    """`size` is the whole buffer's, as nccl-tests counts it."""
    members, (nodes, local) = len(group.ranks), _layout(group.ranks)
    passes = 2 if kind == "all_reduce" else 1
    rate = _rate(machine, group, nodes, local)
    bytes_us = size * (passes * (members - 1) / members) / rate / 1000
    if not machine.latency_grows:
        return machine.link_latency_us + bytes_us
    ring_us = passes * ((members - nodes) * _RING_HOP_US + (nodes - 1) * _RING_NETWORK_HOP_US)
    if kind != "all_reduce":
        return _BASE_US + ring_us + bytes_us
    tree_us = 2 * ((local - 1) * _TREE_HOP_US + log2(nodes) * _TREE_NETWORK_HOP_US)
    return _BASE_US + min(ring_us + bytes_us, tree_us + bytes_us / _TREE_SHARE)


def transfer_us(machine, group, pair, size):
    nodes, local = _layout(pair)
    bytes_us = size / _rate(machine, group, nodes, local) / 1000
    if not machine.latency_grows:
        return machine.link_latency_us + bytes_us
    return _BASE_US + (_RING_HOP_US if nodes == 1 else _RING_NETWORK_HOP_US) + bytes_us


def _rate(machine, group, nodes, local):
    """Bus bandwidth in GB/s. Across nodes, each of a node's `local` members brings one NIC."""
    rate = machine.link_gb_s * group.link_factor
    if nodes == 1 or machine.network_gbit_s is None:
        return rate
    return min(_NVLINK_SHARE_ACROSS_NODES * rate, local * machine.network_gbit_s / 8)


@cache
def _layout(ranks):
    """How many nodes the ranks lie on, and the fewest of them on one."""
    counts = Counter(rank // GPUS_PER_NODE for rank in ranks)
    return len(counts), min(counts.values())
