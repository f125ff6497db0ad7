"""Run a function on real ranks. The processes stay alive for the next test that needs as many."""

import atexit
import gc
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from contextlib import closing
from multiprocessing.connection import wait
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import torch
import torch.distributed as dist

# What the profiler, the optimisers and the examples import on first use.
_SLOW_IMPORTS = ("torch._inductor.config", "torch._dynamo", "torch.distributed.pipelining")
_pools = {}


class RankError(Exception):
    """A rank raised, died or ran out of time. The message holds its traceback."""


def run_on_ranks(function, ranks, *args, device="cpu", timeout=180, **kwargs):
    """Call module-level `function(torch_device, *args, **kwargs)` on each rank; list results."""
    key = (device, ranks)
    pool = _pools.pop(key, None) or _Pool(device, ranks, {})
    try:
        results = pool.call(function, args, kwargs, timeout)
    except BaseException:
        pool.close()  # The other ranks may be stuck in a collective.
        raise
    _pools[key] = pool
    return results


def run_on_new_ranks(function, ranks, *args, device, variables=None):
    """The same in processes that nothing else has used or will, with `variables` set."""
    with closing(_Pool(device, ranks, variables or {})) as pool:
        return pool.call(function, args, {}, timeout=180)


def join_ranks(kind, rank, ranks, init_method="env://"):
    """Make the default group, and return this rank's device. Ranks share GPUs if they must."""
    gpus = torch.cuda.device_count() if kind == "cuda" else 0
    os.environ.update(network_variables(rank, shares_gpu=0 < gpus < ranks))
    device = torch.device("cuda", rank % gpus) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=init_method, rank=rank, world_size=ranks)
    return device


def network_variables(rank, *, shares_gpu):
    """All ranks are on this machine, which need have no network."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    variables = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if shares_gpu:
        # NCCL refuses two ranks on one GPU only if it takes them to be on one host.
        variables |= {
            "NCCL_HOSTID": f"rank-{rank}",
            "NCCL_NET": "Socket",
            "NCCL_IB_DISABLE": "1",
            "NCCL_NVLS_ENABLE": "0",
            "NCCL_MNNVL_ENABLE": "0",
        }
    return variables


def trace_workload(workload, variant, folder, settings=None, *, ranks=2):
    """Profile one CPU step of the workload `module:attribute` into `folder`/rank-N.json."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    run_on_ranks(_trace, ranks, workload, variant, Path(folder), settings or {})
    return Path(folder)


def profiler(**options):
    """A torch profiler that also records the stream threads."""
    return torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU],
        experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True),
        **options,
    )


def _trace(device, workload, variant, folder, settings):
    with resolve_name(workload).build(variant, settings, device, None) as step:
        with profiler() as profile, torch.profiler.record_function("ProfilerStep#0"):
            step()
        profile.export_chrome_trace(str(folder / f"rank-{dist.get_rank()}.json"))


class _Pool:
    def __init__(self, device, ranks, variables):
        # Forking from a server imports torch once for all ranks of all pools.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, *_SLOW_IMPORTS])
        environment = {"OMP_NUM_THREADS": "1", "NCCL_DEBUG": "WARN", **variables}
        self.folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self.pipes, self.processes = [], []
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            args = (theirs, device, rank, ranks, self.folder.name, environment)
            process = context.Process(target=_serve, args=args, daemon=True)
            with mock.patch.dict(os.environ, environment):
                process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def call(self, function, args, kwargs, timeout):
        # Plain pickle: the pipe's own pickler would move tensors into shared memory.
        request = pickle.dumps((function, args, kwargs))
        for pipe in self.pipes:
            pipe.send_bytes(request)
        deadline = time.monotonic() + timeout
        pending = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        results = [None] * len(pending)
        while pending:
            ready = wait(list(pending), max(0, deadline - time.monotonic()))
            if not ready:
                raise RankError(f"ranks {list(pending.values())} took over {timeout} s")
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    failure, results[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    failure = "the process died"
                if failure:
                    raise RankError(f"rank {rank}: {failure}")
        return results

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.folder.cleanup()


def _serve(pipe, kind, rank, ranks, folder, environment):
    gc.freeze()  # A collection would copy every page that is shared with the fork server.
    gc.set_threshold(200_000)
    os.environ.update(environment)
    device = join_ranks(kind, rank, ranks, Path(folder, "rendezvous").as_uri())
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(request)
            reply = pickle.dumps((None, function(device, *args, **kwargs)))
        except BaseException:  # noqa: BLE001 (pytest's outcomes are not Exceptions)
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


@atexit.register
def _close_pools():
    while _pools:
        _, pool = _pools.popitem()
        # Idle ranks end by themselves at this, and so get to save what coverage has measured.
        for pipe in pool.pipes:
            pipe.close()
        for process in pool.processes:
            process.join(10)
        pool.close()
