"""Reuse the KV blocks of a prompt's beginning when another request has computed the same tokens."""

from hashlib import sha256

import msgspec

from batchscope.engine.scheduling.blocks import BlockPool
from batchscope.engine.scheduling.limits import Limits
from batchscope.engine.scheduling.request import Sequence

_NO_PREFIX = bytes(sha256().digest_size)
_encode = msgspec.msgpack.Encoder().encode


class PrefixCache:
    def __init__(self, pool: BlockPool, limits: Limits) -> None:
        self._pool = pool
        self._enabled, self._passed_blocks = limits.prefix_cache, limits.passed_blocks

    def find(self, sequence: Sequence) -> list[int]:
        """The blocks that it could start from. Its last token is left to compute, for the logits.

        Those that its window would have passed need not be there, and are given as block 0.
        """
        if not self._enabled or sequence.blocks:
            return []
        size = self._pool.tokens_per_block
        end = (len(sequence.tokens) - 1) // size
        while True:
            first = self._passed_blocks(end * size)
            found = self._pool.find(self._keys(sequence, index + 1)[index] for index in range(first, end))
            if not first or first + len(found) == end:
                return [0] * first + found
            end = first + len(found)

    def remember(self, sequence: Sequence, start: int = 0) -> None:
        """Offer its full blocks from token `start` on, though the step that fills them may not have run.

        Steps run in order, and each layer writes all of a step's keys before it reads any.
        """
        if not self._enabled:
            return
        size = self._pool.tokens_per_block
        first, end = (
            max(start // size, sequence.num_passed),
            min(sequence.num_computed, len(sequence.tokens) - sequence.num_in_flight) // size,
        )
        self._pool.remember(self._keys(sequence, end)[first:end], sequence.blocks[first:end])

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        """At least so many. Each digests all tokens up to its block's end, with SHA-256 against forgery."""
        keys, tokens, size = sequence.block_keys, sequence.tokens, self._pool.tokens_per_block
        key = keys[-1] if keys else _NO_PREFIX
        for at in range(len(keys) * size, count * size, size):
            keys.append(key := sha256(key + _encode(tokens[at : at + size])).digest())
        return keys
