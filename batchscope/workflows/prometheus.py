"""Ask a Prometheus server, or one with its API, for the serving jobs' series over a time."""

import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from urllib.parse import urlencode

import msgspec

from batchscope.analysis.formats import gpus
from batchscope.analysis.formats.metrics import histograms, ranges, replies
from batchscope.analysis.formats.metrics.engines import MOST_ENGINES
from batchscope.analysis.formats.metrics.scrape import CPU, HISTOGRAMS, STARTED, Metrics
from batchscope.analysis.formats.metrics.time_series import Matcher, TimeSeries, usual_gap
from batchscope.analysis.servers import METRICS
from batchscope.errors import InputError, ServerError
from batchscope.loadgen.address import LARGEST_REPLY_BYTES, Address
from batchscope.workflows.source_options import spell_range

Labels = dict[str, str]
_SIGNS = ("scheduled", "healthy", "stage_total_us")  # concepts that show a serving job
_MOST_POINTS, _FEWEST_POINTS = 10_000, 8  # of a series in a page. Prometheus allows 11,000
_PAGE_SAMPLES, _SERIES_EACH = 1_000_000, 80
_TOO_MUCH = re.compile(r"(?i)too many|exceed|limit|resolution|too large|timed? ?out")
_USUAL_INTERVAL_S = 15
_TIMEOUT_S = 120
_RETRY_PAUSES_S = (1, 3)
_USER_INTERFACE = re.compile(r"/(?:graph|query|api/v1(?:/query(?:_range)?)?)$")
_HINTS = {
    (
        401,
        403,
    ): " Name its token's variable with --api-key-env, and a tenant with --header 'X-Scope-OrgID: NAME'.",
    (
        301,
        302,
        307,
        308,
        404,
    ): " Give the address under which /api/v1/query is served. Redirects are not followed.",
}


class _TooMuch(InputError):
    """A smaller question may be answered."""


class _SeriesList(msgspec.Struct):
    data: list[Labels] | None = None
    warnings: list[str] = []


class Prometheus:
    def __init__(self, address: Address, matchers: Sequence[Matcher]) -> None:
        path = _USER_INTERFACE.sub("", address.parts.path)
        query = address.query * (path == address.parts.path)
        self.address = replace(address, parts=address.parts._replace(path=path), query=query)
        self._matchers = matchers
        self.warnings: list[str] = []

    def answers(self) -> bool:
        status, body = self._get("query", {"query": "1"})
        return status == 200 and bool(replies.SIGN.match(body))

    def read(self, start_s: float, end_s: float) -> list[TimeSeries]:
        self.warnings, end_s = [], min(end_s, time.time())
        if start_s >= end_s:
            raise InputError("--since is in the future. A date with no zone is taken as UTC.")
        found = self._list(_selector(_names(METRICS.values(), _SIGNS), self._matchers), start_s, end_s)
        if not found:
            only = f" with {', '.join(map(str, self._matchers))}" * bool(self._matchers)
            raise InputError(
                f"{self.address.url} has no series of a known server{only} {spell_range(start_s, end_s)}. "
                f"Check that it scrapes the servers, and widen --since.{self._warned}"
            )
        if len(found) > MOST_ENGINES:
            raise InputError(
                f"{self.address.url} has over {MOST_ENGINES:,} engines and models in that time, which is the "
                "limit. Choose a deployment with --label, or a shorter time."
            )
        names = {labels.get("__name__", "") for labels in found}
        servers = [each for each in METRICS.values() if names & {*_names([each], _SIGNS)}]
        jobs = [*self._matchers, _one_of("job", (labels.get("job", "") for labels in found))]
        leading = _selector(names, jobs)
        span_s = end_s - start_s
        step_s = max(self._interval_s(leading, start_s, end_s), ranges.step_for(span_s, len(found)))

        def ask(query: str, step_s: float) -> list[TimeSeries]:
            return self._ask_in_pages(query, start_s, end_s, math.ceil(step_s), len(found))

        series = ask(_selector([*_names(servers), CPU, STARTED, f"sglang:{CPU}"], jobs), step_s)
        if not series:
            raise InputError(
                f"{self.address.url} lists serving jobs, but gave no points of them "
                f"{spell_range(start_s, end_s)}.{self._warned}"
            )
        series += (replace(each, name=ranges.SCRAPED_AT) for each in ask(f"timestamp({leading})", step_s))
        counts = _names(servers, [count for _, count in HISTOGRAMS.values()])
        if buckets := [name.removesuffix("_count") + histograms.BUCKET for name in counts]:
            series += ask(_selector(buckets, jobs), max(step_s, span_s * len(found) / histograms.MOST_ROWS))
        fields = [gpus.DCGM_PREFIX + field for field in gpus.DCGM_FIELDS]
        if cards := _used_by(found, self._list(_selector(fields[:1], []), start_s, end_s)):
            exporters = [_one_of("instance", (labels.get("instance", "") for labels in cards))]
            series += ask(
                _selector(fields, exporters), max(step_s, span_s * len(cards) / gpus.MOST_GPU_SAMPLES)
            )
        return series

    def _list(self, selector: str, start_s: float, end_s: float) -> list[Labels]:
        body = self._ask("series", {"match[]": selector, "start": start_s, "end": end_s})
        try:
            listed = msgspec.json.decode(body, type=_SeriesList)
        except (msgspec.DecodeError, RecursionError) as error:
            raise self._not_prometheus() from error
        self._warn(listed.warnings)
        return listed.data or []

    def _interval_s(self, selector: str, start_s: float, end_s: float) -> float:
        """Between scrapes, from the last few as they were taken."""
        last = self._series(self._ask("query", {"query": f"{selector}[5m]", "time": end_s}))
        gaps_s = [round(gap_s) for each in last if (gap_s := usual_gap(each.times_s))]
        return max(1, min(gaps_s, default=min(_USUAL_INTERVAL_S, (end_s - start_s) / _MOST_POINTS * 10)))

    def _ask_in_pages(
        self, query: str, start_s: float, end_s: float, step_s: int, engines: int
    ) -> list[TimeSeries]:
        points = max(_FEWEST_POINTS, min(_MOST_POINTS, _PAGE_SAMPLES // (_SERIES_EACH * engines)))
        series: list[TimeSeries] = []
        start_s = (
            round(end_s, 3) - (end_s - start_s) // step_s * step_s
        )  # so that the last point is the latest
        while start_s < end_s + step_s / 2:
            last_s = min(round(end_s, 3), start_s + (points - 1) * step_s)
            page = {"query": query, "start": f"{start_s:.3f}", "end": f"{last_s:.3f}", "step": step_s}
            try:
                series += self._series(self._ask("query_range", page))
            except _TooMuch:
                if (points := round((last_s - start_s) / step_s) // 2) < _FEWEST_POINTS:
                    raise
            else:
                start_s = last_s + step_s
        return series

    def _series(self, body: bytes) -> list[TimeSeries]:
        try:
            series, warnings = replies.read_reply(body, self.address.url, lambda _: True)
        except replies.Refused as error:
            is_its_own = str(error).startswith(("internal", "unavailable", "timeout"))
            raise (ServerError if is_its_own else InputError)(
                f"{self.address.url} answered with an error: {self._quote(str(error))}"
            ) from None
        except replies.Unreadable:
            raise self._not_prometheus() from None
        self._warn(warnings)
        return series

    def _ask(self, route: str, parameters: Mapping[str, object]) -> bytes:
        status, body = self._get(route, parameters)
        for pause_s in _RETRY_PAUSES_S:  # a long read must not be lost to one busy moment
            if status in (429, 502, 503, 504):
                time.sleep(pause_s)
                status, body = self._get(route, parameters)
        if len(body) >= LARGEST_REPLY_BYTES:
            raise _TooMuch(f"{self.address.url} gives too large a reply. Choose a deployment with --label.")
        if status == 200:
            return body
        try:
            replies.read_reply(body, "", lambda _: False)
            said = ""
        except replies.Refused as error:
            said = str(error)
        except replies.Unreadable:
            said = body[:2000].decode(errors="replace") * (not body.lstrip().startswith(b"<"))
        hint = next((hint for statuses, hint in _HINTS.items() if status in statuses), "")
        message = (
            f"{self.address.url} answered {status}{f': {self._quote(said)}' * bool(said.strip())}.{hint}"
        )
        if status in (400, 413, 422) and _TOO_MUCH.search(said):
            raise _TooMuch(message)
        raise (ServerError if status >= 500 or status == 429 else InputError)(message)

    def _get(self, route: str, parameters: Mapping[str, object]) -> tuple[int, bytes]:
        return self.address.get(f"/api/v1/{route}", _TIMEOUT_S, urlencode(parameters))

    def _warn(self, warnings: list[str]) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *map(self._quote, warnings)]))

    @property
    def _warned(self) -> str:
        return "".join(f" It warned: {each}." for each in self.warnings[:3])

    def _quote(self, text: str) -> str:
        return " ".join(self.address.redact(text[:4000]).split())[:300].rstrip(".")

    def _not_prometheus(self) -> ServerError:
        return ServerError(f"{self.address.url} gave a reply that is cut short, or is not Prometheus's.")


def _names(servers: Iterable[Metrics], concepts: Sequence[str] | None = None) -> list[str]:
    return [
        prefix + name.partition("/")[0]
        for server in servers
        for name, concept in server.concepts.items()
        if concepts is None or concept in concepts
        for prefix in server.prefixes
    ]


def _one_of(label: str, values: Iterable[str]) -> Matcher:
    escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", value) for value in sorted(set(values)))
    return Matcher(label, "=~", "|".join(escaped))


def _selector(names: Iterable[str], matchers: Sequence[Matcher]) -> str:
    return f"{{{','.join(map(str, [_one_of('__name__', names), *matchers]))}}}"


def _used_by(engines: list[Labels], cards: list[Labels]) -> list[Labels]:
    """The GPUs that share an id, a pod or a machine with an engine. A cluster has many more."""

    def places(labels: Labels) -> set[str]:
        named = {labels.get(name, "") for name in ("pod", "exported_pod", "UUID", "node", "Hostname")}
        return (named | {labels.get("instance", "").rpartition(":")[0]}) - {""}

    known = {place for labels in engines for place in places(labels)}
    return [labels for labels in cards if places(labels) & known]
