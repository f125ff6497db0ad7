"""The result of `explain`, laid out to fit one screen, and as CSV."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from msgspec.structs import asdict

from overlaptrace.model.explanation import (
    CAUSE_MEANINGS,
    CAUSE_REMEDIES,
    Cause,
    CollectiveStats,
    Explanation,
    Exposure,
    Finding,
    Location,
)
from overlaptrace.output.analysis import describe_source, headline
from overlaptrace.output.data import link_cell, to_csv
from overlaptrace.output.document import Block, Bullets, Document, Heading, Table, Text
from overlaptrace.support.grouping import grouped
from overlaptrace.support.text import MISSING, count_of, duration, percent, rate, shorten, size
from overlaptrace.tables.kernel_names import short_name

_T = TypeVar("_T")

_ROWS = {"where": 5, "collectives": 3, "cost": 2, "findings": 3}
_NOTABLE_SLOWDOWN_PCT = 5
_NOTABLE_SHARE_OF_COMM = 0.002
_CSV_COLUMNS = (*Exposure.__struct_fields__[:-1], "link")


def explanation_document(
    explanation: Explanation, every_row: bool = False, narrow: bool = False
) -> Document:
    """`narrow` leaves out two columns that would crowd the labels out of 80 characters."""
    blocks: list[Block] = [
        Text(describe_source(explanation.source, explanation.summary)),
        headline(explanation.source, explanation.summary),
    ]
    if not explanation.collectives:
        return blocks
    layout = _Layout(explanation, every_row, narrow and not every_row)
    return [*blocks, *layout.where(), *layout.collectives(), *layout.cost(), *layout.findings()]


def explanation_csv(explanation: Explanation) -> str:
    """The table of exposed time. The other tables are in the JSON."""
    link = {"link": link_cell(explanation.source)}
    return to_csv(_CSV_COLUMNS, (asdict(row) | link for row in explanation.exposed))


class _Layout:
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

    def where(self) -> list[Block]:
        exposed = self._explanation.exposed
        if not exposed:
            return [Text("No communication is exposed.")]
        groups = _by_operation(exposed)
        shown = self._first(groups, "where")
        columns = self._where_columns(shown)
        note = "Gain is an upper bound, and gains do not add up."
        if rest := groups[len(shown) :]:
            share = self._share(sum(map(_total, rest)))
            note = f"{share} more in {count_of(len(rest), 'row')} (--all). {note}"
        causes = [
            f"{cause} {self._share(time)} ({CAUSE_MEANINGS[Cause(cause)]})"
            for cause, time in _totals(exposed, lambda row: row.cause)
            if self._every_row or 20 * time >= self._explanation.summary.exposed_ns
        ]
        return [
            Heading("Where and why, as the mean for one step of one rank"),
            Table(
                list(columns),
                [[cell(rows) for cell in columns.values()] for rows in shown],
                text_columns=list(columns).index("Exposed"),
                clip=not self._every_row,
            ),
            Text(note, "quiet"),
            Text(f"Causes: {'; '.join(causes)}.{self._ran_next(shown) if self._narrow else ''}"),
        ]

    def _ran_next(self, shown: Sequence[list[Exposure]]) -> str:
        """In place of the column that a narrow table lacks."""
        kernel = next(filter(None, (rows[0].next_kernel for rows in shown)), None)
        return (
            f" After the largest wait, {self._text(_last_name(kernel), 32)} ran." if kernel else ""
        )

    def _where_columns(
        self, shown: Sequence[list[Exposure]]
    ) -> dict[str, Callable[[list[Exposure]], str]]:
        columns: dict[str, Callable[[list[Exposure]], str]] = {
            "Collective": lambda rows: self._text(rows[0].collective or "unnamed", 16),
            "Group": lambda rows: self._text(rows[0].group, 10),
            "Label": lambda rows: self._text(rows[0].label, 32),
            "Cause": lambda rows: rows[0].cause,
            "Ran next": lambda rows: self._text(_last_name(rows[0].next_kernel or "-"), 18),
            "Exposed": lambda rows: self._per_step(_total(rows)),
            "Share": lambda rows: self._share(_total(rows)),
            "Gain ≤": lambda rows: self._per_step(sum(row.gain_bound_ns for row in rows)),
            "Most on": lambda rows: f"rank {_totals(rows, lambda row: row.rank)[0][0]}",
        }
        needless = {
            "Group": len({row.group for row in self._explanation.exposed} - {None}) < 2,
            "Label": not any(rows[0].label for rows in shown),
            "Ran next": self._narrow or not any(rows[0].next_kernel for rows in shown),
            "Most on": self._explanation.summary.ranks == 1,
        }
        return {header: cell for header, cell in columns.items() if not needless.get(header)}

    def collectives(self) -> list[Block]:
        known = [
            row
            for row in self._explanation.collectives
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
        if not costs or (hidden < notable and not self._every_row):
            return [Heading("What overlap costs: too few kernels ran both ways to tell.")]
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

    def findings(self) -> list[Block]:
        findings, exposed = self._explanation.findings, self._explanation.exposed
        if not exposed:
            return []
        if not findings:
            largest = _by_operation(exposed)[0][0]
            advice = (
                "No known pattern holds a notable share, so begin with the first row. "
                f"{CAUSE_REMEDIES[Cause(largest.cause)]} See {self._place(largest.longest)}."
            )
            return [Heading("What to do"), Text(advice)]
        shown = self._first(findings, "findings")
        hidden = len(findings) - len(shown)
        remarks = [
            *(["stakes can overlap"] if len(shown) > 1 else []),
            *([f"{hidden} more with --all"] if hidden else []),
        ]
        title = f"What to do ({'; '.join(remarks)})" if remarks else "What to do"
        return [Heading(title), Bullets([self._finding(each) for each in shown])]

    def _finding(self, finding: Finding) -> str:
        return (
            f"{finding.message} At stake: {duration(finding.at_stake_per_step_ns)} a step. "
            f"{finding.remedy} See {self._place(finding.evidence[0])}."
        )

    def _place(self, moment: Location) -> str:
        launch = f"launch {moment.launch}, " if self._explanation.summary.launches > 1 else ""
        step = "" if moment.step is None else f"step {moment.step} "
        kernels = ", ".join(self._text(_last_name(name), 24) for name in moment.kernels)
        offset = duration(moment.offset_ns, signed=True)
        return f"{launch}rank {moment.rank}, {step}{offset} ({kernels})"


def _by_operation(exposed: Sequence[Exposure]) -> list[list[Exposure]]:
    """The ranks' rows for each line of the first table, largest first."""
    by_key = grouped(exposed, lambda row: (row.collective, row.label, row.group, row.cause))
    return sorted(by_key.values(), key=lambda rows: -_total(rows))


def _last_name(kernel: str) -> str:
    name = short_name(kernel)
    return name if name.startswith("aten::") else name.rpartition("::")[2]


def _total(rows: Sequence[Exposure]) -> int:
    return sum(row.exposed_ns for row in rows)


def _totals(rows: Sequence[Exposure], key: Callable[[Exposure], Hashable]) -> list[tuple[Any, int]]:
    totals = Counter[Hashable]()
    for row in rows:
        totals[key(row)] += row.exposed_ns
    return totals.most_common()
