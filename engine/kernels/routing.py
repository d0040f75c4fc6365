"""Choose each row's experts, and list each expert's rows. No sort is needed, and nothing goes to the host."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchscope.engine.kernels.chain import chained, let_next_start, wait_for_previous
from batchscope.engine.models.config import Routing

_LARGEST_LOGIT = tl.constexpr(1e30)


class Routes(NamedTuple):
    """A pair is a row with one of its experts, and has the number `rank * rows + row`."""

    counts: Tensor  # of each expert's pairs
    pairs: Tensor  # [experts, rows]: the first so many of each, in any order
    shares: Tensor  # [active, rows], of the row's output


class Choice(NamedTuple):
    """Of a step's only row."""

    experts: Tensor
    shares: Tensor


@triton.jit
def _choose(
    logits: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    let_next_start(CHAINED)
    row, num_rows = tl.program_id(0), tl.num_programs(0)
    experts = tl.arange(0, BLOCK)
    is_expert = experts < EXPERTS
    is_listed = is_expert if slots is None else is_expert & (tl.load(slots + row) >= 0)
    wait_for_previous(CHAINED)
    scores = tl.load(logits + row * EXPERTS + experts, is_expert, other=0.0).to(tl.float32)
    # Whatever a row holds, it must choose different experts, or a list would overflow.
    scores = tl.where(is_expert, tl.where(tl.abs(scores) < _LARGEST_LOGIT, scores, 0.0), -float("inf"))
    ranks = tl.full((BLOCK,), ACTIVE, tl.int32)
    for rank in tl.static_range(ACTIVE):
        ranks = tl.where(
            experts == tl.argmax(tl.where(ranks < ACTIVE, -float("inf"), scores), 0), rank, ranks
        )
    weights = tl.exp(scores - tl.max(scores))
    total = tl.sum(tl.where(ranks < ACTIVE, weights, 0.0) if RENORMALIZES else weights)
    is_chosen, pair = is_listed & (ranks < ACTIVE), ranks * num_rows + row
    if counts is None:
        tl.store(pairs + ranks, experts, is_chosen)
    else:
        place = tl.atomic_add(counts + experts, 1, is_chosen, sem="relaxed")
        tl.store(pairs + experts * num_rows + place, pair, is_chosen)
    tl.store(shares + pair, weights / total, is_chosen)


def choose_experts(logits: Tensor, routing: Routing, slots: Tensor | None) -> Routes:
    """A row whose slot is -1 is padding, and chooses none: each expert more is read whole."""
    routes = Routes(
        logits.new_zeros(routing.experts, dtype=torch.int32),
        logits.new_empty(routing.experts, len(logits), dtype=torch.int32),
        logits.new_empty(routing.active, len(logits), dtype=torch.float32),
    )
    _launch(logits, routing, slots, *routes)
    return routes


def choose_for_one(logits: Tensor, routing: Routing) -> Choice:
    choice = Choice(*(logits.new_empty(routing.active, dtype=each) for each in (torch.int32, torch.float32)))
    _launch(logits, routing, None, None, *choice)
    return choice


def _launch(logits: Tensor, routing: Routing, *tensors: Tensor | None) -> None:
    _choose[(len(logits),)](
        logits,
        *tensors,
        EXPERTS=routing.experts,
        ACTIVE=routing.active,
        RENORMALIZES=routing.renormalizes,
        BLOCK=max(32, triton.next_power_of_2(routing.experts)),
        num_warps=1,
        **chained(),
    )
