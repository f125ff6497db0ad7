"""The parts of a C++ kernel name."""

import re

_ANONYMOUS = "(anonymous namespace)"
_LENGTH = re.compile(r"L?(\d{1,4})")
_END_OF_TYPE = re.compile(r"(::\w+)? (?=\w+(::|<))")
_BRACKET = re.compile(r"\(anonymous namespace\)|[<>()]")


def _demangled(name: str) -> str:
    """The qualified name inside an Itanium-mangled one, without its template arguments."""
    opening = re.match(r"_Z(N?)L?(?=\d)", name)
    if opening is None:
        return name
    parts, at = [], opening.end()
    while length := _LENGTH.match(name, at):
        at = length.end() + int(length[1])
        parts.append(name[length.end() : at])
        if not opening[1]:
            break
    return "::".join(parts)


def function_name(name: str) -> str:
    """The qualified name with its template arguments, less return type and parameter list."""
    name = _demangled(name).removeprefix("void ")
    depth = start = 0
    for match in _BRACKET.finditer(name):
        bracket = match[0]
        if bracket == "(" and depth == 0 and match.start() > 0:
            return name[start : match.start()]
        if bracket != _ANONYMOUS:
            depth += 1 if bracket in "<(" else -1
        if bracket == ">" and depth == 0 and (rest := _END_OF_TYPE.match(name, match.end())):
            start = rest.end()
    return name[start:]


def short_name(name: str) -> str:
    """The name for a table cell: no parameters, template arguments or outer namespaces."""
    qualified = function_name(name).replace(f"{_ANONYMOUS}::", "")
    base, _, arguments = qualified.partition("<")
    if re.fullmatch(r"(\w+::)*(Kernel\d*|device_kernel)", base) and arguments:
        # CUTLASS gives every kernel one name and says what it is in the first argument.
        base = re.split(r"[<>,]", arguments)[0]
    return "::".join(base.split("::")[-2:]).strip() or name


def without_version(call: str) -> str:
    """A CUDA call's name, less the version of its interface that Nsight Systems adds."""
    return re.sub(r"_v[0-9]+$", "", call)
