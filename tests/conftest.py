import gc
import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.plots import NO_PLOT

# Before numpy loads. Its threads spin while they wait for one that has no core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# So do torch's, so each of xdist's workers gets its share of the cores.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // int(workers))))


def pytest_configure():
    # A shell's background job ignores SIGINT, as would every process that the Ctrl-C tests start.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_make_parametrize_id(val, argname):
    """All workers must give a test one name, and compressed bytes hold the time."""
    return argname if isinstance(val, bytes) else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not (torch.cuda.is_available() and find_spec("flashinfer")):
            pytest.skip("needs an NVIDIA GPU and FlashInfer")


@pytest.fixture(scope="session", autouse=True)
def imports_left_uncollected():
    """Dropping an engine asks for a full collection, which would go through all that was imported."""
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("freeze", "unfreeze"):  # each level of a sweep would undo it
            patch.setattr(gc, name, lambda: None)
        yield


@pytest.fixture(scope="session")
def smol():
    """The real SmolLM2 checkpoint, downloaded once."""
    from batchscope.engine.models.checkpoint import SMALL_MODEL
    from batchscope.errors import InputError
    from tests.support.models import find_checkpoint

    try:
        return find_checkpoint(SMALL_MODEL)
    except InputError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"{SMALL_MODEL} cannot be downloaded")


@pytest.fixture
def without_plots(monkeypatch):
    """For sweeps and tunes in the test's own process."""
    for name in ("throughput", "tuning"):
        monkeypatch.setattr(f"batchscope.analysis.report.figures.{name}.draw", NO_PLOT.draw)


@pytest.fixture
def virtual_clock():
    """For the test, its scripted servers, and the sweeps that it runs in its own process."""
    from tests.support.in_process import on_virtual_clock

    with on_virtual_clock():
        yield


@pytest.fixture
def shared_clock():
    """For a test that judges times which other processes take, on scripted servers."""
    from tests.support.shared_clock import shared_time

    with shared_time() as clock:
        yield clock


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
