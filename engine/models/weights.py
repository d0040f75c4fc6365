"""Build a model from a checkpoint's tensors."""

import torch
from torch import Tensor

from batchscope.engine.models import fp8
from batchscope.engine.models.checkpoint import Checkpoint
from batchscope.engine.models.config import Routing
from batchscope.engine.models.kernels import Experts, Kernels, Linear
from batchscope.engine.models.llama import Layer, Llama, Mlp, rope_table
from batchscope.engine.models.tensors import RandomTensors, TensorFiles, Tensors

# Of an MLP's module, and of its gate, up and down projections.
_NAMES = ("mlp", "gate_proj", "up_proj", "down_proj")
_MIXTRALS_NAMES = ("block_sparse_moe", "w1", "w3", "w2")


def load_llama(
    checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, device: torch.device, *, is_fp8: bool
) -> Llama:
    """`is_fp8` quantizes the layers' weights that are not yet, and gives the KV cache scales."""
    config, hidden, folder = checkpoint.config, checkpoint.config.hidden_size, checkpoint.folder
    tensors: Tensors = TensorFiles(folder) if folder else RandomTensors(config, dtype, device)
    quantizes = is_fp8 or (config.is_fp8 and not folder)

    def read(name: str, *shape: int) -> Linear:
        weight, scale = tensors.read(name, shape)
        if scale is None:
            return Linear(weight.to(device, dtype), None)
        made = Linear(weight.to(device), None, scale.to(device))
        return made if (is_fp8 or config.is_fp8) and weight.dtype == fp8.FP8 else _widened(made, dtype)

    def get(name: str, *shape: int) -> Tensor:
        return _widened(read(name, *shape), dtype).weight

    def linear(prefix: str, outputs: dict[str, int], inputs: int, bias: bool = False) -> Linear:
        """Projections of the same input are joined into one matmul."""
        made = _joined([read(f"{prefix}.{name}.weight", n, inputs) for name, n in outputs.items()], dtype)
        if bias:
            made.bias = torch.cat([get(f"{prefix}.{name}.bias", n) for name, n in outputs.items()])
        if quantizes and made.scale is None:
            made.scale = fp8.scale_of(made.weight.abs().max()).view(1, 1)
            made.weight = fp8.to_fp8(made.weight, made.scale)
        return made

    def mlp(prefix: str, gate: str, up: str, down: str) -> Mlp:
        size, bias = config.mlp_size, config.mlp_bias
        return Mlp(
            linear(prefix, {gate: size, up: size}, hidden, bias), linear(prefix, {down: hidden}, size, bias)
        )

    def experts(prefix: str, routing: Routing) -> Experts:
        module, *names = _MIXTRALS_NAMES if tensors.has(f"{prefix}.block_sparse_moe.gate.weight") else _NAMES
        every = [mlp(f"{prefix}.{module}.experts.{index}", *names) for index in range(routing.experts)]
        router = get(f"{prefix}.{module}.gate.weight", routing.experts, hidden)
        gate_up, down = _stacked([x.gate_up for x in every], dtype), _stacked([x.down for x in every], dtype)
        return Experts(routing, router, gate_up, down)

    def layer(prefix: str) -> Layer:
        q, kv = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
        attention, bias, head_norms = f"{prefix}.self_attn", config.attention_bias, None
        norm = get(f"{prefix}.input_layernorm.weight", hidden)
        qkv = linear(attention, {"q_proj": q, "k_proj": kv, "v_proj": kv}, hidden, bias)
        if config.norms_heads:
            head_norms = torch.stack([get(f"{attention}.{x}_norm.weight", config.head_size) for x in "qk"])
        if is_fp8:
            kv_scales.append(fp8.kv_scales(_widened(qkv, dtype).weight, qkv.bias, norm, kv, head_norms))
        return Layer(
            attention_norm=norm,
            qkv=qkv,
            head_norms=head_norms,
            attention_out=linear(attention, {"o_proj": hidden}, q, bias),
            mlp_norm=get(f"{prefix}.post_attention_layernorm.weight", hidden),
            mlp=experts(prefix, config.routing) if config.routing else mlp(f"{prefix}.mlp", *_NAMES[1:]),
        )

    kv_scales: list[tuple[float, float]] = []
    embedding = get("model.embed_tokens.weight", config.vocab_size, hidden)
    return Llama(
        config=config,
        kernels=kernels,
        embedding=embedding,
        layers=[layer(f"model.layers.{index}") for index in range(config.num_layers)],
        final_norm=get("model.norm.weight", hidden),
        head=embedding if config.tied_embeddings else get("lm_head.weight", config.vocab_size, hidden),
        cos_sin=rope_table(config, device),
        kv_scales=kv_scales or None,
    )


def _widened(linear: Linear, dtype: torch.dtype) -> Linear:
    if linear.scale is None:
        return linear
    return Linear(fp8.widen(linear.weight, linear.scale).to(dtype), linear.bias)


def _joined(linears: list[Linear], dtype: torch.dtype) -> Linear:
    """One's outputs after another's. Each keeps its own scales, so nothing is rounded again."""
    if len(linears) == 1:
        return linears[0]
    scales = [x.scale.expand(len(x.weight), -1) for x in linears if x.scale is not None]
    if len(scales) < len(linears):
        return Linear(torch.cat([_widened(x, dtype).weight for x in linears]), None)
    blocks = max(scale.shape[1] for scale in scales)
    scale = torch.cat([each.expand(-1, blocks) for each in scales])
    return Linear(torch.cat([x.weight for x in linears]), None, scale)


def _stacked(linears: list[Linear], dtype: torch.dtype) -> Linear:
    scales = [x.scale for x in linears if x.scale is not None]
    if len(scales) < len(linears):
        return Linear(torch.stack([_widened(x, dtype).weight for x in linears]), None)
    scale = torch.stack(torch.broadcast_tensors(*scales))  # type: ignore[no-untyped-call]
    return Linear(torch.stack([x.weight for x in linears]), None, scale)
