"""What the normalized text before a record says: when it was logged, and by which process."""

import calendar
import functools
import re
from datetime import UTC, datetime

from batchscope.analysis.formats.normalize import GAP

_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
# A wrap may fall anywhere, so gaps are dropped and the fixed widths are relied on.
_CLOCK = re.compile(r"(\d\d):([0-5]\d):([0-5]\d)(?:[.,](\d{3}(?:\d{3})?))?", re.ASCII)
_DATES = [
    re.compile(text + "$", re.ASCII)
    for text in (
        r"(?P<year>20\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d)[T-]?",
        r"(?P<month>\d\d)[-/](?P<day>\d\d)[-/](?P<year>20\d\d)-?",
        r"(?P<month>\d\d)-(?P<day>\d\d)",
        r"[IWE](?P<month>\d\d)(?P<day>\d\d)",
        rf"(?P<month>{'|'.join(_MONTHS)})(?P<day>\d\d?)",
    )
]
_ELAPSED = re.compile(r"(\d{1,7})\.(\d\d)\.(\d{3})\.(\d{3})[DIWE]", re.ASCII)
_PROCESS = re.compile(r"\(APIServer(pid=\d+)\)")


def last_time_s(text: str) -> float | None:
    """Unix time, taking the log's clock as UTC; or seconds since the start, for a log that counts those."""
    if elapsed := _ELAPSED.findall(text):
        minutes, seconds, milliseconds, microseconds = map(int, elapsed[-1])
        return minutes * 60 + seconds + milliseconds / 1e3 + microseconds / 1e6
    text = text.replace(GAP, "")
    for clock in reversed(list(_CLOCK.finditer(text))):
        if (day_s := _day_s(text[max(0, clock.start() - 11) : clock.start()])) is not None:
            hours, minutes, seconds = map(int, clock.groups()[:3])
            return day_s + hours * 3600 + minutes * 60 + seconds + float(f"0.{clock[4] or 0}")
    return None


def process(text: str) -> str:
    """An API server. Ranks and engine cores are parts of one server, and give nothing."""
    return found[-1] if (found := _PROCESS.findall(text)) else ""


@functools.lru_cache(maxsize=1024)
def _day_s(text: str) -> int | None:
    date = next((found.groupdict() for pattern in _DATES if (found := pattern.search(text))), None)
    if date is None:
        return None
    month = _MONTHS.index(date["month"]) + 1 if date["month"] in _MONTHS else int(date["month"])
    day, today = int(date["day"]), datetime.now(UTC)
    # With no year given, the last such day that has come, allowing for time zones.
    latest = today.year - ((month, day - 1) > (today.month, today.day))
    for year in [int(date["year"])] if "year" in date else range(latest, latest - 4, -1):
        if 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]:
            return calendar.timegm((year, month, day, 0, 0, 0))
    return None
