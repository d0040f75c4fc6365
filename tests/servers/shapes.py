"""Published models' shapes, for a server that loads random weights."""

import json
from pathlib import Path

_COMMON = {
    "hidden_act": "silu",
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
    "num_attention_heads": 32,
}
SHAPES: dict[str, dict[str, object]] = {
    "llama-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "rope_theta": 5e5,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
    },
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 40960,
        "attention_bias": False,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
}


def write_model(name: str, tokenizer_folder: Path, folder: Path) -> None:
    config = json.loads(json.dumps(_COMMON | SHAPES[name]))
    tokenizer = json.loads((tokenizer_folder / "tokenizer.json").read_bytes())
    words = tokenizer["model"]["vocab"]
    words |= {f"Ġpad{n}": n for n in range(len(words), config["vocab_size"])}  # so that every id has text
    settings = json.loads((tokenizer_folder / "tokenizer_config.json").read_bytes()) | {
        "model_max_length": config["max_position_embeddings"],
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    folder.mkdir()
    for file, content in (("config", config), ("tokenizer", tokenizer), ("tokenizer_config", settings)):
        (folder / f"{file}.json").write_text(json.dumps(content))
