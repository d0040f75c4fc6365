"""A file that holds series over time: a saved reply of Prometheus, or a Grafana panel's CSV."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from batchscope.analysis.formats.metrics import grafana, legends, ranges, replies
from batchscope.analysis.formats.metrics.scrape import Metrics
from batchscope.analysis.formats.metrics.time_series import TimeSeries
from batchscope.errors import InputError
from batchscope.records.server_log import ServerKind
from batchscope.records.text import LARGEST_JSON_BYTES, spell_size

_HEAD_BYTES = 1 << 20
_MOST_NAMED = 3
_METRIC = re.compile(r"[A-Za-z_]\w*:[A-Za-z_][\w:]*")
_WHAT_IS_READ = (
    'Give a server\'s metrics under their own names, as {__name__=~"vllm:.*"} does, or with legends such as '
    "Running, Waiting and KV cache usage"
)


@dataclass
class SavedSeries:
    """Takes a file's blocks in order."""

    source: str
    known: Mapping[ServerKind, Metrics]
    header: grafana.Header | None = None
    series: list[TimeSeries] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # that some of the data may be missing
    _data: bytearray = field(default_factory=bytearray)

    @classmethod
    def recognise(cls, source: str, first_block: bytes, known: Mapping[ServerKind, Metrics]) -> Self | None:
        head = first_block[:_HEAD_BYTES]
        if replies.SIGN.match(head):
            return cls(source, known)
        try:
            header = grafana.find_header(head.decode(errors="replace").split("\n", 20))
        except replies.Unreadable:
            return None
        saved = cls(source, known, header)
        cells = header.legends if header else []
        is_panel = "-data-" in source or (header and header.has_a_row_for_each_point)
        # A log or a load test's table may have a column of times too.
        is_other = any(
            cell.lower() in ("line", "message", "log", "concurrency", "clients", "users") for cell in cells
        )
        has_known = any(saved._is_known(grafana.split_name(cell)[0]) for cell in cells)
        return saved if cells and not is_other and (is_panel or has_known) else None

    def add(self, block: bytes) -> None:
        if len(self._data) + len(block) > LARGEST_JSON_BYTES:
            limit = spell_size(LARGEST_JSON_BYTES)
            raise InputError(
                f"{self.source} is over {limit}, the limit for series. Save it with a longer step."
            )
        self._data += block

    def finish(self) -> None:
        data, self._data = self._data, bytearray()
        if not data:
            return
        names: list[str] = []

        def is_wanted(name: str) -> bool:
            names.append(name)
            return self._is_known(name)

        try:
            if self.header:
                series = grafana.read_panel(
                    data.decode(errors="replace"), self.header, self.source, self.problems
                )
                self.series = [each for each in series if is_wanted(each.name)]
            else:
                self.series, self.warnings = replies.read_reply(data, self.source, is_wanted)
        except replies.Refused as error:
            self.problems.append(f"Prometheus answered with an error: {str(error)[:300]}")
        except replies.Unreadable as error:
            what = "the panel's CSV" if self.header else "Prometheus's reply"
            self.problems.append(f"{what} cannot be read: {error}")
        else:
            self.problems += _describe_lack(names) if not any(len(x.times_s) for x in self.series) else []

    def _is_known(self, name: str) -> bool:
        may_be_legend = not name or (self.header and not _METRIC.fullmatch(name))
        return ranges.is_read(name, self.known) or bool(
            may_be_legend and legends.of_legend(name, self.source, self.known)
        )


def _describe_lack(names: list[str]) -> list[str]:
    if not names:
        return ["the result is empty: no series matched the query in that time"]
    if not any(names):
        return [f"the series have no names, as after sum() or rate(). {_WHAT_IS_READ}"]
    shown = ", ".join(name[:60] for name in list(dict.fromkeys(filter(None, names)))[:_MOST_NAMED])
    return [f"no series ({shown}) shows a server's batch. {_WHAT_IS_READ}"]
