"""The table for a bug report, and the file from which another machine can carry on."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from gpu_check.results import Result

_LONGEST_DETAIL = 300
_UNTRIED = (
    "These checks were written without a GPU and had never run on hardware, so a failure may be "
    "the check's own."
)


@dataclass(frozen=True)
class Machine:
    description: str
    device: str
    gpus: int


@dataclass(frozen=True)
class Report:
    machine: Machine
    results: list[Result]

    def markdown(self) -> str:
        counts = Counter(result.status.lower() for result in self.results)
        rows = [
            f"| {result.name} | {result.status} | {result.seconds:.0f} | {_cell(result.detail)} |"
            for result in self.results
        ]
        table = ["| Check | Result | Seconds | Detail |", "|---|---|--:|---|", *rows]
        total = ", ".join(f"{count} {status}" for status, count in counts.items())
        parts = [_cell(self.machine.description), "\n".join(table), f"{total}.", *self._notes()]
        return "\n\n".join(parts) + "\n"

    def save(self, folder: Path) -> None:
        (folder / "report.md").write_text(self.markdown())
        (folder / "results.json").write_text(json.dumps(asdict(self), indent=1))

    @classmethod
    def load(cls, folder: Path) -> "Report":
        """Raise ValueError unless `folder` is the output of an earlier run."""
        try:
            saved = json.loads((folder / "results.json").read_bytes())
            return cls(Machine(**saved["machine"]), [Result(**row) for row in saved["results"]])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"cannot read {folder / 'results.json'} ({error}); "
                "give the folder that an earlier run of the checks wrote"
            ) from error

    def _notes(self) -> list[str]:
        if self.machine.device == "cpu":
            return [
                "This was a rehearsal on a CPU, over gloo. It says nothing about a GPU.",
                _UNTRIED,
            ]
        if self.machine.gpus == 1:
            shared = (
                "Ranks took turns on one GPU. Their results and the form of their traces are "
                "real; their times, overlap and replay mean nothing."
            )
            return [shared, _UNTRIED]
        return [_UNTRIED]


def _cell(text: str) -> str:
    """One line of plain text, whatever a log held."""
    line = "".join(char if char.isprintable() else " " for char in text)
    if len(line) > _LONGEST_DETAIL:  # The end names the log.
        line = f"{line[: _LONGEST_DETAIL - 80]} ... {line[-75:]}"
    return "".join(f"\\{char}" if char in "\\|<`*[" else char for char in line)
