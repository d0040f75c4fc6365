"""Server-sent events."""

Read = tuple[float, bytes]  # when a read returned, and what it held
FIELDS = (b"data", b"event", b"id", b"retry", b"")  # the last is a comment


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
