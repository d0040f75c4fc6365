"""Compute logits only for the tokens that yield one. Past the last attention, nothing reads the others."""

import math

import torch
from torch import Tensor, fx
from torch.fx import Node

from batchscope.engine.autodeploy import ops
from batchscope.engine.autodeploy.graph import Rewrite, ancestors, arg, aten, hint, shape
from batchscope.engine.autodeploy.refusal import Unserved


def keep_last_tokens(rewrite: Rewrite) -> int:
    """It adds the input `wanted`: the rows to keep, or None for all."""
    with rewrite.graph.inserting_after(rewrite.positions):
        wanted = rewrite.graph.placeholder("wanted")
    attention = rewrite.calls(ops.paged_attention, ops.qkv_attention)[-1]
    tail: dict[Node, None] = {}  # in the graph's order
    for node in rewrite.graph.nodes:
        if any(each is attention or each in tail for each in node.all_input_nodes):
            tail[node] = None
    # A step is one row of tokens, so a size that was batch x tokens is the tokens too.
    token_sizes = shape(rewrite.positions)[1], math.prod(shape(rewrite.positions))
    picked: dict[Node, Node] = {}
    for node in tail:
        for source in node.all_input_nodes:
            if source not in tail:
                picked[source] = picked.get(source) or _pick(rewrite, source, node, wanted, token_sizes)
                node.replace_input_with(source, picked[source])
    return sum(old is not new for old, new in picked.items())


def _pick(rewrite: Rewrite, source: Node, user: Node, wanted: Node, token_sizes: tuple[int, int]) -> Node:
    value = source.meta.get("val")
    if isinstance(value, torch.SymInt) and hint(value) in token_sizes:
        rows = rewrite.insert(user, ops.pick_rows, rewrite.positions, 1, wanted)
        return rewrite.insert(user, aten.sym_size.int, rows, 1, like=source)
    for dim, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
        if not isinstance(size, int) and hint(size) in token_sizes:
            return rewrite.insert(user, ops.pick_rows, source, dim, wanted, like=source)
    return source


def split_head(rewrite: Rewrite) -> fx.GraphModule:
    """Cut off the last projection and what follows it: a CUDA graph would run those for every row."""
    projection, graph = rewrite.calls(aten.linear)[-1], fx.Graph()
    hidden, logits = arg(projection, 0), arg(rewrite.output, 0)
    copies = {hidden: graph.placeholder("hidden")}
    head = ancestors([logits], until=hidden)
    if projection not in head or any(node.op == "placeholder" for node in head):
        raise Unserved("logits that are not a projection of its last hidden state")
    for node in filter(head.__contains__, rewrite.graph.nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[logits])
    module = fx.GraphModule(rewrite.module, graph)
    rewrite.output.args = (hidden,)
    rewrite.tidy()
    return module
