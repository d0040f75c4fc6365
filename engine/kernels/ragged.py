"""Arithmetic on lists of unequal lengths that lie one after another in an array."""

import numpy as np

from batchscope.engine.scheduling.batch import Ints


def over(amounts: Ints, sizes: Ints | int) -> Ints:
    return -(-amounts // sizes)


def firsts_of(counts: Ints) -> Ints:
    return np.cumsum(counts, dtype=np.int32) - counts


def enumerate_items(counts: Ints) -> tuple[Ints, Ints]:
    """For each of `sum(counts)` items: its owner, and its place among the owner's."""
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return owners, np.arange(len(owners), dtype=np.int32) - firsts_of(counts)[owners]
