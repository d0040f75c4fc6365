"""A model on some GPUs under a server's limits, and what its memory holds."""

from dataclasses import dataclass
from functools import cached_property

from batchscope.perf.cards import Card
from batchscope.perf.shape import Attention, ModelShape
from batchscope.records.choices import Precision

GIB = 1 << 30
# With the scales of each group of weights.
_WEIGHT_BYTES = {
    Precision.FP8: 1,
    Precision.MXFP4: 4.25 / 8,
    Precision.NVFP4: 4.5 / 8,
    Precision.INT4: 4.16 / 8,
}
_STATE_BYTES = 4  # recurrent layers keep theirs in float32
_RUNTIME_BYTES = 1.5 * GIB  # activations, CUDA graphs and workspaces


def usual_kv_precision(shape: ModelShape, precision: Precision) -> Precision:
    """Recipes that quantize the activations keep the cache in 8 bits too."""
    is_narrow = shape.quantizes_activations and precision in (Precision.FP8, Precision.NVFP4)
    return Precision.FP8 if is_narrow else Precision.BF16


@dataclass(frozen=True, kw_only=True)
class Deployment:
    shape: ModelShape
    card: Card
    precision: Precision = Precision.BF16
    kv_precision: Precision = Precision.BF16
    value_bytes: int = 2  # of whatever is not quantized
    tp: int = 1
    expert_parallel: bool = False  # whole experts on each GPU, which measured as fast as split ones
    dp_attention: bool = False  # each GPU has the dense weights, and its own requests' cache
    replicas: int = 1
    # Of each replica.
    max_batch_size: float = 1024
    max_num_tokens: int = 8192
    kv_fraction: float = 0.9  # of the memory, for the weights and the pool
    kv_tokens: float | None = None  # the pool, where a server states it
    reserves: bool = True  # a request holds room for all its output from the start
    chunked_prefill: bool = True
    mixed_steps: bool = True  # decodes go on in a step that prefills
    max_graph_tokens: float = 512  # larger steps launch each kernel from the host
    overlap: bool = True
    host_ms: float = 0.0  # for each step, beyond the usual
    draft_tokens: int = 0
    acceptance: float = 0.0  # of each draft token, given those before it

    @property
    def gpus(self) -> int:
        return self.tp * self.replicas

    @property
    def weight_bytes(self) -> float:
        return _WEIGHT_BYTES.get(self.precision, self.value_bytes)

    @property
    def attention_ranks(self) -> int:
        """That have requests and a token budget of their own."""
        return self.tp if self.dp_attention else 1

    @property
    def dense_split(self) -> int:
        return self.tp // self.attention_ranks

    @property
    def narrow_and_wide_weights(self) -> tuple[int, int]:
        """The layers' dense weights that are quantized with the model, and those that are not."""
        shape = self.shape
        is_whole = shape.quantizes_attention and not (shape.experts and self.precision is Precision.MXFP4)
        wide = 0 if is_whole else shape.attention_weights
        return shape.attention_weights + shape.mlp_weights - wide, wide

    @cached_property
    def weights_bytes(self) -> float:
        """On each GPU."""
        shape, (narrow, wide) = self.shape, self.narrow_and_wide_weights
        wide += (2 - shape.tied_embeddings) * shape.head_weights
        routed = shape.experts.all_weights if shape.experts else 0
        dense_bytes = narrow * self.weight_bytes + wide * self.value_bytes
        return dense_bytes / self.dense_split + routed * self.weight_bytes / self.tp

    @property
    def free_bytes(self) -> float:
        """For the pool, on each GPU. It is negative if the weights do not fit."""
        return self.kv_fraction * self.card.memory_gib * GIB - self.weights_bytes - _RUNTIME_BYTES

    def cache_bytes_of(self, group: Attention) -> tuple[float, float]:
        """On each GPU, in all these layers: for a token, and for a request."""
        layers = group.layers / (self.tp if self.dp_attention else min(self.tp, group.kv_heads))
        value_bytes = 1 if self.kv_precision is Precision.FP8 else self.value_bytes
        return layers * group.kv_values * value_bytes, layers * group.state_values * _STATE_BYTES

    @cached_property
    def token_bytes(self) -> float:
        """Of the cache on each GPU, for a token within every window."""
        return sum(self.cache_bytes_of(group)[0] for group in self.shape.attention)

    def cache_bytes(self, context_tokens: float) -> float:
        """Of one request, on each GPU."""
        total = 0.0
        for group in self.shape.attention:
            token_bytes, state_bytes = self.cache_bytes_of(group)
            total += token_bytes * min(context_tokens, group.window_tokens or context_tokens) + state_bytes
        return total

    @property
    def pool_bytes(self) -> float:
        return self.free_bytes if self.kv_tokens is None else self.kv_tokens * self.token_bytes
