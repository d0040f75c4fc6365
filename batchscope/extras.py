"""How to install an optional part. PyPI does not have this project, so a command names its source."""

import json
import shlex
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit


def install_command(extra: str) -> str:
    """From where this copy was installed, as pip recorded it."""
    origins = (each.read_text("direct_url.json") for each in metadata.distributions(name="batchscope"))
    origin = json.loads(next(filter(None, origins), "{}"))
    url = urlsplit(origin.get("url", ""))
    if vcs := origin.get("vcs_info"):
        source = f"batchscope[{extra}] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    elif url.scheme == "file" and Path(unquote(url.path)).exists():
        source = f"{unquote(url.path)}[{extra}]"
    elif url.scheme in ("http", "https"):
        source = f"batchscope[{extra}] @ {origin['url']}"
    else:
        return f"pip install '.[{extra}]' in a clone of batchscope"
    return f"pip install {'-e ' * origin.get('dir_info', {}).get('editable', False)}{shlex.quote(source)}"
