"""Run the command of `make demo` several times, and count how often it shows its gain.

    python benchmarks/demo.py [--runs N]

A run is conclusive if it passes, and step time and exposed time both fall by more than their
tolerance and their noise. Run it on an otherwise idle machine.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

MAKEFILE = Path(__file__).parent.parent / "Makefile"


def demo_arguments() -> list[str]:
    recipe = re.search(r"^demo:.*\n\t\S+ (.*)", MAKEFILE.read_text().replace("\\\n", ""), re.M)
    assert recipe is not None
    return shlex.split(recipe[1])


def change(check: dict[str, Any]) -> str:
    margin = 100 * (check["interval"][1] - check["change"]) / check["base"]
    times = f"{check['base'] / 1e6:.0f} to {check['candidate'] / 1e6:.0f} ms"
    return f"{check['title'].lower()} {times} ({check['change_pct']:+.1f} ±{margin:.1f} %)"


def run_once() -> tuple[bool, str]:
    command = [sys.executable, "-m", "overlaptrace", *demo_arguments(), "--format", "json"]
    with tempfile.TemporaryDirectory(prefix="overlaptrace-demo-") as folder:
        start = time.perf_counter()
        done = subprocess.run([*command, "--out", folder], capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if done.returncode:
        raise click.ClickException(done.stderr)
    (result,) = json.loads(done.stdout)["candidates"]
    checks = [each for each in result["checks"] if each["name"] in ("exposed", "step_time")]
    is_conclusive = result["verdict"] == "pass" and all(each["improved"] for each in checks)
    return is_conclusive, f"{seconds:.1f} s: {result['verdict']}, {', '.join(map(change, checks))}"


@click.command(help=__doc__.splitlines()[0])
@click.option("--runs", type=click.IntRange(min=1), default=10, show_default=True)
def main(runs: int) -> None:
    conclusive = 0
    for _ in range(runs):
        is_conclusive, line = run_once()
        conclusive += is_conclusive
        click.echo(line + ("" if is_conclusive else ", not conclusive"))
    click.echo(f"Conclusive in {conclusive} of {runs}.")


if __name__ == "__main__":
    main()
