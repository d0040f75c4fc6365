"""Plain text for the terminal."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a file name or a server must not be able to drive the terminal."""
    return _CONTROL.sub("?", text)


def notify(message: str) -> None:
    """Progress goes to stderr: stdout is for results."""
    print(printable(message), file=sys.stderr, flush=True)
