import functools
import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest


def pytest_configure():
    # A shell's background job ignores SIGINT, as would every process that the Ctrl-C tests start.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    if config.getoption("loadgroup", False):
        for item in items:
            item.add_marker(
                pytest.mark.xdist_group("clock" if item.get_closest_marker("real_time") else "cpu")
            )


@functools.cache
def give_way():
    """`make test` has a worker for each group. The one without deadlines takes what the other leaves."""
    import torch

    os.nice(19)
    threads = max(1, torch.get_num_threads() // 2)
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)


def pytest_runtest_setup(item):
    if item.nodeid.endswith("@cpu"):
        give_way()
    if item.get_closest_marker("gpu"):
        import torch

        if not (torch.cuda.is_available() and find_spec("flashinfer")):
            pytest.skip("needs an NVIDIA GPU and FlashInfer")


@pytest.fixture(scope="session")
def smol():
    """The real SmolLM2 checkpoint, downloaded once."""
    from batchscope.engine.models.checkpoint import SMALL_MODEL, find_checkpoint
    from batchscope.errors import InputError

    try:
        return find_checkpoint(SMALL_MODEL)
    except InputError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"{SMALL_MODEL} cannot be downloaded")


def outside_folder(name):
    folder = Path(__file__).parents[2] / "shared" / name
    if not folder.is_dir():
        pytest.skip(f"the {name}, which are kept outside the repository, are not here")
    return folder


@pytest.fixture(scope="session")
def cases():
    """Incidents from public reports."""
    return outside_folder("cases")


@pytest.fixture(scope="session")
def samples():
    """What real servers wrote."""
    return outside_folder("samples")
