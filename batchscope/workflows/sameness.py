"""Whether work that is resumed would measure the same thing: by what can be read, and by timing it again."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import msgspec

from batchscope.records.load import Level, RequestRecord

Fingerprints = dict[str, str]  # by what a message calls each thing
DATASET = "the dataset"
_DIGEST = "#"
_SECRET_DIGITS = 4  # enough to notice a change, and too few to check a guess at a key
_LARGEST_DIGESTED_BYTES = 1 << 24
_POOL_DRIFT = 1.1  # a pool follows the memory that is free, and so differs a little at each start
# The factor and the milliseconds by which a time must have moved. TTFT is the noisier.
_LATENCY_CHANGE, _TTFT_CHANGE = (1.15, 10), (2, 50)


def digest(value: object, *, is_secret: bool = False) -> str:
    whole = hashlib.sha256(msgspec.json.encode(value)).hexdigest()
    return _DIGEST + whole[: _SECRET_DIGITS if is_secret else 16]


def of_files(paths: Iterable[Path]) -> Fingerprints:
    """Weights are told by their size and date."""
    found = {}
    for path in paths:
        status = path.stat()
        is_small = status.st_size <= _LARGEST_DIGESTED_BYTES
        contents = path.read_bytes() if is_small else (status.st_size, status.st_mtime_ns)
        found[f"the file {path.name}"] = digest(contents)
    return found


def describe_difference(before: Mapping[str, object], after: Mapping[str, object]) -> str | None:
    """Of the first thing that both know, and that differs."""
    for name in filter(after.__contains__, before):
        was, now = before[name], after[name]
        if name in ("kv_tokens", "kv_blocks") and isinstance(was, int) and isinstance(now, int):
            now = was if max(was, now) <= _POOL_DRIFT * min(was, now) else now
        if was != now:
            return (
                f"{name} has changed"
                if str(was).startswith(_DIGEST)
                else f"{name} was {was}, and is now {now}"
            )
    return None


class Timing(NamedTuple):
    latency_ms: float
    ttft_ms: float  # 0 without streaming

    @classmethod
    def of_level(cls, level: Level) -> "Timing":
        return cls(level.latency_ms.mean or 0, level.ttft_ms.mean or 0)

    @classmethod
    def of_first(cls, count: int, records: Iterable[RequestRecord]) -> "Timing":
        times = sorted((x.start_s, x.end_s, next(iter(x.chunks_ms), 0)) for x in records if not x.failure)[
            :count
        ]
        return cls(fmean(end_s - start_s for start_s, end_s, _ in times) * 1e3, fmean(x[2] for x in times))

    def describe_change(self, now: "Timing") -> str | None:
        changes = zip(("latency", "TTFT"), self, now, (_LATENCY_CHANGE, _TTFT_CHANGE), strict=True)
        for name, was_ms, now_ms, (factor, least_ms) in changes:
            if max(was_ms, now_ms) > factor * min(was_ms, now_ms) and abs(now_ms - was_ms) > least_ms:
                return f"mean {name} was {was_ms:,.0f} ms, and is now {now_ms:,.0f} ms"
        return None
