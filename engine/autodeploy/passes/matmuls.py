"""Join the projections of one input into one matmul, and match the gated activation that follows one."""

import torch
from torch.fx import Node

from batchscope.engine.autodeploy import ops
from batchscope.engine.autodeploy.graph import Rewrite, arg, aten, columns, either_order, is_call, shape


def fuse_matmuls(rewrite: Rewrite) -> int:
    """Queries, keys and values; gate and up."""
    by_input: dict[Node, list[Node]] = {}
    for node in rewrite.calls(aten.linear):
        if all(each is None or rewrite.value(each) is not None for each in (arg(node, 1), arg(node, 2))):
            by_input.setdefault(arg(node, 0), []).append(node)
    groups = [group for group in by_input.values() if len(group) > 1]
    for group in groups:
        _join(rewrite, group)
        rewrite.drop(*group)  # now, or all the weights would be held twice
    return len(groups)


def _join(rewrite: Rewrite, group: list[Node]) -> None:
    weights, biases = [], []
    for node in group:
        weight, bias = rewrite.value(arg(node, 1)), rewrite.value(arg(node, 2))
        assert weight is not None
        weights.append(weight)
        biases.append(weight.new_zeros(len(weight)) if bias is None else bias)
    matrix = rewrite.constant(torch.cat(weights), "joined_weight")
    joined_bias = (
        rewrite.constant(torch.cat(biases), "joined_bias") if any(arg(x, 2) for x in group) else None
    )
    joined = rewrite.insert(group[0], aten.linear.default, arg(group[0], 0), matrix, joined_bias)
    first = group[0].meta["val"]
    joined.meta["val"] = first.new_empty(*first.shape[:-1], sum(map(len, weights)))
    start = 0
    for node, weight in zip(group, weights, strict=True):
        rewrite.replace(node, aten.slice.Tensor, joined, -1, start, start + len(weight))
        start += len(weight)


def match_gated_activation(rewrite: Rewrite) -> int:
    sites = 0
    for node in rewrite.calls(aten.mul):
        for activated, up in either_order(node, aten.mul):
            gate = columns(arg(activated, 0)) if is_call(activated, aten.silu) else None
            if gate and is_call(linear := gate[0], aten.linear):
                half = shape(node)[-1]
                if (gate, columns(up), shape(linear)[-1]) == (
                    (linear, 0, half),
                    (linear, half, 2 * half),
                    2 * half,
                ):
                    rewrite.replace(
                        node, ops.gated_linear.default, *(arg(linear, index) for index in range(3))
                    )
                    sites += 1
    return sites
