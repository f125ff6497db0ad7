"""Finds the steps of vLLM and SGLang, and the kind of each, from the engines' own ranges.

Those ranges hold only the model's forward pass. A step is wider: it also has the launches that
prepare its batch and that sample from it, and any passes of a draft model.
"""

import re
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import numpy as np
import polars as pl

from overlaptrace.model.results import STEP_KINDS
from overlaptrace.model.trace import IS_COMM, IS_POINT_TO_POINT, conform
from overlaptrace.parsers.host_ranges import ENGINE_STEP, NAME
from overlaptrace.parsers.raw import RANGES
from overlaptrace.tables.batch import processes_in, with_process
from overlaptrace.tables.steps.search import OPTIMIZER_STEP, across_threads

# One iteration, of a kind that it does not say.
ITERATION = r"^(scheduler\.)?run_batch$|^gpu_model_runner: preprocess$"
_PICKS_A_BATCH = r"^(scheduler\.)?get_next_batch_to_run$"
_DRAFTS = r"^draft(_extend)?$|^step\[DRAFT"
_SGLANG = re.compile(r"step\[([A-Z_0-9]+)(?:.*? bs=(\d{1,12}))?(?: toks=(\d{1,12}))?")
_SGLANG_KINDS = {
    **dict.fromkeys(("EXTEND", "PREFILL", "SPLIT_PREFILL", "DLLM_EXTEND"), "prefill"),
    **dict.fromkeys(("VERIFY", "TARGET_VERIFY"), "verify"),
    "MIXED": "mixed",
    "DECODE": "decode",
    "IDLE": "idle",
}
_VLLM = re.compile(r"_(?:context|generation)_(\d{1,12})(?:\((?:sq)?(\d{1,12}))?")
_OLD_VLLM = re.compile(r"execute_new_(\d{1,12})_cached_(\d{1,12})")
# The Python functions that stand for the ranges in an SGLang that has none.
_FUNCTIONS = {
    r"managers/scheduler\.py\(\d+\): run_batch$": "scheduler.run_batch",
    r"managers/scheduler\.py\(\d+\): get_next_batch_to_run$": "scheduler.get_next_batch_to_run",
    r"/model_runner\.py\(\d+\): forward_extend$": "step[EXTEND]",
    r"/model_runner\.py\(\d+\): forward_decode$|/cuda_graph_runner\.py\(\d+\): replay$": (
        "step[DECODE]"
    ),
    r"/model_runner\.py\(\d+\): forward_idle$": "step[IDLE]",
    r"speculative/\w+_worker\w*\.py\(\d+\): verify$": "step[VERIFY]",
}
# Where no range shows it, a pause counts as waiting for requests if it is this long before a
# prefill, and several times the pause before other steps; or, before any step, the second length.
_WAIT_BEFORE_PREFILL_NS, _WAIT_FACTOR, _WAIT_NS = 5_000_000, 3, 1_000_000_000
# Sampling makes up to this many collectives, and a forward pass more.
_CALLS_OF_SAMPLING = 4


@dataclass
class _Iteration:
    start: int
    end: int
    kind: str | None = None
    """One of `STEP_KINDS`; until they are joined to their step, also `draft` and `draft_extend`."""
    batch: int | None = None
    is_step: bool = True
    """False if it ran no batch, or was cut off. It then only bounds its neighbours."""
    prepares_inside: bool = False
    """vLLM's range holds the batch's preparation, and SGLang's does not."""
    is_scheduled: bool = False
    """Whether the scheduler's own range is around it."""
    waited: bool = False


def serving_processes(ranges: pl.DataFrame) -> list[int]:
    """Those with a range of an engine. One that is only called `run_batch` could be anyone's."""
    sure = rf"{ENGINE_STEP}|^scheduler\.run_batch$|^gpu_model_runner: preprocess$|{_PICKS_A_BATCH}"
    return processes_in(ranges.filter(NAME.str.contains(sure)))


def engine_steps(ranges: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame | None:
    """The steps of one of `serving_processes` in order, or None if it has none after all.

    Beside `start_ns` and `end_ns` they have `kind`, `batch`, `forward_ns`, which is a moment in
    the engine's own range, and `waited`, for one that followed a wait for requests.
    """
    own = ranges.filter(NAME.str.contains(f"{ENGINE_STEP}|{ITERATION}|{_DRAFTS}"))
    picks = np.sort(ranges.filter(NAME.str.contains(_PICKS_A_BATCH))["start_ns"].to_numpy())
    if _trains(ranges, rows):
        return None
    every = _iterations(own)
    forwards = [(each.start + each.end) // 2 for each in every if each.is_step]
    if not forwards:
        return None
    _widen(every, _Enqueues(rows), picks.tolist())
    steps = [(e.start, e.end, e.kind, e.batch, e.waited) for e in every if e.is_step]
    columns = {"start_ns": int, "end_ns": int, "kind": str, "batch": int, "waited": bool}
    return pl.DataFrame(steps, columns, orient="row").with_columns(forward_ns=pl.Series(forwards))


def ranges_from_functions(ops: pl.DataFrame) -> pl.DataFrame:
    """The ranges that a later SGLang writes, from the Python functions of an earlier one."""
    name = pl.coalesce(
        pl.when(NAME.str.contains(pattern)).then(pl.lit(own)) for pattern, own in _FUNCTIONS.items()
    )
    found = conform(
        ops.with_columns(name=name).drop_nulls("name"), with_process(RANGES), library=True
    )
    # The oldest run the model on a thread of its own, out of step with the scheduler.
    is_whole = found["thread"].n_unique() == 1 and found["name"].str.starts_with("step[").any()
    return found if is_whole else found.clear()


def _trains(ranges: pl.DataFrame, rows: pl.DataFrame) -> bool:
    """In reinforcement learning an engine generates inside a step of training."""
    updates = rows.filter(category="optimizer")["name"].unique()
    return bool(
        ranges["name"].str.contains(OPTIMIZER_STEP).any()
        or updates.str.contains("(?i)adam|sgd|lamb[^d]|adagrad").any()
    )


def _forward(name: str, start: int, end: int, unfinished: bool | None) -> _Iteration:
    found = _Iteration(start, end, is_step=not unfinished)
    if re.search(_DRAFTS, name):
        found.kind = "draft_extend" if "extend" in name.lower() else "draft"
    elif match := _SGLANG.match(name):
        found.kind = _SGLANG_KINDS.get(match[1])
        found.is_step &= found.kind is not None
        size = match[3] if found.kind in ("prefill", "mixed") else match[2]
        found.batch = int(size or 0) or None
    else:
        found.kind, found.batch = _vllm_batch(name)
        found.is_step &= found.kind is not None
        found.prepares_inside = True
    return found


def _vllm_batch(name: str) -> tuple[str | None, int | None]:
    """Its kind and size. An iteration that only clears finished requests away has neither."""
    old = _OLD_VLLM.match(name)
    counts = [(own, "") for own in old.groups()] if old else _VLLM.findall(name)
    if len(counts) != 2:
        return None, None
    (prompts, prompt_tokens), (running, tokens) = ([int(n or 0) for n in own] for own in counts)
    if prompts:
        return "mixed" if running else "prefill", prompt_tokens + tokens or None
    return (("verify" if tokens > running else "decode"), running) if running else (None, None)


def _iterations(ranges: pl.DataFrame) -> list[_Iteration]:
    """One for each batch, in order, with all the forward passes that were made for it."""
    fields = ("name", "start_ns", "end_ns", "unfinished")
    is_whole = NAME.str.contains(ITERATION)
    forwards = [_forward(*each) for each in across_threads(ranges.filter(~is_whole))[fields].rows()]
    has_kinds = any(each.kind in STEP_KINDS for each in forwards)
    if any(each.prepares_inside for each in forwards):
        return forwards
    every = [
        _Iteration(
            start,
            end,
            is_step=not (has_kinds or unfinished),
            prepares_inside=name.startswith("gpu"),
            is_scheduled=True,
        )
        for name, start, end, unfinished in across_threads(ranges.filter(is_whole))[fields].rows()
    ]
    # SGLang starts its profiler inside an iteration, so the first has no range even if others do.
    loose, starts = [], np.array([each.start for each in every])
    for forward in forwards:
        at = int(np.searchsorted(starts, forward.start, "right")) - 1
        if at >= 0 and forward.start < every[at].end:
            _join(every[at], forward)
        else:
            loose.append(forward)
    return sorted([*every, *_with_drafts(loose)], key=lambda each: each.start)


def _join(step: _Iteration, forward: _Iteration) -> None:
    """A draft model's passes can bear any kind's name, but come after a prefill's own."""
    step.start, step.end = min(step.start, forward.start), max(step.end, forward.end)
    if forward.kind in STEP_KINDS and (step.kind is None or forward.kind == "verify"):
        step.kind, step.batch, step.is_step = forward.kind, forward.batch, forward.is_step


def _with_drafts(forwards: list[_Iteration]) -> list[_Iteration]:
    """Joins drafts to the pass that verifies them, and else to the step before."""
    # Some releases put no range around drafting, whose passes are then called DECODE.
    names_drafts = any(each.kind == "draft" for each in forwards)
    drafts_decode = not names_drafts and any(each.kind == "draft_extend" for each in forwards)
    steps, drafts = list[_Iteration](), list[_Iteration]()
    for forward in forwards:
        if forward.kind == "draft" or (drafts_decode and forward.kind == "decode"):
            drafts.append(forward)
        elif forward.kind == "draft_extend":
            for own in [*drafts, forward] if steps else ():
                _join(steps[-1], own)
            drafts = []
        else:
            owner = forward if forward.kind in ("verify", "idle") or not steps else steps[-1]
            for own in drafts:
                _join(owner, own)
            steps, drafts = [*steps, forward], []
    return steps + [_Iteration(each.start, each.end, is_step=False) for each in drafts]


class _Enqueues:
    """A process's launches in order."""

    def __init__(self, rows: pl.DataFrame) -> None:
        rows = rows.drop_nulls("launch_ns").sort("launch_ns")
        self.times = rows["launch_ns"].to_numpy()
        self.is_transfer = rows.with_columns(is_it=IS_POINT_TO_POINT)["is_it"].to_numpy()
        self._calls = np.cumsum(np.append(0, rows.with_columns(is_it=IS_COMM)["is_it"].to_numpy()))
        self._done = np.append(0, rows["end_ns"].cum_max().to_numpy())

    def between(self, start: int, end: int) -> slice:
        return slice(*np.searchsorted(self.times, [start, end]).tolist())

    def calls(self, start: int, end: int) -> int:
        within = self.between(start, end)
        return int(self._calls[within.stop] - self._calls[within.start])

    def drained(self, time: int) -> int:
        """When all that was launched before `time` had ended, or else `time`."""
        return max(time, int(self._done[np.searchsorted(self.times, time)]))


def _widen(every: list[_Iteration], enqueues: _Enqueues, picks: list[int]) -> None:
    """Gives each iteration its launches outside the ranges, and says which followed a wait."""
    unknown = []
    for before, after in pairwise(every):
        own = picks[slice(*np.searchsorted(picks, [before.end, after.start]).tolist())]
        if own and after.is_scheduled:
            closes, after.start, after.waited = own[0], own[-1], len(own) > 1
        else:
            after.start = _opening(before, after, enqueues)
            closes = min([after.start, *own])
            unknown.append((before, after))
        # A data-parallel rank without requests runs dummy batches, which vLLM gives no range.
        calls = enqueues.calls(before.end, closes)
        if calls > _CALLS_OF_SAMPLING and calls >= enqueues.calls(before.start, before.end) > 0:
            after.waited = True
        else:
            _close(before, closes, enqueues)
        after.waited |= not before.is_step
        after.waited &= enqueues.drained(before.end) < after.start
    _close_last(every[-1], enqueues, picks)
    pauses = [(after, after.start - enqueues.drained(before.end)) for before, after in unknown]
    usual = median([pause for step, pause in pauses if step.kind != "prefill"] or [0])
    for step, pause in pauses:
        is_long = pause > max(_WAIT_BEFORE_PREFILL_NS, _WAIT_FACTOR * usual)
        step.waited |= pause > _WAIT_NS or (is_long and step.kind == "prefill")


def _opening(before: _Iteration, after: _Iteration, enqueues: _Enqueues) -> int:
    """The launches between two ranges are parted at the longest pause.

    Only a pipeline's receive comes ahead of a range that holds its own preparation.
    """
    within = enqueues.between(before.end, after.start)
    times = np.concatenate([[before.end], enqueues.times[within], [after.start]])
    pauses = np.diff(times)
    if after.prepares_inside:
        pauses[:-1] *= enqueues.is_transfer[within]
    return int(times[len(pauses) - pauses[::-1].argmax()])


def _close(step: _Iteration, limit: int, enqueues: _Enqueues) -> None:
    if len(own := enqueues.times[enqueues.between(step.end, limit)]):
        step.end = int(own[-1]) + 1


def _close_last(step: _Iteration, enqueues: _Enqueues, picks: list[int]) -> None:
    """No range follows it, so it takes the launches up to the next pick or the first long pause."""
    later, end = [pick for pick in picks if pick >= step.end][:1], None
    while end != step.end:
        end = step.end
        _close(step, min([enqueues.drained(end) + _WAIT_BEFORE_PREFILL_NS, *later]), enqueues)
