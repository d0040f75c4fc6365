"""Match RMSNorm, and then the residual add and the projection before it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from batchscope.engine.autodeploy import ops
from batchscope.engine.autodeploy.graph import (
    Rewrite,
    arg,
    aten,
    either_order,
    form,
    is_call,
    is_cast,
    is_last_dim,
    shape,
    without_casts,
)

_OURS = (ops.rms_norm, ops.add_rms_norm)


def match_rms_norm(rewrite: Rewrite) -> int:
    sites, dtype = 0, rewrite.dtype
    for node in rewrite.calls(aten.mul, aten.rms_norm):
        if not (found := _norm(node)):
            continue
        x, weight, eps = found
        result = node
        while (
            form(result) != form(x) and len(result.users) == 1 and is_cast(user := next(iter(result.users)))
        ):
            result = user  # some models round only after the gain
        gain = rewrite.value(weight)
        if x.meta["val"].dtype != dtype:  # the kernels give the model's type
            continue
        if (
            gain is not None
            and gain.shape == shape(x)[-1:]
            and form(result) == form(x)
            and isinstance(eps, float)
        ):
            weight = weight if gain.dtype == dtype else rewrite.constant(gain.to(dtype), "gain")
            rewrite.replace(result, ops.rms_norm.default, x, weight, eps)
            sites += 1
    return sites


def _norm(node: Node) -> tuple[Node, Any, Any] | None:
    """The x, weight and eps of `weight * (x * rsqrt(mean(x ** 2) + eps))`."""
    if is_call(node, aten.rms_norm):
        return arg(node, 0), arg(node, 2), arg(node, 3)
    for weight, normalized in either_order(node, aten.mul):
        for wide, root in either_order(without_casts(normalized), aten.mul):
            is_root = is_call(root, aten.rsqrt) or (is_call(root, aten.pow) and arg(root, 1) == -0.5)
            for mean, eps in either_order(arg(root, 0), aten.add) if is_root else ():
                if _is_mean_square(mean, x := without_casts(wide)):
                    return x, weight, eps
    return None


def _is_mean_square(node: object, x: object) -> bool:
    if not (is_call(node, aten.mean) and node.target is aten.mean.dim and arg(node, 2, False)):
        return False
    square, dims = arg(node, 0), arg(node, 1) or []
    is_square = is_call(square, aten.pow) and arg(square, 1) == 2 and without_casts(arg(square, 0)) is x
    return is_square and len(dims) == 1 and is_last_dim(node, dims[0])


def fuse_residual(rewrite: Rewrite) -> int:
    """It adds in place, so no pass may follow it."""
    sites = 0
    for norm in rewrite.calls(ops.rms_norm):
        total, weight, eps = norm.args
        pairs = [
            pair for pair in either_order(total, aten.add) if form(pair[0]) == form(pair[1]) == form(total)
        ]
        if not pairs or not isinstance(total, Node) or min(total.users) is not norm:
            continue
        addend, residual = max(pairs, key=lambda pair: (_is_own_projection(pair[0]), pair[0]))
        if not _may_change(residual, total):
            residual = rewrite.insert(norm, _copy, residual, like=residual)
        x = [arg(addend, index) for index in range(3)] if _is_own_projection(addend) else [addend, None, None]
        rewrite.replace(norm, ops.add_rms_norm.default, *x, residual, weight, eps)
        total.replace_all_uses_with(residual)
        rewrite.drop(norm, total)
        sites += 1
    return sites


def _is_own_projection(node: Node) -> bool:
    return is_call(node, aten.linear) and len(node.users) == 1


def _may_change(node: Node, by: Node) -> bool:
    """It has contiguous memory of its own, and nothing reads that later."""
    if not all(user is by or (user < by and is_call(user, *_OURS)) for user in node.users):
        return False
    if is_call(node, ops.pick_rows):
        return _may_change(arg(node, 0), node)
    is_new = is_call(node, aten.embedding, aten.add, aten.mul) and node.meta["val"].is_contiguous()
    return is_new or is_call(node, _copy)


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
