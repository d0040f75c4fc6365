"""The sizes of a model that set its speed and its memory."""

from dataclasses import dataclass
from functools import cached_property

from batchscope.records.choices import Precision


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Layers that mix tokens alike. All sizes are of one layer."""

    layers: int
    weights: int
    heads: int
    kv_heads: int  # GPUs share the cache by these, so beyond that many each holds a copy
    kv_values: int = 0  # for each token
    pair_flop: int = 0  # for each key that a prompt's token attends to
    decode_pair_flop: int = 0
    window_tokens: int | None = None
    state_values: int = 0  # for each request, in a recurrent layer
    is_latent: bool = False

    @classmethod
    def grouped(
        cls,
        layers: int,
        hidden_size: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        window: int | None = None,
    ) -> "Attention":
        return cls(
            layers=layers,
            weights=2 * hidden_size * (heads + kv_heads) * head_size,
            heads=heads,
            kv_heads=kv_heads,
            kv_values=2 * kv_heads * head_size,
            pair_flop=4 * heads * head_size,
            decode_pair_flop=4 * heads * head_size,
            window_tokens=window,
        )


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Those that a router chooses among. Shared ones count as dense weights."""

    layers: int
    count: int
    active: int  # for each token
    weights: int  # of one expert

    @property
    def all_weights(self) -> int:
        return self.layers * self.count * self.weights


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    name: str
    hidden_size: int
    vocab_size: int
    max_seq_len: int
    attention: tuple[Attention, ...]
    mlp_weights: int  # of all layers, without routed experts
    experts: Experts | None = None
    tied_embeddings: bool = False
    precision: Precision = Precision.BF16  # of the checkpoint
    quantizes_attention: bool = True
    quantizes_activations: bool = True
    has_encoder: bool = False  # for images or sound; it is not counted

    @cached_property
    def layers(self) -> int:
        return sum(group.layers for group in self.attention)

    @cached_property
    def attention_weights(self) -> int:
        return sum(group.layers * group.weights for group in self.attention)

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def parameters(self) -> int:
        """Without norms and biases."""
        routed = self.experts.all_weights if self.experts else 0
        return (
            self.attention_weights
            + self.mlp_weights
            + routed
            + (2 - self.tied_embeddings) * self.head_weights
        )
