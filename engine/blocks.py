"""Bookkeeping for the paged KV cache. The memory itself belongs to the executor."""


class BlockPool:
    def __init__(self, num_blocks: int, tokens_per_block: int) -> None:
        self.num_blocks = num_blocks
        self.tokens_per_block = tokens_per_block
        # A stack: reusing the latest block first keeps a lazily mapped CPU pool small.
        self._free = list(range(num_blocks - 1, -1, -1))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def grow(self, blocks: list[int], num_tokens: int) -> None:
        """Extend a request's block table until it holds `num_tokens`."""
        while len(blocks) * self.tokens_per_block < num_tokens:
            blocks.append(self._free.pop())

    def release(self, blocks: list[int]) -> None:
        self._free.extend(reversed(blocks))
        blocks.clear()
