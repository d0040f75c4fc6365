"""Reduce a log to what survives pasting.

Wrapping adds and drops white space anywhere, and each layer of escaping adds backslashes and quotes. With
all of those removed, a wrapped, JSON-wrapped or indented record is the same text as a clean one.
"""

import re

GAP = "\x1f"  # stands between two numbers that must not run together

_REMOVED = b" \t\\\"'\x00"
_UNICODE_REMOVED = ("\xa0", "\u200b", "\ufeff", "\u201c", "\u201d", "\u2018", "\u2019")
_PROGRESS_BAR = re.compile(
    rb"(?:\r[^\r\n%]{0,80}?|(?<!\d))\d{1,3}%\|[^|\n]{0,400}\| *[\d.kM]+/[\d.kM]+ \[[^\]\n]{0,200}\]\r?"
)
_ESCAPED_BREAK = re.compile(rb"\\[nr](?=\\*\")")
_SPACE_BETWEEN_NUMBERS = re.compile(rb" (?<=\d ) *(?=\d)")
# A line that starts with digits continues the number before it only if they end as a value does.
_BREAK_BETWEEN_NUMBERS = re.compile(
    rb"\n(?<=[\d.]\n)(?=\d)(?![\d.]{1,24}(?:[,}%)\]\n]|reqs|tokens|[mn]?s\b|re?q?\n|to?k?e?n?\n))"
)


def normalize_lines(data: bytes) -> list[str]:
    """One string for each line of `data`, the last one unfinished."""
    if b"%|" in data:
        data = _PROGRESS_BAR.sub(b"", data)
    gap = GAP.encode()
    data = _SPACE_BETWEEN_NUMBERS.sub(gap, _ESCAPED_BREAK.sub(b"", data)).replace(b"\r", gap)
    text = _BREAK_BETWEEN_NUMBERS.sub(b"\n" + gap, data.translate(None, _REMOVED)).decode(errors="replace")
    if not text.isascii():
        for character in _UNICODE_REMOVED:
            text = text.replace(character, "")
    return text.split("\n")


def normalize(text: str) -> str:
    """For the keys, markers and patterns that readers write with their natural spaces."""
    return text.replace(" ", "")
