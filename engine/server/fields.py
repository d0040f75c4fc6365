"""A request's fields. One that the engine does not honour is refused, unless its value asks for nothing."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from batchscope.engine.scheduling.limits import RequestRefused

S = TypeVar("S", bound=msgspec.Struct)

# They label a request, and no server's reply depends on them.
_LABELS = ("user", "metadata", "request_id", "id", "safety_identifier", "prompt_cache_key")
# Clients send these by habit, at the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of", "beam_width", "num_return_sequences"), (1,)),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "len_penalty"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "top_logprobs", "priority"), (0,)),
    **dict.fromkeys(("logprobs", "echo", "use_beam_search", "store", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("return_log_probs", "return_context_logits", "return_generation_logits"), (False,)),
    **dict.fromkeys(("tools", "tool_calls", "annotations"), ([],)),
    **dict.fromkeys(("logit_bias", "chat_template_kwargs"), ({},)),
    **dict.fromkeys(("early_stopping", "return_perf_metrics", "return_token_ids"), (False,)),
    "service_tier": ("auto", "default"),
    "modalities": (["text"],),
    "add_generation_prompt": (True,),
    "parallel_tool_calls": (True, False),
    "bad_words": ("", [], [""]),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
}
_MOST_NAMED, _LONGEST_NAME = 10, 64


def parse(values: Mapping[str, Any], kind: type[S]) -> S:
    try:
        parsed = msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise RequestRefused(f"Bad request body: {error}") from error
    unsupported = [
        name[:_LONGEST_NAME]
        for name, value in values.items()
        if name not in kind.__struct_fields__ and not _asks_for_nothing(name, value)
    ]
    if unsupported:
        raise RequestRefused(f"This engine does not support {', '.join(unsupported[:_MOST_NAMED])}.")
    return parsed


def _asks_for_nothing(name: str, value: object) -> bool:
    # 0 equals False, but logprobs=0 asks for the chosen token's.
    return (
        value is None
        or name in _LABELS
        or any(value == x and isinstance(value, bool) == isinstance(x, bool) for x in _NEUTRAL.get(name, ()))
    )
