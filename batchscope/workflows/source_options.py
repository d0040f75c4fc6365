"""How to reach the URLs that were named, and which part of the evidence is wanted."""

import base64
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self
from urllib.parse import quote, unquote_to_bytes, urlsplit

from batchscope.analysis.formats.metrics.time_series import Matcher, parse_matchers
from batchscope.errors import InputError
from batchscope.loadgen.address import Address, parse_url
from batchscope.records.server_log import FIRST_DATED_S, LAST_DATED_S
from batchscope.records.settings import LoadSettings

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PART = (
    r"(\d{1,9}(?:\.\d+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?) ?"
)
_AGO = re.compile(rf"(?:now ?)?-? ?((?:{_PART})+)(?:ago)?", re.ASCII)


@dataclass(frozen=True)
class SourceOptions:
    api_key_env: str | None = None
    header: Sequence[str] = ()
    ca_file: str | None = None
    matchers: Sequence[Matcher] = ()
    since_s: float | None = None
    until_s: float | None = None

    @classmethod
    def parse(
        cls,
        api_key_env: str | None = None,
        header: Sequence[str] | None = None,
        ca_file: str | None = None,
        label: Sequence[str] | None = None,
        since: str | None = None,
        until: str | None = None,
        now_s: float | None = None,
    ) -> Self:
        now_s = now_s or time.time()
        since_s, until_s = (
            None if text is None else parse_time(text, flag, now_s)
            for flag, text in (("--since", since), ("--until", until))
        )
        if since_s is not None and since_s >= (until_s or math.inf):
            raise InputError(f"--since {since} must be before --until {until}.")
        return cls(api_key_env, header or (), ca_file, parse_matchers(label or ()), since_s, until_s)

    @property
    def has_range(self) -> bool:
        return self.since_s is not None or self.until_s is not None

    def address_of(self, url: str) -> Address:
        """Credentials in the URL are sent as basic authentication."""
        try:
            parts = urlsplit(url)
        except ValueError as error:
            raise InputError("A URL must be an address such as http://127.0.0.1:8000.") from error
        credentials, _, host = parts.netloc.rpartition("@")
        bare = parse_url(parts._replace(netloc=host, query="").geturl(), "A URL")
        keyed = Address.of(
            bare.geturl(), LoadSettings(api_key_env=self.api_key_env, header=tuple(self.header))
        )
        token = base64.b64encode(unquote_to_bytes(credentials)).decode()
        return Address(
            bare,
            keyed.headers | ({"Authorization": f"Basic {token}"} if credentials else {}),
            self.ca_file,
            query=quote(parts.query, safe="=&%+/:,[]"),
            body_secrets=(unquote_to_bytes(credentials.partition(":")[2]).decode(errors="replace"),),
        )


def parse_time(text: str, flag: str, now_s: float) -> float:
    """A date that has no zone is taken as UTC, as a log's is."""
    words = text.strip().lower()
    if words == "now":
        return now_s
    try:
        if ago := _AGO.fullmatch(words):
            time_s = now_s - sum(
                float(count) * _UNITS_S[unit[0]] for count, unit in re.findall(_PART, ago[1])
            )
        elif re.fullmatch(r"\d{10}(?:\d{3}|\.\d+)?", words):
            time_s = float(words) / (1e3 if words.isdigit() and len(words) > 10 else 1)
        else:
            date = datetime.fromisoformat(words.upper().removesuffix(" UTC").replace("/", "-"))
            time_s = (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        time_s = 0
    if not FIRST_DATED_S <= time_s < LAST_DATED_S:
        raise InputError(
            f"{flag} must be a time ago, as 12h or 1d6h, or a date, as 2026-03-01T14:00Z; not {text[:60]!r}."
        )
    return time_s


def spell_range(start_s: float, end_s: float) -> str:
    start, end = (f"{datetime.fromtimestamp(each, UTC):%Y-%m-%d %H:%M:%S}" for each in (start_s, end_s))
    return f"from {start} to {end} UTC"
