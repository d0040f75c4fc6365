"""What the readers of logs share: markers for lines that give settings, and for warnings."""

import functools
import re
from collections.abc import Callable, Iterator

from batchscope.analysis.formats.collector import Collector, Values
from batchscope.analysis.formats.normalize import normalize
from batchscope.analysis.formats.options import Options, count, gib
from batchscope.analysis.formats.scanner import Marker, Record, pattern
from batchscope.records.choices import Policy
from batchscope.records.server_log import Event, EventKind, ServerKind
from batchscope.records.server_settings import Precedence

COUNT = r"\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,15}"
VERSION = r"\d{1,5}(?:\.\d{1,4}){0,2}"


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


_PARSERS: dict[str, Callable[[str], object]] = {
    "version": parse_version,
    "offloaded_gib": gib,
    "policy": lambda text: Policy(text.lower()),
}


class LogReader:
    server: ServerKind

    def __init__(self, collector: Collector, options: Options | None = None) -> None:
        self.collector, self.options = collector, options or Options()

    def markers(self) -> Iterator[Marker]:
        raise NotImplementedError

    def finish(self) -> None:
        """Give the collector whatever was held back for lines that might have followed."""

    def setting(self, marker: str, rest: str = "", *, any_time: bool = False, **implied: object) -> Marker:
        """A line that gives settings. In `rest`, a pattern, <name> stands for the count of that name."""
        whole = _setting_pattern(marker, rest)

        def read(record: Record) -> bool:
            if (found := record.match(whole)) is None:
                return False
            values = {
                name: _PARSERS.get(name, count)(text.replace(",", ""))
                for name, text in found.groupdict().items()
                if text
            }
            return self._state(record, values | implied, Precedence.LOGGED, any_time=any_time)

        return Marker(marker, read, is_weak=True)

    def dump(
        self,
        marker: str,
        precedence: Precedence,
        *,
        in_object: bool = False,
        without: str = "",
        **implied: object,
    ) -> Marker:
        """The server's options, printed at start-up or served as an object."""

        def read(record: Record) -> bool:
            skipped = len(normalize(marker)) if marker.endswith((":", "(", "{")) and not in_object else 0
            values, end = self.options.read_dump(record.text[skipped:])
            values.pop(without, None)
            record.length = max(record.length, skipped + end)
            return bool(values or skipped) and self._state(
                record, values | implied, precedence, any_time=in_object
            )

        return Marker(marker, read, in_object)

    def _state(self, record: Record, values: Values, precedence: Precedence, *, any_time: bool) -> bool:
        collector, origin = self.collector, self.collector.origin(record.line, precedence)
        if any_time:
            return collector.state(self.server, record.host, values, origin)
        if is_read := collector.start_up(self.server, record.host, values, origin):
            collector.note_starting(self.server, record.host, record.time_s)
        return is_read

    def warning(self, marker: str, kind: EventKind) -> Marker:
        return Marker(
            marker,
            lambda record: self.collector.warn(self.server, record.host, Event(kind=kind, line=record.line)),
        )


@functools.cache
def _setting_pattern(marker: str, rest: str) -> re.Pattern[str]:
    return pattern(re.escape(normalize(marker)) + re.sub(r"(?<!P)<(\w+)>", _count_group, rest))


def _count_group(placeholder: re.Match[str]) -> str:
    return f"(?P<{placeholder[1]}>{COUNT})"
