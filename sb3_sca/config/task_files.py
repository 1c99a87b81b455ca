"""Parse a YAML task file, with size limits and checks for common typing mistakes."""

import re
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # scalars (keys included), lists and mappings
_SCALAR_PATTERNS = {
    "int": re.compile(r"[-+−]?\d+(_\d+)*", re.ASCII),
    "float": re.compile(r"[-+−]?((\d+(\.\d*)?|\.\d+)(e[-+−]?\d+)?|\.?inf|infinity)", re.ASCII | re.IGNORECASE),
    "str": re.compile(r"[-+]?[\d_]+(:\d+)+(\.\d*)?"),
}
_NUMBER_WITH_COMMA = re.compile(r"[-+−]?\d[\d.]*(,\d[\d.]*)+([eE][-+]?\d+)?")


def _make_error(problem: str, node: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _Loader(yaml.SafeLoader):
    """Parses numbers as decimals, and rejects duplicate keys and decimal commas, which PyYAML accepts silently."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = 0
        self._extents: dict[yaml.Node | None, tuple[int, int]] = {}  # (value count, levels), with aliases expanded

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Enforce the size limits before any value is constructed."""
        event = self.peek_event()
        size_message = f"this passes the limit of {MAX_DEPTH} levels of nesting or {MAX_VALUES:,} values"
        if self._depth > MAX_DEPTH:
            raise _make_error(size_message, event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if node not in self._extents:
                raise _make_error(f"the alias *{event.anchor} contains itself", event)
        elif isinstance(node, yaml.CollectionNode):
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            extents = [self._extents[child] for child in children]
            value_count = 1 + sum(count for count, _ in extents)
            level_count = 1 + max((levels for _, levels in extents), default=0)
            if value_count > MAX_VALUES or level_count > MAX_DEPTH:
                raise _make_error(size_message, event)
            self._extents[node] = value_count, level_count
        else:
            self._extents[node] = 1, 0
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Override YAML 1.1, which parses 024 as 20 and 1:30 as 90, but 08 and 1e-3 as strings."""
        if kind is yaml.ScalarNode and implicit[0]:
            for tag, pattern in _SCALAR_PATTERNS.items():
                if pattern.fullmatch(value):
                    return f"tag:yaml.org,2002:{tag}"
        return super().resolve(kind, value, implicit)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError, LookupError, AttributeError, TypeError, OverflowError:  # PyYAML trusts explicit tags
            raise _make_error(f"{node.value!r:.60} isn't a valid {node.tag.rpartition(':')[2]}", node) from None

    def construct_yaml_int(self, node: Any) -> Any:
        text = node.value.replace("−", "-")
        return int(text) if _SCALAR_PATTERNS["int"].fullmatch(text) else super().construct_yaml_int(node)

    def construct_yaml_float(self, node: Any) -> Any:
        node.value = node.value.replace("−", "-")
        return super().construct_yaml_float(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in keys:
                    raise _make_error(f"{key.value!r} is given twice", key)
                keys.add(key.value)
            if isinstance(value, yaml.ScalarNode) and not value.style and _NUMBER_WITH_COMMA.fullmatch(value.value):
                raise _make_error(f"write {value.value} with a decimal point, and with no thousands separator", value)
        return super().construct_mapping(node, deep)

    def construct_sequence(self, node: Any, deep: bool = False) -> Any:
        """Refuse decimal commas, as in ``[0,4, 2,5]``."""
        if isinstance(node, yaml.SequenceNode) and node.flow_style:
            is_adjacent = {left.end_mark.index + 1 == right.start_mark.index for left, right in pairwise(node.value)}
            if len(is_adjacent) > 1 and all(item.tag.endswith(":int") for item in node.value):
                raise _make_error("write these numbers with decimal points", node)
        return super().construct_sequence(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_yaml_float)


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no task file {str(path)!r}.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB for a task file.")
    try:
        data = yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{path}, line {line_number}: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{path} isn't UTF-8 text: {error.reason} at offset {error.position}.") from None
    except (ValueError, OverflowError) as error:  # from the scanner, for an escape such as "\UFFFFFFFF"
        raise ValueError(f"{path} isn't valid YAML: {error}.") from None
    if not isinstance(data, dict):
        raise ValueError(f"{path} holds no settings. A task file starts with `plant: NAME` or `env: ID`.")
    return data
