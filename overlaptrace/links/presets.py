"""Named links: a kind of node, and the network between nodes."""

import math
import re
from dataclasses import dataclass

from overlaptrace.links.link import Layout, bus_factor
from overlaptrace.links.network import across_nodes_ns
from overlaptrace.links.node import inside_node_ns, node_of
from overlaptrace.support.collectives import POINT_TO_POINT
from overlaptrace.support.errors import InputError

GPUS_PER_NODE = 8
GPUS = ("a100", "h100", "h200", "b200", "pcie")

# The first match wins, since "NVIDIA H100 PCIe" has no NVLink.
_DEVICES = (
    ("pcie", r"pcie|nvl\b|rtx|geforce|\b(l4|l20|l40s?|t4|a10g?|a30|a40)\b"),
    ("b200", r"b[123]00"),
    ("h200", r"h200"),
    ("h100", r"h[18]00|h20\b"),
)


def tabulated_as(collective: str) -> str:
    """The measured collective whose traffic is most like this one's."""
    if collective in ("all_reduce", "barrier"):
        return "all_reduce"
    is_direct = collective in ("all_to_all", "gather", "scatter", *POINT_TO_POINT)
    return "all_to_all" if is_direct else "all_gather"


@dataclass(frozen=True, slots=True)
class Preset:
    """Nodes of 8 GPUs with `gbps` for each GPU between them, or one node if that is None."""

    gpu: str
    gbps: float | None = None

    @property
    def name(self) -> str:
        return f"{self.gpu}+ib{self.gbps}".removesuffix(".0") if self.gbps else self.gpu

    def time_ns(self, collective: str, size_bytes: float, members: range) -> float:
        if len(members) < 2:
            return 0.0
        return self.time_on(collective, size_bytes, Layout.of(members, GPUS_PER_NODE))

    def doubt(self, collective: str, size_bytes: float, members: range) -> float:
        if len(members) < 2:
            return 0.0
        return self.doubt_on(collective, size_bytes, Layout.of(members, GPUS_PER_NODE))

    def time_on(self, collective: str, size_bytes: float, layout: Layout) -> float:
        """`time_ns`, for nodes of any size."""
        layout, like = layout.used_by(collective), tabulated_as(collective)
        if collective != "barrier":
            size_bytes *= bus_factor(collective, layout.ranks) / bus_factor(like, layout.ranks)
        if layout.nodes == 1:
            return inside_node_ns(self.gpu, like, size_bytes, layout.ranks)
        if self.gbps is None:
            raise InputError(
                f"--link {self.name} is one node of {GPUS_PER_NODE} GPUs, but a group spans "
                f"{layout.nodes} nodes. Add the Gb/s for each GPU between nodes, as in h100+ib400."
            )
        return across_nodes_ns(self.gpu, self.gbps, like, size_bytes, layout)

    def doubt_on(self, collective: str, size_bytes: float, layout: Layout) -> float:
        """`doubt`, for nodes of any size. It is near the 90th percentile in benchmarks/links.py."""
        layout = layout.used_by(collective)
        is_derived = collective not in ("reduce_scatter", "barrier", tabulated_as(collective))
        parts = [0.5 if is_derived else 0.0, 0.2 if self.gpu == "pcie" else 0.0]
        if layout.nodes == 1:
            parts += [0.1 if layout.ranks in (2, 8) else 0.15, 0.15 if size_bytes < 2**20 else 0.0]
        else:
            parts.append(0.1 if size_bytes >= 2**28 else 0.3 if size_bytes >= 2**20 else 0.7)
            # No log has more than 16 nodes, other GPUs or other networks, so these are guesses.
            parts.append(0.05 * max(math.log2(layout.nodes / 16), 0))
            is_usual = self.gbps == node_of(self.gpu).usual_gbps
            parts.append(0.0 if is_usual and self.gpu not in ("b200", "pcie") else 0.2)
        return min(math.hypot(*parts), 0.9)


def preset_for_gpu(device_name: str | None) -> Preset:
    """The usual cluster of a GPU, as traces name it. An unknown one is taken for an A100."""
    name = (device_name or "").lower()
    gpu = next((gpu for gpu, pattern in _DEVICES if re.search(pattern, name)), "a100")
    return Preset(gpu, node_of(gpu).usual_gbps)
