"""A link from the user's own nccl-tests: its tables, and a preset's shape where it has none."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from overlaptrace.links.curve import Curve
from overlaptrace.links.link import Layout
from overlaptrace.links.nccl_output import read_runs
from overlaptrace.links.nccl_runs import collective_of, layout_of
from overlaptrace.links.presets import GPUS_PER_NODE, Preset, preset_for_gpu, tabulated_as
from overlaptrace.support.collectives import POINT_TO_POINT
from overlaptrace.support.errors import InputError

_Key = tuple[str, Layout]
_Tables = dict[_Key, dict[float, float]]

_SIZES = (0.0, *(2.0**power for power in range(10, 46)))
_NETWORKS_GBPS = (1, 2.5, 5, 10, 25, 50, 100, 200, 400, 800, 1600)


@dataclass(frozen=True)
class Measured:
    """The link that one file measured. `tables` holds nanoseconds by size."""

    name: str = field(compare=False)
    path: Path
    gpus_per_node: int = field(compare=False)
    shape: Preset = field(compare=False)
    tables: _Tables = field(compare=False, repr=False)
    _curves: dict[_Key, Curve] = field(compare=False, repr=False, default_factory=dict)

    @property
    def spans_nodes(self) -> bool:
        return any(layout.nodes > 1 for _, layout in self.tables)

    def time_ns(self, collective: str, size_bytes: float, members: range) -> float:
        if len(members) < 2:
            return 0.0
        return self._curve(self._key(collective, members))(size_bytes)

    def doubt(self, collective: str, size_bytes: float, members: range) -> float:
        if len(members) < 2:
            return 0.0
        key = self._key(collective, members)
        if (nearest := self._nearest(key)) is None:
            # The file says nothing of this link, so the hardware itself is a guess.
            return min(math.hypot(self.shape.doubt_on(key[0], size_bytes, key[1]), 0.3), 0.9)
        # Below 64 KiB the time is all latency, and above 1 GiB all bandwidth.
        sizes = (size_bytes, *self.tables[nearest])
        here, *others = (min(max(size, 2**16), 2**30) for size in sizes)
        doublings = min(abs(math.log2(here / other)) for other in others)
        return min(math.hypot(0.05, min(0.1 * doublings, 0.5), _distance(key, nearest)), 0.9)

    def _key(self, collective: str, members: range) -> _Key:
        alias = {"barrier": "all_reduce"} | dict.fromkeys(POINT_TO_POINT, "send_recv")
        layout = Layout.of(members, self.gpus_per_node).used_by(collective)
        return alias.get(collective, collective), layout

    def _nearest(self, key: _Key) -> _Key | None:
        """The table most like `key`, of those that also stay in a node or also leave it."""
        alike = (other for other in self.tables if (other[1].nodes > 1) == (key[1].nodes > 1))
        return min(alike, key=lambda other: _distance(key, other), default=None)

    def _curve(self, key: _Key) -> Curve:
        if key not in self._curves:
            self._curves[key] = Curve(self._points(key))
        return self._curves[key]

    def _points(self, key: _Key) -> dict[float, float]:
        """The preset's times, scaled at each size by how the nearest table differs from it."""
        collective, layout = key
        if (nearest := self._nearest(key)) is None:
            times = {size: self.shape.time_on(collective, size, layout) for size in _SIZES}
            if layout.nodes == 1 or layout.per_node < 2 or collective == "all_to_all":
                return times
            # Adding nodes does not make the measured node any faster.
            inside = self._curve((collective, Layout(round(layout.per_node), 1)))
            return {size: max(time, inside(size)) for size, time in times.items()}
        table = self.tables[nearest]
        first, last = min(table), max(table)
        ratios = {s: ns / self.shape.time_on(nearest[0], s, nearest[1]) for s, ns in table.items()}
        ratios |= {size: ratios[first] for size in _SIZES if size < first}
        ratios |= {size: ratios[last] for size in (*_SIZES, 2 * last) if size > last}
        return {s: ratio * self.shape.time_on(collective, s, layout) for s, ratio in ratios.items()}


def _distance(wanted: _Key, measured: _Key) -> float:
    """The relative error to expect from carrying a table over to another collective or layout."""
    (collective, layout), (other, other_layout) = wanted, measured
    if collective == other:
        kind = 0.0
    elif "send_recv" in (collective, other):
        kind = 0.6
    else:
        kind = 0.1 if tabulated_as(collective) == tabulated_as(other) else 0.3
    nodes = 0.07 * math.log2(layout.nodes / other_layout.nodes)
    return math.hypot(kind, nodes, 0.1 * math.log2(layout.per_node / other_layout.per_node))


def measured_link(name: str, path: Path) -> Measured:
    """Reads a file of nccl-tests. A size that was run several times takes the median."""
    samples: dict[_Key, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    runs = read_runs(path)
    for run in runs:
        layout = layout_of(run)
        if layout.ranks > 1 and (collective := collective_of(run, layout.ranks, path.name)):
            for row in run.rows:
                key = collective, layout.used_by(collective)
                samples[key][row.size_bytes].append(row.time_us * 1e3)
    if not samples:
        raise InputError(
            "The file has no collective on two or more GPUs: run all_reduce_perf with -g 8."
        )
    tables = {key: _without_outliers(times) for key, times in samples.items()}
    hosts = [Counter(device.host for device in run.devices.values()) for run in runs]
    gpus_per_node = max(max(counts.values()) for counts in hosts)
    if max(map(len, hosts)) == 1:  # A run on one host need not have used all its GPUs.
        gpus_per_node = max(gpus_per_node, GPUS_PER_NODE)
    usual = preset_for_gpu(next(iter(runs[0].devices.values())).model)
    return Measured(name, path.resolve(), gpus_per_node, _fitted(usual, tables), tables)


def _without_outliers(samples: dict[float, list[float]]) -> dict[float, float]:
    """Medians, lowered where a larger size was faster, as it often is after a cold first size."""
    medians = {size: median(times) for size, times in samples.items()}
    curve = Curve(medians | {0: math.inf})
    return {size: curve(size) for size in medians}


def _fitted(usual: Preset, tables: _Tables) -> Preset:
    """The preset whose network best explains the largest sizes that crossed nodes."""
    largest = [(key, *max(table.items())) for key, table in tables.items() if key[1].nodes > 1]
    # Small sizes show only latency.
    largest = [(key, size, time_ns) for key, size, time_ns in largest if size >= 2**23]

    def misfit(preset: Preset) -> float:
        ratios = (preset.time_on(kind, size, layout) / ns for (kind, layout), size, ns in largest)
        # Where the node sets the rate, all faster networks fit, and the usual one should win.
        return median(abs(math.log(ratio)) for ratio in ratios) + 0.01 * (preset != usual)

    presets = (Preset(usual.gpu, gbps) for gbps in _NETWORKS_GBPS)
    return min(presets, key=misfit) if largest else usual
