"""Collectives across nodes: the fastest of NCCL's rings and trees, for how the ranks fall.

Latencies are those of NCCL 2.30.7 (src/graph/tuning.cc, Apache-2.0). Figures marked "fitted" come
from logs of ten H100 nodes with 1 and 8 GPUs each (xxrjun/nccl-tests-cluster, 455de4f, Apache-2.0).
"""

import math

from overlaptrace.links.link import Layout, bus_factor
from overlaptrace.links.node import inside_node_ns, node_of

# Microseconds to start, for a hop in a node and for one between nodes: protocol LL, then Simple.
_RING_US = ((6.6, 1.0, 2.7), (8.4, 8.0, 14.0))  # The 8.0 is fitted.
_TREE_US = ((6.8, 0.6, 5.0), (8.4, 4.0, 14.0))
# Each protocol's share of the network's rate and of the node's ceiling. The 0.2 is fitted.
_SHARES = ((0.5, 0.2), (1.0, 1.0))
# Fitted: the share of a NIC's line rate that is reached, and all-to-all's latency.
_RING_EFFICIENCY, _ALL_TO_ALL_EFFICIENCY = 0.98, 0.91
_ALL_TO_ALL_US, _PEER_US = 20.0, 2.0
# Fitted: NCCL gives one peer few channels, so a single pair does not fill a fast NIC.
_PEER_BYTES_PER_NS = 25.0


def across_nodes_ns(
    gpu: str, gbps: float, collective: str, size_bytes: float, layout: Layout
) -> float:
    """The time of a tabulated collective, with a NIC of `gbps` for each GPU."""
    ranks, nodes = layout
    node, nic_bytes_per_ns, local = node_of(gpu), gbps / 8, round(layout.per_node)

    def inside_ns(size: float) -> float:
        latency_ns = inside_node_ns(gpu, collective, 0, local)
        return inside_node_ns(gpu, collective, size, local) - latency_ns

    if collective == "all_to_all":
        # Each GPU sends through its own NIC, and what stays in the node travels meanwhile.
        peers = ranks - layout.per_node
        rate = min(nic_bytes_per_ns * _ALL_TO_ALL_EFFICIENCY, peers * _PEER_BYTES_PER_NS)
        transfer_ns = max(size_bytes * peers / ranks / rate, inside_ns(size_bytes / nodes))
        return (_ALL_TO_ALL_US + _PEER_US * peers) * 1e3 + transfer_ns

    # Each algorithm's latencies, its hops in and between nodes, and how often the buffer crosses.
    laps = 2 if collective == "all_reduce" else 1
    ring_hops = laps * (ranks - nodes), laps * (nodes - 1)
    algorithms: list[tuple[tuple[tuple[float, ...], ...], float, float, float]]
    algorithms = [(_RING_US, *ring_hops, bus_factor(collective, ranks))]
    if collective == "all_reduce":
        # Two nodes whose switches reduce need only swap their sums. NCCL does so from 3 GPUs up.
        crossings = 1 if nodes == 2 and node.switch_reduces and local > 2 else 2
        algorithms.append((_TREE_US, 2 * (layout.per_node - 1), 2 * math.log2(nodes), crossings))

    network = layout.per_node * nic_bytes_per_ns * _RING_EFFICIENCY
    ceiling = node.ceiling_bytes_per_s / 1e9
    rates = [min(of_network * network, of_ceiling * ceiling) for of_network, of_ceiling in _SHARES]
    floor_ns = inside_ns(size_bytes)
    return min(
        (start + local_hops * local_us + network_hops * network_us) * 1e3
        + max(size_bytes * factor / rate, floor_ns)
        for latencies, local_hops, network_hops, factor in algorithms
        for (start, local_us, network_us), rate in zip(latencies, rates, strict=True)
    )
