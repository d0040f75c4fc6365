"""Keep what a user gave us to send out of what is stored or shown.

Nothing here guesses which values are secret: every one is treated so, unless it is too short to be a key.
"""

import base64
import html
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

from msgspec import structs

from batchscope.records.settings import LoadSettings

HIDDEN = "(hidden)"
_SHORTEST_SECRET = 6
# The letters in a row that count as a piece. Any long prompt shares a few words with an error by chance.
KEY_PIECE, PROMPT_PIECE = 8, 12
_FEWEST_LETTERS = 4
# Escaping, quoting and wrapping change the marks between letters, so only letters are compared.
_LETTER, _MARKS = re.compile(r"[^\W_]"), re.compile(r"[\W_]+")
_SEPARATORS = re.compile(r"""[\s;,&=:@?"'{}\[\]]+""")


def without_secrets(load: LoadSettings) -> LoadSettings:
    """As it may be stored."""
    headers = tuple(f"{header.partition(':')[0]}: {HIDDEN}" for header in load.header)
    body = {name: value if _is_plain(value) else HIDDEN for name, value in load.extra_body.items()}
    return structs.replace(load, header=headers, extra_body=body)


def values_in(body: Any) -> Iterator[str]:
    if isinstance(body, dict | list):
        for each in body.values() if isinstance(body, dict) else body:
            yield from values_in(each)
    elif not _is_plain(body):
        yield str(body)


def with_parts(values: Iterable[str]) -> list[str]:
    """A server may repeat just one value of a cookie, a query or an option."""
    return [part for value in values for part in (value, *_SEPARATORS.split(value))]


class Secrets:
    def __init__(self, values: Iterable[str]) -> None:
        long = {value for value in values if len(value) >= _SHORTEST_SECRET}
        letters = {_MARKS.sub("", spelling) for value in long for spelling in _spellings(value)}
        self._wholes = [each for each in letters if len(each) >= _FEWEST_LETTERS]

    def hide(self, text: str) -> str:
        """Each whole secret. It is quick enough for a log."""
        return _hide(text, self._find(_MARKS.sub("", text)))

    def hide_pieces(self, text: str, size: int) -> str:
        """Pieces of them too, as an error quotes the start or the end of what it refuses."""
        letters, known = _MARKS.sub("", text), "\0".join(self._wholes)
        stretches = ((at, at + size) for at in range(len(letters) - size + 1))
        return _hide(text, self._find(letters) + [(a, b) for a, b in stretches if letters[a:b] in known])

    def _find(self, letters: str) -> list[tuple[int, int]]:
        held = (whole for whole in self._wholes if whole in letters)
        return [found.span() for whole in held for found in re.finditer(whole, letters)]


def _is_plain(value: object) -> bool:
    return value is None or (isinstance(value, int | float) and len(str(value)) < _SHORTEST_SECRET)


def _spellings(value: str) -> Iterator[str]:
    data = value.encode(errors="surrogateescape")
    yield from (value, json.dumps(value), repr(value), repr(data)[1:], quote(data), quote(data, safe=""))
    yield from (html.escape(value), base64.b64encode(data).decode())


def _hide(text: str, spans: list[tuple[int, int]]) -> str:
    """The spans count letters."""
    if not spans:
        return text
    places = [found.start() for found in _LETTER.finditer(text)]
    parts, hidden_to, shown_from = [], -1, 0
    for start, end in sorted(spans):
        if start > hidden_to:
            parts += [text[shown_from : places[start]], HIDDEN]
        hidden_to = max(hidden_to, end)
        shown_from = places[hidden_to - 1] + 1
    return "".join([*parts, text[shown_from:]])
