"""Parses YAML so that text stays as typed: `1.10` is a number to a numeric setting, and "1.10" to one that is text."""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings

TAG = "tag:yaml.org,2002:"
MAX_DEPTH = 20
MAX_SIZE = 1 << 21  # in characters, with each alias written out
NODE_SIZE = 16  # what each node counts towards that, besides its text
# Some keys of a settings, cluster or study file are only headings for other keys. They alone may be left blank.
_SECTION = "|".join(Settings.model_fields)
_HEADING = re.compile(
    rf"((settings|splits\.[^.]+)\.)?({_SECTION})|setup|sbatch|cpu_sbatch"
    r"|settings|record|eval|ablations|splits\.[^.]+|columns\.[^.]+\.[^.]+"
)


class _SpelledNumber:
    """A number that remembers its spelling. pydantic calls `str` on a number that is given for text."""

    text: str

    def __str__(self) -> str:
        return self.text


class _Int(_SpelledNumber, int):
    pass


class _Float(_SpelledNumber, float):
    pass


class _Constructor(SafeConstructor):
    def construct_number(self, node: ScalarNode) -> Any:
        """Returns the number in `node`, which remembers how it was spelled."""
        try:
            is_int = node.tag == f"{TAG}int"
            number = _Int(self.construct_yaml_int(node)) if is_int else _Float(self.construct_yaml_float(node))
        except (ValueError, IndexError):  # Text such as `0x_` only looks like a number.
            return node.value
        number.text = node.value
        return number


_Constructor.add_constructor(f"{TAG}int", _Constructor.construct_number)
_Constructor.add_constructor(f"{TAG}float", _Constructor.construct_number)
_Constructor.add_constructor(f"{TAG}timestamp", _Constructor.construct_yaml_str)


def parse_yaml(text: bytes | str, origin: str) -> Any:
    """Returns the content of the YAML document `text`. Errors call the document `origin`."""
    # YAML 1.2 refuses repeated keys, reads 1e-4 as a number and leaves 4:00:00 as text.
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        _check(root, origin)
        return yaml.constructor.construct_document(root)
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply to be settings") from None
    except (YAMLError, TypeError) as error:  # A key that is itself a collection gives the TypeError.
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else str(error).splitlines()[0]
        hint = "; put a space after each colon" if "expected ',' or '}'" in cause else ""
        raise UserError(f"{origin} is not valid YAML: {cause}{hint}") from None


def _check(root: Node, origin: str) -> None:
    size = 0
    for keys, node in _walk(root, (), 0):
        size += NODE_SIZE
        if isinstance(node, ScalarNode):
            size += len(node.value)
        if size > MAX_SIZE:
            raise UserError(f"{origin} is too large to be settings, once its aliases (*name) are written out")
        is_blank = node.tag == f"{TAG}null" and not node.value
        if keys and is_blank and not _HEADING.fullmatch(".".join(keys)):
            key = ".".join(keys)
            raise UserError(f"{origin}: {key:.100} is blank; give it a value, write null to unset it, or remove it")


def _walk(node: Node, keys: tuple[str, ...], depth: int) -> Iterator[tuple[tuple[str, ...], Node]]:
    """Yields every node with the keys that lead to it, as often as aliases repeat it."""
    if depth > MAX_DEPTH:
        raise RecursionError
    yield keys, node
    if isinstance(node, MappingNode):
        for key, value in node.value:
            yield from _walk(key, keys, depth + 1)
            name = key.value if isinstance(key, ScalarNode) else "?"
            yield from _walk(value, (*keys, name), depth + 1)
    elif not isinstance(node, ScalarNode):
        for item in node.value:
            yield from _walk(item, keys, depth + 1)
