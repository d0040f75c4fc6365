"""Find a model: a preset, a folder, or a repository on the Hugging Face hub."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchscope.engine.models.config import ModelConfig, Rope, parse_config, parse_shape
from batchscope.errors import InputError

LARGE_MODEL = "llama-3.1-8b"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PRESETS = {
    LARGE_MODEL: ModelConfig(
        num_layers=32,
        hidden_size=4096,
        mlp_size=14336,
        num_heads=32,
        num_kv_heads=8,
        head_size=128,
        vocab_size=128256,
        max_seq_len=131072,
        rms_norm_eps=1e-5,
        rope=Rope(rope_theta=500_000.0, rope_type="llama3", factor=8.0),
    )
}

_HUB_FILES = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors"]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: ModelConfig
    folder: Path | None = None  # None for a preset, whose weights are random
    eos_token_ids: frozenset[int] = frozenset()


def find_checkpoint(name: str) -> Checkpoint:
    if name in PRESETS:
        return Checkpoint(name, PRESETS[name])
    folder = Path(name).expanduser()
    if folder.is_file():
        raise InputError(f"{name} is a file. Give a folder with weights, or use --device sim.")
    if not folder.is_dir():
        folder = _download(name)
    data = read_json(folder / "config.json")
    config = parse_config(data, name)
    if not (folder / "tokenizer.json").is_file():
        raise InputError(f"{name} has no tokenizer.json. Save its tokenizer again with transformers.")
    generation = read_json(folder / "generation_config.json", optional=True)
    eos = generation.get("eos_token_id", data.get("eos_token_id"))
    return Checkpoint(name, config, folder, frozenset([eos] if isinstance(eos, int) else eos or []))


def find_shape(name: str) -> ModelConfig:
    """From a preset, a config.json, a folder or the hub. It needs no weights."""
    if name in PRESETS:
        return PRESETS[name]
    path = Path(name).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a long name
        path /= "config.json"
    elif not os.path.exists(path) and path.suffix != ".json":  # noqa: PTH110
        with _fetching(name, "give --model a config.json"):
            path = _download_config(name)
    return parse_shape(read_json(path), name)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    return data


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    with _fetching(name, "give a folder to --model, or use --device sim"):
        # Refuse a model that we cannot serve before fetching gigabytes of it.
        parse_config(read_json(_download_config(name)), name)
        return Path(snapshot_download(name, allow_patterns=_HUB_FILES))


def _download_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "config.json"))


@contextlib.contextmanager
def _fetching(name: str, other_way: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub client raises its own errors, httpx's and the system's
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise InputError(
            f"The model {name!r} is not a folder or a preset ({', '.join(PRESETS)}), and it could not be "
            f"fetched from the Hugging Face hub: {reason}\nA gated model needs HF_TOKEN. With no network, "
            f"{other_way}."
        ) from error
