"""The knobs that a remedy names, and the list of where each is defined."""

import re
import tomllib
from pathlib import Path

import msgspec

# A quoted value, a flag, or a name with its dots.
_WORD = re.compile(r'"[^"]+"|--[a-z][\w-]*|(?<![\w$])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*')
_STAND_IN = r"(model|block|engine|group|is_last)"
_NO_KNOB = re.compile(rf"{_STAND_IN}|True|False|None|with")
_LOOKS_LIKE_A_KNOB = re.compile(r"--[a-z]\S*|\w*[A-Za-z]_\w+|\w+\.[A-Za-z_]\w+|\w+\(\)|\w+=")


class Package(msgspec.Struct, forbid_unknown_fields=True):
    checked: str
    knobs: dict[str, str | list[str]]
    frameworks: list[str] = []
    source: str = "wheel"
    no_flags: list[str] = []
    faults: dict[str, str | list[str]] = {}


class Definitions(msgspec.Struct, forbid_unknown_fields=True):
    unchecked: list[str]
    packages: dict[str, Package]

    def has(self, word, framework):
        """Whether the word is listed for this framework, or for every job."""
        return any(
            word in package.knobs
            for package in self.packages.values()
            if not package.frameworks or framework in package.frameworks
        )


def definitions():
    text = Path(__file__).with_name("definitions.toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text), Definitions)


def knobs_in(text, unchecked=()):
    """The flags, names and values in a remedy's backticks, less the objects of its examples."""
    spans = [span for span in text.split("`")[1::2] if span not in unchecked]
    words = (word.strip('"') for span in spans for word in _WORD.findall(span))
    return [re.sub(rf"^{_STAND_IN}\.", "", word) for word in words if not _NO_KNOB.fullmatch(word)]


def knobs_outside_backticks(text):
    return _LOOKS_LIKE_A_KNOB.findall(re.sub(r"\$\w+", "", " ".join(text.split("`")[::2])))
