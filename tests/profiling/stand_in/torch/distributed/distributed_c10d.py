"""Ranks that wait for each other in every collective, and fail as gloo's do when a peer dies."""

import os
import time
import zlib
from multiprocessing.connection import Client, Listener
from types import SimpleNamespace

from torch import profiler

ALL_REDUCE_US = 500
ProcessGroup = object
group = SimpleNamespace(WORLD=None)
_info = profiler.distributed_info
_peers = []


def init_process_group(backend, *, store=None, rank=None, world_size=None, timeout=None):
    if rank is None:
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    address = f"\0stand-in-{zlib.crc32((store or os.environ['MASTER_PORT']).encode())}"
    if rank == 0:
        with Listener(address, backlog=world_size) as listener:
            _peers.extend(listener.accept() for _ in range(world_size - 1))
    while rank and not _peers:
        try:
            _peers.append(Client(address))
        except ConnectionRefusedError:  # Rank 0 has not started yet.
            time.sleep(0.01)
    _info.update(backend=backend, rank=rank, world_size=world_size)


def destroy_process_group():
    _peers.clear()
    _info.clear()


def barrier(device_ids=None):
    try:
        if get_rank():
            _peers[0].send(None)
        for peer in _peers:
            peer.recv()
        for peer in () if get_rank() else _peers:
            peer.send(None)
    except (EOFError, ConnectionError):
        raise RuntimeError("Connection closed by peer") from None


def all_reduce(tensor):
    barrier()
    sizes = {"Input Dims": [list(tensor.shape)], "Input type": ["float"]}
    profiler.operator("gloo:all_reduce", ALL_REDUCE_US, "user_annotation", **sizes)


def is_available():
    return True


def is_initialized():
    return bool(_info)


def get_backend():
    return _info["backend"]


def get_rank():
    return _info["rank"]


def get_world_size():
    return _info["world_size"]
