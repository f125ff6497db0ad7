"""The tables of `explain`: their first rows, or with `--all` every one."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from overlaptrace.analysis.overlap.exposure import GROUPINGS, ExposedSum, exposed_by
from overlaptrace.analysis.ranks.collective_stats import by_label_family
from overlaptrace.model.explanation import (
    ACTIVITY_NAMES,
    CAUSE_MEANINGS,
    Activity,
    Cause,
    CollectiveStats,
    Explanation,
)
from overlaptrace.output.render.document import Block, Heading, Table, Text
from overlaptrace.support.text import (
    MISSING,
    count_of,
    duration,
    number_ranges,
    percent,
    rate,
    shorten,
    size,
)
from overlaptrace.tables.rows.kernel_names import short_name

_T = TypeVar("_T")

_ROWS = {"label": 4, "by": 12, "stages": 8, "collectives": 3, "cost": 2}
_NOTABLE_SLOWDOWN_PCT = 5
_NOTABLE_SHARE_OF_COMM = 0.002


def last_name(kernel: str) -> str:
    name = short_name(kernel)
    return name if name.startswith("aten::") else name.rpartition("::")[2]


class Layout:
    """`narrow` leaves out columns that would crowd the labels out of 80 characters."""

    def __init__(self, explanation: Explanation, every_row: bool, narrow: bool) -> None:
        self._narrow = narrow
        self._explanation = explanation
        self._every_row = every_row

    def _first(self, rows: Sequence[_T], table: str) -> Sequence[_T]:
        return rows if self._every_row else rows[: _ROWS[table]]

    def _per_step(self, total_ns: float, signed: bool = False) -> str:
        return duration(total_ns / self._explanation.rank_steps, signed=signed)

    def _share(self, exposed_ns: int) -> str:
        return percent(100 * exposed_ns / self._explanation.summary.exposed_ns, decimals=0)

    def _text(self, text: str | None, width: int) -> str:
        return "-" if text is None else text if self._every_row else shorten(text, width)

    def where(self, by: str) -> list[Block]:
        exposed = self._explanation.exposed
        if not exposed:
            return []
        fields = GROUPINGS[by]
        sums = exposed_by(exposed, fields, each_label=self._every_row)
        shown = self._first(sums, "label" if by == "label" else "by")
        columns = self._where_columns(fields, shown)
        notes = [
            f"{each.key['cause']} {self._share(each.exposed_ns)} "
            f"({CAUSE_MEANINGS[Cause(each.key['cause'])]})"
            for each in exposed_by(exposed, ["cause"])
            if self._every_row or 10 * each.exposed_ns >= self._explanation.summary.exposed_ns
        ]
        note = f"Causes: {'; '.join(notes)}."
        if rest := sums[len(shown) :]:
            share = self._share(sum(each.exposed_ns for each in rest))
            note = f"{share} more in {count_of(len(rest), 'row')} (--all). {note}"
        return [
            Heading(f"Exposed communication by {by}, in the mean step of one rank"),
            Table(
                list(columns),
                [[cell(each) for cell in columns.values()] for each in shown],
                text_columns=list(columns).index("Exposed"),
                clip=not self._every_row,
            ),
            Text(note, "quiet"),
        ]

    def _where_columns(
        self, fields: Sequence[str], shown: Sequence[ExposedSum]
    ) -> dict[str, Callable[[ExposedSum], str]]:
        def key_cell(field: str) -> Callable[[ExposedSum], str]:
            return lambda each: self._text(
                None if each.key[field] is None else str(each.key[field]), 36
            )

        def time(each: ExposedSum) -> str:
            # A rank's row is that rank's own step.
            ranks = self._explanation.summary.ranks if "rank" in fields else 1
            return self._per_step(each.exposed_ns * ranks)

        columns = {
            field.capitalize(): key_cell(field)
            for field in fields
            if field == fields[0] or any(each.key[field] for each in shown)
            if not (self._narrow and field == "phase" != fields[0])
        }
        if "cause" not in fields:
            columns["Main cause"] = lambda each: each.most("cause")
        elif self._every_row and any(each.rows[0].next_kernel for each in shown):
            columns["Ran next"] = lambda each: last_name(each.rows[0].next_kernel or "-")
        columns |= {"Exposed": time, "Share": lambda each: self._share(each.exposed_ns)}
        if self._explanation.summary.ranks > 1 and "rank" not in fields:
            columns["Most on"] = lambda each: f"rank {each.most('rank')}"
        return columns

    def stages(self) -> list[Block]:
        stages = self._explanation.stages
        if not stages:
            return []
        busiest = self._first(sorted(stages, key=lambda stage: -stage.busy_ns), "stages")
        rows = [
            [
                str(stage.stage),
                number_ranges(stage.ranks),
                *map(
                    duration,
                    (stage.busy_ns, stage.bubble_ns, stage.implied_bubble_ns, stage.transfer_ns),
                ),
            ]
            for stage in stages
            if stage in busiest
        ]
        which = "" if len(rows) == len(stages) else f": the {len(rows)} busiest of {len(stages)}"
        headers = ["Stage", "Ranks", "Busy", "Bubble", "Schedule implies", "Exposed transfer"]
        return [Heading(f"Pipeline stages, in the mean step{which}"), Table(headers, rows, 2)]

    def idle(self) -> list[Block]:
        rows = [
            [
                ACTIVITY_NAMES[Activity(each.activity)],
                each.range,
                each.call or "-",
                duration(each.per_step_ns),
            ]
            for each in self._explanation.idle
        ]
        table = Table(["The host was in", "Range", "Call", "Idle"], rows, 3)
        return [Heading("Idle time, in the mean step of one rank"), table] if rows else []

    def compute(self) -> list[Block]:
        rows = [
            [each.category or "-", each.name, f"{each.calls:,.4g}", duration(each.per_step_ns)]
            for each in self._explanation.compute
        ]
        table = Table(["Category", "Kernel", "Calls", "Time"], rows, 2)
        return [Heading("Compute, in the mean step of one rank"), table] if rows else []

    def _collectives(self) -> Sequence[CollectiveStats]:
        rows = self._explanation.collectives
        return rows if self._every_row else by_label_family(rows)

    def collectives(self) -> list[Block]:
        known = [
            row
            for row in self._collectives()
            if row.matched_calls or row.algorithm_bytes_per_s is not None
        ]
        if not known:
            return []
        shown = self._first(known, "collectives")
        cells = list(map(self._collective, shown))
        headers = [
            key for key in cells[0] if any(each[key] not in ("-", MISSING) for each in cells)
        ]
        needless = {
            "Group": len({(row.collective, row.label) for row in shown}) == len(shown),
            "Algorithm": self._narrow and "Bus" in headers,
        }
        headers = [header for header in headers if not needless.get(header)]
        rows = [[each[header] for header in headers] for each in cells]
        words = len({"Collective", "Group", "Label"}.intersection(headers))
        table = Table(headers, rows, text_columns=words, clip=not self._every_row)
        return [Heading("Waiting or moving data, as the mean for one call"), table]

    def _collective(self, row: CollectiveStats) -> dict[str, str]:
        def per_call(total_ns: int | None) -> str:
            return duration(None if total_ns is None else total_ns / row.matched_calls)

        def bandwidth(value: float | None) -> str:
            return rate(value) if row.matched_calls or value is None else f"≥ {rate(value)}"

        return {
            "Collective": self._text(row.collective or "unnamed", 16),
            "Group": self._text(
                row.group or (row.group_size and f"of {row.group_size}") or None, 10
            ),
            "Label": self._text(row.label, 32),
            "Size": size(row.bytes_per_call),
            "Waiting": per_call(row.wait_ns),
            "Transfer": per_call(row.transfer_ns),
            "Algorithm": bandwidth(row.algorithm_bytes_per_s),
            "Bus": bandwidth(row.bus_bytes_per_s),
            "Straggler": MISSING if row.straggler is None else f"rank {row.straggler}",
        }

    def cost(self) -> list[Block]:
        costs = self._explanation.overlap_cost
        lost, hidden = sum(row.lost_ns for row in costs), sum(row.hidden_ns for row in costs)
        notable = _NOTABLE_SHARE_OF_COMM * self._explanation.summary.comm_ns
        if not self._explanation.summary.comm_ns:
            return []
        if not costs or (hidden < notable and not self._every_row):
            return [
                Heading("What overlap costs: too little of the same work ran both ways to tell.")
            ]
        kernels = count_of(len(costs), "comparable kernel")
        title = f"What overlap costs: no slowdown overall, in {kernels}"
        if lost > 0:
            title = (
                f"What overlap costs: {self._per_step(lost)} a step, to hide "
                f"{self._per_step(hidden)}, in {kernels}"
            )
        slowed = [
            row
            for row in costs
            if self._every_row
            or (row.slowdown_pct >= _NOTABLE_SLOWDOWN_PCT and row.lost_ns >= notable)
        ]
        rows = [
            [
                self._text(short_name(row.name), 48),
                f"{duration(row.alone_ns)} (n={row.alone_count})",
                f"{duration(row.overlapped_ns)} (n={row.overlapped_count})",
                percent(row.slowdown_pct, signed=True, decimals=0),
                self._per_step(row.net_gain_ns, signed=True),
            ]
            for row in self._first(slowed, "cost")
        ]
        headers = ["Kernel", "Alone", "Overlapped", "Slowdown", "Net gain"]
        return [Heading(title), *([Table(headers, rows, clip=not self._every_row)] if rows else [])]
