"""The step budget, and the largest things under each of its parts."""

from collections.abc import Sequence

from overlaptrace.model.results import PART_NAMES, Analysis, IdleTime, KernelTime, StepBudget
from overlaptrace.output.render.document import Block, Heading, Table, Text
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import duration, percent, shorten

_NAME_WIDTH = 40


def budget_blocks(analysis: Analysis, every_row: bool) -> list[Block]:
    budget = analysis.summary.budget
    if budget is None:
        return []
    blocks = budget_table(budget, analysis.kernels, analysis.idle)
    if every_row:
        kernels = [
            [each.name, each.category or "-", f"{each.calls:,.4g}", duration(each.time_ns)]
            for each in analysis.kernels
        ]
        idle = [[each.range, duration(each.time_ns)] for each in analysis.idle]
        for title, table in (
            ("Compute by kernel", Table(["Kernel", "Category", "Calls", "Time"], kernels, 2)),
            ("Idle time by host range", Table(["Range", "Time"], idle)),
        ):
            blocks += [Heading(f"{title}, in the mean step"), table] if table.rows else []
    return blocks


def budget_table(
    budget: StepBudget, kernels: Sequence[KernelTime], idle: Sequence[IdleTime]
) -> list[Block]:
    largest = {
        "compute": _largest([(each.name, each.time_ns) for each in kernels]),
        "idle": _largest([(each.range, each.time_ns) for each in idle]),
    }

    def row(title: str, what: str, time: int) -> list[str]:
        share = percent(100 * time / budget.step_ns if budget.step_ns else None, decimals=1)
        return [title, what, duration(time), share]

    rows: list[Sequence[str | Text]] = [
        row(title.capitalize(), largest.get(part, ""), getattr(budget, f"{part}_ns"))
        for part, title in PART_NAMES.items()
    ]
    rows.append([Text(cell, "strong") for cell in row("Mean step", "", budget.step_ns)])
    return [
        Heading("Step budget, as the plain mean of all steps and ranks"),
        Table(["Part", "Largest in it", "Time", "Share"], rows, text_columns=2, clip=True),
    ]


def _largest(times: Sequence[tuple[str, int]]) -> str:
    by_name = grouped(times, lambda pair: pair[0])
    totals = [(sum(time for _, time in own), name) for name, own in by_name.items()]
    time, name = max(totals, default=(0, ""))
    return f"{shorten(name, _NAME_WIDTH)}, {duration(time)}" if time else ""
