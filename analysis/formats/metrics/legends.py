"""What a series measures, by its metric's name or else by the words of its legend and its file's name."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

from batchscope.analysis.formats.metrics.scrape import Metrics
from batchscope.records.server_log import ServerKind

_REQUESTS = r"(?:(?:num(?:ber)?(?: of)?|requests?|reqs?) ){0,2}"
_PER_SECOND = r"(?:tokens? ?(?:/|per) ?s(?:ec(?:ond)?)?|throughput|tps)(?: \(?tokens ?/ ?s\)?)?"
_CONCEPTS = {
    concept: re.compile(rf"(?<![a-z\d])(?:{words})(?![a-z\d])")
    for concept, words in {
        "scheduled": rf"{_REQUESTS}running(?: requests?| reqs?)?",
        "swapped": rf"{_REQUESTS}swapped(?: requests?| reqs?)?",
        "queued": rf"{_REQUESTS}(?:waiting|queued|pending|queue (?:size|length|depth))(?: requests?| reqs?)?",
        "kv_usage": r"(?:(?:gpu )?kv(?: cache)?|gpu cache|token) (?:usage|used|utili[sz]ation)(?: perc)?",
        "prompt_rate": rf"(?:prompt|input) {_PER_SECOND}",
        "output_rate": rf"(?:token )?(?:generation|generated|gen|output) {_PER_SECOND}",
        "hit_rate": r"(?:prefix )?cache hit rat(?:e|io)",
    }.items()
}
_OF_A_TIME = re.compile(r"\b(?:time|latency|seconds|p\d\d)\b")


class Meaning(NamedTuple):
    server: ServerKind
    concept: str
    family: str
    rest: str = ""  # of a legend, which names its replica


def of_metric(name: str, labels: Mapping[str, str], known: Mapping[ServerKind, Metrics]) -> Meaning | None:
    for server, metrics in known.items():
        for family in (name.removeprefix(prefix) for prefix in metrics.prefixes if name.startswith(prefix)):
            if concept := metrics.concept_of(family, labels):
                return Meaning(server, concept, family)
    return None


def of_legend(legend: str, source: str, known: Mapping[ServerKind, Metrics]) -> Meaning | None:
    """Grafana names a file after its panel, whose legends may then name only the replicas."""
    title = re.sub(r"-data-.*", "", PurePath(source).stem)
    texts = [text.replace("_", " ").lower() for text in (legend, title)]
    for text, is_legend in zip(texts, (True, False), strict=True):
        found = {concept: match for concept, words in _CONCEPTS.items() if (match := words.search(text))}
        if _OF_A_TIME.search(text) or len(found) > 1:
            return None
        for concept, match in found.items():
            rest = legend[: match.start()] + legend[match.end() :] if is_legend else legend
            rest = re.sub(r"\(\W{0,20}\)|^value$", "", rest.strip(), flags=re.IGNORECASE).strip(" -:()[]%_")
            server = _server(match[0], texts, known)
            return Meaning(server, concept, concept, "" if rest.lower() == server else rest)
    return None


def _server(words: str, texts: list[str], known: Mapping[ServerKind, Metrics]) -> ServerKind:
    named = (server for server in known if any(server in text for text in texts))
    own = (server for server, metrics in known.items() if words in metrics.legends)
    return next(named, None) or next(own, ServerKind.ANY)
