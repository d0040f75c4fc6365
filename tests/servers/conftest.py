import pytest

from tests.servers.install import Unavailable
from tests.servers.rig import prepared


@pytest.fixture(scope="session")
def prepare(tmp_path_factory):
    def prepare(setup):
        try:
            return prepared(setup, tmp_path_factory.mktemp(setup.server) / "server")
        except Unavailable as why:
            pytest.skip(f"{setup.server} cannot be installed: {why}")

    return prepare
