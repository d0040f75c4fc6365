"""YAML whose cost is bounded by its size: PyYAML's safe loader runs no code, but follows any alias."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from batchscope.records.text import spell_size

LARGEST_YAML_BYTES = 256 << 10
DEEPEST_YAML = 64
MOST_ADDED_BYTES = 256 << 10
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # only an escape gives these, and no path or JSON takes them
_LONGEST_NUMBER = 40


class ExpansionBudget:
    """What a file's aliases and variables may still add to it."""

    def __init__(self) -> None:
        self._left_bytes = MOST_ADDED_BYTES

    @property
    def is_spent(self) -> bool:
        return self._left_bytes < 0

    def take(self, size_bytes: int) -> bool:
        self._left_bytes -= size_bytes
        return not self.is_spent


class PastLimit(yaml.MarkedYAMLError):
    """The text may be valid."""


class Loader(yaml.SafeLoader):
    """Raises only YAMLError."""

    def __init__(self, text: str | bytes, expansion: ExpansionBudget) -> None:
        super().__init__(text)
        self._expansion, self._depth = expansion, 0

    def roots(self) -> Iterator[yaml.Node]:
        while self.check_node() and (node := self.get_node()):
            yield node

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError) as error:  # as of the escape \UFFFFFFFF
            raise _invalid("an escape or a number is out of range", self.get_mark()) from error

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._depth += 1
        _check_depth(self._depth, event.start_mark)
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            self._charge(node, self._depth, event.start_mark)
        elif isinstance(node, yaml.ScalarNode) and _NOT_TEXT.search(node.value):
            raise _invalid("an escape stands for no character", event.start_mark)
        self._depth -= 1
        return node

    def _charge(self, node: yaml.Node, depth: int, mark: Any) -> None:
        """For all that an alias stands for."""
        if node.end_mark is None:
            raise PastLimit(None, None, "an alias stands inside what it names", mark)
        _check_depth(depth, mark)
        is_scalar = isinstance(node, yaml.ScalarNode)
        if not self._expansion.take(2 + len(node.value) * is_scalar):
            problem = f"its aliases add over {spell_size(MOST_ADDED_BYTES)}, which is the limit"
            raise PastLimit(None, None, problem, mark)
        for item in () if is_scalar else node.value:
            for child in item if isinstance(item, tuple) else [item]:
                self._charge(child, depth + 1, mark)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_number = isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float"))
        # YAML 1.1 reads 128:9 in base 60, and a long number takes quadratic time.
        if is_number and (":" in node.value or len(node.value) > _LONGEST_NUMBER):
            return node.value
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError) as error:  # as of 2025-13-01, or !!bool x
            raise _invalid(f"this is not a valid {node.tag.rpartition(':')[2]}", node.start_mark) from error

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML keeps the last of two equal keys without a word."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else []:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _invalid(f"{key.value!r} is set twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _check_depth(depth: int, mark: Any) -> None:
    if depth > DEEPEST_YAML:
        raise PastLimit(None, None, f"it is nested over {DEEPEST_YAML} deep, which is the limit", mark)


def _invalid(problem: str, mark: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(None, None, problem, mark)
