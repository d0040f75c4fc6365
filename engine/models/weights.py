"""Build a model from safetensors files, or from seeded random numbers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchscope.engine.memory import GIB
from batchscope.engine.models.checkpoint import Checkpoint
from batchscope.engine.models.kernels import Kernels
from batchscope.engine.models.llama import Layer, Linear, Llama, rope_table
from batchscope.errors import InputError

# Gives the tensor with this name in a Hugging Face checkpoint, which must have this shape.
Source = Callable[[str, tuple[int, ...]], Tensor]


def load_llama(
    checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, device: torch.device, free_bytes: int
) -> Llama:
    config, hidden = checkpoint.config, checkpoint.config.hidden_size
    if (weights_bytes := config.num_parameters * dtype.itemsize) > free_bytes:
        raise InputError(
            f"The weights of {checkpoint.name} take {weights_bytes / GIB:.1f} GiB, and "
            f"{free_bytes / GIB:.1f} GiB is free on the {device.type} device. Choose a smaller --model, "
            "or --device sim."
        )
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
        return Layer(
            attention_norm=get(f"{prefix}.input_layernorm.weight", hidden),
            qkv=linear(f"{prefix}.self_attn", {"q": q, "k": kv, "v": kv}, hidden, config.attention_bias),
            attention_out=linear(f"{prefix}.self_attn", {"o": hidden}, q, config.attention_bias),
            mlp_norm=get(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate_up=linear(f"{prefix}.mlp", {"gate": mlp, "up": mlp}, hidden, config.mlp_bias),
            down=linear(f"{prefix}.mlp", {"down": hidden}, mlp, config.mlp_bias),
        )

    embedding = get("model.embed_tokens.weight", config.vocab_size, hidden)
    return Llama(
        config=config,
        kernels=kernels,
        embedding=embedding,
        layers=[layer(f"model.layers.{index}") for index in range(config.num_layers)],
        final_norm=get("model.norm.weight", hidden),
        head=embedding if config.tied_embeddings else get("lm_head.weight", config.vocab_size, hidden),
        cos_sin=rope_table(config, device),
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
