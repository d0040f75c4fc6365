"""Read a block of the built-in engine's own step lines at once. Any other block is left to the scanner."""

import itertools
from operator import attrgetter

import msgspec

from batchscope.analysis.servers.builtin_log import BuiltinReader, Count, Step
from batchscope.records.server_log import Sample


class WholeStep(Step, kw_only=True, gc=False):
    iteration: Count
    active_requests: Count
    kv_blocks_used: Count


_DECODER = msgspec.json.Decoder(WholeStep)
_START = b'{"iteration":'
_LIMITS = attrgetter("max_batch_size", "max_num_tokens", "tokens_per_block")
_HEIGHTS = ("active_requests", "waiting_requests", "scheduled_requests", "kv_blocks_used")
_SPIKE_STEPS = 512


def decode_block(block: bytes) -> list[WholeStep] | None:
    """None unless it is consecutive steps of one engine, a line each, as the engine wrote them."""
    if not block.startswith(_START) or not block.endswith(b"}\n"):
        return None
    try:
        steps = _DECODER.decode_lines(block)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    first, last = steps[0], steps[-1]
    is_one_run = [step.iteration for step in steps] == list(
        range(first.iteration, first.iteration + len(steps))
    )
    is_plain = len(steps) == block.count(b"\n")
    return steps if is_one_run and is_plain and _LIMITS(first) == _LIMITS(last) else None


def add_steps(reader: BuiltinReader, steps: list[WholeStep], first_line: int) -> None:
    def build(start: int, end: int) -> list[Sample]:
        """Indices count from the second step."""
        return [reader.sample_of(steps[1 + at], first_line + 1 + at) for at in range(start, end)]

    first = reader.sample_of(steps[0], first_line)
    track = reader.add("", first, steps[0])
    if track.last is first:
        track.add_many(len(steps) - 1, build, _extremes(steps[1:]))
    else:  # a second copy of the log
        for sample, step in zip(build(0, len(steps) - 1), itertools.islice(steps, 1, None), strict=True):
            reader.add("", sample, step)
    reader.collector.bound()


def _extremes(steps: list[WholeStep]) -> set[int]:
    found = set()
    for name in _HEIGHTS:
        column = list(map(attrgetter(name), steps))
        for start in range(0, len(column), _SPIKE_STEPS):
            part = column[start : start + _SPIKE_STEPS]
            found |= {start + part.index(max(part)), start + part.index(min(part))}
    return found
