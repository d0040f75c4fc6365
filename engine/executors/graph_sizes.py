"""Which steps have a CUDA graph. No torch: the simulator pads its steps by the same rules."""

from batchscope.engine.kernels.attention_work import MOST_SHARED_ITEMS, prompt_run_tokens
from batchscope.engine.models.config import ModelConfig

_MOST_MIXED_ROWS = 1024  # beyond it a step is long enough to hide its launches
_MOST_PROMPTS = 32  # that a graph is sure to hold; each may leave its last item part empty
_DRIVER_BYTES_PER_GRAPH = 4 << 20  # kept outside PyTorch's allocator, where no profile sees it
# FlashInfer takes a step's prompts when their tokens see this many others on average, and the step is long
# enough to hide its launches. In fp8 that takes twice the work.
_LONG_CONTEXT_TOKENS = 512
_LONG_STEP_PAIRS = 1 << 21
# So few prompt tokens leave most of the card idle, unless their long context is split as that of decodes is.
MOST_THIN_TOKENS = 256
_THIN_CONTEXT_TOKENS = 1024


def decode_rows(max_requests: int) -> list[int]:
    # Padding costs little while the weights' reading sets the time, and then in proportion.
    spans = [range(1, 3), range(4, 5), range(8, 128, 8), range(128, 1024, 16), range(1024, 2048, 64)]
    return _sizes(max_requests, *spans, range(2048, max_requests, 256))


def mixed_rows(max_tokens: int) -> list[int]:
    spans = range(16, 256, 16), range(256, 512, 32), range(512, _MOST_MIXED_ROWS, 64)
    return _sizes(min(max_tokens, _MOST_MIXED_ROWS), *spans)


def most_prompt_items(rows: int, group: int) -> int:
    return rows // prompt_run_tokens(group) + _MOST_PROMPTS + MOST_SHARED_ITEMS


def are_long_prompts(seen_pairs: float, prompt_tokens: float, *, is_fp8: bool) -> bool:
    """`seen_pairs` is the sum of the prompt tokens' positions."""
    least_pairs = max(_LONG_STEP_PAIRS * (2 if is_fp8 else 1), _LONG_CONTEXT_TOKENS * prompt_tokens)
    return prompt_tokens > MOST_THIN_TOKENS and seen_pairs >= least_pairs


def are_thin_prompts(seen_pairs: float, prompt_tokens: float) -> bool:
    return 0 < prompt_tokens <= MOST_THIN_TOKENS and seen_pairs >= _THIN_CONTEXT_TOKENS * prompt_tokens


def graphs_bytes(config: ModelConfig, max_requests: int, max_tokens: int, bytes_per_value: int) -> int:
    rows = decode_rows(max_requests) + mixed_rows(max_tokens)
    return config.step_values(max(rows), 0) * bytes_per_value + len(rows) * _DRIVER_BYTES_PER_GRAPH


def _sizes(largest: int, *spans: range) -> list[int]:
    return [size for span in spans for size in span if size < largest] + [largest]
