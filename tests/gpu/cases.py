"""Jobs that differ by one real change. Each has its function and arguments, ranks and GB/s."""

SMALL = {"width": 512, "layers": 8, "batch": 4, "length": 512}
MID = {"width": 1024, "layers": 8, "batch": 4, "length": 1024}
CASES = {
    "ddp": ("ddp", {}, 8, 50),
    "ddp-link-2x": ("ddp", {}, 8, 100),
    "ddp-link-half": ("ddp", {}, 8, 25),
    "ddp-fast-link": ("ddp", {}, 8, 200),
    "ddp-one-bucket": ("ddp", {"bucket": 4000}, 8, 50),
    "ddp-bucket-200": ("ddp", {"bucket": 200}, 8, 50),
    "ddp-2-ranks": ("ddp", {}, 2, 50),
    "ddp-double-batch": ("ddp", {"batch": 8}, 8, 50),
    "ddp-sync-every-micro": ("ddp", {"micro": 3, "no_sync": False, "batch": 2}, 8, 50),
    "ddp-no-sync": ("ddp", {"micro": 3, "batch": 2}, 8, 50),
    "ddp-fp32": ("ddp", {"fp32": True}, 8, 50),
    "ddp-fp32-compressed": ("ddp", {"fp32": True, "compress": True}, 8, 50),
    "fsdp": ("fsdp", {}, 8, 50),
    "fsdp-link-2x": ("fsdp", {}, 8, 100),
    "fsdp-link-half": ("fsdp", {}, 8, 25),
    "fsdp-no-prefetch": ("fsdp", {"prefetch": False}, 8, 50),
    "fsdp-keep-weights": ("fsdp", {"reshard": False}, 8, 50),
    "fsdp-root-only": ("fsdp", {"per_layer": False}, 8, 50),
    "fsdp-reduce-bf16": ("fsdp", {"reduce_fp32": False}, 8, 50),
    "fsdp-nan-check": ("fsdp", {"check": True}, 8, 50),
    "fsdp-2-ranks": ("fsdp", {}, 2, 50),
    "fsdp-64-ranks": ("fsdp", {}, 64, 50),
    "fsdp-tp": ("fsdp", {"tp": 4, "width": 4096, "layers": 4}, 16, 100),
    "fsdp-tp-link-2x": ("fsdp", {"tp": 4, "width": 4096, "layers": 4}, 16, 200),
    "tp-blocking": ("tp_mlp", {}, 4, 150),
    "tp-chunked": ("tp_mlp", {"chunks": 4}, 4, 150),
    "tp-link-half": ("tp_mlp", {}, 4, 75),
    "loader-slow": ("single", {"load_ms": 5, "log": True}, 2, 50),
    "loader-workers": ("single", {"load_ms": 5, "workers": 4, "log": True}, 2, 50),
    "nan-check": ("single", dict(check=True, **MID), 2, 50),
    "no-nan-check": ("single", dict(MID), 2, 50),
    "small-eager": ("single", dict(SMALL), 2, 50),
    "small-graph": ("single", dict(graph=True, **SMALL), 2, 50),
    "gc-every-step": ("single", {"garbage": 1, "log": True}, 2, 50),
    "gc-none": ("single", {"garbage": 1, "collect": False, "log": True}, 2, 50),
}
for module, name, variants, ranks, link, settings in [
    (
        "mtp_1f1b.workload",
        "mtp",
        ["serial", "baseline", "reordered"],
        8,
        50,
        {"micro_batches": 4, "experts": 8},
    ),
    ("overlapped_linear.workload", "linear", ["baseline", "overlapped"], 4, 150, {}),
    ("overlapped_linear.mxfp8_workload", "mxfp8", ["baseline", "overlapped"], 4, 150, {}),
    (
        "moe_reduce_scatter.workload",
        "moe",
        ["baseline", "reduce-scatter"],
        8,
        150,
        {"buffer_bytes": 0},
    ),
    ("layernorm_sm_margin.workload", "norm", ["baseline", "margin"], 8, 50, {}),
]:
    for variant in variants:
        CASES[f"{name}-{variant}"] = (
            "workload",
            dict(module=module, variant=variant, **settings),
            ranks,
            link,
        )

# What `predict` is asked of one case, and the case that is that change made for real.
RERUNS = [
    ("ddp", {"link": "2x"}, "ddp-link-2x"),
    ("ddp", {"link": "0.5x"}, "ddp-link-half"),
    ("ddp", {"link": "4x"}, "ddp-fast-link"),
    ("ddp", {"world_size": 2}, "ddp-2-ranks"),
    ("ddp", {"bucket_mb": 200}, "ddp-bucket-200"),
    ("ddp", {"bucket_mb": 4000}, "ddp-one-bucket"),
    ("fsdp", {"link": "2x"}, "fsdp-link-2x"),
    ("fsdp", {"link": "0.5x"}, "fsdp-link-half"),
    ("fsdp", {"world_size": 2}, "fsdp-2-ranks"),
    ("fsdp", {"world_size": 64}, "fsdp-64-ranks"),
    ("fsdp-tp", {"link": "2x"}, "fsdp-tp-link-2x"),
    ("tp-blocking", {"link": "0.5x"}, "tp-link-half"),
]
