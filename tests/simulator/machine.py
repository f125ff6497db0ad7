"""The simulated cluster."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Machine:
    ranks: int = 4
    link_gb_s: float = 25.0
    """Bus bandwidth. With `network_gbit_s`, that inside a node."""
    link_latency_us: float = 15.0
    latency_grows: bool = False
    """Replaces `link_latency_us` with NCCL's: a base, and the hops of a ring or a tree."""
    network_gbit_s: float | None = None
    """Joins nodes of 8 with a network of this rate for each GPU."""
    host_speed: float = 1.0
    """Divides all host time, a data loader's included."""
    slow_host: dict[int, float] = field(default_factory=dict)
    """For a rank, the factor by which its host takes longer."""
    range_time: dict[str, float] = field(default_factory=dict)
    """For the start of a range's name, the factor by which the host takes longer inside it."""
    kernel_time: dict[str, float] = field(default_factory=dict)
    """For a part of a compute kernel's name, the factor by which it takes longer."""
    slow_gpu: dict[int, float] = field(default_factory=dict)
    """For a rank, the factor by which the same compute kernels take longer."""
    queues: str = "many"
    """With "one", as under CUDA_DEVICE_MAX_CONNECTIONS=1, work starts in the order of its launch,
    so whatever waits holds up all streams. With "serial", it also ends before the next starts."""
    queue_depth: int = 1024
    """A launch blocks until the one this many before it has ended."""
    overlap_slowdown: float = 1.0
    """The factor by which a compute kernel is slower beside a communication kernel."""
    slowdown_mode: str = "at_start"
    """With "at_start", the factor applies in full to a kernel that starts beside communication.
    With "while_covered", a kernel is slower for just as long as communication runs beside it, and
    memory-bound kernels suffer more than GEMMs."""
    profiler_us: float = 0.0
    """What the profiler costs the host for a range or an operator. A CUDA call costs twice that,
    and a launch three times, since its work on the GPU is recorded too."""

    call_us: float = 5.0
    """A launch call's time on the host. Other calls take 0.3 of it."""
    launch_latency_us: float = 4.0
    """From a launch's return to the start of its work on an idle stream."""
    kernel_gap_us: float = 1.5
    """Between two kernels of one stream."""
    event_latency_us: float = 3.0
    """From the end of awaited work to the start of what waited for it on another stream."""
    wake_latency_us: float = 6.0
    """From the end of awaited work to the return of a call that blocked on it."""

    jitter: float = 0.01
    """The relative spread of kernels and transfers. Host times and latencies have 5 times this."""
    rank_jitter: float = 0.0
    """The relative spread of a GPU's speed from step to step. All a step's kernels share it."""
    clock_skew_us: float = 500.0
    """Each rank's clock is off by up to this much."""
    seed: int = 0
