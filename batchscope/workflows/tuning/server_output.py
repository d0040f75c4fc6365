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

from batchscope.analysis.evidence.input_file import parse_lines
from batchscope.loadgen.secrecy import Secrets, with_parts
from batchscope.records.choices import Policy
from batchscope.workflows.tuning.launch_command import LaunchCommand

_LONGEST_LINE_BYTES = 1 << 20
_SHORTEST_VARIABLE = 12  # shorter values are mostly words such as "production", which a log needs
_DRAIN_S = 5
_KEPT_LINES, _LONGEST_KEPT_LINE = 1000, 1 << 16
_LARGEST_SCRIPT_BYTES = 1 << 18
_MOST_KEPT_SHAPES = 1000
_NAME = re.compile(r"""^(--?[\w.-]+|[A-Z_]+)=(?=[^=])|"\w+"\s*:""")
# In a script or a config: a word in quotes, or after an option or an assignment, that is not itself a name.
_VALUE = re.compile(
    r"""(?:(?:[=:]\s*|--?[\w-]{1,200}\s+)["']?|["'](?=[^\s"']+["']))([^\s"',;:=@]{6,}+)(?!["']?\s*:|=[^=\s"'])"""
)
# An option's name, a number or an address of this machine.
_PUBLIC = re.compile(r"--?[a-z][a-z_.-]*|\d{1,7}(\.\d{1,4}){0,3}|localhost")


def secrets_of(command: LaunchCommand, sent: Iterable[str]) -> Secrets:
    """`sent` is what the load's requests carry."""
    variables = (value for value in os.environ.values() if len(value) >= _SHORTEST_VARIABLE)
    own = with_parts(_NAME.sub(" ", word).strip() for word in command.own_words)
    scripts = (path.read_bytes() for path in command.files if path.stat().st_size <= _LARGEST_SCRIPT_BYTES)
    in_files = (
        x for data in scripts if b"\0" not in data for x in _VALUE.findall(data.decode(errors="replace"))
    )
    return Secrets([*(value for value in {*own, *variables, *in_files} if not _is_public(value)), *sent])


class ServerOutput:
    def __init__(self, path: Path, secrets: Secrets) -> None:
        self.path, self.secrets = path, secrets
        self.last_lines: deque[str] = deque(maxlen=_KEPT_LINES)  # as the server wrote them
        self._reports_batch: dict[str, bool] = {}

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

    def _kept(self, line: str) -> str:
        """A word of the command, such as `throughput`, may also be one of a line that reports the batch."""
        if (hidden := self.secrets.hide(line)) == line:
            return line
        shape = re.sub(r"\d+", "0", line)
        if shape not in self._reports_batch and len(self._reports_batch) < _MOST_KEPT_SHAPES:
            raw, left = (
                [log.samples for log in parse_lines([x], "").logs if log.samples] for x in (line, hidden)
            )
            self._reports_batch[shape] = bool(raw) and raw != left
        return line if self._reports_batch.get(shape) else hidden

    def _copy(self, source: int, log: FileIO) -> None:
        with os.fdopen(source, "rb") as lines, log:
            while line := lines.readline(_LONGEST_LINE_BYTES).decode(errors="replace"):
                self.last_lines.append(line[-_LONGEST_KEPT_LINE:])
                with contextlib.suppress(OSError):  # on a full disk the server must still be able to write
                    log.write(self._kept(line).encode())


def _is_public(value: str) -> bool:
    is_here = os.path.exists(value) or shutil.which(value)  # noqa: PTH110 - Path.exists raises on a long name
    return bool(is_here or _PUBLIC.fullmatch(value) or value in list(Policy))
