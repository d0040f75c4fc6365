import functools
import os
import signal
import types
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.processes import LATE_LOOPS

# Before numpy loads. Its threads spin while they wait for one that has no core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


# Their tests wait on servers, and judge no figure that a late wake-up would change.
MOSTLY_WAITING = (
    "test_server",
    "test_grpc",
    "test_spawn",
    "test_abuse",
    "test_canary",
    "test_follow",
    "test_browser",
)
NICENESS = {"clock": 0, "waits": 5, "cpu": 15}


def pytest_configure():
    # A shell's background job ignores SIGINT, as would every process that the Ctrl-C tests start.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_make_parametrize_id(val, argname):
    """Both workers must give a test one name, and compressed bytes hold the time."""
    return argname if isinstance(val, bytes) else None


class MachineStalledError(AssertionError):
    """A test failed after a sweep had, rightly, declared its own level invalid."""


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for item in items:
        is_real_time = item.get_closest_marker("real_time")
        if is_real_time:
            item.add_marker(pytest.mark.flaky(reruns=2, only_rerun=MachineStalledError.__name__))
        if config.getoption("loadgroup", False):
            group = "cpu" if not is_real_time else "waits" if item.path.stem in MOSTLY_WAITING else "clock"
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    LATE_LOOPS.clear()
    try:
        return (yield)
    except Exception as error:
        if LATE_LOOPS:
            raise MachineStalledError(LATE_LOOPS[0]) from error
        raise


@functools.cache
def share_the_cores(group):
    """`make test` has a worker for each group. Those with looser deadlines take what the first leaves."""
    import torch

    os.nice(NICENESS[group])
    # torch's threads spin while they wait for one that has no core.
    threads = max(1, torch.get_num_threads() // 2)
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)


def pytest_runtest_setup(item):
    if group := item.get_closest_marker("xdist_group"):
        share_the_cores(*group.args)
    if item.get_closest_marker("gpu"):
        import torch

        if not (torch.cuda.is_available() and find_spec("flashinfer")):
            pytest.skip("needs an NVIDIA GPU and FlashInfer")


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
    """Drawing a sweep's plot takes longer than a short sweep does."""
    blank = types.SimpleNamespace(encode=lambda _: b"")
    monkeypatch.setattr("batchscope.analysis.figures.throughput.draw", lambda *_: blank)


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
