"""Build a model from safetensors files, or from seeded random numbers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchscope.engine.models import fp8
from batchscope.engine.models.checkpoint import Checkpoint
from batchscope.engine.models.kernels import Kernels, Linear
from batchscope.engine.models.llama import Layer, Llama, rope_table
from batchscope.engine.scheduling.memory import check_weights_fit
from batchscope.errors import InputError

# Gives the tensor with this name in a Hugging Face checkpoint, which must have this shape.
Source = Callable[[str, tuple[int, ...]], Tensor]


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

    def linear(prefix: str, outputs: dict[str, int], inputs: int, bias: bool) -> Linear:
        """Projections of the same input are joined into one matmul."""

        def joined(kind: str, *shape: int) -> Tensor:
            return torch.cat([get(f"{prefix}.{name}_proj.{kind}", n, *shape) for name, n in outputs.items()])

        return Linear(joined("weight", inputs), joined("bias") if bias else None)

    def layer(prefix: str) -> Layer:
        q, kv, mlp = (
            config.num_heads * config.head_size,
            config.num_kv_heads * config.head_size,
            config.mlp_size,
        )
        made = Layer(
            attention_norm=get(f"{prefix}.input_layernorm.weight", hidden),
            qkv=linear(f"{prefix}.self_attn", {"q": q, "k": kv, "v": kv}, hidden, config.attention_bias),
            attention_out=linear(f"{prefix}.self_attn", {"o": hidden}, q, config.attention_bias),
            mlp_norm=get(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate_up=linear(f"{prefix}.mlp", {"gate": mlp, "up": mlp}, hidden, config.mlp_bias),
            down=linear(f"{prefix}.mlp", {"down": hidden}, mlp, config.mlp_bias),
        )
        if is_fp8:
            kv_scales.append(fp8.kv_scales(made.qkv.weight, made.qkv.bias, made.attention_norm, kv))
            for each in (made.qkv, made.attention_out, made.gate_up, made.down):
                each.scale = fp8.scale_of(each.weight.abs().max())
                each.weight = fp8.to_fp8(each.weight, each.scale)
        return made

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
