"""Remove what does nothing, work out what is constant, and give each idiom one spelling."""

import operator

import torch
from torch import Tensor
from torch.fx import Node

from batchscope.engine.autodeploy.graph import (
    Rewrite,
    arg,
    aten,
    form,
    hint,
    is_call,
    is_cast,
    is_last_dim,
    run,
    shape,
)

_RESHAPES = (aten.view, aten.reshape, aten._unsafe_view)


def simplify(rewrite: Rewrite) -> int:
    rewrite.tidy()  # assertions have no users
    sites = 0
    for node in list(rewrite.graph.nodes):
        if node.op == "call_function" and (
            simpler := _same(rewrite, node) or _respelled(rewrite, node) or _folded(rewrite, node)
        ):
            node.replace_all_uses_with(simpler)
            sites += 1
    return sites


def _same(rewrite: Rewrite, node: Node) -> Node | None:
    """The input that it gives unchanged."""
    source = node.args[0] if node.args else None
    if is_call(node, aten.cat):
        filled = [each for each in arg(node, 0) if 0 not in shape(each)]
        source = filled[0] if len(filled) == 1 else None
    elif is_call(node, aten.dropout):
        return None if arg(node, 2) else arg(node, 0)
    elif is_call(node, aten.slice):
        start, end = arg(node, 2), arg(node, 3)
        # A bound that the export's short example did not reach may still bind.
        is_static = isinstance(arg(node, 0).meta["val"].shape[arg(node, 1, 0)], int)
        if start or isinstance(end, Node) or not (is_static or end is None or end >= 2**62):
            return None
    elif not (is_cast(node) or is_call(node, aten.alias, aten.detach, *_RESHAPES)):
        return None
    if not (isinstance(source, Node) and form(source) == form(node)):
        return None
    value = rewrite.value(source)
    device = (source.meta["val"] if value is None else value).device
    return source if device.type == node.meta["val"].device.type else None


def _respelled(rewrite: Rewrite, node: Node) -> Node | None:
    if is_call(node, aten.sym_size) and arg(node, 0) is not rewrite.positions:
        # So that what depends on the positions alone can be seen to.
        sizes = shape(rewrite.positions)
        if (size := hint(node.meta["val"])) in sizes:
            return rewrite.insert(node, aten.sym_size.int, rewrite.positions, sizes.index(size), like=node)
    if is_call(node, operator.getitem) and is_call(
        parts := arg(node, 0), aten.split, aten.split_with_sizes, aten.chunk
    ):
        whole, widths = arg(parts, 0), [each.shape[-1] for each in parts.meta["val"]]
        if is_last_dim(whole, arg(parts, 2, 0)) and all(isinstance(each, int) for each in widths):
            start = sum(widths[: arg(node, 1)])
            return rewrite.insert(
                node, aten.slice.Tensor, whole, -1, start, start + widths[arg(node, 1)], like=node
            )
    return None


def _folded(rewrite: Rewrite, node: Node) -> Node | None:
    inputs = node.all_input_nodes
    if isinstance(node.meta.get("val"), Tensor) and all(rewrite.value(each) is not None for each in inputs):
        return rewrite.constant(run(node, rewrite.value), f"constant_{node.name}")
    return None


def match_linear(rewrite: Rewrite) -> int:
    """GPT-2's projections flatten their input and keep their weights transposed."""
    sites = 0
    for node in rewrite.calls(*_RESHAPES):
        product = arg(node, 0)
        if not (
            is_call(product, aten.addmm)
            and not product.kwargs
            and is_call(flat := arg(product, 1), *_RESHAPES)
        ):
            continue
        bias, x, weight = arg(product, 0), arg(flat, 0), rewrite.value(arg(product, 2))
        if (
            weight is not None
            and shape(x) == (*shape(node)[:-1], len(weight))
            and shape(bias) == shape(node)[-1:]
        ):
            matrix = rewrite.constant(torch.t(weight).contiguous(), "transposed")
            rewrite.replace(node, aten.linear.default, x, matrix, bias)
            rewrite.drop(node)
            sites += 1
    return sites
