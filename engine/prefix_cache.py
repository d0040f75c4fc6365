"""Reuse the KV blocks of a prompt's beginning when another request has computed the same tokens."""

import hashlib
from collections.abc import Iterator

import msgspec

from batchscope.engine.blocks import BlockPool
from batchscope.engine.request import Sequence


class PrefixCache:
    def __init__(self, pool: BlockPool, *, enabled: bool) -> None:
        self._pool = pool
        self._enabled = enabled

    def find(self, sequence: Sequence) -> list[int]:
        """The blocks that it could start from. Its last token is left to compute, for the logits."""
        if not self._enabled or sequence.blocks:
            return []
        return self._pool.find(self._keys(sequence, 0, len(sequence.tokens) - 1))

    def remember(self, sequence: Sequence, start: int = 0) -> None:
        """Offer its full blocks from token `start` on, though the step that fills them may not have run.

        Steps run in order, and each layer writes all of a step's keys before it reads any.
        """
        if not self._enabled:
            return
        first = start // self._pool.tokens_per_block
        end = min(sequence.num_computed, len(sequence.tokens) - sequence.num_in_flight)
        for key, block in zip(self._keys(sequence, first, end), sequence.blocks[first:], strict=False):
            self._pool.remember(key, block)

    def _keys(self, sequence: Sequence, first_block: int, num_tokens: int) -> Iterator[bytes]:
        """A key digests all tokens up to its block's end. SHA-256, so that no prompt can forge another's."""
        keys, size = sequence.block_keys, self._pool.tokens_per_block
        for index in range(first_block, num_tokens // size):
            while len(keys) <= index:
                tokens = sequence.tokens[len(keys) * size : (len(keys) + 1) * size]
                keys.append(hashlib.sha256(msgspec.msgpack.encode((keys[-1:], tokens))).digest())
            yield keys[index]
