"""The work in one step, as the times that it would take at the card's peak rates."""

import math
from typing import NamedTuple

from msgspec import Struct

from batchscope.perf.deployment import Deployment
from batchscope.records.choices import Precision

_FILLING_PROMPT_TOKENS = 1024
_UNSPLIT_CONTEXT_TOKENS = 1024  # a longer one is spread over the card, however few the new tokens


class Step(Struct, gc=False, kw_only=True):
    """Sizes are means where they are not whole."""

    decodes: float = 0
    kv_tokens: float = 0  # the decodes' contexts, summed
    reread_kv_tokens: float = 0  # the part of those that another decode reads too
    prompts: float = 0
    prompt_tokens: float = 0
    prompt_kv_tokens: float = 0  # the prompts' contexts, summed
    prompt_pairs: float = 0  # the prompt tokens' positions, summed
    yields: float = 0  # requests that get a token
    graph_rows: float = 0  # with padding; 0 without a CUDA graph

    @property
    def tokens(self) -> float:
        return self.decodes + self.prompt_tokens

    def add_prompts(self, count: int, new_tokens: int, context: int) -> None:
        self.prompts += count
        self.prompt_tokens += count * new_tokens
        self.prompt_kv_tokens += count * context
        self.prompt_pairs += count * new_tokens * (2 * context - new_tokens - 1) // 2


class Work(NamedTuple):
    """On each GPU."""

    weights_ms: float
    quantized_weights_ms: float
    matmuls_ms: float
    narrow_matmuls_ms: float  # in 8 bits or 4
    head_ms: float
    head_matmul_ms: float
    experts_ms: float
    expert_matmuls_ms: float
    kv_ms: float
    reread_kv_ms: float
    prompt_kv_ms: float
    thin_prompt_kv_ms: float  # that again, so far as the prompts have too few tokens to fill the card
    decode_attention_ms: float
    attention_ms: float
    graphed_attention_ms: float  # that again, in a CUDA graph, where an engine may have a slower kernel
    serial_reads: float  # a context, however it is split, takes about its square root of reads in each layer
    activations_ms: float  # to read a layer's input once, in each layer
    link_ms: float
    link_hops: float
    layers: float
    expert_layers: float
    latent_layers: float
    yields: float
    rows: float

    @property
    def all_weights_ms(self) -> float:
        return self.weights_ms + self.quantized_weights_ms + self.experts_ms + self.head_ms


class Roofline:
    def __init__(self, deployment: Deployment) -> None:
        shape, card, tp, split = deployment.shape, deployment.card, deployment.tp, deployment.dense_split
        self._deployment = deployment
        byte_ms, flop_ms = 1e-9 / card.memory_tb_per_s, 1e-9 / card.bf16_tflop_per_s
        fast_tflop_per_s = narrow_tflop_per_s(deployment)
        narrow_flop_ms = 1e-9 / (fast_tflop_per_s or card.bf16_tflop_per_s)
        narrow, wide = deployment.narrow_and_wide_weights
        if deployment.precision is Precision.BF16:
            narrow, wide = 0, narrow + wide
        self._weights_ms = wide * deployment.value_bytes * byte_ms / split
        self._quantized_weights_ms = narrow * deployment.weight_bytes * byte_ms / split
        self._row_ms = 2 * (wide + narrow * (not fast_tflop_per_s)) * flop_ms / tp
        self._narrow_row_ms = 2 * narrow * bool(fast_tflop_per_s) * narrow_flop_ms / tp
        self._head_ms = shape.head_weights * deployment.value_bytes * byte_ms / split
        self._head_row_ms = 2 * shape.head_weights * flop_ms / tp
        if experts := shape.experts:
            self._experts_ms = experts.all_weights * deployment.weight_bytes * byte_ms / tp
            self._expert_row_ms = 2 * experts.layers * experts.active * experts.weights * narrow_flop_ms / tp
        self._attention = [
            (
                group.layers,
                group.window_tokens or math.inf,
                *(size * byte_ms for size in deployment.cache_bytes_of(group)),
                group.layers * group.decode_pair_flop * flop_ms / tp,
                group.layers * group.pair_flop * flop_ms / tp,
            )
            for group in shape.attention
        ]
        row_bytes = shape.layers * shape.hidden_size * deployment.value_bytes
        self._activation_row_ms = row_bytes * byte_ms * split / tp
        # Each layer sums across the GPUs twice, and a ring moves each value out and back.
        self._link_row_ms = 4 * (1 - 1 / tp) * row_bytes * 1e-6 / card.link_gb_per_s * split / tp
        self._latent_layers = sum(group.layers for group in shape.attention if group.is_latent)
        self._link_hops = 2 * shape.layers * math.log2(tp)

    def work(self, step: Step) -> Work:
        shape, drafts = self._deployment.shape, self._deployment.draft_tokens
        tokens = step.decodes * (1 + drafts) + step.prompt_tokens
        rows = step.graph_rows or tokens
        context = step.kv_tokens / (step.decodes or 1)
        prompt_context = step.prompt_kv_tokens / (step.prompts or 1)
        position = step.prompt_pairs / (step.prompt_tokens or 1)
        decode_wait = prompt_wait = 1.0
        dense_rows = rows
        if (ranks := self._deployment.attention_ranks) > 1:  # those with no request wait for the others
            decode_wait, prompt_wait = (
                max(1, ranks / max(1, count)) for count in (step.decodes, step.prompts)
            )
            dense_rows += step.prompt_tokens * (prompt_wait - 1)
        kv_ms = reread_ms = prompt_kv_ms = decode_attention_ms = attention_ms = serial_reads = 0.0
        for layers, window, token_ms, state_ms, decode_pair_ms, pair_ms in self._attention:
            own = step.decodes * min(context, window)
            reread = min(own, step.reread_kv_tokens) if context <= window else 0
            kv_ms += token_ms * (own - reread)
            prompt_kv_ms += token_ms * step.prompts * min(prompt_context, window)
            kv_ms += 2 * state_ms * (step.decodes + step.prompts)  # it is read and written
            serial_reads += layers * math.sqrt(min(context, window))
            reread_ms += token_ms * reread
            decode_attention_ms += decode_pair_ms * own * (1 + drafts)
            attention_ms += pair_ms * step.prompt_tokens * min(position, window)
        thin_share = max(0, 1 - step.prompt_tokens / _FILLING_PROMPT_TOKENS)
        thin_share *= _UNSPLIT_CONTEXT_TOKENS / max(_UNSPLIT_CONTEXT_TOKENS, prompt_context)
        experts_ms, expert_matmuls_ms = self._experts(tokens) if shape.experts else (0.0, 0.0)
        # Each draft token takes one more layer and the head, as with EAGLE or multi-token prediction.
        depth = 1 + drafts / shape.layers
        return Work(
            depth * self._weights_ms,
            depth * self._quantized_weights_ms,
            self._row_ms * dense_rows,
            self._narrow_row_ms * dense_rows,
            (1 + drafts) * self._head_ms,
            self._head_row_ms * (step.yields + 2 * drafts * step.decodes),
            experts_ms,
            expert_matmuls_ms,
            depth * kv_ms * decode_wait,
            depth * reread_ms,
            prompt_kv_ms,
            prompt_kv_ms * thin_share,
            decode_attention_ms,
            attention_ms * prompt_wait,
            attention_ms * prompt_wait * bool(step.graph_rows),
            serial_reads,
            self._activation_row_ms * dense_rows,
            self._link_row_ms * rows,
            depth * self._link_hops,
            depth * shape.layers,
            shape.experts.layers if shape.experts else 0,
            self._latent_layers,
            step.yields,
            rows,
        )

    def _experts(self, tokens: float) -> tuple[float, float]:
        """A step reads only the experts that its tokens choose."""
        experts = self._deployment.shape.experts
        assert experts
        touched = 1 - (1 - experts.active / experts.count) ** tokens
        return self._experts_ms * touched, self._expert_row_ms * tokens


def narrow_tflop_per_s(deployment: Deployment) -> float | None:
    """None where the weights are widened for 16-bit matmuls."""
    card = deployment.card
    if not deployment.shape.quantizes_activations:
        return None
    return {
        Precision.FP8: card.fp8_tflop_per_s,
        Precision.NVFP4: card.fp4_tflop_per_s,
        Precision.MXFP4: card.fp4_tflop_per_s and card.fp8_tflop_per_s,  # its activations have 8 bits
    }.get(deployment.precision)
