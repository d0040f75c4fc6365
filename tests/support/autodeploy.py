"""Miniature models of each family, and the autodeploy backend on them."""

from batchscope.engine.build import LoadedModel
from batchscope.records.choices import Backend, Device
from batchscope.records.settings import EngineSettings

WINDOW = 12
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": {"head_dim": 64},
    "phi3": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma3_text": {
        "head_dim": 64,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


def deployed(folder, notify=lambda _: None, **given):
    """Gives the core and its settings."""
    usual = {"device": Device.CPU, "backend": Backend.AUTODEPLOY, "max_kv_tokens": 2048}
    settings = EngineSettings(model=str(folder), **usual | given)
    return LoadedModel(settings, notify).build(settings), settings
