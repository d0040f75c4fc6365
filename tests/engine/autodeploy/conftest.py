from gc import collect, freeze

import pytest


@pytest.fixture(autouse=True)
def exports_left_uncollected():
    """torch keeps much of each export in its caches, and every later engine's collection would walk it."""
    yield
    collect()
    freeze()
