"""Server-sent events."""

Read = tuple[float, bytes]  # when a read returned, and what it held
FIELDS = (b"data", b"event", b"id", b"retry", b"")  # the last is a comment
_MOST_PIECES = 64


def last_lines(reads: list[Read]) -> list[bytes]:
    """Those that the last read holds or goes on with."""
    first = len(reads) - 1
    while first and len(reads) - first < _MOST_PIECES and b"\n" not in reads[first - 1][1]:
        first -= 1
    begun = reads[first - 1][1].rpartition(b"\n")[2] if first else b""
    return b"".join([begun, *(data for _, data in reads[first:])]).split(b"\n")


def data_lines(reads: list[Read]) -> list[Read]:
    """Each `data:` line's payload, timed at the read that completed it. LLM servers send one an event."""
    events: list[Read] = []
    partial: list[bytes] = []
    for time_s, data in [*reads, (reads[-1][0], b"\n")] if reads else []:
        if b"\n" not in data:
            partial.append(data)
            continue
        lines = (b"".join([*partial, data]) if partial else data).split(b"\n")
        partial = [rest] if (rest := lines.pop()) else []
        for line in lines:
            if line.startswith(b"data:"):
                if payload := line[5:].strip():
                    events.append((time_s, payload))
            elif line.startswith(b"error:"):  # llama.cpp, until mid-2025
                events.append((time_s, b'{"error":%b}' % line[6:]))
    return events
