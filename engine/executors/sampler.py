"""Pick each request's next token, without waiting for the device."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from batchscope.engine.scheduling.request import Sampling, Sequence

Number = TypeVar("Number", int, float)
Fused = Callable[[Tensor, Tensor | None], Tensor]  # a kernel for the rows that have no top_k or top_p

_ROWS_AT_ONCE = 128  # sorting takes about 30 bytes a logit, so a full batch at once would take gigabytes
_GREEDY_BELOW_TEMPERATURE = 1e-5  # dividing by less overflows


def sample(logits: Tensor, sequences: list[Sequence], fused: Fused | None = None) -> Tensor:
    plain: list[int] = []
    truncated: list[int] = []
    for row, sequence in enumerate(sequences):
        sampling = sequence.request.sampling
        if sampling.temperature >= _GREEDY_BELOW_TEMPERATURE:
            (truncated if _is_truncated(sampling) else plain).append(row)
    if fused and sequences:
        draws = [0.0] * (2 * len(sequences))
        for row in plain:
            draws[2 * row : 2 * row + 2] = (
                sequences[row].request.sampling.temperature,
                sequences[row].rng.random(),
            )
        tokens, plain = fused(logits, _tensor(draws, torch.float32, logits) if plain else None), []
    else:
        tokens = logits.argmax(dim=-1)
    for rows in (plain, truncated):
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[start : start + _ROWS_AT_ONCE]
            index = _tensor(part, torch.int64, logits)
            tokens[index] = _draw(logits[index].float(), [sequences[row] for row in part])
    return tokens


def _is_truncated(sampling: Sampling) -> bool:
    return sampling.top_k > 0 or sampling.top_p < 1


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Invert the distribution at a number from the request's own generator. All rows truncate, or none."""
    settings = [sequence.request.sampling for sequence in sequences]
    vocab_size = logits.shape[-1]

    def column(values: list[float]) -> Tensor:
        return _tensor(values, torch.float32, logits)[:, None]

    logits = logits / column([sampling.temperature for sampling in settings])
    order = None
    if _is_truncated(settings[0]):
        logits, order = logits.sort(dim=-1, descending=True)
        top_k = column([min(sampling.top_k or vocab_size, vocab_size) for sampling in settings])
        logits.masked_fill_(torch.arange(vocab_size, device=logits.device) >= top_k, -torch.inf)
    cumulative = logits.softmax(dim=-1).cumsum_(dim=-1)
    # The nucleus ends at the first token that brings the mass to top_p.
    top_p = cumulative[:, -1:] * column([sampling.top_p for sampling in settings])
    last = torch.searchsorted(cumulative, top_p).clamp_(max=vocab_size - 1)
    target = cumulative.gather(1, last) * column([sequence.rng.random() for sequence in sequences])
    picked = torch.searchsorted(cumulative, target, right=True).minimum(last)
    return (picked if order is None else order.gather(1, picked))[:, 0]


def _tensor(values: list[Number], dtype: torch.dtype, beside: Tensor) -> Tensor:
    return torch.tensor(values, dtype=dtype, pin_memory=beside.is_cuda).to(beside.device, non_blocking=True)
