"""What stands before the server: a client's Python code, and a proxy's limit on requests."""

import re
from collections.abc import Iterator

from batchscope.analysis.formats.documents.document import Document
from batchscope.records.server_log import ServerKind

_CLIENT_LIBRARY = re.compile(
    r"\b(?:import|from) (?:openai|aiohttp|httpx|requests|urllib3|tritonclient)\b|PoolManager\("
)
_SERVER_CODE = re.compile(r"\b(?:FastAPI|Flask|TritonPythonModel)\b")
_CLIENT_SETTINGS = {
    "clients": re.compile(
        r"(?:\bmax_workers|\b\w{0,12}(?:concurrency|concurrent_requests|_clients|_users)) ?= ?(\d{1,7})\b"
        r"|Semaphore\((\d{1,7})\)",
        re.IGNORECASE | re.ASCII,
    ),
    "output_tokens": re.compile(r"\bmax_(?:new_|completion_)?tokens[\"']? ?[=:] ?(\d{1,9})\b", re.ASCII),
}
# Ray Serve, old and new; Knative; nginx; uvicorn.
_PROXY_LIMIT = re.compile(
    r"(max_ongoing_requests|max_concurrent_queries|containerConcurrency|max_conns|--limit-concurrency)"
    r"[\"']?(?: ?[=:] ?| )(\d{1,7})\b",
    re.ASCII,
)


def read_neighbours(document: Document) -> None:
    text = "\n".join(line.partition("#")[0] for line in document.lines)
    if limits := [(value, line, found[1]) for found, value, line in _values(_PROXY_LIMIT, text)]:
        value, line, knob = min(limits)
        document.state(ServerKind.ANY, "", "frontend_limit", value, line)
        document.state(ServerKind.ANY, "", "frontend_knob", knob, line)
    if _CLIENT_LIBRARY.search(text) and not _SERVER_CODE.search(text):
        for name, pattern in _CLIENT_SETTINGS.items():
            if stated := [(value, line) for _, value, line in _values(pattern, text)]:
                document.state(ServerKind.ANY, "", name, *max(stated))


def _values(pattern: re.Pattern[str], text: str) -> Iterator[tuple[re.Match[str], int, int]]:
    """Each match with its number and its line. 0 means no limit."""
    line, at = 1, 0
    for found in pattern.finditer(text):
        line, at = line + text.count("\n", at, found.start()), found.start()
        if value := int(found[found.lastindex or 0]):
            yield found, value, line
