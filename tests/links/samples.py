"""Made-up output of nccl-tests."""

import json

MIB = 2**20
H100 = "NVIDIA H100 80GB HBM3"
TIMES_US = {MIB: 100.0, 4 * MIB: 160.0, 16 * MIB: 400.0, 64 * MIB: 1500.0}


def log(
    program="all_reduce_perf",
    *,
    nodes=2,
    per_node=8,
    times=TIMES_US,
    factor=1.875,
    columns="sum -1",
    wrong=("0", "0"),
    extra="",
    model=H100,
):
    lines = [f"# Collective test starting: {program}"] if program else []
    lines += ["# nThread 1 nGpus 1 minBytes 8 maxBytes 64 step: 4(factor)", "# Using devices"]
    lines += [
        f"#  Rank {rank:2} Group  0 Pid  {900 + rank} on host{rank // per_node} "
        f"device  {rank % per_node} [0000:1b:00] {model}"
        for rank in range(nodes * per_node)
    ]
    lines.append("#                     out-of-place                  in-place")
    for size, us in times.items():
        algbw = size / us / 1e3
        halves = (f"{us:9.2f} {algbw:7.2f} {algbw * factor:7.2f} {own:>6}{extra}" for own in wrong)
        lines.append(f"{size:12} {size // 4:12}   float   {columns}{''.join(halves)}")
    return "\n".join([*lines, "# Avg bus bandwidth    : 40.1", ""])


def report(program="all_reduce_perf", *, processes=16, gpus=1, times=TIMES_US):
    def result(size, us):
        algbw = size / us / 1e3
        figures = {"time": us, "alg_bw": algbw, "bus_bw": algbw * 1.875, "nwrong": None}
        head = {"size": size, "count": size // 4, "type": "float", "redop": "sum", "root": "    -1"}
        return head | {"out_of_place": figures, "in_place": figures | {"time": "nan"}}

    devices = [
        {"rank": rank, "group": 0, "hostname": f"host{rank // 8}", "device_info": H100}
        for rank in range(0, processes * gpus, gpus)
    ]
    content = {
        "version": 1,
        "args": [f"/opt/reduce/{program}", "-J", "out.json"],
        "config": {"nthreads": 1, "ngpus": gpus, "devices": devices},
        "results": [result(size, us) for size, us in times.items()],
    }
    return json.dumps(content, indent=1)
