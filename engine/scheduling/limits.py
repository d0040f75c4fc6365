"""The scheduler's limits, and which requests they can never serve."""

from dataclasses import dataclass
from typing import Self

from batchscope.records.choices import Policy
from batchscope.records.iteration import EngineInfo


class RequestRefused(Exception):
    """The client gets this message, and the status."""

    status = 400


@dataclass(frozen=True, kw_only=True)
class Limits:
    kv_blocks: int
    tokens_per_block: int
    max_batch_size: int
    max_num_tokens: int
    max_seq_len: int
    policy: Policy
    chunked_prefill: bool
    prefix_cache: bool
    window_tokens: int | None = None

    @classmethod
    def of(cls, info: EngineInfo) -> Self:
        return cls(
            kv_blocks=info.memory.kv_blocks,
            tokens_per_block=info.tokens_per_block,
            max_batch_size=info.max_batch_size,
            max_num_tokens=info.max_num_tokens,
            max_seq_len=info.max_seq_len,
            policy=info.policy,
            chunked_prefill=info.chunked_prefill,
            prefix_cache=info.prefix_cache,
            window_tokens=info.window_tokens,
        )

    @property
    def kv_tokens(self) -> int:
        return self.kv_blocks * self.tokens_per_block

    @property
    def longest_request_tokens(self) -> int:
        fits_any = self.window_tokens and self._window_blocks(self.tokens_per_block) <= self.kv_blocks
        return self.max_seq_len if fits_any else min(self.max_seq_len, self.kv_tokens)

    def most_blocks(self, total_tokens: int, new_tokens: int) -> int:
        """That a request holds at once, with so many tokens still to compute in one step or in several."""
        blocks = -(-total_tokens // self.tokens_per_block)
        if not self.window_tokens:
            return blocks
        step_tokens = max(self.tokens_per_block, min(new_tokens, self.max_num_tokens))
        return min(blocks, self._window_blocks(step_tokens), self.kv_blocks)

    def passed_blocks(self, position: int) -> int:
        """That no token from this one on sees."""
        return max(0, position + 1 - self.window_tokens) // self.tokens_per_block if self.window_tokens else 0

    def _window_blocks(self, step_tokens: int) -> int:
        """One more, since a window may begin anywhere in a block."""
        return -(-((self.window_tokens or 0) + step_tokens - 1) // self.tokens_per_block) + 1

    def check(self, prompt_tokens: int, max_tokens: int) -> None:
        """Refuse a request that would wait for ever, and block the queue behind it."""
        if prompt_tokens < 1:
            raise RequestRefused("The prompt is empty.")
        if max_tokens < 1:
            raise RequestRefused(f"max_tokens must be at least 1, not {max_tokens}.")
        total = prompt_tokens + max_tokens
        need = f"The request needs {total} tokens ({prompt_tokens} of prompt + {max_tokens} max_tokens)"
        if total > self.longest_request_tokens == self.kv_tokens:
            raise RequestRefused(
                f"{need}, and the whole KV pool holds {self.kv_tokens}. Shorten the request, or enlarge "
                "the pool with --max-kv-tokens or --kv-fraction."
            )
        if total > self.max_seq_len:
            raise RequestRefused(f"{need}, and the model's context holds {self.max_seq_len}. Shorten it.")
        if not self.chunked_prefill and prompt_tokens > self.max_num_tokens:
            raise RequestRefused(
                f"The prompt has {prompt_tokens} tokens, and a step holds {self.max_num_tokens} with chunked "
                "prefill off. Shorten it, raise --max-num-tokens, or drop --no-chunked-prefill."
            )


def check_token_ids(prompt: list[int], vocab_size: int) -> None:
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < vocab_size:
            raise RequestRefused(f"Token id {token} is outside the vocabulary of {vocab_size}.")
