"""Reading and writing recipes: YAML's safe subset, with YAML 1.2's idea of numbers and flags."""

import json
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from .errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 20_000
_TAG = "tag:yaml.org,2002:"
_FLOAT = re.compile(
    r"^([-+]?((\d[\d_]*\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(inf|Inf|INF))|\.(nan|NaN))$"
)


class _Loader(yaml.SafeLoader):
    """A YAML reader that refuses repeated keys, and documents that are too deep or too large."""

    # PyYAML's own rules read `1e-4` as text, `no` as false, `010` as 8 and `12:30` as 750.
    yaml_implicit_resolvers: dict[Any, Any] = {}

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = self.values = 0
        self.expanded: dict[int, tuple[int, int]] = {}  # a node's values and depth

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Measure the document as it will be once its aliases are expanded."""
        event, before = self.peek_event(), self.values  # type: ignore[no-untyped-call]
        self.depth += 1
        self._stay_within(self.depth, event.start_mark)
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            # An alias of a node that is not yet complete contains itself.
            self.values += self.expanded.get(id(node), (MAX_VALUES + 1, 0))[0]
        else:
            self.values += 1
            if isinstance(node, yaml.ScalarNode):  # long text counts as many values
                self.values += len(node.value) // 100
            below = max((self.expanded[id(child)][1] for child in _children(node)), default=0)
            self.expanded[id(node)] = (self.values - before, below + 1)
        self.depth -= 1
        self._stay_within(self.depth + self.expanded.get(id(node), (0, 0))[1], event.start_mark)
        if isinstance(event, yaml.MappingStartEvent):
            _refuse_duplicates(node)
        return node

    def _stay_within(self, depth: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise _problem(f"it nests more than {MAX_DEPTH} levels deep; flatten it", mark)
        if self.values > MAX_VALUES:
            raise _problem(f"it expands to over {MAX_VALUES:,} values; check its aliases", mark)

    def construct_scalar(self, node: Any) -> Any:
        # JSON escapes characters beyond U+FFFF as two halves.
        text = super().construct_scalar(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _Dumper(yaml.SafeDumper):
    """A YAML writer that quotes text which any reader would take for a number or a flag."""


for _name, _pattern in {
    "bool": re.compile(r"^(true|True|TRUE|false|False|FALSE)$"),
    "int": re.compile(r"^[-+]?(0|[1-9][0-9_]*)$"),
    "float": _FLOAT,
    "null": re.compile(r"^(~|null|Null|NULL|None|)$"),
    "merge": re.compile(r"^<<$"),
}.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _name, _pattern, None)


def _children(node: Any) -> list[Any]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _refuse_duplicates(node: yaml.MappingNode) -> None:
    lines: dict[Hashable, int] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in lines:
                text = f"the key {key.value!r} is already set on line {lines[key.value]}; keep one"
                raise _problem(text, key.start_mark)
            lines[key.value] = key.start_mark.line + 1


def parse_yaml(text: str, source: str) -> tuple[Any, dict[str, int]]:
    """The value of `text`, and the line of each top-level key."""
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        pairs = list(node.value) if isinstance(node, yaml.MappingNode) else []
        lines = {str(key.value): key.start_mark.line + 1 for key, _ in pairs}
        return node and loader.construct_document(node), lines
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"{source}, line {line}: {error.problem}"
        if error.context and error.context_mark:
            message += f" ({error.context} from line {error.context_mark.line + 1})"
        if not isinstance(error, yaml.constructor.ConstructorError) and error.context:
            message += ". Check its indentation (spaces, not tabs), quotes and brackets"
        raise ConfigError(f"{message}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{source}, line {line}: remove the control character there.") from None
    except ValueError as error:  # a value that contradicts its tag, as in `!!int x`
        raise ConfigError(f"{source}: {error}.") from None


def read_yaml(path: Path) -> tuple[Any, dict[str, int]]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{path} is over 1 MB. A recipe holds settings; put data in its own file."
        )
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    # Recipes that were copied from a web page have no-break spaces for indentation and after keys.
    text = re.sub(
        r"(?m)^[ \xa0]*(-[ \xa0]+)?([\w.-]+:[ \xa0]+)?", lambda m: m[0].replace("\xa0", " "), text
    )
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON is YAML, but for indentation with tabs
    return parse_yaml(text, str(path))


def format_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
