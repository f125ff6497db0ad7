"""One run of the checks: its folders, its time, and the results so far."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gpu_check.processes import Command, run_together, summary_in
from gpu_check.results import CheckError, Result, UnavailableError

ROOT = Path(__file__).parent.parent
# With the start, the last check's grace and the report, that stays under 8 minutes.
TIME_LIMIT_S = 460
_SHORTEST_CHECK_S = 5


@dataclass(frozen=True)
class Check:
    """`run` returns the words for the table, or raises CheckError or UnavailableError."""

    name: str
    run: Callable[["Session"], str]
    after: tuple[str, ...] = ()
    """Checks that must have passed."""
    limit_s: float = 60
    reads_traces_only: bool = False


@dataclass
class Session:
    out: Path
    traces: Path
    device: str
    gpus: int = 0
    torch_only: bool = False
    deadline: float = field(default_factory=lambda: time.monotonic() + TIME_LIMIT_S)
    results: dict[str, Result] = field(default_factory=dict)
    _name: str = field(default="", init=False)
    _check_deadline: float = field(default=0, init=False)

    def perform(self, check: Check) -> Result:
        """Run one check. Whatever becomes of it, the session can go on."""
        started = time.monotonic()
        self._name, self._check_deadline = check.name, min(started + check.limit_s, self.deadline)
        unmet = [name for name in check.after if not self.passed(name)]
        if unmet:
            result = Result(check.name, "skipped", f"needs {unmet[0]} to pass")
        elif self.deadline - started < _SHORTEST_CHECK_S:
            result = Result(check.name, "NOT RUN", f"out of time; try --only {check.name}")
        else:
            try:
                result = Result(check.name, "passed", check.run(self), time.monotonic() - started)
            except UnavailableError as reason:
                result = Result(check.name, "skipped", str(reason))
            except Exception as error:  # noqa: BLE001 (a fault in one check must not end the rest)
                detail = str(error) if isinstance(error, CheckError) else repr(error)
                result = Result(check.name, "FAILED", detail, time.monotonic() - started)
        self.results[check.name] = result
        return result

    def passed(self, name: str) -> bool:
        return name in self.results and self.results[name].status == "passed"

    def log(self, suffix: str = "log") -> Path:
        """A file for the running check."""
        (self.out / "logs").mkdir(parents=True, exist_ok=True)
        return self.out / "logs" / f"{self._name}.{suffix}"

    def run(self, *commands: Command) -> None:
        """Run `commands` side by side, in the time that the running check has left."""
        run_together(commands, self._check_deadline - time.monotonic())

    @contextmanager
    def job_arguments(self, job: str, *arguments: str) -> Iterator[list[str]]:
        """What follows `python` to start one rank of a job."""
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
            yield ["-m", "gpu_check.jobs", job, self.device, str(self.traces), scratch, *arguments]

    def run_job(
        self, job: str, *arguments: str, ranks: int = 1, variables: Mapping[str, str] | None = None
    ) -> str:
        """Run a module of `gpu_check.jobs` on `ranks` processes, and return rank 0's summary."""
        with self.job_arguments(job, *arguments) as words:
            commands = [
                python(
                    words,
                    self.log(f"rank-{rank}.log"),
                    {"RANK": str(rank), "WORLD_SIZE": str(ranks), **(variables or {})},
                )
                for rank in range(ranks)
            ]
            self.run(*commands)
        summary = summary_in(commands[0].log)
        if summary is None:
            raise CheckError("the job ended without a result")
        return summary


def python(
    words: Sequence[str],
    log: Path,
    variables: Mapping[str, str] | None = None,
    output: Path | None = None,
) -> Command:
    """A command for this Python, which imports this checkout whether or not it is installed."""
    variables = dict(variables or {})
    paths = [variables.get("PYTHONPATH"), str(ROOT), os.environ.get("PYTHONPATH")]
    variables |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OMP_NUM_THREADS": "1"}
    return Command([sys.executable, *words], log, variables, output)
