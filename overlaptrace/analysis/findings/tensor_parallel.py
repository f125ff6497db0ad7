"""Gathers and scatters that block the GEMMs beside them."""

from collections.abc import Iterator
from typing import NamedTuple

from overlaptrace.analysis.findings.context import Call, Context, Hit, Kernel
from overlaptrace.support.grouping import grouped

_SHARDING = ("all_gather", "reduce_scatter")
_BLOCKING_SHARE = 0.7
# Casts, norms and memsets may stand between a collective and its GEMM.
_NEAREST_KERNELS = 4
_LONGEST_GEMM_RUN = 32
# dgrad and wgrad do the same arithmetic, and the two gathers move the same tensor.
_SIMILAR = 3
# Activations have one size in every layer; gradients do not.
_SAME_SIZE_SHARE = 0.5
_FEWEST_LAYERS = 3


class _Burst(NamedTuple):
    """Calls of one collective with no compute between them, such as data and its scales."""

    call: Call
    following: Kernel | None
    preceding: Kernel | None


def blocking_beside_gemm(context: Context) -> Iterator[Hit]:
    bursts = _bursts(context)
    second_gathers = _second_gathers(context, bursts)
    for position, burst in enumerate(bursts):
        call = burst.call
        gemm = burst.following if call.collective == "all_gather" else burst.preceding
        if gemm is None or position in second_gathers or _ends_a_pipeline(bursts, position):
            continue
        if call.collective == "reduce_scatter" and _optimiser_follows(context, call):
            continue  # It carries gradients.
        yield Hit(
            min(call.exposed_ns, gemm.duration_ns),
            min(call.start_ns, gemm.start_ns),
            max(call.end_ns, gemm.end_ns),
            (call.name, gemm.name),
            {"collective": str(call.collective)},
        )


def blocking_all_reduce(context: Context) -> Iterator[Hit]:
    """An all-reduce of activations: it stands between two GEMMs, as do others of its kind."""
    reductions = (call for call in context.calls if call.collective == "all_reduce")
    for calls in grouped(reductions, lambda call: call.step).values():
        alike = max(grouped(calls, lambda call: call.bytes).values(), key=len)
        if len(alike) < max(_SAME_SIZE_SHARE * len(calls), _FEWEST_LAYERS):
            continue
        bursts = (_with_gemms(context, call) for call in alike)
        between = [(call, before) for call, after, before in bursts if before and after]
        if len(between) >= _SAME_SIZE_SHARE * len(alike):
            for call, gemm in between:
                stake = min(call.exposed_ns, gemm.duration_ns)
                yield Hit(stake, gemm.start_ns, call.end_ns, (gemm.name, call.name))


def gather_between_gradients(context: Context) -> Iterator[Hit]:
    yield from _second_gathers(context, _bursts(context)).values()


def _bursts(context: Context) -> list[_Burst]:
    if not any(call.collective in _SHARDING for call in context.calls):
        return []
    merged: list[Call] = []
    for call in context.calls:
        last = merged[-1] if merged else None
        if (
            last is not None
            and (last.collective, last.stream) == (call.collective, call.stream)
            and context.position_at(last.start_ns) == context.position_at(call.start_ns)
        ):
            merged[-1] = last._replace(
                end_ns=call.end_ns,
                exposed_ns=last.exposed_ns + call.exposed_ns,
                bytes=None if last.bytes is None or call.bytes is None else last.bytes + call.bytes,
            )
        else:
            merged.append(call)
    return [
        _with_gemms(context, call) if call.collective in _SHARDING else _Burst(call, None, None)
        for call in merged
    ]


def _with_gemms(context: Context, call: Call) -> _Burst:
    """The GEMMs right after and right before a blocking call."""
    if not call.exposed_ns >= _BLOCKING_SHARE * call.duration_ns > 0:
        return _Burst(call, None, None)
    middle = (call.start_ns + call.end_ns) // 2
    after = next((k for k in context.kernels_from(middle, _NEAREST_KERNELS) if k.is_gemm), None)
    before = next((k for k in context.kernels_before(middle, _NEAREST_KERNELS) if k.is_gemm), None)
    near = max(call.duration_ns // 2, 3 * context.schedule.latency_ns)
    return _Burst(
        call,
        after if after and after.start_ns - call.end_ns <= near else None,
        before
        if before and call.start_ns - before.end_ns <= max(near, before.duration_ns)
        else None,
    )


def _optimiser_follows(context: Context, call: Call) -> bool:
    ahead = context.kernels_from(call.end_ns - context.schedule.latency_ns, _NEAREST_KERNELS)
    return next((k.is_optimiser for k in ahead if k.is_gemm or k.is_optimiser), False)


def _ends_a_pipeline(bursts: list[_Burst], position: int) -> bool:
    """The last chunk of a pipelined GEMM and reduce-scatter has nothing left to hide behind."""
    burst, earlier = bursts[position], bursts[max(0, position - 1)].call
    return (
        position > 0
        and burst.call.collective == earlier.collective == "reduce_scatter"
        and burst.preceding is not None
        and earlier.end_ns > burst.preceding.start_ns
        and earlier.bytes == burst.call.bytes
    )


def _second_gathers(context: Context, bursts: list[_Burst]) -> dict[int, Hit]:
    found = {
        position: hit
        for position in range(1, len(bursts))
        if (hit := _second_gather(context, bursts, position)) is not None
    }
    # Gather, GEMM, gather, GEMM, and on and on, is a sharded model fetching its weights.
    return {at: hit for at, hit in found.items() if at - 1 not in found and at + 1 not in found}


def _second_gather(context: Context, bursts: list[_Burst], position: int) -> Hit | None:
    call, wgrad, last_chunk = bursts[position]
    if call.collective != "all_gather" or wgrad is None or last_chunk is None:
        return None
    first_gather = _first_gather(bursts, position)
    if not first_gather or first_gather[0].step != call.step:
        return None
    dgrad_ns = sum(
        kernel.duration_ns
        for kernel in context.kernels_before(call.start_ns, _LONGEST_GEMM_RUN)
        if kernel.is_gemm and kernel.end_ns > first_gather[-1].start_ns
    )
    sizes = [each.bytes for each in first_gather if each.bytes is not None]
    if call.bytes is not None and sizes:
        same_tensor = _similar(call.bytes, sum(sizes))
    else:
        same_tensor = _similar(call.duration_ns, sum(each.duration_ns for each in first_gather))
    if not (same_tensor and _similar(dgrad_ns, wgrad.duration_ns)):
        return None
    kernels = (last_chunk.name, call.name, wgrad.name)
    return Hit(min(call.exposed_ns, dgrad_ns), last_chunk.start_ns, wgrad.end_ns, kernels)


def _first_gather(bursts: list[_Burst], position: int) -> list[Call]:
    """The gather before this one, latest first: one call, or all the hops of a ring."""
    hops: list[Call] = []
    for burst in reversed(bursts[max(0, position - 4 * _LONGEST_GEMM_RUN) : position]):
        if burst.call.collective != "send_recv":
            return hops or ([burst.call] if burst.call.collective == "all_gather" else [])
        hops.append(burst.call)
    return hops


def _similar(one: int, other: int) -> bool:
    return 0 < max(one, other) <= _SIMILAR * min(one, other)
