"""`report.md`: the machine and each test's outcome, in a form for a bug report."""

import platform
from collections import Counter
from importlib.metadata import distributions

import torch

_LONGEST_DETAIL = 300


def why_no_gpu():
    """None if CUDA starts. The count of devices includes those whose driver is too old."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return " ".join(str(error).split())
    return None


class Report:
    """A pytest plugin. It writes the file after every test, so a run that is killed leaves one."""

    def __init__(self, out, *, rehearse, earlier):
        self._path, self._rows, self._seconds = out / "report.md", {}, Counter()
        self._head = _describe_machine(rehearse, earlier)
        out.mkdir(parents=True, exist_ok=True)

    def pytest_runtest_logreport(self, report):
        self._seconds[report.nodeid] += report.duration
        if report.passed and report.when != "call":
            return
        details = [text for _, text in report.user_properties]
        if report.skipped:
            details.append(report.longrepr[2].removeprefix("Skipped: "))
        elif report.failed:
            errors = [line[1:] for line in report.longreprtext.splitlines() if line[:2] == "E "]
            details.append(" ".join(errors))
        outcome = "FAILED" if report.failed else report.outcome
        self._rows[report.nodeid] = outcome, self._seconds[report.nodeid], "; ".join(details)
        self._path.write_text(self._markdown())

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(f"The report and the traces are in {self._path.parent}.")

    def _markdown(self):
        table = ["| Test | Result | Seconds | Detail |", "|---|---|--:|---|"]
        for test, (outcome, seconds, detail) in self._rows.items():
            name = _cell(test.rpartition("/")[2])
            table.append(f"| {name} | {outcome} | {seconds:.0f} | {_cell(detail)} |")
        counts = Counter(outcome.lower() for outcome, *_ in self._rows.values())
        total = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        return "\n\n".join([*self._head, f"{total}.", "\n".join(table)]) + "\n"


def _describe_machine(rehearse, earlier):
    software = [f"torch {torch.__version__}", f"Python {platform.python_version()}"]
    software += [f"Triton {found.version}" for found in distributions(name="triton")][:1]
    if earlier or rehearse:
        what = f"the traces in {earlier}" if earlier else "a rehearsal over gloo"
        return [", ".join(software), _cell(f"No GPU was used: this is {what}.")]
    count, nccl = torch.cuda.device_count(), ".".join(map(str, torch.cuda.nccl.version()))
    hardware = [f"{count} x {torch.cuda.get_device_name()}", f"CUDA {torch.version.cuda}"]
    return [
        ", ".join([*hardware, f"NCCL {nccl}", *software]),
        "Where a test has more ranks than there are GPUs, they take turns. Their results and the "
        "form of their traces are real; their times, overlap and replay mean nothing.",
        "These tests were written without a GPU, so a failure may be the test's own.",
    ]


def _cell(text):
    """One line of plain text, whatever an error held. Its end tends to say most."""
    line = " ".join("".join(char if char.isprintable() else " " for char in text).split())
    if len(line) > _LONGEST_DETAIL:
        line = f"{line[:80]} ... {line[85 - _LONGEST_DETAIL :]}"
    return "".join(f"\\{char}" if char in "\\|<`*[" else char for char in line)
