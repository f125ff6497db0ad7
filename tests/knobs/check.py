"""Looks for every knob of the remedies in the latest release of its framework.

    python -m tests.knobs.check [--wheels FOLDER] [PACKAGE ...]

The packages are downloaded without their dependencies, about 500 MB, and never installed. For
DeepSpeed, which has no wheel, pip runs setup.py to learn its version.
"""

import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import click
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from tests.knobs.lookup import Source
from tests.knobs.words import definitions

_PIP_OPTIONS = {
    # For a Python that its latest release has left behind, pip would take an older release.
    "wheel": ["--only-binary", ":all:", "--python-version", "3.12"],
    # An isolated build would install whatever the package's build asks for, torch included.
    "sdist": ["--no-binary", ":all:", "--no-build-isolation"],
}


def installed(name):
    """The version, and a function that reads a file."""
    found = distribution(name)

    def read(path):
        file = Path(found.locate_file(path))
        return file.read_bytes() if file.is_file() else None

    return Version(Version(found.version).public), read


def downloaded(name, source, folder):
    """The version, and a function that reads a file."""
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", str(folder), name]
    result = subprocess.run([*command, *_PIP_OPTIONS[source]], capture_output=True, text=True)
    if result.returncode:
        raise click.ClickException(f"pip could not download {name}:\n{result.stderr}")
    pattern, parse, reader = {
        "wheel": ("*.whl", parse_wheel_filename, _wheel_reader),
        "sdist": ("*.tar.gz", parse_sdist_filename, _sdist_reader),
    }[source]
    files = [(*parse(path.name)[:2], path) for path in folder.glob(pattern)]
    _, version, path = max(each for each in files if each[0] == canonicalize_name(name))
    return version, reader(path)


def _wheel_reader(file):
    def read(path):
        with zipfile.ZipFile(file) as wheel:
            return wheel.read(path) if path in wheel.namelist() else None

    return read


def _sdist_reader(file):
    with tarfile.open(file) as archive:
        sources = (each for each in archive if each.isfile() and each.name.endswith(".py"))
        return {
            each.name.partition("/")[2]: archive.extractfile(each).read() for each in sources
        }.get


def report(name, package, version, read):
    """Prints what the package's source says of its knobs, and returns how many things are wrong."""
    source, checked = Source(read, package.no_flags), Version(package.checked)
    faults = {knob: source.fault(knob, where) for knob, where in package.knobs.items()}
    wrong = [f"{knob}: {fault}" for knob, fault in faults.items() if fault]
    click.echo(f"{name} {version}: {len(faults) - len(wrong)} of {len(faults)} knobs hold")
    if version < checked:
        wrong.append(f"this release is older than {checked}, which was checked before")
    elif version > checked and not wrong:
        click.echo(f'  set checked = "{version}" in definitions.toml')
    for knob, where in package.faults.items():
        if fault := source.fault(knob, where):
            click.echo(f"  refused, as it should be: {knob}: {fault}")
        else:
            wrong.append(f"{knob}: it is a known fault, but passed")
    for line in wrong:
        click.echo(f"  WRONG: {line}")
    return len(wrong)


@click.command(help=__doc__.partition("\n")[0])
@click.option("--wheels", type=click.Path(file_okay=False, path_type=Path), default=".wheels")
@click.argument("names", nargs=-1, type=click.Choice(list(definitions().packages)))
def main(wheels, names):
    listed, wrong = definitions(), 0
    for name in names or listed.packages:
        package = listed.packages[name]
        is_installed = package.source == "installed"
        found = installed(name) if is_installed else downloaded(name, package.source, wheels)
        wrong += report(name, package, *found)
    click.echo(f"In no package, so not checked: {', '.join(listed.unchecked)}")
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
