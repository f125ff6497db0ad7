"""Ordinary training loops, each with the switches of one real change. Each returns its step."""

import contextlib
import gc
import importlib
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HALF = torch.bfloat16 if GPU else torch.float32


class Block(nn.Module):
    def __init__(self, width, check=False):
        super().__init__()
        self.norm1, self.norm2, self.check = nn.RMSNorm(width), nn.RMSNorm(width), check
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = (
            nn.Linear(width, 4 * width, bias=False),
            nn.Linear(4 * width, width, bias=False),
        )

    def attend(self, x):
        heads = (
            layer(x).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        return self.out(
            F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        )

    def forward(self, x):
        x = x + self.attend(self.norm1(x))
        x = x + self.down(F.gelu(self.up(self.norm2(x))))
        if self.check and torch.isnan(x).any():
            raise ValueError("NaN")
        return x


class Model(nn.Module):
    def __init__(self, width, layers, check=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(8192, width), nn.Linear(width, 8192, bias=False)
        self.layers = nn.ModuleList(Block(width, check) for _ in range(layers))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def build(width=2048, layers=8, batch=4, length=2048, dtype=None, check=False):
    if not GPU:
        width, layers, batch, length = 256, 1, 2, 4
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return Model(width, layers, check).to(dtype or HALF), torch.randint(8192, (batch, length))


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True, **options)


def ddp(bucket=25, micro=1, no_sync=True, fp32=False, compress=False, **size):
    model, tokens = build(dtype=torch.float32 if fp32 else HALF, **size)
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket)
    if compress:
        model.register_comm_hook(None, fp16_compress_hook)
    optimizer = adam(model)

    def step():
        for index in range(micro):
            is_quiet = no_sync and index < micro - 1
            with model.no_sync() if is_quiet else contextlib.nullcontext():
                with torch.autocast(DEVICE, HALF, enabled=fp32 and GPU):
                    loss = model(tokens)
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def fsdp(per_layer=True, reshard=True, prefetch=True, reduce_fp32=True, tp=1, **size):
    model, tokens = build(dtype=torch.float32, **size)
    ranks = dist.get_world_size()
    if tp > 1:
        whole = init_device_mesh(DEVICE, (ranks // tp, tp), mesh_dim_names=("dp_shard", "tp"))
        mesh = whole["dp_shard"]
        for layer in model.layers:
            plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")} | {
                name: RowwiseParallel() for name in ("out", "down")
            }
            parallelize_module(layer, whole["tp"], plan)
    else:
        mesh = init_device_mesh(DEVICE, (ranks,), mesh_dim_names=("dp_shard",))
    policy = MixedPrecisionPolicy(
        param_dtype=HALF, reduce_dtype=torch.float32 if reduce_fp32 else HALF
    )
    for layer in model.layers if per_layer else []:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
        if not prefetch:
            layer.set_modules_to_backward_prefetch([layer])
    fully_shard(model, mesh=mesh, mp_policy=policy)
    by_mesh = {}
    for parameter in model.parameters():
        by_mesh.setdefault(parameter.device_mesh, []).append(parameter)
    optimizer = torch.optim.AdamW(
        [{"params": group} for group in by_mesh.values()], lr=1e-6, fused=True
    )

    def step():
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def tp_mlp(chunks=1, width=8192, tokens=8192, layers=4):
    """The forward pass of sequence-parallel MLPs, blocking or cut into chunks that overlap."""
    ranks = dist.get_world_size()
    if not GPU:
        width, tokens = 64, 256
    with torch.device(DEVICE):
        x = torch.randn(tokens // ranks, width, dtype=HALF)
        weights = [
            (
                torch.randn(width, 4 * width // ranks, dtype=HALF) / width**0.5,
                torch.randn(4 * width // ranks, width, dtype=HALF) / width**0.5,
            )
            for _ in range(layers)
        ]

    def step():
        y = x
        for up, down in weights:
            parts = F.rms_norm(y, (width,)).chunk(chunks)
            whole = [part.new_empty(len(part) * ranks, width) for part in parts]
            gathers = [
                dist.all_gather_into_tensor(w, part, async_op=chunks > 1)
                for w, part in zip(whole, parts, strict=True)
            ]
            inner = []
            for gather, w in zip(gathers, whole, strict=True):
                if gather:
                    gather.wait()
                inner.append(F.gelu(w @ up))
            y = torch.empty_like(x)
            scatters = [
                dist.reduce_scatter_tensor(out, h @ down, async_op=chunks > 1)
                for out, h in zip(y.chunk(chunks), inner, strict=True)
            ]
            for scatter in filter(None, scatters):
                scatter.wait()

    return step


class Samples(torch.utils.data.Dataset):
    def __init__(self, ms, length):
        self.ms, self.length = ms, length

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        end = time.perf_counter() + self.ms / 1000
        while time.perf_counter() < end:  # Stands for decoding and tokenising.
            pass
        return torch.randint(8192, (self.length,))


def single(load_ms=0, workers=0, log=False, graph=False, garbage=0, collect=True, **size):
    model, tokens = build(**size)
    optimizer = adam(model, capturable=graph and GPU)
    batches = None
    if load_ms:
        loader = torch.utils.data.DataLoader(
            Samples(load_ms, tokens.shape[1]),
            len(tokens),
            num_workers=workers,
            pin_memory=GPU and workers > 0,
        )
        batches = iter(loader)
    kept = [[index] for index in range(garbage)]

    def step():
        batch = next(batches).to(DEVICE, non_blocking=workers > 0) if batches else tokens
        loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if log:
            loss.item()
        if kept and collect:
            gc.collect()

    if not graph or not GPU:
        return step
    side, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(captured):
        step()
    return captured.replay


OPEN = contextlib.ExitStack()


def workload(module, variant, **settings):
    """One of the product's reference workloads, at its sizes for this device."""
    chosen = importlib.import_module(f"reference_workloads.{module}").WORKLOAD
    return OPEN.enter_context(
        chosen.build(variant, settings, torch.device("cuda:0" if GPU else "cpu"), None)
    )
