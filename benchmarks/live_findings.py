"""Records the jobs of tests/recordings anew, and counts how often their findings come out right.

    PYTHONPATH=. python benchmarks/live_findings.py --takes 3 --work /tmp/live

The tests judge frozen recordings whose ranks computed equally fast. Here every take counts,
whatever the machine did meanwhile.
"""

from collections import Counter
from pathlib import Path

import click

import overlaptrace
from tests.recordings.catalogue import FAULTS, PLANTED
from tests.recordings.make import record


def codes_in(recording: str, folder: Path) -> list[str]:
    """The findings of one take, which is recorded unless `folder` holds it already."""
    name, _, variant = recording.partition("/")
    if not (folder / recording).exists():
        record(name, variant or None, folder / name)
    return [finding.code for finding in overlaptrace.explain(folder / recording).findings]


@click.command(help=__doc__)
@click.option("--takes", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--work", type=click.Path(path_type=Path), required=True, help="Keeps the runs.")
def main(takes: int, work: Path) -> None:
    click.echo("| Job | The fault leads | Its twin is clean | Found instead |\n|---|--:|--:|---|")
    for fault in FAULTS:
        leads, clean, instead = 0, 0, Counter[str]()
        for folder in (work.resolve() / str(take) for take in range(takes)):
            first = codes_in(fault.faulty, folder)[:1]
            false = set(codes_in(fault.healthy, folder)) & PLANTED - {fault.true_of_twin}
            leads, clean = leads + (first == [fault.code]), clean + (not false)
            instead.update(false, **{code: 1 for code in first if code != fault.code})
        others = ", ".join(f"`{code}` {count}" for code, count in instead.items())
        click.echo(f"| `{fault.faulty}` | {leads} of {takes} | {clean} of {takes} | {others} |")


if __name__ == "__main__":
    main()
