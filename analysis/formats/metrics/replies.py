"""The replies of Prometheus's HTTP API to `query` and `query_range`."""

import io
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct

from batchscope.analysis.formats.metrics.time_series import TimeSeries

# A paste may have a command or a fence above it, and keys may come in any order, as after `jq -S`.
SIGN = re.compile(
    rb'(?:[^\n]{0,1000}\n){0,8}?\s*(\{\s*"(?:status|data|error|errorType|warnings|isPartial)"\s*:).{0,600}?'
    rb'(?:"resultType"\s*:\s*"(?:matrix|vector|scalar|string)"|"errorType"|"metric"\s*:|"values?"\s*:[\s\[]+\d)',
    re.DOTALL,
)
_BETWEEN_REPLIES = re.compile(rb'(?<=\})\s*(?=\{\s*"status")')
_NOT_OF_A_NUMBER = b'[]" \t\r\n'


class _Result(Struct):
    metric: dict[str, str] = {}
    values: Raw = Raw()
    value: Raw = Raw()


class _Data(Struct):
    result_type: str = msgspec.field(name="resultType", default="")
    result: Raw = Raw(b"[]")


class _Reply(Struct, rename="camel"):
    status: str = "success"
    data: _Data | None = None
    error_type: str = ""
    error: str = ""
    warnings: list[str] = []
    is_partial: bool = False  # VictoriaMetrics says it so


class Reply(NamedTuple):
    series: list[TimeSeries]
    warnings: list[str]  # that the server sent: some of the data may be missing


class Refused(Exception):
    """The reply holds an error, in the server's words."""


class Unreadable(Exception):
    pass


def read_reply(data: bytes | bytearray, source: str, is_wanted: Callable[[str], bool]) -> Reply:
    """`is_wanted` is asked of each metric's name. A file may hold several replies, one after another."""
    start, end = found.start(1) if (found := SIGN.match(data)) else 0, data.rfind(b"}") + 1
    data = data[start:end] if start or data[end:].strip() else data
    try:
        try:
            replies = [msgspec.json.decode(data, type=_Reply)]
        except msgspec.DecodeError:
            replies = [msgspec.json.decode(part, type=_Reply) for part in _BETWEEN_REPLIES.split(data)]
        results = [result for reply in replies for result in _results(reply)]
        series = [_series(each, source) for each in results if is_wanted(each.metric.get("__name__", ""))]
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Unreadable(str(error)) from error
    warnings = [text for reply in replies for text in reply.warnings]
    return Reply(series, warnings + ["the reply is partial"] * any(reply.is_partial for reply in replies))


def _results(reply: _Reply) -> list[_Result]:
    if reply.status != "success" or reply.data is None:
        raise Refused(": ".join(filter(None, [reply.error_type, reply.error])) or "it gave no reason")
    is_lone_value = reply.data.result_type in ("scalar", "string")
    return [] if is_lone_value else msgspec.json.decode(reply.data.result, type=list[_Result] | None) or []


def _series(result: _Result, source: str) -> TimeSeries:
    numbers = bytes(result.values or result.value).translate(None, _NOT_OF_A_NUMBER)
    points = np.loadtxt(io.BytesIO(numbers), delimiter=",") if numbers else np.full(2, math.nan)
    labels = dict(result.metric)
    return TimeSeries.of(source, labels.pop("__name__", ""), labels, *points.reshape(-1, 2).T)
