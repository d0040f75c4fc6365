"""What bounds a reply, over HTTP and gRPC alike."""

from typing import Protocol

LARGEST_REPLY_BYTES = 1 << 28
_MOST_BYTES_PER_EVENT = 4096  # twenty log probabilities take about half of it


class Listener(Protocol):
    heard_s: float  # when any reply last advanced
    grain_s: float  # how often that needs noting


def most_events(max_tokens: int) -> int:
    """Past it a stream is taken to be endless. A server that overruns max_tokens by a reply is not."""
    return 4 * max_tokens + 1024


def most_bytes(max_tokens: int, request_bytes: int) -> int:
    """A reply may repeat the prompt."""
    return min(most_events(max_tokens) * _MOST_BYTES_PER_EVENT, LARGEST_REPLY_BYTES) + 8 * request_bytes


def endless(max_tokens: int) -> str:
    return f"the stream does not end: it ran far past the {max_tokens:,} tokens that were asked for"
