"""The loader for every YAML file that a user supplies."""

import io
from pathlib import Path
from typing import Any, ClassVar

import yaml

from serve.base.errors import LowsightError

MAX_YAML_BYTES = 2**20
"""The limit for the file, and also for its keys and values with every alias expanded."""
MAX_YAML_DEPTH = 50

_TIMESTAMP_TAG = "tag:yaml.org,2002:timestamp"
# Fixes for common mistakes, by a phrase of PyYAML's message.
_SYNTAX_HINTS = {
    "but got '{'": "Put quotes around a value that contains ${NAME}.",
    " escape ": r"Use single quotes around a value that contains backslashes, as in 'C:\Users\me'.",
}


class _LimitError(yaml.MarkedYAMLError):
    """The document is valid YAML, but exceeds `MAX_YAML_BYTES` or `MAX_YAML_DEPTH`."""


class _Loader(yaml.SafeLoader):
    """A safe loader that bounds size and depth, rejects conflicting keys, and keeps keys and dates as strings."""

    def __init__(self, stream: io.IOBase) -> None:
        super().__init__(stream)
        self._depth = 0
        self._expanded_sizes: dict[yaml.Node, int] = {}
        self._heights: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        mark = self.peek_event().start_mark
        depth_error = _LimitError(problem=f"is nested deeper than {MAX_YAML_DEPTH} levels", problem_mark=mark)
        if self.check_event(yaml.AliasEvent):
            node = super().compose_node(parent, index)
            # An alias inside its own anchor has no height yet.
            if node not in self._heights or self._depth + self._heights[node] > MAX_YAML_DEPTH:
                raise depth_error
            return node
        if self._depth == MAX_YAML_DEPTH:
            raise depth_error
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        self._measure_node(node)
        return node

    def _measure_node(self, node: yaml.Node) -> None:
        """Record the height and alias-expanded size of `node`, and enforce the size limit."""
        if isinstance(node, yaml.ScalarNode):
            self._expanded_sizes[node] = max(len(node.value), 1)
            self._heights[node] = 1
            return
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
        self._expanded_sizes[node] = 1 + sum(self._expanded_sizes[child] for child in children)
        self._heights[node] = 1 + max((self._heights[child] for child in children), default=0)
        if self._expanded_sizes[node] > MAX_YAML_BYTES:
            raise _LimitError(
                problem="is over the limit of 1 MB with its aliases expanded", problem_mark=node.start_mark
            )
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)  # After the size check, which bounds the cost of comparing values.

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if tag == _TIMESTAMP_TAG else tag  # A directory may be named 2027-01-31.

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise yaml.MarkedYAMLError(problem=f"expected a mapping, got a {node.id}", problem_mark=node.start_mark)
        self.flatten_mapping(node)  # Puts merged keys first, so that the mapping's own keys override them.
        return {key.value: self.construct_object(value, deep=True) for key, value in node.value}

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError) as error:  # As for `!!bool maybe` or `0x_`.
            problem = f"the value is not a valid {node.tag.rpartition(':')[2]}. Put quotes around it"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error


class _StringLoader(_Loader):
    """With no constructors, PyYAML ignores tags and builds only strings, lists and dicts."""

    yaml_constructors: ClassVar[dict[Any, Any]] = {}


def _check_keys(node: yaml.MappingNode) -> None:
    """Raise an error if a key is not a scalar, or is repeated with a different value."""
    values_by_key: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem=f"a key must be a string, got a {key.id}", problem_mark=key.start_mark)
        first_value = values_by_key.setdefault(key.value, value)
        if first_value is not value and _expand_node(first_value) != _expand_node(value):
            problem = f"{key.value} is set twice, to different values"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)


def _expand_node(node: yaml.Node) -> tuple[str, object]:
    """Return the tag and the content of `node`, without its position and style."""
    if isinstance(node, yaml.MappingNode):
        return node.tag, {key.value: _expand_node(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return node.tag, list(map(_expand_node, node.value))
    return node.tag, node.value


def read_yaml(path: Path) -> Any:
    """Return the document in a UTF-8 or UTF-16 file. Raise `LowsightError` if it is invalid or over a limit."""
    with path.open("rb") as file:
        return parse_yaml(file.read(MAX_YAML_BYTES + 1), path)


def parse_yaml(content: str | bytes, path: Path, *, scalars_as_strings: bool = False) -> Any:
    """Return the document in `content`. Raise `LowsightError`, naming `path`, if it is invalid or over a limit.

    Args:
        scalars_as_strings: leave every scalar as typed, so that values such as `no` and `007` are not converted.
    """
    if len(content) > MAX_YAML_BYTES:
        raise LowsightError(f"{path} is over the limit of 1 MB for a YAML file.")
    # Given a stream, PyYAML's errors name the line without quoting it. The line may hold a password.
    stream = io.StringIO(content) if isinstance(content, str) else io.BytesIO(content)
    stream.name = path.name
    try:
        return yaml.load(stream, _StringLoader if scalars_as_strings else _Loader)
    except _LimitError as error:
        assert error.problem_mark is not None
        raise LowsightError(f"{path} {error.problem}, at line {error.problem_mark.line + 1}.") from None
    except (ValueError, OverflowError) as error:  # The scanner's, for an escape such as "\UFFFFFFFF".
        raise LowsightError(f"{path} is not valid YAML: {error}") from error
    except yaml.YAMLError as error:
        hint = "".join(f"\n{hint}" for phrase, hint in _SYNTAX_HINTS.items() if phrase in str(error))
        raise LowsightError(f"{path} is not valid YAML: {error}{hint}") from error
