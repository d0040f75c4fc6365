"""The graph that the passes rewrite, and what they ask of its nodes."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, fx
from torch.fx import Node

from batchscope.engine.models.kernels import Reach

aten: Any = torch.ops.aten
_CASTS = (aten.to, aten._to_copy, aten.type_as)


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Rewrite:
    def __init__(self, module: fx.GraphModule, max_seq_len: int, dtype: torch.dtype) -> None:
        self.module, self.graph, self.max_seq_len, self.dtype = module, module.graph, max_seq_len, dtype
        self.token_ids, self.positions = self.graph.find_nodes(op="placeholder")
        self.heads: Heads | None = None
        self.reaches: list[Reach] = []  # of each attention

    @property
    def output(self) -> Node:
        (node,) = self.graph.find_nodes(op="output")
        assert isinstance(node, Node)
        return node

    def calls(self, *operators: Any) -> list[Node]:
        return [node for node in self.graph.nodes if is_call(node, *operators)]

    def insert(self, before: Node, target: Callable[..., Any], *args: Any, like: Node | None = None) -> Node:
        """`like` has the new node's shape and type."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, args)
        if like:
            node.meta["val"] = like.meta["val"]
        return node

    def replace(self, old: Node, target: Callable[..., Any], *args: Any) -> Node:
        new = self.insert(old, target, *args, like=old)
        old.replace_all_uses_with(new)
        return new

    def constant(self, value: Tensor, name: str) -> Node:
        with self.graph.inserting_after(self.graph.find_nodes(op="placeholder")[-1]):
            node = self.graph.create_node("get_attr", "unset", name=name)
        node.target, node.meta["val"] = node.name, value.to("meta")
        self.module.register_buffer(node.name, value)
        return node

    def value(self, node: object) -> Tensor | None:
        """Of a constant."""
        found = (
            getattr(self.module, str(node.target))
            if isinstance(node, Node) and node.op == "get_attr"
            else None
        )
        return found if isinstance(found, Tensor) else None

    def drop(self, *nodes: Node) -> None:
        """Those that nothing uses any more, with what only they used. A weight's memory is freed at once."""
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            if not (node.users or node._erased or node.op in ("placeholder", "output")):
                waiting += node.all_input_nodes
                self.graph.erase_node(node)
                if node.op == "get_attr":
                    delattr(self.module, str(node.target))

    def tidy(self) -> None:
        self.drop(*self.graph.nodes)

    def evaluate(self, node: Node, positions: Tensor) -> Any:
        """None if it depends on more than the positions."""
        needed = ancestors([node])
        if self.token_ids in needed:
            return None
        values: dict[Node, Any] = {self.positions: positions}
        for each in self.graph.nodes:
            if each in needed and each not in values:
                values[each] = (
                    getattr(self.module, str(each.target)) if each.op == "get_attr" else run(each, values.get)
                )
        return values[node]


def run(node: Node, value_of: Callable[[Node], Any]) -> Any:
    target: Any = node.target
    arguments: Any = fx.map_arg(node.args, value_of)
    keywords: Any = fx.map_arg(node.kwargs, value_of)
    return target(*arguments, **keywords)


def is_call(node: object, *operators: Any) -> TypeGuard[Node]:
    """An operator stands for all its overloads."""
    if not (isinstance(node, Node) and node.op == "call_function"):
        return False
    return any(getattr(node.target, "overloadpacket", node.target) is each for each in operators)


def arg(node: Node, index: int, default: Any = None) -> Any:
    """Wherever it was passed."""
    if index < len(node.args):
        return node.args[index]
    target: Any = node.target
    return node.kwargs.get(target._schema.arguments[index].name, default)


def without_casts(node: Any) -> Any:
    while is_call(node, *_CASTS):
        node = node.args[0]
    return node


def is_cast(node: Node) -> bool:
    return is_call(node, *_CASTS)


def either_order(node: object, operator: Any) -> list[tuple[Any, Any]]:
    """The operands of a plain sum or product, both ways round."""
    if not is_call(node, operator) or len(node.args) != 2 or node.kwargs:
        return []
    return [(node.args[0], node.args[1]), (node.args[1], node.args[0])]


def hint(size: int | torch.SymInt) -> int:
    """A dynamic size as it was in the export's example. Comparing the size itself would constrain it."""
    return size if isinstance(size, int) else int(size.node.hint)


def shape(node: Node) -> tuple[int, ...]:
    return tuple(map(hint, node.meta["val"].shape))


def form(node: object) -> tuple[object, ...] | None:
    """A tensor's shape, with which sizes are dynamic, and its type."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(value, Tensor):
        return None
    return tuple((hint(size), isinstance(size, int)) for size in value.shape), value.dtype


def is_last_dim(node: Node, dim: object) -> bool:
    return dim in (-1, len(shape(node)) - 1)


def columns(node: object) -> tuple[Node, int, int] | None:
    """What it is a slice of, in the last dimension, and from where to where."""
    if not (is_call(node, aten.slice) and is_last_dim(node, arg(node, 1, 0)) and arg(node, 4, 1) == 1):
        return None
    whole, start, end = arg(node, 0), arg(node, 2), arg(node, 3)
    if isinstance(start, Node) or isinstance(end, Node) or not isinstance(whole.meta["val"].shape[-1], int):
        return None
    return whole, *slice(start, end).indices(shape(whole)[-1])[:2]


def ancestors(nodes: Iterable[Node], until: Node | None = None) -> set[Node]:
    """Themselves included."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and node is not until:
            found.add(node)
            waiting += node.all_input_nodes
    return found
