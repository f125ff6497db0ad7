"""The gate's result as JUnit XML: one test case a check."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from overlaptrace.model.comparison import GateResult
from overlaptrace.output.regression.changes import rise_lines
from overlaptrace.output.regression.verdict import check_line, context_lines
from overlaptrace.support.text import printable

_SUITE = "overlaptrace.gate"


def to_junit(result: GateResult) -> str:
    """An inconclusive check is a failure if the gate exits non-zero for it, and else skipped."""
    suite = Element("testsuite")
    for check in result.checks:
        # CI tracks a case by name, and the worst rank's title changes from run to run.
        kind = "".join(check.title.partition(": ")[:2]) if result.kinds else ""
        name = f"{kind}Worst rank" if check.name == "worst_rank" else check.title
        case = SubElement(suite, "testcase", classname=_SUITE, name=printable(name))
        line = printable(check_line(check))
        if check.outcome == "pass":
            SubElement(case, "system-out").text = line
        elif check.outcome == "skipped" or not result.exit_code:
            SubElement(case, "skipped", message=line)
        else:
            failure = SubElement(case, "failure", type=check.outcome, message=line)
            failure.text = _lines([result.message, *result.notes, *rise_lines(result)])
    summary = [f"Verdict: {result.verdict}. {result.message}", *context_lines(result)]
    SubElement(suite, "system-out").text = _lines(summary)
    return _document(suite)


def refusal_junit(reason: str) -> str:
    suite = Element("testsuite")
    case = SubElement(suite, "testcase", classname=_SUITE, name="Input")
    lines = reason.split("\n")
    SubElement(case, "error", message=printable(" ".join(lines))).text = _lines(lines)
    return _document(suite)


def _lines(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def _document(suite: Element) -> str:
    tags = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
    counts = {name: str(len(suite.findall(f"testcase{tag}"))) for name, tag in tags.items()}
    suite.attrib = {"name": _SUITE, **counts}
    root = Element("testsuites", counts)
    root.append(suite)
    indent(root)
    # In ASCII, so that the declaration is true whatever the encoding of standard output.
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root).decode("ascii")}\n'
