"""Find a model: a preset, a folder, or a repository on the Hugging Face hub."""

import contextlib
import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchscope.engine.models.config import ModelConfig
from batchscope.engine.models.config_json import parse_config
from batchscope.errors import InputError
from batchscope.records.model_files import (
    MODELOPT_FILE,
    fetching,
    find_config,
    is_local,
    read_json,
    read_modelopt,
)

LARGE_MODEL = "llama-3.1-8b"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PRESET_FILES: dict[str, dict[str, Any]] = {
    LARGE_MODEL: {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_theta": 500_000.0,
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_theta": 1e6, "rope_type": "default"},
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
PRESETS = {name: parse_config(data, name) for name, data in _PRESET_FILES.items()}

_HUB_FILES = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors"]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: ModelConfig
    folder: Path | None = None  # None where the weights are random
    eos_token_ids: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Source:
    """A model as the user named it, before a backend is chosen and any weight is fetched."""

    name: str
    data: dict[str, Any]  # its config.json
    config_path: Path | None = None
    folder: Path | None = None  # of its weights and tokenizer, once they are here

    @property
    def is_random(self) -> bool:
        return self.folder is None

    @property
    def has_own_code(self) -> bool:
        classes = self.data.get("auto_map")
        return isinstance(classes, dict) and "AutoModelForCausalLM" in classes

    def checkpoint(self, config: ModelConfig) -> Checkpoint:
        if self.folder is None:
            return Checkpoint(self.name, config)
        generation = read_json(self.folder / "generation_config.json", optional=True)
        eos = generation.get("eos_token_id", self.data.get("eos_token_id"))
        return Checkpoint(
            self.name, config, self.folder, frozenset([eos] if isinstance(eos, int) else eos or [])
        )


def find_source(name: str) -> Source:
    """From a preset, a config.json, a folder or the hub."""
    if name in PRESETS:
        return Source(name, copy.deepcopy(_PRESET_FILES[name]))
    path = find_config(name, LARGE_MODEL)
    data = read_json(path)
    stated = data.get("quantization_config") or data.get("compression_config")
    if not (stated or is_local(name)):
        with contextlib.suppress(InputError):  # offline. The weights' own scales are found without it
            _fetch(name, [MODELOPT_FILE])
    if quantization := stated or read_modelopt(path):
        data["quantization_config"] = quantization
    return Source(name, data, path)


def with_files(source: Source, *, has_weights: bool = True, has_code: bool = False) -> Source:
    """Fetches them, so refuse a model that cannot be served first. A preset has none."""
    name, folder = source.name, Path(source.name).expanduser()
    if name in PRESETS or not (has_weights or has_code):
        return source
    if folder.is_file() and has_weights:
        raise InputError(f"{name} is a file. Give a folder with weights, or add --random-weights.")
    if not folder.exists():
        folder = _fetch(name, _HUB_FILES * has_weights + ["*.py"] * has_code)
    if has_weights and not (folder / "tokenizer.json").is_file():
        raise InputError(f"{name} has no tokenizer.json. Save its tokenizer again with transformers.")
    return replace(source, folder=folder) if has_weights else source


def _fetch(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with fetching(name, LARGE_MODEL):
        return Path(snapshot_download(name, allow_patterns=patterns))
