"""Greedy and temperature sampling in one pass over the logits."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK = 4096


@triton.jit
def _load_chunk(logits: tl.tensor, chunk: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    return tl.load(row + tokens, tokens < VOCAB, other=-math.inf).to(tl.float32)


@triton.jit
def _summarize(
    logits: tl.tensor, draws: tl.tensor, summaries: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """A chunk's largest logit, and its mass relative to that."""
    row, chunk = tl.program_id(0), tl.program_id(1)
    x = _load_chunk(logits, chunk, VOCAB, CHUNK)
    top, summary = tl.max(x), summaries + 2 * (row * tl.num_programs(1) + chunk)
    tl.store(summary, top)
    if draws is not None:
        temperature = tl.load(draws + 2 * row)
        if temperature > 0:
            tl.store(summary + 1, tl.sum(tl.exp((x - top) / temperature)))


@triton.jit
def _invert(masses: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The entry in which this share of the mass ends, and how far through that entry."""
    places, sums = tl.arange(0, masses.shape[0]), tl.cumsum(masses, 0)
    target = share * tl.max(sums)
    # Rounding must not reach an entry with no mass.
    found = tl.max(tl.where((sums - masses <= target) & (masses > 0), places, 0))
    return found, tl.sum(tl.where(places == found, (target - (sums - masses)) / masses, 0.0))


@triton.jit
def _pick(
    logits: tl.tensor,
    draws: tl.tensor,
    summaries: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    row, chunks = tl.program_id(0), tl.arange(0, BLOCK)
    summary = summaries + 2 * (row * CHUNKS + chunks)
    tops = tl.load(summary, chunks < CHUNKS, other=-math.inf)
    chunk = tl.argmax(tops, 0)
    token = chunk * CHUNK + tl.argmax(_load_chunk(logits, chunk, VOCAB, CHUNK), 0)
    if draws is not None:
        temperature = tl.load(draws + 2 * row)
        if temperature > 0:
            masses = tl.load(summary + 1, chunks < CHUNKS, other=0.0) * tl.exp(
                (tops - tl.max(tops)) / temperature
            )
            chunk, share = _invert(masses, tl.load(draws + 2 * row + 1))
            x = _load_chunk(logits, chunk, VOCAB, CHUNK)
            within, _ = _invert(tl.exp((x - tl.max(x)) / temperature), tl.maximum(share, 0.0))
            token = chunk * CHUNK + within
    tl.store(out + row, tl.minimum(token, VOCAB - 1))  # NaN logits must still give a token that exists


def pick_tokens(logits: Tensor, draws: Tensor | None) -> Tensor:
    """`draws` has each row's temperature, 0 for greedy, and a number in [0, 1). None is all greedy."""
    num_rows, vocab_size = logits.shape
    num_chunks = triton.cdiv(vocab_size, _CHUNK)
    summaries = torch.empty(num_rows, num_chunks, 2, dtype=torch.float32, device=logits.device)
    out = torch.empty(num_rows, dtype=torch.int64, device=logits.device)
    _summarize[num_rows, num_chunks](logits, draws, summaries, vocab_size, _CHUNK)
    _pick[(num_rows,)](logits, draws, summaries, out, vocab_size, _CHUNK, triton.next_power_of_2(num_chunks))
    return out
