"""Rewrite a saved model in fp8, as each quantizer publishes it."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


class Recipe(NamedTuple):
    config: dict
    block: tuple  # of outputs and inputs; None is all
    scale_name: str = "weight_scale"
    scale_shape: tuple | None = None
    spared: tuple = ()


def _compressed(activations=True, **weights):
    group = {
        "targets": ["Linear"],
        "weights": {"type": "float", "num_bits": 8, "group_size": None, **weights},
        "input_activations": {"type": "float", "num_bits": 8, "dynamic": True} if activations else None,
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


RECIPES = {
    "matrix": Recipe({"quant_method": "fp8", "activation_scheme": "static"}, (None, None), scale_shape=()),
    "blocks": Recipe(
        {"quant_method": "fp8", "weight_block_size": [128, 128]}, (128, 128), "weight_scale_inv"
    ),
    "compressed outputs": Recipe(
        _compressed(strategy="channel") | {"sparsity_config": {"format": "dense"}}, (1, None)
    ),
    "compressed blocks": Recipe(_compressed(strategy="block", block_structure=[128, 128]), (128, 128)),
    "weights alone": Recipe(
        _compressed(activations=False, strategy="tensor"), (None, None), scale_shape=(1,)
    ),
    "fbgemm": Recipe(
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["self_attn"]},
        (1, None),
        spared=("self_attn", "layers.0."),
    ),
    "modelopt": Recipe({"quant_algo": "FP8"}, (None, None), scale_shape=(), spared=("k_proj",)),
}


def publish_in_fp8(folder, recipe):
    """Gives transformers' model in float32, with the weights that the fp8 ones stand for."""
    exact, published = {}, {}
    for path in [*folder.glob("*.safetensors")]:
        exact |= load_file(path)
    for path in [*folder.glob("*.safetensors*")]:
        path.unlink()
    for name, weight in exact.items():
        is_projection = weight.dim() == 2 and ".layers." in name and not name.endswith(".gate.weight")
        if not is_projection or any(part in name for part in recipe.spared):
            published[name] = weight.bfloat16()
            continue
        rows, columns = (size or whole for size, whole in zip(recipe.block, weight.shape, strict=True))
        sizes = -(-len(weight) // rows), -(-weight.shape[1] // columns)
        scale = weight.abs().max() / 448 * (1 + 3 * torch.rand(sizes))  # unlike, so that a wrong one shows
        spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[
            : len(weight), : weight.shape[1]
        ]
        published[name] = (weight / spread).to(torch.float8_e4m3fn)
        shape = sizes if recipe.scale_shape is None else recipe.scale_shape
        published[name.removesuffix("weight") + recipe.scale_name] = scale.reshape(shape)
        exact[name] = published[name].float() * spread
    save_file(exact, folder / "model.safetensors", {"format": "pt"})
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    (folder / "model.safetensors").unlink()  # the reference may have it mapped
    save_file(published, folder / "model.safetensors", {"format": "pt"})
    if "quant_algo" in recipe.config:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": recipe.config}))
    else:
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": recipe.config}))
    return reference
