"""Reads the text or JSON that nccl-tests writes, as it stands."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from overlaptrace.support.errors import InputError
from overlaptrace.support.text import size

_MAX_BYTES = 50_000_000
# Open MPI tags each piece of output, so its tag can land in the middle of a word.
_MPI_TAG = re.compile(r"\[\d+,\d+\]<std(?:out|err)>:")
# Nothing is tied to the start of a line, where launchers put their prefixes.
_NAME = re.compile(r"Collective test starting: *(\S+)")
_DEVICE = re.compile(
    r"Rank +(\d{1,7}) +(?:Group +(\d+) +)?Pid +\d+ +on +(\S+) +device +\d+ +\[\S*\] *(.*)"
)
_ROW = re.compile(
    r"(?<![\d.])(\d{1,15}) +\d+ +(?:u?int\d+|b?float\d*|half|double|fp?8\w+|char|int)\b"
    r"(?: +([a-z]+)\b)?(?: +(-1|\d+)(?= +\S+ +\d+\.\d+ +\d+\.\d+ | *$))?"
)
_FIGURES = re.compile(r"(?<!\S)(?=(\d+(?:\.\d+)?(?:e\+\d\d)?) +(\d+\.\d+) +(\d+\.\d+)(?!\S))")


class Device(NamedTuple):
    group: str
    host: str
    model: str


class Row(NamedTuple):
    size_bytes: int
    time_us: float
    algbw: float
    busbw: float
    redop: str = ""
    root: str = ""
    unchecked: int = 0
    """How many of its two error columns say N/A."""

    @property
    def is_sound(self) -> bool:
        """Whether its figures agree, which those of a broken line do not. NCCL skips size 0."""
        if not (0 < self.size_bytes < 1e15 and 0 < self.time_us < 1e15):
            return False
        return abs(self.size_bytes / self.time_us / 1e3 - self.algbw) < 0.01 + 0.06 * self.algbw


@dataclass
class Run:
    """One start of one program, such as `all_reduce_perf`."""

    program: str = ""
    devices: dict[int, Device] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)


def read_runs(path: Path) -> list[Run]:
    """The runs that have results. An InputError gives the cause, for the caller to add the path."""
    if not path.is_file():
        raise InputError("That is a folder or a device: name one file.")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"The file is over {size(_MAX_BYTES)}: run the test without NCCL_DEBUG.")
    raw = path.read_bytes()
    text = raw.decode(json.detect_encoding(raw), "replace")
    is_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
    try:
        runs = [run for run in (_from_json if is_json else _from_text)(text) if run.rows]
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"The file is cut short, or is not the JSON that nccl-tests writes with -J ({detail})."
        ) from error
    if not runs:
        raise InputError(
            "The file has no results of nccl-tests: save all that a program such as "
            "all_reduce_perf prints, uncompressed."
        )
    return runs


def _from_text(text: str) -> Iterator[Run]:
    # This spares a long search through a file of another kind.
    if not ("Rank" in text and "Pid" in text) and "busbw" not in text:
        return
    run, head = Run(), None
    for found in re.finditer(r"[^\r\n]{9,}", _MPI_TAG.sub("", text)):
        line = " ".join(found[0][:500].split())
        if named := _NAME.search(line):
            yield run
            run, head = Run(named[1]), None
        elif device := _DEVICE.search(line):
            if run.rows or int(device[1]) in run.devices:
                yield run
                run, head = Run("" if run.rows else run.program), None
            run.devices[int(device[1])] = Device(device[2] or "", device[3], device[4])
        elif run.rows and "out-of-place" in line:
            yield run
            run, head = Run(), None
        # A row is printed in pieces, so NCCL's own messages can push its figures to a later line.
        elif head := _ROW.search(line) or head:
            for figures in _FIGURES.finditer(line):
                time_us, algbw, busbw = map(float, figures.groups())
                redop, root = head[2] or "", head[3] or ""
                row = Row(int(head[1]), time_us, algbw, busbw, redop, root, line.count("N/A"))
                if row.is_sound:
                    run.rows.append(row)
                    head = None
                    break
    yield run


def _from_json(text: str) -> Iterator[Run]:
    """Reads one report, a list of them, or several joined end to end."""
    while text := text.lstrip():
        value, end = json.JSONDecoder().raw_decode(text)
        text = text[end:]
        yield from map(_from_report, value if isinstance(value, list) else [value])


def _from_report(report: dict[str, Any]) -> Run:
    config = report["config"]
    run = Run(Path(report["args"][0]).name if "args" in report else "")
    # A process lists only the first of its GPUs.
    gpus = min(int(config["nthreads"]) * int(config["ngpus"]), 1024)
    for own in config["devices"]:
        device = Device(str(own["group"]), str(own["hostname"]), str(own["device_info"]))
        run.devices |= {len(run.devices) + gpu: device for gpu in range(gpus)}
    for result in map(dict, report["results"]):
        figures = result.get("out_of_place") or result.get("in_place") or {}
        if "time" in figures:
            time_us, algbw, busbw = (float(figures[key]) for key in ("time", "alg_bw", "bus_bw"))
            redop, root = str(result["redop"]), str(result["root"]).strip()
            row = Row(int(result["size"]), time_us, algbw, busbw, redop, root, unchecked=2)
            run.rows += [row] if row.is_sound else []
    return run
