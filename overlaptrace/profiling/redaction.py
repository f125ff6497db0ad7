"""What a run folder may show of a command and of swept values, since such folders get published.

No list of secrets is complete, so a value is left out unless it is of a kind that cannot be one.
Names that suggest a secret only ever hide more.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

_HIDDEN = "***"
SCRIPT_SUFFIXES = (".py", ".sh")

_SECRET_WORD = re.compile(
    r".*(token|secret|passw(or)?d|passphrase|apikey|credential)|secrets|credentials|creds?|key"
    r"|pass|pwd?|pat|pin|auth|authorization|bearer|login|cookie|sig|signature|dsn|webhook"
)
_AMOUNT_WORDS = {"max", "min", "num", "per"}
_NAME = re.compile(r"[A-Za-z]{1,24}\d{0,4}([-_.][A-Za-z]{0,24}\d{0,4})*")
_NUMBER = re.compile(r"[-+]?(\d{1,7}|\d{0,7}\.\d{1,7})([eE][-+]?\d{1,2})?|[Tt]rue|[Ff]alse")
_SWITCH = re.compile(r"\d{1,2}|[Tt]rue|[Ff]alse|on|off")
# One part of a value such as max-autotune, SHARD_GRAD_OP, Interleaved1F1B, e4m3 or 25MB.
_WORD = re.compile(
    r"([a-z]{1,12}|[A-Z]{1,12}|([A-Z][a-z]{2,12}){1,4})(\d{1,3}|(\d[A-Za-z]){2})?"
    r"|\d{1,11}[A-Za-z]{0,3}|[A-Za-z0-9]{0,4}"
)
_NCCL_CHOICES = re.compile(r"[\w^=:;.-]{1,40}")  # Such as ^NVLSTree or =mlx5_0:1.
_MOST_WORDS, _LONGEST_VALUE = 6, 40
_SHORTEST_SECRET = 8
_SECRET_IN_URL = re.compile(r"://([^/@\s]+@|\S*\?\w+=)")
# The id of a public key, which every official Python image sets.
_PUBLIC_VARIABLES = ("GPG_KEY",)


def shown_command(command: Sequence[str]) -> list[str]:
    """The program, scripts, names of options and plain numbers. Any other word becomes `***`."""
    program, *arguments = command
    shown = [Path(program).name, *map(_shown_argument, command, arguments)]
    return list(map(storable, shown))


def _shown_argument(before: str, word: str) -> str:
    name, equals, value = word.partition("=")
    follows_secret = before.startswith("-") and "=" not in before and _names_a_secret(before)
    is_option = word.startswith("--") and _NAME.fullmatch(name[2:])
    if not equals and (is_option or re.fullmatch("--|-[A-Za-z]", word)):
        return word
    if follows_secret and not is_option:
        return _HIDDEN
    if value.strip("=") and (is_option or _NAME.fullmatch(name.lstrip("+"))):
        return (
            word if _NUMBER.fullmatch(value) and not _names_a_secret(name) else f"{name}={_HIDDEN}"
        )
    is_script = word.endswith(SCRIPT_SUFFIXES) and os.path.isfile(word)  # noqa: PTH113
    is_module = before == "-m" and _NAME.fullmatch(word)
    return word if is_script or is_module or _NUMBER.fullmatch(word) else _HIDDEN


def shown_values(name: str, values: Sequence[str], command: Sequence[str]) -> list[str]:
    """A sweep's values; or `hidden-1`, `hidden-2` and so on, if one of them could be a secret."""
    places = [name]
    for before, word in zip(["", *command], command, strict=False):
        if f"{{{name}}}" in word:
            places += [before if before.startswith("-") else "", word.partition(f"{{{name}}}")[0]]
    if all(map(_SWITCH.fullmatch, values)):
        is_plain = True
    elif any(map(_names_a_secret, places)) or set(values) & set(_secrets_in(os.environ)):
        is_plain = bool(_AMOUNT_WORDS & _words(name)) and all(map(_NUMBER.fullmatch, values))
    else:
        is_plain = all(map(_is_a_setting, values)) or (
            name.startswith("NCCL_") and all(map(_NCCL_CHOICES.fullmatch, values))
        )
    return [storable(v) if is_plain else f"hidden-{n}" for n, v in enumerate(values, start=1)]


def _is_a_setting(value: str) -> bool:
    """Whether it is a file's name, or a few short words and numbers, which no generated key is."""
    words = re.split(r"[-_./:+= ]", value)
    is_short = len(words) <= _MOST_WORDS and len(value) <= _LONGEST_VALUE
    is_words = is_short and all(map(_WORD.fullmatch, words))
    return is_words or os.path.exists(value)  # noqa: PTH110 - never raises


def seem_to_hold_a_secret(words: Sequence[str], environment: Mapping[str, str]) -> bool:
    """A guess, for files that cannot be stripped of what is unknown."""
    texts = [word for word in words if not os.path.exists(word)]  # noqa: PTH110
    has_password = any(map(_SECRET_IN_URL.search, [*texts, *environment.values()]))
    return has_password or any(map(_names_a_secret, texts)) or bool(_secrets_in(environment))


def _secrets_in(environment: Mapping[str, str]) -> list[str]:
    return [
        value
        for name, value in environment.items()
        if _names_a_secret(name)
        and name not in _PUBLIC_VARIABLES
        and len(value) >= _SHORTEST_SECRET
        and not os.path.exists(value)  # noqa: PTH110
    ]


def _names_a_secret(name: str) -> bool:
    return any(map(_SECRET_WORD.fullmatch, _words(name)))


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def storable(word: str) -> str:
    """A word of a command line, which may hold any bytes, as text for JSON."""
    return os.fsencode(word).decode(errors="backslashreplace")
