"""Builds small torch.profiler traces. Times are microseconds from an arbitrary start."""

import json
import subprocess
import sys
from contextlib import chdir
from itertools import count

import pytest

import overlaptrace

START = 1_000_000
GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64"
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)"
NORM = "void transformer_engine::layer_norm::ln_fwd_tuned_kernel<Traits>(FwdParams)"
ADAM = (
    "void at::native::(anonymous namespace)::multi_tensor_apply_kernel<FusedAdamMathFunctor>(int)"
)
COMPUTE, COMM = 7, 20
HOST = 50


def nccl(kind):
    return f"ncclDevKernel_{kind}_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER = map(nccl, ("AllReduce", "AllGather", "ReduceScatter"))
SEND_RECV = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"


def message(collective, size, ranks=2, **more):
    """A collective's arguments, for a message of `size` bytes by nccl-tests' count."""
    elements = size // 2
    return {
        "Collective name": collective,
        "In msg nelems": elements // ranks if "gather" in collective else elements,
        "Out msg nelems": elements // ranks if "scatter" in collective else elements,
        "Group size": ranks,
        "dtype": "BFloat16",
        "Process Group Name": "0",
        **more,
    }


class Builder:
    def __init__(self, rank=0, world_size=1, *, pid=HOST, offset=0, backend="nccl"):
        self.events = []
        self.pid = pid
        self.offset = START + offset
        self.metadata = {"schemaVersion": 1}
        if backend == "nccl":
            self.metadata["deviceProperties"] = [{"id": 0, "name": "Test GPU", "numSms": 132}]
        if rank is not None:
            info = {"backend": backend, "rank": rank, "world_size": world_size}
            self.metadata["distributedInfo"] = info
        self._ids = count(1)

    def event(self, cat, name, start, end, *, pid=None, tid=None, args=None):
        self.events.append(
            {
                "ph": "X",
                "cat": cat,
                "name": name,
                "pid": self.pid if pid is None else pid,
                "tid": self.pid if tid is None else tid,
                "ts": self.offset + start,
                "dur": end - start,
                "args": args or {},
            }
        )
        return self

    def kernel(self, name, start, end, *, stream=None, launch=None, thread=None, **more):
        """`more` takes `cat`, `device`, `grid` and `args`."""
        stream = stream or (COMM if name.startswith("nccl") else COMPUTE)
        device, correlation = more.get("device", 0), next(self._ids)
        args = {"device": device, "stream": stream, "correlation": correlation}
        args |= {
            "grid": [more.get("grid", 100), 1, 1],
            "block": [128, 1, 1],
            **more.get("args", {}),
        }
        if launch is not None:
            call = {"correlation": correlation}
            self.event("cuda_runtime", "cudaLaunchKernel", launch, launch, tid=thread, args=call)
        cat = more.get("cat", "kernel")
        return self.event(cat, name, start, end, pid=device, tid=stream, args=args)

    def wait(self, stream, on):
        """`stream` waits for everything launched on `on` so far."""
        args = {"device": 0, "stream": stream, "wait_on_stream": on}
        args["wait_on_cuda_event_record_corr_id"] = next(self._ids)
        args["correlation"] = next(self._ids)
        return self.event("cuda_sync", "Stream Wait Event", 0, 1, pid=0, tid=stream, args=args)

    def range(self, name, start, end, thread=None, args=None):
        return self.event("user_annotation", name, start, end, tid=thread, args=args)

    def step(self, number, start, end):
        return self.range(f"ProfilerStep#{number}", start, end)

    def op(self, name, start, end, thread=None):
        return self.event("cpu_op", name, start, end, tid=thread)

    def text(self, layout="grouped"):
        head = json.dumps(self.metadata, indent=2)[:-2]
        events = ",\n".join(LAYOUTS[layout](event) for event in self.events)
        if layout == "one line":
            return f'{head.replace(chr(10), "")},"traceEvents":[{events.replace(chr(10), "")}]}}'
        return f'{head},\n  "traceEvents": [\n{events}\n  ],"traceName": "trace.json"\n}}'

    def write(self, path, layout="grouped"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.text(layout))
        return path


def _pairs(event):
    return [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in event.items()]


LAYOUTS = {
    "grouped": lambda event: "  {\n    " + ", ".join(_pairs(event)) + "\n  }",
    "key a line": lambda event: "  {\n    " + "\n    ,\n    ".join(_pairs(event)) + "\n   \n  }",
    "event a line": json.dumps,
    "one line": lambda event: json.dumps(event, separators=(",", ":"), sort_keys=True),
}


def simple(rank=0, world_size=1, hidden=40, **options):
    """100 µs of communication, of which `hidden` lies under compute."""
    builder = Builder(rank, world_size, **options).step(1, -20, 0)
    builder.kernel(GEMM, 0, 100, launch=-10)
    return builder.kernel(ALL_REDUCE, 100 - hidden, 200 - hidden, launch=-5)


def codes(result):
    return {warning.code for warning in result.warnings}


def rows_of(builder, tmp_path, **options):
    trace = overlaptrace.load(builder.write(tmp_path / "trace.json"), **options)
    return trace.intervals.sort("start_ns", "stream")


def calls_of(trace):
    """What matching keeps of a trace."""
    from overlaptrace.analysis.overlap.timeline import on_timelines
    from overlaptrace.analysis.ranks.calls import rank_calls

    (calls,) = on_timelines(rank_calls)(trace)
    return calls


def cli(*arguments, cwd="."):
    """Runs the command line in this process, which spares the imports of a new one."""
    from click.testing import CliRunner

    from overlaptrace.cli.main import main

    with chdir(cwd), CliRunner().isolation() as (out, err, _):
        with pytest.raises(SystemExit) as end:
            main(list(map(str, arguments)))
        sys.stdout.flush()
        sys.stderr.flush()
        printed = out.getvalue().decode(), err.getvalue().decode()
    return subprocess.CompletedProcess(arguments, end.value.code, *printed)


def cli_process(*arguments, **options):
    command = [sys.executable, "-m", "overlaptrace", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
