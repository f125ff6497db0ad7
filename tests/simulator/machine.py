"""The simulated cluster."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Machine:
    ranks: int = 4
    link_gb_s: float = 25.0
    link_latency_us: float = 15.0
    host_speed: float = 1.0
    """Divides all host time, a data loader's included."""
    slow_gpu: dict[int, float] = field(default_factory=dict)
    """For a rank, the factor by which the same compute kernels take longer."""
    queues: str = "many"
    """With "one", as under CUDA_DEVICE_MAX_CONNECTIONS=1, work starts in the order of its launch,
    so whatever waits holds up all streams. With "serial", it also ends before the next starts."""
    queue_depth: int = 1024
    """A launch blocks until the one this many before it has ended."""
    overlap_slowdown: float = 1.0
    """The factor for a compute kernel that starts while a communication kernel runs."""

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
    clock_skew_us: float = 500.0
    """Each rank's clock is off by up to this much."""
    seed: int = 0
