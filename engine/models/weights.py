"""Build a model from safetensors files, or from seeded random numbers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchscope.engine.models import fp8
from batchscope.engine.models.checkpoint import Checkpoint
from batchscope.engine.models.config import Routing
from batchscope.engine.models.kernels import Experts, Kernels, Linear
from batchscope.engine.models.llama import Layer, Llama, Mlp, rope_table
from batchscope.engine.scheduling.memory import check_weights_fit
from batchscope.errors import InputError

# Gives the tensor with this name in a Hugging Face checkpoint, which must have this shape.
Source = Callable[[str, tuple[int, ...]], Tensor]
# Of an MLP's module, and of its gate, up and down projections.
_NAMES = ("mlp", "gate_proj", "up_proj", "down_proj")
_MIXTRALS_NAMES = ("block_sparse_moe", "w1", "w3", "w2")


def load_llama(
    checkpoint: Checkpoint,
    kernels: Kernels,
    dtype: torch.dtype,
    device: torch.device,
    free_bytes: int,
    *,
    is_fp8: bool,
) -> Llama:
    config, hidden = checkpoint.config, checkpoint.config.hidden_size
    weights_bytes = config.weights_bytes(dtype.itemsize, is_fp8=is_fp8)
    check_weights_fit(checkpoint.name, weights_bytes, free_bytes, f"{device.type} device", "--device sim")
    source = _from_files(checkpoint.folder) if checkpoint.folder else _random(dtype, device)

    def get(name: str, *shape: int) -> Tensor:
        return source(name, shape).to(device, dtype)

    def linear(prefix: str, outputs: dict[str, int], inputs: int, bias: bool = False) -> Linear:
        """Projections of the same input are joined into one matmul."""

        def joined(kind: str, *shape: int) -> Tensor:
            return torch.cat([get(f"{prefix}.{name}.{kind}", n, *shape) for name, n in outputs.items()])

        return Linear(joined("weight", inputs), joined("bias") if bias else None)

    def stored(made: Linear) -> Linear:
        if is_fp8:
            made.scale = fp8.scale_of(made.weight.abs().max())
            made.weight = fp8.to_fp8(made.weight, made.scale)
        return made

    def mlp(prefix: str, gate: str, up: str, down: str) -> Mlp:
        size, bias = config.mlp_size, config.mlp_bias
        return Mlp(
            stored(linear(prefix, {gate: size, up: size}, hidden, bias)),
            stored(linear(prefix, {down: hidden}, size, bias)),
        )

    def experts(prefix: str, routing: Routing) -> Experts:
        module, *names = _NAMES if config.norms_heads else _MIXTRALS_NAMES
        every = [mlp(f"{prefix}.{module}.experts.{index}", *names) for index in range(routing.experts)]
        router = get(f"{prefix}.{module}.gate.weight", routing.experts, hidden)
        return Experts(
            routing, router, _stacked([x.gate_up for x in every]), _stacked([x.down for x in every])
        )

    def layer(prefix: str) -> Layer:
        q, kv = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
        attention, bias, head_norms = f"{prefix}.self_attn", config.attention_bias, None
        norm = get(f"{prefix}.input_layernorm.weight", hidden)
        qkv = linear(attention, {"q_proj": q, "k_proj": kv, "v_proj": kv}, hidden, bias)
        if config.norms_heads:
            head_norms = torch.stack([get(f"{attention}.{x}_norm.weight", config.head_size) for x in "qk"])
        if is_fp8:
            kv_scales.append(fp8.kv_scales(qkv.weight, qkv.bias, norm, kv, head_norms))
        return Layer(
            attention_norm=norm,
            qkv=stored(qkv),
            head_norms=head_norms,
            attention_out=stored(linear(attention, {"o_proj": hidden}, q, bias)),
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


def _stacked(linears: list[Linear]) -> Linear:
    scales = [each.scale for each in linears if each.scale is not None]
    return Linear(
        torch.stack([each.weight for each in linears]), None, torch.stack(scales) if scales else None
    )


def _from_files(folder: Path) -> Source:
    files: dict[str, Any] = {}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            file: Any = safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise InputError(f"Cannot read the weights in {path}: {error}.") from error
        files.update(dict.fromkeys(file.keys(), file))
    if not files:
        raise InputError(f"{folder} has no .safetensors file. Other weight formats are not read.")

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in files:
            raise InputError(f"The weights in {folder} lack {name}. Is a shard missing?")
        tensor: Tensor = files[name].get_tensor(name)
        if tensor.shape != shape:
            raise InputError(f"{name} in {folder} is {tuple(tensor.shape)}, but config.json implies {shape}.")
        return tensor

    return read


def _random(dtype: torch.dtype, device: torch.device) -> Source:
    """Not zeros: a GPU multiplies those faster than real data."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        return tensor.fill_(1) if "norm" in name else tensor.normal_(std=0.02, generator=generator)

    return draw
