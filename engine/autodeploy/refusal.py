"""What cannot be served correctly, by name. A config shows some of it before any weight is fetched."""

from collections.abc import Iterator
from typing import Any

from batchscope.engine.models.config_json import other_design
from batchscope.errors import InputError

_SERVED_LAYERS = ("full_attention", "sliding_attention", "attention")
_CHANGING_ROPE = ("dynamic", "longrope")


class Unserved(Exception):
    """Its text follows "it has"."""

    def of(self, name: str) -> InputError:
        return InputError(f"{name} cannot be served: it has {self}.")


def check_config(data: dict[str, Any], name: str) -> None:
    if reason := next(_reasons(data | _mapping(data.get("text_config"))), None):
        raise Unserved(reason).of(name)


def _reasons(data: dict[str, Any]) -> Iterator[str]:
    if data.get("quantization_config"):
        yield "quantized weights"
    if design := other_design(data):
        yield design
    kinds = data.get("layer_types")
    for kind in kinds if isinstance(kinds, list) else ():
        if kind not in _SERVED_LAYERS:
            yield f"layers of the type {kind!r}"
    rope = _mapping(data.get("rope_scaling") or data.get("rope_parameters"))
    for each in (rope, *map(_mapping, rope.values())):  # each type of layer may have its own
        if (kind := each.get("rope_type", each.get("type"))) in _CHANGING_ROPE:
            yield f"{kind!r} RoPE, whose frequencies change with the length of the whole batch"
    if data.get("attn_logit_softcapping"):
        yield "soft-capped attention scores"


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
