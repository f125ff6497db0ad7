"""What a check can come to, and how a job says so."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["passed", "FAILED", "skipped", "NOT RUN"]

# Begins the line of a job's output that goes into the table.
SUMMARY_PREFIX = "gpu-check: "


class CheckError(Exception):
    """A check failed. The message goes into the table."""


class UnavailableError(Exception):
    """This machine lacks something that a check needs, which is no failure."""


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    detail: str
    seconds: float = 0

    @property
    def is_failure(self) -> bool:
        return self.status in ("FAILED", "NOT RUN")
