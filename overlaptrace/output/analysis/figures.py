"""The result of `analyze`, laid out for reading and as CSV."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import TypeVar

from msgspec.structs import asdict, replace

from overlaptrace.analysis.overlap.sampling import stall_text
from overlaptrace.analysis.overlap.steps import step_time_ns
from overlaptrace.analysis.overlap.typical import typical_of_ranks, weighted_steps
from overlaptrace.model.explanation import Explanation
from overlaptrace.model.prediction import Prediction
from overlaptrace.model.results import (
    READS_PROMPTS,
    Analysis,
    Emulation,
    Figures,
    Overhead,
    Source,
    Summary,
    TypicalStep,
    add_figures,
)
from overlaptrace.output.analysis.budget import budget_blocks
from overlaptrace.output.render.data import Record, link_cell, to_csv
from overlaptrace.output.render.document import Block, Document, Heading, Table, Text
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import MISSING, count_of, duration, percent, rate, size

_Result = TypeVar("_Result", bound=Analysis | Explanation | Prediction)

_MOST_ROWS = 16
_MOST_BATCHES = 8
_KIND_NAMES = {"verify": "speculative decode (verify)"}
_STEPS_FROM = {
    "engine": " (found from the engine's ranges)",
    "ranges": " (found from repeating ranges)",
    "optimizer": " (found from optimiser steps)",
    "graphs": " (found from CUDA graph launches)",
}
_FIGURE_HEADERS = ("Overlap", "Exposed", "Hidden", "Comm", "Compute")
_CSV_COLUMNS = (
    *("scope", "launch", "rank", "device", "step", "duration_ns", "host_ns"),
    *Figures.__struct_fields__,
    *("link", "step_kind", "batch"),
)


def source_line(analysis: Analysis) -> str:
    return describe_source(analysis.source, analysis.summary)


def describe_source(source: Source, summary: Summary) -> str:
    steps = count_of(summary.steps, step_name(source))
    found = _STEPS_FROM.get(source.steps_from or "", "")
    return source_text(source, summary.ranks, steps + found, summary.launches)


def step_name(source: Source) -> str:
    """`step`, or for a server such as `decode step`."""
    kind = source.step_kind
    return f"{_KIND_NAMES.get(kind, kind)} step" if kind else "step"


def kind_name(source: Source) -> str:
    return step_name(source).removesuffix(" step")


def by_kind(kinds: Sequence[_Result], document: Callable[[_Result], Document]) -> list[Block]:
    blocks: list[Block] = []
    for own in kinds:
        blocks += [kind_heading(own.source), *document(own)]
    return blocks


def kind_heading(source: Source) -> Heading:
    return Heading(f"== {step_name(source).capitalize()}s ==")


def emulation_text(emulation: Emulation) -> str:
    links = " and ".join(emulation.links)
    return f"emulated rank {emulation.rank} of {emulation.world_size:,} on {links}"


def source_text(source: Source, ranks: int, steps: str, launches: int = 1) -> str:
    """Returns the line that opens a result: its name, its size and what it ran on."""
    world_size = source.world_size or 0
    size_text = (
        f"{ranks:,} of {world_size:,} ranks" if world_size > ranks else count_of(ranks, "rank")
    )
    if emulation := source.emulation:
        size_text = emulation_text(emulation)
    facts = [
        count_of(launches, "launch") if launches > 1 else None,
        size_text,
        steps,
        source.device,
        f"peak memory {size(peak)}" if emulation and (peak := source.peak_memory_bytes) else None,
        f"emulated link {rate(source.link.bytes_per_s)}" if source.link else None,
    ]
    name = " ".join(filter(None, [source.workload, source.name]))
    return f"{name}: {', '.join(filter(None, facts))}"


def headline(source: Source, summary: Summary) -> Text:
    typical = summary.typical
    assert typical is not None
    is_whole = source.step_marker is None and summary.steps == 1
    what = "Whole trace (no steps; see --step-marker)" if is_whole else None
    step = f"{what or f'Typical {step_name(source)}'}: {duration(typical.step_ns)}"
    if summary.overlap_pct is None:
        return Text(f"Overlap n/a: no communication was recorded. {step}", "strong")
    if typical.overlap_pct is None:
        return Text(f"Overlap {percent(summary.overlap_pct)}, all outside steps. {step}", "strong")
    exposed = f"{duration(typical.exposed_ns)} of communication exposed"
    return Text(f"Overlap {percent(typical.overlap_pct)}. {step}, with {exposed}", "strong")


def analysis_document(analysis: Analysis, every_row: bool = False) -> Document:
    if not analysis.kinds:
        return [Text(source_line(analysis)), *_figures(analysis, every_row)]
    return [
        Text(describe_source(replace(analysis.source, step_kind=None), analysis.summary)),
        Heading("Kinds of step"),
        kinds_table(analysis.kinds),
        *by_kind(analysis.kinds, lambda own: _figures(own, every_row)),
    ]


def kinds_table(kinds: Sequence[Analysis]) -> Table:
    times = [sum(step_time_ns(s) for entry in own.ranks for s in entry.steps) for own in kinds]
    rows = [
        [
            kind_name(own.source),
            _batch_text(own) or MISSING,
            f"{own.summary.steps:,}",
            duration((typical := own.summary.typical).step_ns),
            duration(typical.exposed_ns),
            percent(typical.overlap_pct),
            percent(100 * time / (sum(times) or 1), decimals=0),
        ]
        for own, time in zip(kinds, times, strict=True)
    ]
    headers = ["Kind", "Batch", "Steps", "Typical step", "Exposed", "Overlap", "Of all time"]
    return Table(headers, rows, text_columns=2)


def _batch_text(analysis: Analysis) -> str | None:
    """The sizes of one kind's batches, such as `128 to 4,096 tokens`."""
    return _sizes_text(sizes, analysis.source) if (sizes := _batches(analysis)) else None


def _sizes_text(sizes: set[int], source: Source) -> str:
    unit = "token" if source.step_kind in READS_PROMPTS else "request"
    return f"{min(sizes):,} to " * (len(sizes) > 1) + count_of(max(sizes), unit)


def _batches(analysis: Analysis) -> set[int]:
    return {step.batch for entry in analysis.ranks for step in entry.steps if step.batch}


def _figures(analysis: Analysis, every_row: bool) -> Document:
    typical = analysis.summary.typical
    return [
        headline(analysis.source, analysis.summary),
        *map(Text, _details(analysis, typical)),
        *batch_table(analysis),
        *budget_blocks(analysis, every_row),
        *_rank_table(analysis, typical, every_row),
        *_step_table(analysis, every_row),
    ]


def batch_table(analysis: Analysis) -> list[Block]:
    """Steps by the size of their batch; by powers of two, if there are many sizes."""
    if (count := len(_batches(analysis))) < 2:
        return []
    steps = [(step.batch, step) for entry in analysis.ranks for step in entry.steps if step.batch]
    steps.sort(key=lambda pair: pair[0])
    groups = grouped(
        steps, lambda pair: pair[0] if count <= _MOST_BATCHES else (pair[0] - 1).bit_length()
    )
    rows = [
        [
            _sizes_text({batch for batch, _ in own}, analysis.source),
            f"{len(own) / len(analysis.ranks):,.4g}",
            duration(fmean(step_time_ns(step) for _, step in own)),
            duration(fmean(step.exposed_ns for _, step in own)),
        ]
        for own in groups.values()
    ]
    return [
        Heading("The mean step by batch"),
        Table(["Batch", "Steps", "Step time", "Exposed"], rows),
    ]


def _details(analysis: Analysis, typical: TypicalStep) -> Iterator[str]:
    summary, overhead = analysis.summary, analysis.source.overhead
    if typical.cycle_steps > 1:
        yield f"Steps repeat in a cycle of {typical.cycle_steps}; the typical step is its mean."
    if len(_batches(analysis)) > 1:
        yield f"Batches have {_batch_text(analysis)}; the typical step is their mean."
    if stalls := stall_text(weighted_steps(analysis.ranks)):
        yield stalls
    if typical.overlap_pct is not None and percent(typical.overlap_pct) != percent(
        summary.overlap_pct
    ):
        scope = "all these steps" if analysis.source.step_kind else "everything that was recorded"
        yield f"Overlap over {scope}: {percent(summary.overlap_pct)}"
    if summary.ranks > 1 and summary.worst_rank is not None:
        yield f"Worst rank: {summary.worst_rank}, at {percent(summary.worst_rank_overlap_pct)}"
    if typical.comm_bytes:
        yield f"Traffic: {size(typical.comm_bytes)} a step on each rank"
    for what, time in (
        ("only wait or signal", sum(entry.wait_ns for entry in analysis.ranks)),
        ("also compute", sum(entry.fused_ns for entry in analysis.ranks)),
    ):
        if time:
            share = percent(100 * time / summary.comm_ns, decimals=0)
            yield f"Kernels that {what}: {share} of communication"
    if overhead and overhead.profiled_step_ns and overhead.unprofiled_step_ns:
        change = 100 * (overhead.profiled_step_ns / overhead.unprofiled_step_ns - 1)
        tools = "the profiler and stacks" if analysis.source.stacks else "the profiler"
        yield (
            f"Host step time: {duration(overhead.profiled_step_ns)} with {tools}, "
            f"{duration(overhead.unprofiled_step_ns)} without "
            f"({percent(change, signed=True, decimals=0)})"
        )
        if analysis.source.device != "cpu":
            yield _unprofiled_source(overhead)


def _unprofiled_source(overhead: Overhead) -> str:
    """On a GPU it matters from which steps the time without the profiler was taken."""
    before, after = overhead.step_before_capture_ns, overhead.step_after_capture_ns
    attached = "with CUPTI still attached"
    if before is None:
        return f"That was timed after the capture, {attached}, so it may be too long"
    if after is None:
        return "That was timed before the capture, when the job may have been warming up"
    return (
        f"That is the shorter of {duration(before)} before the capture, and {duration(after)} "
        f"after it {attached}"
    )


def _cells(figures: Figures, divisor: int = 1) -> list[str]:
    times = (figures.exposed_ns, figures.hidden_ns, figures.comm_ns, figures.compute_ns)
    return [percent(figures.overlap_pct), *(duration(time / divisor) for time in times)]


def _rank_table(analysis: Analysis, typical: TypicalStep, every_row: bool) -> list[Block]:
    by_rank = grouped(analysis.ranks, lambda entry: (entry.rank, entry.device))
    several_devices = len(by_rank) > analysis.summary.ranks
    totals = {key: Figures(**add_figures(entries)) for key, entries in by_rank.items()}
    shown = list(totals)
    if not every_row and len(shown) > _MOST_ROWS:
        shown = sorted(shown, key=lambda key: -totals[key].exposed_ns)[:_MOST_ROWS]
    rows: list[Sequence[str | Text]] = [
        [
            f"{rank} (GPU {device})" if several_devices else str(rank),
            *_cells(totals[rank, device]),
            duration(typical_of_ranks(by_rank[rank, device]).step_ns),
        ]
        for rank, device in shown
    ]
    if len(totals) > 1:
        overall = ["all", *_cells(analysis.summary), duration(typical.step_ns)]
        rows.append([Text(cell, "strong") for cell in overall])
    scope = "all launches" if analysis.summary.launches > 1 else "the whole trace"
    if analysis.source.step_kind:
        scope = f"all {step_name(analysis.source)}s"
    return [
        Heading(f"Ranks, summed over {scope}"),
        Table(["Rank", *_FIGURE_HEADERS, "Typical step"], rows),
        *_left_out(len(shown), len(totals), "ranks"),
    ]


def _step_table(analysis: Analysis, every_row: bool) -> list[Block]:
    by_step = grouped((step for entry in analysis.ranks for step in entry.steps), lambda s: s.step)
    if len(by_step) == 1:
        return []
    totals = {step: Figures(**add_figures(own)) for step, own in by_step.items()}
    shown = list(totals)
    if not every_row and len(shown) > _MOST_ROWS:
        shown = sorted(shown, key=lambda step: -totals[step].exposed_ns)[:_MOST_ROWS]
    has_batches = len(_batches(analysis)) > 1
    rows = [
        [
            str(step),
            *[f"{by_step[step][0].batch or 0:,}"] * has_batches,
            *_cells(totals[step], len(by_step[step])),
            duration(fmean(map(step_time_ns, by_step[step]))),
        ]
        for step in sorted(shown)
    ]
    return [
        Heading("Steps, mean of the ranks" if len(analysis.ranks) > 1 else "Steps"),
        Table(["Step", *["Batch"] * has_batches, *_FIGURE_HEADERS, "Step time"], rows),
        *_left_out(len(shown), len(totals), "steps"),
    ]


def _left_out(shown: int, total: int, what: str) -> list[Block]:
    note = f"The {shown} of {total:,} {what} with the most exposed time; --all shows every one."
    return [Text(note, "quiet")] if shown < total else []


def analysis_csv(analysis: Analysis) -> str:
    """A row for the whole, then for each rank followed by its steps; `scope` says which.

    A server's kinds of step each have a row after the first."""
    common = {"link": link_cell(analysis.source)}
    records: list[Record] = [{"scope": "summary", **common, **asdict(analysis.summary)}]
    records += [
        {"scope": "kind", "step_kind": own.source.step_kind, **common, **asdict(own.summary)}
        for own in analysis.kinds
    ]
    for entry in analysis.ranks:
        owner = {"launch": entry.launch, "rank": entry.rank, "device": entry.device, **common}
        records.append({"scope": "rank", **common, **asdict(entry)})
        records += [
            {"scope": "step", "step_kind": step.kind, **owner, **asdict(step)}
            for step in entry.steps
        ]
    return to_csv(_CSV_COLUMNS, records)
