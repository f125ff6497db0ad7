"""What tells one recorded job from another, where the manifest may not hold the values."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from overlaptrace.support.text import shorten

# Says only which of a machine's GPUs a job was given.
DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class Fingerprint(Struct, frozen=True, kw_only=True):
    """Each value is a digest of 16 bits: enough to see a change, too few to give a key away."""

    command: list[str] = []
    """One for each word."""
    variables: dict[str, str] = {}
    """Those that are swept, or that tune torch, CUDA and NCCL."""
    edits: dict[str, str] = {}
    """The tracked files that differ from the commit."""
    untracked: dict[str, str] = {}
    """Code and configuration outside git. A job may write such files, so a new one is no change."""


def command_difference(
    one: Sequence[str], other: Sequence[str], digests: Sequence[tuple[str, str]] = ()
) -> str | None:
    """Names the first difference between two stored commands, given their words' digests."""
    for at, (word, twin) in enumerate(zip(one, other, strict=False)):
        if digests[at][0] != digests[at][1] if at < len(digests) else word != twin:
            name, twin_name = word.partition("=")[0], twin.partition("=")[0]
            if "=" in word and name == twin_name:
                return f"another command: the value of {name} differs"
            if at and one[at - 1].startswith("-") and not (word.startswith("--") or "=" in word):
                return f"another command: the value of {one[at - 1]} differs"
            shown = f" ({word} and {twin})" if word != twin else ""
            return f"another command: word {at + 1} differs{shown}"
    if extra := [*one[len(other) :], *other[len(one) :]]:
        return f"another command: only one ends with {shorten(' '.join(extra), 80)}"
    return None


def surroundings_difference(
    one: Fingerprint, other: Fingerprint, ignored: Collection[str] = ()
) -> str | None:
    """Names the variables or files in which two jobs differ."""
    in_both = one.untracked.keys() & other.untracked.keys()
    differences = {
        "another value of": _changed(one.variables, other.variables) - set(ignored),
        "other uncommitted edits to": _changed(one.edits, other.edits),
        "another version of": _changed(one.untracked, other.untracked) & in_both,
    }
    found = [
        f"{words} {shorten(', '.join(sorted(names)), 200)}"
        for words, names in differences.items()
        if names
    ]
    return " and ".join(found) or None


def _changed(one: Mapping[str, str], other: Mapping[str, str]) -> set[str]:
    return {name for name, _ in one.items() ^ other.items()}
