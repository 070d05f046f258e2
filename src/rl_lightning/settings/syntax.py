"""YAML as people write it: numbers mean what they look like, and slips are refused by line.

A config's size, with its aliases expanded, is checked before any value is built.
"""

import re
from collections.abc import Hashable
from typing import Any

import yaml

from rl_lightning.core.errors import InputError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 50
MAX_DIGITS = 300  # a longer whole number may not convert to a float

TOO_DEEP = f"it is nested too deeply; the limit is {MAX_DEPTH} levels"
_TOO_MANY = f"it expands to more than the limit of {MAX_VALUES:,} values"
_TOO_LONG = f"it expands to more than the limit of {MAX_BYTES:,} characters"
_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]++(?:_[0-9]++)*+"  # possessive, or a long near miss would take quadratic time
_INTEGER = re.compile(rf"[-+]?{_DIGITS}$")
_REAL = re.compile(
    rf"[-+]?(?:(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?"
    r"|\.(?:inf|Inf|INF|nan|NaN|NAN))$"
)
_NO_BREAK_SPACE = re.compile(r"^[ -]*(?:[\w.]+: *)?\xa0", re.MULTILINE)


class _Loader(yaml.SafeLoader):
    """Unlike YAML 1.1, it reads 3e-4 as a number, 010 as ten and 12:30:00 as text."""

    _nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._nodes += 1
        if self._nodes > 2 * MAX_VALUES:  # with their keys; the rest would take long to read
            raise yaml.MarkedYAMLError(problem=_TOO_MANY, problem_mark=self.get_mark())
        return super().compose_node(parent, index)

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        if len(node.value) > MAX_DIGITS:
            raise _refusal(node, f"a number is longer than the limit of {MAX_DIGITS} digits")
        return int(node.value)

    def construct_real(self, node: yaml.ScalarNode) -> float:
        value = self.construct_yaml_float(node)
        # 1e6 is how people write a count.
        is_count = "e" in node.value.lower() and value.is_integer() and 1 <= abs(value) < 2**53
        return int(value) if is_count else value


class _Dumper(yaml.SafeDumper):
    """Quotes any text that `_Loader` or YAML 1.1 would read as something else."""

    def ignore_aliases(self, data: object) -> bool:
        return True


_Loader.yaml_implicit_resolvers = {
    first: [rule for rule in rules if rule[0].removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _dialect in (_Loader, _Dumper):
    _dialect.add_implicit_resolver(f"{_TAG}int", _INTEGER, list("-+0123456789"))
    _dialect.add_implicit_resolver(f"{_TAG}float", _REAL, list("-+.0123456789"))
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_integer)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_real)


def _refusal(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _is_blank(node: yaml.Node) -> bool:
    return node.tag == f"{_TAG}null" and node.value == ""


def _check_entries(mapping: yaml.MappingNode) -> None:
    lines: dict[Hashable, int] = {}
    for key, value in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _refusal(key, "a key should be a plain name")
        if key.value in lines:
            raise _refusal(key, f"{key.value:.100} is already set on line {lines[key.value]}")
        if _is_blank(value):
            raise _refusal(key, f"{key.value:.100} has no value; give one, or write null for none")
        lines[key.value] = key.start_mark.line + 1


def _check_tree(root: yaml.Node) -> None:
    """Refuse slips, and a size beyond the limits. An alias counts each time that it is used."""
    pending = [(root, 1)]
    values = characters = 0
    while pending:
        node, depth = pending.pop()
        children = []
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        elif depth > MAX_DEPTH:
            raise _refusal(node, TOO_DEEP)
        elif isinstance(node, yaml.MappingNode):
            _check_entries(node)
            characters += sum(len(key.value) for key, _ in node.value)
            children = [value for _, value in node.value]
        else:
            children = node.value
            if blank := next(filter(_is_blank, children), None):
                raise _refusal(blank, "a list item has no value")
        values += len(children)
        if values >= MAX_VALUES or characters > MAX_BYTES:
            raise _refusal(node, _TOO_LONG if characters > MAX_BYTES else _TOO_MANY)
        pending += [(child, depth + 1) for child in children]


def _parse(text: str) -> Any:
    if pasted := _NO_BREAK_SPACE.search(text):
        mark = yaml.Mark("", 0, text.count("\n", 0, pasted.end()), 0, None, 0)
        problem = "there is a no-break space, as web pages have; type a plain one"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
    loader = _Loader(text)
    root = loader.get_single_node()
    if root is None:
        return None
    _check_tree(root)
    return loader.construct_document(root)


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML. Errors start with `source`, such as a file's name."""
    try:
        return _parse(text)
    except yaml.MarkedYAMLError as error:
        problem = " ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in problem:
            problem = "YAML allows no tabs here; use spaces"
        elif error.context and error.context.startswith("while"):
            problem = f"{error.context}, {error.problem}"
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark and "\n" in text else ""
        raise InputError(f"{source}{line}: {problem:.300}") from None
    except RecursionError:
        raise InputError(f"{source}: {TOO_DEEP}") from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise InputError(f"{source}, line {number}: {error.reason}") from None
    except (ValueError, LookupError, AttributeError, TypeError) as error:  # such as `!!int x`
        raise InputError(f"{source}: a value does not fit its tag: {error!s:.200}") from None


def parse_value(text: str, option: str) -> Any:
    """Parse a command-line value: YAML if it opens with a bracket or a quote, else a scalar."""
    if not text.strip():
        raise InputError(f"{option} has no value; give one, or write null for none")
    is_yaml = text.lstrip()[0] in "[{'\"" or re.fullmatch(r"[-+]?[\w.][-+\w.]*|~", text.strip())
    return parse_yaml(text, option) if is_yaml else text


def dump_yaml(data: object) -> str:
    """Write YAML that `parse_yaml` reads back the same."""
    data = dict(data) if isinstance(data, dict) else data
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
