"""Looks for a knob's definition in a package's source, which is parsed and never imported."""

import ast
import re

_DEFINITION = re.compile(
    r"(?P<path>\S+): (?:'(?P<text>.+)'|(?P<name>\S+)(?: = (?P<default>.+)| takes (?P<value>\S+))?)"
)
_WITHDRAWN = re.compile(r"(?i)deprecated|removed|no_cli")


class KnobError(Exception):
    pass


def parsed(definition):
    if not (found := _DEFINITION.fullmatch(definition)):
        raise ValueError(f"{definition!r} has none of the forms that definitions.toml describes")
    return found


def as_list(definitions):
    return [definitions] if isinstance(definitions, str) else definitions


class Source:
    """`read` gives the bytes of a file of the package, or None. See `no_flags` in the TOML file."""

    def __init__(self, read, no_flags=()):
        self._read = read
        self._no_flags = no_flags
        self._trees = {}

    def fault(self, knob, definitions):
        """What is wrong with the knob, or None."""
        try:
            parts = [parsed(each) for each in as_list(definitions)]
            has_own_flag = any(each["name"] == knob for each in parts)
            if knob.startswith("--") and not has_own_flag:
                self._check_flag_of_field(knob, parts[0])
            for part in parts:
                self._check(part)
        except KnobError as error:
            return str(error)
        return None

    def _check(self, part):
        path, name = part["path"], part["name"]
        if part["text"]:
            if not re.search(
                rb"[\"'\0]%s[\"'\0]" % re.escape(part["text"].encode()), self._bytes(path)
            ):
                raise KnobError(f"{path} has no string {part['text']}")
            return
        node, default = self._find(path, name)
        if part["value"] and part["value"] not in _strings(node):
            raise KnobError(f"{name} does not take {part['value']}")
        # A remedy that turns a switch on is no use if it is on already.
        is_switch = "bool" in _words(getattr(node, "annotation", None)) or default == "True"
        expected = part["default"] or ("False" if is_switch and default else default)
        if default != expected:
            raise KnobError(f"the default of {name} is {default}, not {expected}")

    def _check_flag_of_field(self, flag, part):
        """Megatron and SGLang make a flag of each field of their configs, with exceptions."""
        field = flag.removeprefix("--").replace("-", "_")
        for each in map(parsed, self._no_flags):
            if {flag, field} & self._listed(each["path"], each["name"]):
                raise KnobError(f"{each['path']} lists it in {each['name']}")
        node, _ = self._find(part["path"], part["name"])
        if _is_withdrawn(node):
            raise KnobError(f"{part['name']} has no flag, or a deprecated one")

    def _listed(self, path, name):
        """The strings in every variable and keyword argument of that name."""
        nodes = [node for node in ast.walk(self._tree(path)) if name in _names(node)]
        if not nodes:
            raise KnobError(f"{path} no longer has {name}, so withdrawn flags cannot be told")
        return set().union(*map(_strings, nodes))

    def _find(self, path, name):
        """The node that defines a flag or a dotted name, and the source of its default."""
        node, default = self._tree(path), None
        if name.startswith("--"):
            return _flag(node, name, path)
        for part in name.split("."):
            members = _members(node)
            if part not in members:
                raise KnobError(f"{path} does not define {name}")
            node, default = members[part]
        return node, _text(default) or None

    def _tree(self, path):
        if path not in self._trees:
            self._trees[path] = ast.parse(self._bytes(path), path)
        return self._trees[path]

    def _bytes(self, path):
        if (content := self._read(path)) is None:
            raise KnobError(f"there is no {path}")
        return content


def _flag(tree, flag, path):
    for node in ast.walk(tree):
        is_flag = isinstance(node, ast.Call) and _text(node.func).endswith(".add_argument")
        if is_flag and repr(flag) in map(_text, node.args):
            if _is_withdrawn(node):
                raise KnobError(f"{path} keeps it only as a deprecated or removed flag")
            default = next((each.value for each in node.keywords if each.arg == "default"), None)
            return node, _text(default) or None
    raise KnobError(f"{path} adds no flag {flag}")


def _members(scope):
    """By name, each definition directly in a module, a class or a signature, and its default."""
    if isinstance(scope, ast.FunctionDef):
        own = scope.args
        defaults = [None] * (len(own.posonlyargs + own.args) - len(own.defaults)) + own.defaults
        pairs = zip(
            own.posonlyargs + own.args + own.kwonlyargs, defaults + own.kw_defaults, strict=True
        )
        return {argument.arg: (argument, default) for argument, default in pairs}
    # The last wins, as it does in Python: overloads stand before their function.
    return {
        name: (node, getattr(node, "value", None))
        for node in getattr(scope, "body", ())
        for name in _names(node)
    }


def _names(node):
    match node:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.keyword(arg=name):
            return [name]
        case ast.Assign(targets=targets):
            return list(map(_text, targets))
        case ast.AnnAssign(target=target):
            aliases = [each.value for each in ast.walk(node) if getattr(each, "arg", "") == "alias"]
            return [_text(target), *(each.value for each in aliases)]
    return []


def _is_withdrawn(node):
    """Whether its action or its options say so. A help text may mention other flags."""
    options = [each for each in ast.walk(node) if isinstance(each, ast.keyword)]
    return any(
        _WITHDRAWN.search(_text(each.value) if each.arg == "action" else each.arg or "")
        for each in options
    )


def _strings(node):
    return {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}


def _words(node):
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} if node else set()


def _text(node):
    return "" if node is None else ast.unparse(node)
