"""Keep keys out of what is stored or shown."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import structs

from batchscope.records.settings import LoadSettings

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(
    r"(?i)(api|access|private).?key|secret|passw|authorization|credential|cookie|token$|^key$"
)
_MODELS_TOKEN = re.compile(r"(?i)(?<![a-z])(bos|eos|pad|unk|stop|start|end|max|per).?token$")
_SHORTEST_SECRET = 6


def without_secrets(load: LoadSettings) -> LoadSettings:
    """As it may be stored."""
    headers = tuple(f"{header.partition(':')[0]}: {HIDDEN}" for header in load.header)
    return structs.replace(load, header=headers, extra_body=_hidden(load.extra_body))


def secrets_in_body(value: Any, *, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from secrets_in_body(each, is_secret=is_secret or _is_secret(name))
    elif isinstance(value, list):
        for each in value:
            yield from secrets_in_body(each, is_secret=is_secret)
    elif is_secret and isinstance(value, str):
        yield value


def redact(text: str, values: Iterable[str]) -> str:
    """Some servers repeat a key in their error, which may then have been cut short."""
    secrets = {secret for value in values for secret in _parts(value) if len(secret) >= _SHORTEST_SECRET}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
        at = text.find(secret[:_SHORTEST_SECRET], max(0, len(text) - len(secret)))
        text = text[:at] + HIDDEN if at >= 0 and secret.startswith(text[at:]) else text
    return text


def _parts(value: str) -> Iterator[str]:
    """A server may repeat just what follows a scheme, or one value of a cookie or a query."""
    yield value.rpartition(" ")[2]
    for part in re.split("[;,&]", value):
        yield (last := part.strip().rpartition(" ")[2])
        yield last.partition("=")[2].strip('"')


def _is_secret(name: object) -> bool:
    return bool(_SECRET_NAME.search(str(name))) and not _MODELS_TOKEN.search(str(name))


def _hidden(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: HIDDEN if _is_secret(name) else _hidden(each) for name, each in value.items()}
    return list(map(_hidden, value)) if isinstance(value, list) else value
