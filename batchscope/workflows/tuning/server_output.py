"""Keep a launched server's output, less the values that it was given: servers print their options."""

import contextlib
import os
import re
import shutil
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path

from batchscope.loadgen.secrecy import Secrets, with_parts
from batchscope.records.choices import Policy

_LONGEST_LINE_BYTES = 1 << 20
_SHORTEST_VARIABLE = 12  # shorter values are mostly words such as "production", which a log needs
_DRAIN_S = 5
_KEPT_LINES, _LONGEST_KEPT_LINE = 1000, 1 << 16
_NAME = re.compile(r"^(--?[\w.-]+|[A-Z_]+)=(?=[^=])")
# An option's name, a number or an address of this machine.
_PUBLIC = re.compile(r"--?[a-z][a-z_.-]*|\d{1,7}(\.\d{1,4}){0,3}|localhost")


def secrets_of(words: list[str], sent: Iterable[str]) -> Secrets:
    """`words` are the command's, and `sent` is what the load's requests carry."""
    variables = (value for value in os.environ.values() if len(value) >= _SHORTEST_VARIABLE)
    own = (_NAME.sub("", word) for word in words)
    unknown = (value for value in (*with_parts(own), *variables) if not _is_public(value))
    return Secrets([*unknown, *sent])


class ServerOutput:
    def __init__(self, path: Path, secrets: Secrets) -> None:
        self.path, self.secrets = path, secrets
        self.last_lines: deque[str] = deque(maxlen=_KEPT_LINES)  # as the server wrote them

    @contextlib.contextmanager
    def recording(self) -> Iterator[int]:
        """Gives the descriptor for the server to write to."""
        log = self.path.open("wb", buffering=0)
        source, sink = os.pipe()
        copier = threading.Thread(target=self._copy, args=(source, log), daemon=True)
        copier.start()
        try:
            yield sink
        finally:
            os.close(sink)
            copier.join(_DRAIN_S)  # a process that left its group may hold the pipe open

    def _copy(self, source: int, log: FileIO) -> None:
        with os.fdopen(source, "rb") as lines, log:
            while line := lines.readline(_LONGEST_LINE_BYTES).decode(errors="replace"):
                self.last_lines.append(line[-_LONGEST_KEPT_LINE:])
                with contextlib.suppress(OSError):  # on a full disk the server must still be able to write
                    log.write(self.secrets.hide(line).encode())


def _is_public(value: str) -> bool:
    is_here = os.path.exists(value) or shutil.which(value)  # noqa: PTH110 - Path.exists raises on a long name
    return bool(is_here or _PUBLIC.fullmatch(value) or value in list(Policy))
