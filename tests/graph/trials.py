"""Changes that a user might ask `predict` about, each with the simulated job that makes it.

The tests and `benchmarks/predict_simulated.py` share this. Nearly every change moves its step by
2 % or more. The jobs have no slowdown under overlap, which whoever runs them sets on both sides.
"""

from dataclasses import replace
from typing import NamedTuple

from tests.simulator import DDP, FSDP, Group, Job, Pipeline, TensorParallel, ZeRO
from tests.simulator.links import collective_us

NCCL_TESTS = "NCCL_TESTS"
"""In a link, stands for a file that holds the `nccl_tests_output` of the changed job."""


class Trial(NamedTuple):
    family: str
    setting: str
    """Names the traced job within its family. Trials that share it share a trace."""
    change: str
    """The kind of change, by which results are grouped."""
    traced: Job
    options: dict
    """The keywords of `overlaptrace.predict`."""
    changed: Job


_SMALL = {"layers": 3, "steps": 4, "profiler_us": 2.0}
_FAMILIES = {
    "DDP": DDP(**_SMALL),
    "ZeRO": ZeRO(**_SMALL),
    "FSDP": FSDP(**_SMALL, link_gb_s=40),
    "TP x DP": TensorParallel(**_SMALL, link_gb_s=10),
    "1F1B": Pipeline(**_SMALL | {"layers": 1}, micro_batches=6, activation_mb=16),
    "1F1B x DP": Pipeline(**_SMALL | {"layers": 2}, stages=2, micro_batches=3, activation_mb=16),
}
_LOADER = "enumerate(DataLoader)"
_STATISTICS = "all_reduce & range:statistics"
_UNEVEN = {0: 0.9, 1: 1.3, 2: 0.8}


def _setting(family, setting, *changes, **fields):
    """A trial for each change, which is a function of the job that is traced."""
    job = replace(_FAMILIES[family], **fields)
    return [Trial(family, setting, *_unpacked(change, job)) for change in changes]


def _unpacked(change, job):
    name, options, changed = change(job)
    return name, job, options, changed


def _change(name, options, **fields):
    return lambda job: (name, options, replace(job, **fields))


def _both(*changes):
    def change(job):
        options = {}
        for each in changes:
            _, own, job = each(job)
            options |= own
        return "several", options, job

    return change


def _link(speed):
    name, options = "link, a factor", {"link": f"{speed}x"}
    return lambda job: (name, options, replace(job, link_gb_s=speed * job.link_gb_s))


def _rate(gb_s):
    def change(job):
        alike = {"tp_link_factor": 1} if isinstance(job, TensorParallel) else {}
        return "link, a rate", {"link": f"{gb_s}GB/s"}, replace(job, link_gb_s=gb_s, **alike)

    return change


def _axes(**speeds):
    """The `dp` axis has the machine's rate, and the other axis a factor on that."""

    def change(job):
        axis, dp = "tp" if isinstance(job, TensorParallel) else "pp", speeds.get("dp", 1)
        key = f"{axis}_link_factor"
        other = {key: getattr(job, key) * speeds.get(axis, 1) / dp}
        links = [f"{own}={speed}x" for own, speed in speeds.items()]
        options = {"link": links if len(links) > 1 else links[0]}
        return "link, by axis", options, replace(job, link_gb_s=dp * job.link_gb_s, **other)

    return change


def _scale(part, factor):
    return _change("scale", {"scale": {f"kernel:{part}": factor}}, kernel_time={part: factor})


def _scale_host(start, factor):
    options = {"scale_host": {f"{start}*": factor}}
    return _change("scale_host", options, range_time={start: factor})


def _buckets(size_mb):
    return _change("bucket_mb", {"bucket_mb": size_mb}, bucket_mb=size_mb)


def _ranks(count, name="world_size"):
    return _change(name, {"world_size": count}, ranks=count)


def _measured(resize):
    """That change, with the output of nccl-tests on the new cluster for the data-parallel axis."""

    def change(job):
        name, options, changed = resize(job)
        link = f"{'fsdp' if isinstance(job, FSDP) else 'dp'}={NCCL_TESTS}"
        return f"{name}, with nccl-tests", options | {"link": link}, changed

    return change


def nccl_tests_output(machine):
    """What nccl-tests would print on all ranks of a simulated machine."""
    group, lines = Group("0", "default_pg", range(machine.ranks)), []
    for kind in ("all_reduce", "all_gather", "reduce_scatter"):
        lines += [f"# Collective test starting: {kind}_perf", "# Using devices"]
        lines += [
            f"#  Rank {rank} Group 0 Pid 1 on node{rank // 8} device {rank % 8} [0x00] H100"
            for rank in group.ranks
        ]
        for size in (4**power for power in range(5, 17)):
            time = collective_us(machine, group, kind, size)
            rate = size / time / 1000
            bus = rate * (1 + (kind == "all_reduce")) * (1 - 1 / machine.ranks)
            lines.append(
                f"{size} {size // 4} float sum -1" + f" {time:.2f} {rate:.2f} {bus:.2f} 0" * 2
            )
    return "\n".join(lines) + "\n"


def _early(selector, **fields):
    return _change("issue_early", {"issue_early": selector}, **fields)


def _overlap(*kinds):
    selector = " | ".join(kinds)
    return _change("overlap", {"overlap": selector}, chunked=kinds)


def _no_sync(kind, calls):
    return _change("drop", {"drop": f"{kind} & nth:1-{calls}"}, no_sync=True)


def _slow(family, setting, ranks, *more, **fault):
    cured = _change("fix_straggler, slow", {"fix_straggler": ranks}, **{key: {} for key in fault})
    return _setting(family, setting, cured, *(_both(cured, own) for own in more), **fault)


def _uneven(family, setting, ranks, **fault):
    def balanced(job):
        return "fix_straggler, uneven", {"fix_straggler": ranks}, job.balanced()

    return _setting(family, setting, balanced, **fault)


_HOST = _change("host", {"host": "2x"}, host_speed=2)
_SLOWER_HOST = _change("host", {"host": "0.5x"}, host_speed=0.5)
_NO_LOG_SYNC = _change("remove_sync", {"remove_sync": "log_activations"}, sync_removed=True)
_NO_STEP_SYNC = _change("remove_sync", {"remove_sync": "aten::item"}, sync_each_step=False)
_PREFETCH = _change("prefetch", {"prefetch": "all_gather"}, prefetch=True)
_DROP = _change("drop", {"drop": _STATISTICS}, statistics="local")
_HIDE = _change("hide", {"hide": _STATISTICS}, statistics="deferred")
_SCATTER_GRADIENTS = _change(
    "as_reduce_scatter",
    {"as_reduce_scatter": "all_reduce & axis:dp"},
    gradient_collective="reduce_scatter",
)
_SCATTER_ACTIVATIONS = _change(
    "as_reduce_scatter", {"as_reduce_scatter": "axis:tp"}, tp_collective="reduce_scatter"
)
_METRICS_LAST = _change(
    "move", {"move": "range:metrics", "after": "phase:backward"}, metrics_late=True
)
_METRICS_AFTER_LAST_LAYER = _change(
    "move", {"move": "range:metrics", "after": "kernel:chunk_cat & nth:3"}, metrics_late=True
)
_REDUCE_FIRST = _change(
    "move", {"move": "all_reduce", "before": "range:metrics"}, metrics_late=True
)

# A chatty job: it logs in mid-step, and all-reduces statistics over a network with long latency.
_CHATTY = {"statistics": "blocking", "link_latency_us": 180, "sync_after_layer": 0, "log_ms": 1.5}
# The host is slower than the GPU only while the profiler runs.
_PROFILER_BOUND = {"compute_scale": 0.22, "layer_mb": 6, "profiler_us": 6.0}
_HOST_BOUND = {"compute_scale": 0.06, "layer_mb": 2, "labels": True}

TRIALS = [
    *_setting(
        "DDP",
        "plain",
        *(_link(2), _link(0.5), _rate(50), _scale("gemm", 0.7), _scale("flash", 1.5)),
        *(_buckets(100), _SCATTER_GRADIENTS, _ranks(8), _both(_link(2), _scale("gemm", 0.7))),
    ),
    *_setting("DDP", "one bucket", _buckets(25), _early("all_reduce", bucket_mb=12), bucket_mb=200),
    *_setting("DDP", "small buckets", _buckets(25), _link(2), bucket_mb=1, link_latency_us=600),
    *_setting(
        "DDP",
        "chatty",
        *(_DROP, _HIDE, _NO_LOG_SYNC, _METRICS_LAST, _both(_DROP, _NO_LOG_SYNC)),
        **_CHATTY,
        metrics_ms=1.5,
    ),
    *_setting("DDP", "accumulating", _no_sync("all_reduce", 5), accumulate=2),
    *_setting(
        "DDP",
        "long loader",
        *(_NO_STEP_SYNC, _scale_host(_LOADER, 0.25), _HOST),
        slow_loader=dict.fromkeys(range(4), 3),
    ),
    *_setting(
        "DDP", "profiler-bound", _link(2), _link(0.5), _scale("gemm", 0.7), **_PROFILER_BOUND
    ),
    *_setting("DDP", "host-bound", _HOST, _scale_host("forward", 0.5), **_HOST_BOUND),
    *_slow("DDP", "slow loader", 1, _link(2), slow_loader={1: 5}),
    *_slow("DDP", "slow GPU", 2, slow_gpu={2: 1.3}),
    *_uneven("DDP", "uneven", 1, uneven_work=_UNEVEN),
    *_uneven("DDP", "uneven by step", True, uneven_work=_UNEVEN, reshuffle_work=True),
    *_setting(
        "ZeRO",
        "plain",
        *(_link(2), _link(0.5), _rate(100), _scale("gemm", 1.3), _buckets(150), _ranks(8)),
    ),
    *_setting(
        "ZeRO", "one bucket", _buckets(25), _early("reduce_scatter", bucket_mb=12), bucket_mb=200
    ),
    *_setting(
        "FSDP",
        "plain",
        *(_link(2), _link(0.5), _rate(100), _scale("gemm", 0.7), _scale("flash", 0.5), _ranks(2)),
    ),
    *_setting("FSDP", "slow link", _link(2), _link(0.5), _scale("gemm", 1.5), link_gb_s=12),
    *_setting(
        "FSDP",
        "no prefetch",
        *(_PREFETCH, _link(2), _both(_PREFETCH, _link(2)), _METRICS_AFTER_LAST_LAYER),
        _early("all_gather & phase:forward", prefetch=True, backward_prefetch=False),
        prefetch=False,
        metrics_ms=1.5,
    ),
    *_setting("FSDP", "chatty", _DROP, _HIDE, _NO_LOG_SYNC, **_CHATTY),
    *_setting("FSDP", "accumulating", _no_sync("reduce_scatter", 3), accumulate=2),
    *_setting(
        "FSDP", "profiler-bound", _link(0.5), _scale("gemm", 0.7), _SLOWER_HOST, **_PROFILER_BOUND
    ),
    *_setting("FSDP", "host-bound", _HOST, _scale_host("forward", 0.5), **_HOST_BOUND),
    *_slow("FSDP", "slow GPU", 2, slow_gpu={2: 1.3}),
    *_uneven("FSDP", "uneven by step", True, uneven_work=_UNEVEN, reshuffle_work=True),
    *_setting(
        "TP x DP",
        "plain",
        *(_link(2), _link(0.5), _rate(100), _axes(dp=2), _axes(tp=0.5), _axes(dp=0.5, tp=2)),
        *(_scale("gemm", 0.7), _SCATTER_ACTIVATIONS, _SCATTER_GRADIENTS, _buckets(100)),
    ),
    *_setting("TP x DP", "chatty", _DROP, _HIDE, _NO_LOG_SYNC, **_CHATTY),
    *_setting(
        "TP x DP",
        "sequence parallel",
        *(_overlap("all_gather"), _overlap("all_gather", "reduce_scatter"), _axes(tp=2)),
        _both(_overlap("all_gather", "reduce_scatter"), _link(2)),
        sequence_parallel=True,
    ),
    *_setting(
        "TP x DP",
        "sequence parallel over 4",
        *(_overlap("reduce_scatter"), _overlap("all_gather", "reduce_scatter")),
        sequence_parallel=True,
        tp=4,
        compute_scale=2,
    ),
    *_setting(
        "TP x DP",
        "profiler-bound",
        _link(2),
        _scale("gemm", 0.7),
        **_PROFILER_BOUND,
        activation_mb=3,
    ),
    *_slow("TP x DP", "slow loader", 1, slow_loader={1: 5}),
    *_slow("TP x DP", "slow GPU", 2, slow_gpu={2: 1.3}),
    *_uneven("TP x DP", "uneven", True, uneven_work={0: 1.25, 1: 0.75}),
    *_setting(
        "1F1B",
        "plain",
        *(_link(2), _link(0.5), _rate(100), _scale("gemm", 0.7), _scale("flash", 1.5)),
    ),
    *_setting("1F1B", "batched", _link(2), _link(0.5), batched=True),
    *_setting("1F1B", "logging", _NO_LOG_SYNC, _HOST, sync_after_layer=0, log_ms=0.5),
    *_setting(
        "1F1B",
        "profiler-bound",
        _link(0.5),
        _scale("gemm", 0.7),
        **_PROFILER_BOUND | {"compute_scale": 0.16, "profiler_us": 8.0},
        activation_mb=2,
    ),
    *_slow("1F1B", "slow loader", 0, slow_loader={0: 8}),
    *_slow("1F1B", "slow GPU", 2, slow_gpu={2: 1.3}),
    *_uneven("1F1B", "heavy stage", 1, heavy_stage={1: 1.5}),
    *_setting(
        "1F1B x DP",
        "plain",
        *(_link(2), _axes(dp=2), _axes(pp=0.5), _SCATTER_GRADIENTS, _REDUCE_FIRST, _ranks(8)),
        _early("all_reduce", bucket_mb=12),
        metrics_ms=2,
    ),
    *_uneven("1F1B x DP", "heavy stage", [1, 3], heavy_stage={1: 1.5}),
]

_NETWORKS = {
    "flat": {},
    "growing latency": {"latency_grows": True},
    # Larger layers, or the network would hardly matter.
    "NVLink and 400 Gb/s": {
        "latency_grows": True,
        "link_gb_s": 360,
        "network_gbit_s": 400,
        "layer_mb": 384,
    },
}


def _sizes(family, network):
    """From 2 replicas to 64 ranks, and from 8 replicas to 2."""
    job, fields = _FAMILIES[family], _NETWORKS[network] | {"rank_jitter": 0.01}
    if isinstance(job, TensorParallel) and "network_gbit_s" in fields:
        fields["tp_link_factor"] = 1
    if isinstance(job, FSDP | ZeRO) and "network_gbit_s" in fields:
        # With more compute to hide behind, the smaller shard's update cancels the longer transfers.
        fields |= {"compute_scale": 0.4, "layer_mb": 768}
    few, many = 2 * job.replica_size, 8 * job.replica_size
    up, down = _ranks(64, f"to 64, {network}"), _ranks(few, f"8 to 2, {network}")
    # A flat link has no nodes for a log to describe.
    has_nodes = "network_gbit_s" in fields
    ups, downs = ([own, _measured(own)] if has_nodes else [own] for own in (up, down))
    return [
        *_setting(family, f"{few} ranks, {network}", *ups, **fields, ranks=few),
        *_setting(family, f"{many} ranks, {network}", *downs, **fields, ranks=many),
    ]


SIZE_TRIALS = [
    trial
    for network in _NETWORKS
    for family in _FAMILIES
    if family != "1F1B"
    for trial in _sizes(family, network)
]
