"""What the front end and the core process tell each other: msgpack, each message behind its length."""

import struct

import msgspec

from batchscope.engine.core import Step
from batchscope.engine.scheduling.request import Request
from batchscope.records.iteration import EngineInfo

LENGTH = struct.Struct("<I")


class Commands(msgspec.Struct):
    submit: list[Request] = []
    abort: list[int] = []


class Ready(msgspec.Struct, tag=True):
    info: EngineInfo
    tokenizer_folder: str | None
    eos_token_ids: frozenset[int]


class Failed(msgspec.Struct, tag=True):
    message: str
    bad_input: bool


class Stepped(msgspec.Struct, tag=True):
    step: Step


class Idle(msgspec.Struct, tag=True):
    """No request is left. No step follows the last abort, so the gauges need telling."""

    kv_blocks_free: int


class Stalled(msgspec.Struct, tag=True, kw_only=True):
    """The gauges of a step that never ends, under the names that Iteration gives them."""

    active_requests: int
    scheduled_requests: int
    waiting_requests: int
    context_requests: int
    generation_requests: int
    kv_blocks_free: int
    kv_blocks_reserved: int


Progress = Stepped | Idle | Stalled
Event = Ready | Failed | Progress


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
