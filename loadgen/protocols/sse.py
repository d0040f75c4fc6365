"""Server-sent events."""

from collections.abc import Iterator

from batchscope.loadgen.protocols.base import Read


def data_lines(reads: list[Read]) -> Iterator[tuple[float, bytes]]:
    """Each `data:` line's payload, timed at the read that completed it. LLM servers send one an event."""
    partial: list[bytes] = []
    for time_s, data in reads:
        partial.append(data)
        if b"\n" not in data:
            continue
        *lines, rest = b"".join(partial).split(b"\n")
        partial = [rest]
        for line in lines:
            if line.startswith(b"data:"):
                yield time_s, line[5:].strip()
