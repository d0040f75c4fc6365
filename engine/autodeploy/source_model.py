"""Load a model with transformers, as its authors wrote it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from batchscope.engine.models.checkpoint import Source
from batchscope.errors import InputError

_MOST_NAMED = 3


def load_source_model(source: Source, dtype: torch.dtype, device: torch.device, *, trusts_code: bool) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    options = {"dtype": dtype, "attn_implementation": "eager", "trust_remote_code": trusts_code}
    with _explained(source.name), torch.random.fork_rng([device] if device.type == "cuda" else []):
        config = _config(source, trusts_code)
        if source.is_random:
            torch.manual_seed(0)
            with device:
                return auto.from_config(config, **options).eval().requires_grad_(False)
        # Other formats are pickles, which can run code.
        model, loaded = auto.from_pretrained(
            source.folder, config=config, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := sorted(loaded["missing_keys"]):  # transformers would fill them with random numbers
        named = ", ".join(missing[:_MOST_NAMED]) + ", ..." * (len(missing) > _MOST_NAMED)
        raise InputError(f"The weights of {source.name} lack {named}. Is a shard missing?")
    if source.has_own_code and not trusts_code and (unused := sorted(loaded["unexpected_keys"])):
        raise InputError(
            f"Only the code of {source.name} itself uses {unused[0]}. To run it, add --trust-remote-code."
        )
    return model.to(device).eval().requires_grad_(False)


def _config(source: Source, trusts_code: bool) -> Any:
    auto: Any = transformers.AutoConfig
    data = dict(source.data)
    kind = data.pop("model_type", None)
    if "auto_map" in data and trusts_code and source.config_path:
        return auto.from_pretrained(source.config_path.parent, trust_remote_code=True)
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        data.pop("auto_map", None)
        return transformers.CONFIG_MAPPING[kind].from_dict(data)
    if "auto_map" in data:
        raise InputError(
            f"{source.name} needs code from its own repository. To run it, add --trust-remote-code."
        )
    raise InputError(
        f"transformers {transformers.__version__} does not know {source.name}'s model_type, {kind!r}."
    )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    logging: Any = transformers.logging
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a model's own code may raise anything
        raise InputError(f"transformers cannot load {name}: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(filter(None, map(str.strip, str(error).splitlines())), '')[:300]}"
