"""What any server may print: of the link between its GPUs, and that it stops."""

from collections.abc import Iterator

from batchscope.analysis.formats.log_reader import LogReader
from batchscope.analysis.formats.scanner import Marker
from batchscope.records.server_log import ServerKind

# The other reasons for which a custom all-reduce is turned off say nothing of the link.
_SIGNS = {
    "more than two PCIe-only GPUs": "they are joined by PCIe alone",
    "lacks GPU P2P capability": "they have no peer-to-peer access",
    "process group spans across nodes": "they are on several machines",
    "multi-node group does not share an NVLink": "they are on several machines",
    "via NET/Socket": "NCCL joins them over TCP sockets",
    "via SHM/direct": "NCCL joins them through the host's memory",
}


class CommonReader(LogReader):
    server = ServerKind.ANY

    def markers(self) -> Iterator[Marker]:
        for words, reason in _SIGNS.items():
            yield self.setting(words, any_time=True, slow_link=reason)
        for words in (
            "INFO: Shutting down",
            "Waiting for application shutdown",
            "Application shutdown complete",
        ):
            yield Marker(words, lambda record: self.collector.note_stopping(record.host, record.time_s))
