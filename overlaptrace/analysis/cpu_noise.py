"""Every threshold that exists only because a CPU run is noisy, each with its reason.

There a stream is a thread, and the ranks share one machine's cores. None of these applies to a GPU
trace. Add one only if users' CPU runs need it: tests judge findings on frozen recordings.
"""

LATE_NS = 500_000
"""A thread can take this long to wake, so only a later start shows that something held it."""

FOLLOWS_NS = 4_000_000
"""A woken thread may wait a scheduler's time slice for a core, and still follow what woke it."""

SKEW_NS = 200_000
"""A worker closes its range after it has woken the host, which so seems to return this early."""

STALL_NS = 30_000_000
"""A thread can be kept from a core for several time slices. A longer delay is unexplained."""

LATE_CLOSE_SHARE = 0.05
"""Of a wait. The woken host can take the core of gloo's worker, whose range then closes later."""

LONGEST_ENQUEUE_NS = 1_000_000
"""A gap this short between operators is launch overhead, as it may hold a thread's waking."""

SAME_END_NS = 2_000_000
"""Ranks leave one collective this far apart, since each needs a core to do so."""

AGREEING_WAITS = 0.6
"""Of the waits that align two clocks. In the others a thread may get its core back late."""

REPLAY_ERROR_PCT = 5
"""The replay gives each start the mean delay, and a thread's own delays scatter widely."""

STRAGGLER_SHARE = 0.1
"""Of the step. Cores differ in speed by this much, so a rank that is less late needs a cause."""
