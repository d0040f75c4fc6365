"""The operators that the passes put in. To torch.compile each is one opaque call."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchscope.engine.autodeploy.graph_kernels import GraphKernels
from batchscope.engine.models.kernels import Linear, Rotation


class _Step(NamedTuple):
    kernels: GraphKernels
    attention: Any


_LIBRARY: Any = torch.library.Library("batchscope", "FRAGMENT")  # type: ignore[no-untyped-call]
_steps: list[_Step] = []


@contextlib.contextmanager
def running(kernels: GraphKernels, attention: Any) -> Iterator[None]:
    """An operator takes only tensors and numbers, so the step's other objects reach it from here."""
    _steps.append(_Step(kernels, attention))
    try:
        yield
    finally:
        _steps.pop()


def _define(work: Callable[..., Tensor], like: Callable[..., Tensor], mutates: tuple[str, ...] = ()) -> Any:
    """Not with custom_op, whose checks cost more than some of these kernels."""
    name = work.__name__.lstrip("_")
    _LIBRARY.define(name + torch.library.infer_schema(work, mutates_args=mutates))
    _LIBRARY.impl(name, work, "CompositeExplicitAutograd")
    torch.library.register_fake(f"batchscope::{name}", like, lib=_LIBRARY)
    return getattr(torch.ops.batchscope, name)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _steps[-1].kernels.norm(_rows(x), weight, eps).view(x.shape)


def _add_rms_norm(
    x: Tensor, matrix: Tensor | None, bias: Tensor | None, residual: Tensor, weight: Tensor, eps: float
) -> Tensor:
    """Add `x`, or its projection, to the residual in place, and give the sum normalized."""
    linear, rows = None if matrix is None else Linear(matrix, bias), residual.view(-1, residual.shape[-1])
    return _steps[-1].kernels.add_and_norm(_rows(x), linear, rows, weight, eps).view(residual.shape)


def _gated_linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """SiLU of the projection's first half, times its second."""
    return _steps[-1].kernels.gated(_rows(x), Linear(matrix, bias)).view(*x.shape[:-1], -1)


def _paged_attention(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cos_sin: Tensor | None, layer: int
) -> Tensor:
    """From [1, heads, tokens, head size] to [1, tokens, heads, head size]."""
    kernels, attention = _steps[-1]
    heads = [each[0].transpose(0, 1) for each in (q, k, v)]
    return kernels.attend(heads, Rotation(positions[0], cos_sin), attention, layer).contiguous()[None]


def _qkv_attention(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor | None,
    layer: int,
    heads: int,
    size: int,
) -> Tensor:
    kernels, attention = _steps[-1]
    out = kernels.project_and_attend(
        _rows(x), Linear(matrix, bias), Rotation(positions[0], cos_sin), attention, layer
    )
    return out.view(1, -1, heads, size)


def pick_rows(x: Tensor, dim: int, wanted: Tensor | None) -> Tensor:
    return x if wanted is None else x.index_select(dim, wanted)


rms_norm = _define(_rms_norm, lambda x, *_: x.new_empty(x.shape))
add_rms_norm = _define(
    _add_rms_norm, lambda x, m, b, residual, *_: x.new_empty(residual.shape), ("residual",)
)
gated_linear = _define(_gated_linear, lambda x, matrix, _: x.new_empty(*x.shape[:-1], len(matrix) // 2))
paged_attention = _define(_paged_attention, lambda q, *_: q.new_empty(q.transpose(1, 2).shape))
qkv_attention = _define(_qkv_attention, lambda x, *rest: x.new_empty(*x.shape[:-1], *rest[-2:]))
