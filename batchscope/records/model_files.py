"""A model's config.json, from a file, a folder or the Hugging Face hub."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchscope.errors import InputError
from batchscope.records.text import read_whole

MODELOPT_FILE = "hf_quant_config.json"
_LARGEST_JSON_BYTES = 64 << 20


def is_local(name: str) -> bool:
    path = os.path.expanduser(name)  # noqa: PTH111 - Path's methods raise on a long name
    return os.path.exists(path) or path.endswith(".json") or path.startswith(("/", "./", "../"))  # noqa: PTH110


def find_config(name: str, built_in: str) -> Path:
    """`built_in` names the models that need no file, for the error."""
    if is_local(name):
        path = Path(name).expanduser()
        return path / "config.json" if os.path.isdir(path) else path  # noqa: PTH112
    from huggingface_hub import hf_hub_download

    with fetching(name, built_in):
        return Path(hf_hub_download(name, "config.json"))


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        data = json.loads(read_whole(path, _LARGEST_JSON_BYTES, "a model's JSON"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    return data


def read_modelopt(config_path: Path) -> object:
    """That quantizer says what it did in a file of its own."""
    return read_json(config_path.with_name(MODELOPT_FILE), optional=True).get("quantization")


@contextlib.contextmanager
def fetching(name: str, built_in: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub client raises its own errors, httpx's and the system's
        reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise InputError(
            f"The model {name!r} is not a folder or a preset ({built_in}), and it could not be "
            f"fetched from the Hugging Face hub: {reason}\nA gated model needs HF_TOKEN. With no network, "
            "give --model a folder, or where no weights are needed a config.json."
        ) from error
