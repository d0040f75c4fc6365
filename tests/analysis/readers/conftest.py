import json

import pytest


@pytest.fixture
def save(tmp_path):
    def write(name, *parts):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts))
        return path

    return write
