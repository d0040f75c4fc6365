"""What a log collector put around a server's line, as fields: of JSON, of CSV, or the words before it."""

import csv
import functools
import json
import re
from collections.abc import Iterator, Sequence

from batchscope.analysis.formats.normalize import normalize

Fields = dict[str, str]
WORD, NUMBER = "word ", "number "  # begin the keys of what has only a position

CLOCK = re.compile(r"(?:\d{4}-\d\d-\d\dT)?(?<!\d)\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?", re.ASCII)
# Where the servers' own part of a line begins, at the latest.
_OWN = re.compile(
    r"\((?:(?i:APIServer)|Engine|(?:Vllm|Ray)?Worker)|\[?\b[\w/-]{1,80}\.(?:py|cc|cpp|rs|go):\d|\[TRT-LLM\]|\[TensorRT"
    r"|\b[IWE]\d{4} |\b(?:slot|srv|que) +\w+:|\[GIN\]|\bEngine \d|\b\d{1,6} Engines|\b\w{1,40}\{"
    r"|\btext_generation"
    r"|\d\.\d\d\.\d{3}\.\d{3} |\[[\d: /.,-]{8,30}(?:[A-Z_]{2,8}\d{1,3}|gpu)|\[rank\d|\d%\|"
)
_TOKEN = re.compile(
    r'(?P<key>[A-Za-z_][\w.-]{0,80})="?(?P<value>[^\s",;{}()\]]*)'
    r"|(?:^\s*(?:\[(?=\d{4}))?|(?<=\w)\[)(?P<number>\d{1,7})(?:\]|: )"  # a task, a port, or a pid
    r"|(?P<word>[\w./@-]+)"
)
_NO_NAME = re.compile(
    r"(?i)info|warn(?:ing)?|error|debug|critical|trace|std(?:out|err)|[a-z]|[ap]m|utc|gmt|true|false|none"
    r"|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun"
    r"|\S*\.py|\d{8,}|(?!\d+$|\d+(?:\.\d+){3}(?::\d+)?$)[\W\d_]*"
)
_ROTATED = re.compile(r"(?<=\.log)(?:\.\d{1,2}|[.-]\d{4}-?\d\d-?\d\d[\d-]{0,12})(?:\.[a-z]\w{1,2})?$")
_CELL_START = re.compile(r'(?:^|([,;]))"')
_HEADING = re.compile(r"[^\d,][^,]{0,79}")
_OBJECT = re.compile(r'\{\s*"')
_LONGEST_HEAD, _LONGEST_VALUE, _LONGEST_LINE = 2000, 200, 1 << 16
_DEEPEST = 3


@functools.cache
def finder_of(marker: str) -> re.Pattern[str]:
    return re.compile(r"""[\s\\"']{0,8}""".join(map(re.escape, normalize(marker))))


def fields_of(line: str, marker: str, header: Sequence[str] = (), depth: int = 0) -> Fields:
    """`marker` is in the server's own part. Times, levels and the like are left out."""
    line, finder = line[:_LONGEST_LINE], finder_of(marker)
    head = line[: found.start()] if (found := finder.search(line)) else line
    brace = _OBJECT.search(head)
    for before, parts in (
        ("", _cells(line, head, header)),
        (head[: brace.start()] if brace else "", _leaves(line, brace)),
    ):
        message = next((key for key, value in parts.items() if finder.search(value)), None)
        if message is not None and depth < _DEEPEST:
            inner = fields_of(parts.pop(message), marker, (), depth + 1)
            fields = _words(before) | {f"{message}.{key}": value for key, value in inner.items()}
            for key, value in parts.items():
                if value.startswith("{"):  # a set of labels
                    fields |= _words(value) if "=" in value else _named(_leaves(value, _OBJECT.match(value)))
                else:
                    fields |= _named({key: value})
            return fields
    return _words(head[: brace.start()] if brace else head)


def without_rotation(name: str) -> str:
    return _ROTATED.sub("", name)


def _named(parts: Fields) -> Fields:
    return {
        key: without_rotation("_".join(value.strip("\"'").split()))
        for key, value in parts.items()
        if len(value) <= _LONGEST_VALUE and not _NO_NAME.fullmatch(value) and not CLOCK.search(value)
    }


def _words(head: str) -> Fields:
    head = head[:_LONGEST_HEAD]
    head = CLOCK.sub(" ", head[: own.start()] if (own := _OWN.search(head)) else head)
    fields: Fields = {}
    count = 0
    for key, value, number, word in _TOKEN.findall(head):
        if key:
            fields |= _named({key: value})
        elif number:
            fields.setdefault(f"{NUMBER}1", number)
        elif not word.isdigit() and not _NO_NAME.fullmatch(word):
            count += 1
            fields[f"{WORD}{count}"] = without_rotation(word[:_LONGEST_VALUE].removeprefix("pod/"))
    return fields


def _cells(line: str, head: str, header: Sequence[str]) -> Fields:
    """A line has commas, so its cell is quoted, unless tabs or semicolons set it apart."""
    quoted = _CELL_START.search(head) if not line.lstrip().startswith("{") else None
    sure = "\t" * ("\t" in line) + ((quoted[1] or ",;") if quoted else "")
    for delimiter in sure + ";" * (";" in line):
        cells = _split(line, delimiter)
        names = _names(tuple(header), delimiter).get(len(cells))
        if len(cells) > 1 and (names or delimiter in sure):
            return dict(zip(names or (f"cell.{WORD}{n}" for n in range(len(cells))), cells, strict=True))
    return {}


@functools.lru_cache(maxsize=8)
def _names(header: tuple[str, ...], delimiter: str) -> dict[int, list[str]]:
    """By their count. Titles may stand above them, and units below."""
    rows = (_split(line, delimiter) for line in reversed(header))
    return {len(row): row for row in rows if len({*filter(_HEADING.fullmatch, row)}) == len(row)}


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True), [])
    except csv.Error:
        return []


def _leaves(line: str, brace: re.Match[str] | None) -> Fields:
    try:
        return dict(_flattened(json.JSONDecoder().raw_decode(line, brace.start())[0], "")) if brace else {}
    except (ValueError, RecursionError):
        return {}


def _flattened(node: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _flattened(value, f"{path}.{key}".lstrip("."))
    elif isinstance(node, list):  # of tags
        tags = (each.partition(":") for each in node if isinstance(each, str))
        yield from ((f"{path}.{name}", value) for name, _, value in tags if value)
    elif isinstance(node, str | int):
        yield path, str(node)
