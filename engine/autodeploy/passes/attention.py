"""Replace attention with ours over the paged KV cache, and move RoPE and the projection into it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from batchscope.engine.autodeploy import ops
from batchscope.engine.autodeploy.export import probed_positions
from batchscope.engine.autodeploy.graph import (
    Heads,
    Rewrite,
    arg,
    aten,
    columns,
    either_order,
    is_call,
    is_last_dim,
    shape,
    without_casts,
)
from batchscope.engine.autodeploy.refusal import Unserved
from batchscope.engine.models.kernels import Reach


def page_attention(rewrite: Rewrite) -> int:
    sites = rewrite.calls(torch.ops.batchscope.dense_attention)
    for layer, node in enumerate(sites):
        q, k, v, seen, scale = (arg(node, index) for index in range(5))
        heads = Heads(shape(q)[1], shape(k)[1], shape(q)[3])
        if shape(k) != shape(v) or shape(k)[2:] != shape(q)[2:] or heads.query % heads.kv:
            raise Unserved("queries, keys and values of different shapes")
        if rewrite.heads not in (None, heads):
            raise Unserved("layers with different attention heads")
        rewrite.heads = heads
        is_usual = math.isclose(scale, heads.size**-0.5)
        rewrite.reaches.append(Reach(None if is_usual else scale, _window(rewrite, seen)))
        rewrite.replace(node, ops.paged_attention.default, q, k, v, rewrite.positions, None, layer)
    return len(sites)


def _window(rewrite: Rewrite, mask: Node | None) -> int:
    seen, length = rewrite.value(mask), rewrite.max_seq_len
    if seen is not None and seen.dtype == torch.bool:
        window = int(seen[0].sum())
        rows, keys = probed_positions(length, seen.device)[:, None], torch.arange(length, device=seen.device)
        if window and torch.equal(seen, Reach(window=window).sees(rows, keys)):
            return window % length
    raise Unserved("an attention mask that is neither causal nor a sliding window")


def match_rope(rewrite: Rewrite) -> int:
    """The angles of every position are worked out once by the model's own code, whatever its scaling."""
    tables: dict[tuple[Node, Node], Node | None] = {}
    sites = 0
    for node in rewrite.calls(ops.paged_attention):
        q, k = _rotation(arg(node, 0)), _rotation(arg(node, 1))
        if q and k and (angles := q[1:]) == k[1:]:
            if angles not in tables:
                tables[angles] = _table(rewrite, *angles)
            if tables[angles]:
                for index, value in ((0, q[0]), (1, k[0]), (4, tables[angles])):
                    node.update_arg(index, value)
                sites += 1
    return sites


def _rotation(node: Node) -> tuple[Node, Node, Node] | None:
    """The x, cos and sin of `x * cos + cat(-second half, first half) * sin`."""
    for straight, crossed in either_order(without_casts(node), aten.add):
        for x, cos in either_order(straight, aten.mul):
            for swapped, sin in either_order(crossed, aten.mul):
                angles = _per_token(cos), _per_token(sin)
                if (
                    angles[0]
                    and angles[1]
                    and _swaps_halves(swapped, x)
                    and x.meta["val"].dtype == node.meta["val"].dtype
                ):
                    return x, angles[0], angles[1]
    return None


def _per_token(node: object) -> Node | None:
    """What is spread over the heads, before it was rounded to the model's type."""
    return without_casts(arg(node, 0)) if is_call(node, aten.unsqueeze) and arg(node, 1) == 1 else None


def _swaps_halves(node: object, x: Any) -> bool:
    if not (is_call(node, aten.cat) and is_last_dim(node, arg(node, 1, 0)) and len(arg(node, 0)) == 2):
        return False
    (negated, first), size = arg(node, 0), shape(node)[-1]
    second = columns(arg(negated, 0)) if is_call(negated, aten.neg) else None
    return (columns(first), second) == ((x, 0, size // 2), (x, size // 2, size))


def _table(rewrite: Rewrite, cos: Node, sin: Node) -> Node | None:
    assert rewrite.heads
    positions = torch.arange(rewrite.max_seq_len, device=rewrite.positions.meta["val"].device)[None]
    halves: list[Tensor] = []
    for node in (cos, sin):
        values = rewrite.evaluate(node, positions)
        if values is None or values.shape != (1, rewrite.max_seq_len, rewrite.heads.size):
            return None
        first, second = values[0].chunk(2, dim=-1)
        if not torch.equal(first, second):
            return None
        halves.append(first.float())
    return rewrite.constant(torch.cat(halves, dim=-1), "cos_sin")


def fuse_projection(rewrite: Rewrite) -> int:
    """Where one matmul gives the queries, keys and values, with nothing in between."""
    assert rewrite.heads
    heads, sites = rewrite.heads, 0
    q_end, k_end, v_end = ((heads.query + n * heads.kv) * heads.size for n in range(3))
    for node in rewrite.calls(ops.paged_attention):
        parts = [_projected(arg(node, index)) for index in range(3)]
        linear = parts[0] and parts[0][0]
        is_whole = is_call(linear, aten.linear) and shape(linear)[-1] == v_end
        if (
            linear
            and is_whole
            and parts == [(linear, 0, q_end), (linear, q_end, k_end), (linear, k_end, v_end)]
        ):
            projection = (arg(linear, index) for index in range(3))
            rewrite.replace(
                node, ops.qkv_attention.default, *projection, *node.args[3:], heads.query, heads.size
            )
            sites += 1
    return sites


def _projected(node: Node) -> tuple[Node, int, int] | None:
    if is_call(node, aten.transpose) and {arg(node, 1), arg(node, 2)} == {1, 2}:
        split = arg(node, 0)
        if is_call(split, aten.view, aten.reshape) and shape(split)[:2] == shape(arg(split, 0))[:-1]:
            return columns(arg(split, 0))
    return None
