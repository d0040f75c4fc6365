"""Bookkeeping for the paged KV cache. The memory itself belongs to the executor."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block that no request holds counts as free, even while the prefix cache remembers its contents."""

    def __init__(self, num_blocks: int, tokens_per_block: int) -> None:
        self.num_blocks = num_blocks
        self.tokens_per_block = tokens_per_block
        self.holders = [0] * num_blocks
        self.num_extra_holds = 0  # of shared blocks, beyond each one's first
        # A stack: reusing the latest block first keeps a lazily mapped CPU pool small.
        self._blank = list(range(num_blocks - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # remembered and free; least recently used first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def grow(self, blocks: list[int], num_tokens: int) -> None:
        """Extend a request's block table until it holds `num_tokens`."""
        while len(blocks) * self.tokens_per_block < num_tokens:
            if self._blank:
                block = self._blank.pop()
            else:
                block, _ = self._idle.popitem(last=False)
                del self._by_key[self._keys.pop(block)]
            self.holders[block] = 1
            blocks.append(block)

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prefix is evicted from its end
            self.holders[block] -= 1
            if self.holders[block]:
                self.num_extra_holds -= 1
                continue
            if block in self._keys:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def remember(self, keys: list[bytes], blocks: list[int]) -> None:
        """The blocks must be full, and are never written again."""
        by_key, known = self._by_key, self._keys
        for key, block in zip(keys, blocks, strict=True):
            if key not in by_key:
                by_key[key], known[block] = block, key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the leading keys, up to the first that is not remembered."""
        found = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            found.append(block)
        return found

    def share(self, blocks: list[int], found: list[int]) -> None:
        for block in found:
            self._idle.pop(block, None)
            self.num_extra_holds += self.holders[block] > 0
            self.holders[block] += 1
        blocks += found

    def forget(self) -> None:
        self._blank += self._idle
        for table in (self._idle, self._by_key, self._keys):
            table.clear()
