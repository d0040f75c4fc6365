"""An entry of a JSON dataset: a prompt, a chat request, a recorded conversation, or lengths from a trace."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from batchscope.errors import InputError
from batchscope.loadgen.workloads.rows import MOONCAKE_BLOCK_TOKENS, MOST_TOKENS, Message, Row
from batchscope.loadgen.workloads.traces import SECONDS, parse_time_s

_Count = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
_Time = Annotated[float, Meta(ge=0, le=1e15)]
_Ids = list[Annotated[int, Meta(ge=0, lt=1 << 32)]]
_KINDS = "prompt, input_ids, conversations, messages, turns, requests or input_length"
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(
        ("tool", "function", "observation", "function_response", "tool_response", "tool_result", "ipython"),
        "tool",
    ),
    **{role: role for role in ("system", "developer")},
}
_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "response_format")
_CANNOT_SEND = {
    **dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "media by its file's name"),
    **dict.fromkeys(("forks", "spawns", "parent_chat_id"), "conversations that branch"),
}


class _Part(Struct, gc=False):
    type: str = "text"
    text: str = ""


class _Said(Struct, gc=False):
    speaker: str | None = msgspec.field(default=None, name="from")
    role: str | None = None
    value: str | None = None
    content: str | list[_Part] | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None
    tool_call_id: str | None = None
    name: str | None = None


class _Traced(Struct, gc=False):
    """A request in Weka's traces. Its times are seconds."""

    input_tokens: _Count | None = msgspec.field(default=None, name="in")
    output_tokens: _Count | None = msgspec.field(default=None, name="out")
    hash_ids: list[int] = []
    think_time: float | None = None
    t: _Time | None = None
    requests: Any = None  # a sub-agent's


class _Entry(Struct, gc=False):
    prompt: str | None = None
    text: str | None = None
    input_ids: _Ids | None = None
    logits: _Ids | None = None  # trtllm-bench's older name for input_ids
    conversations: list[dict[str, Any]] | None = None
    messages: list[dict[str, Any]] | None = None
    system: Any = None
    role: Any = None
    # Other datasets use these names too, so they are read only where nothing else is the request.
    turns: Any = None  # AIPerf's
    requests: Any = None  # Weka's
    body: Any = None  # of a line in an OpenAI batch
    input_length: _Count | None = None
    output_tokens: _Count | None = None
    output_length: _Count | None = None
    max_completion_tokens: _Count | None = None
    max_tokens: _Count | None = None
    session_id: Any = None
    timestamp: _Time | str | None = None  # in ms, or a date and time
    delay: _Time | None = None  # in ms
    hash_ids: list[int] = []
    block_size: Annotated[int, Meta(ge=1, le=MOST_TOKENS)] | None = None
    hash_id_scope: str | None = None
    tools: list[dict[str, Any]] | str | None = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    functions: Any = None
    response_format: Any = None
    image: Any = None
    images: Any = None
    audio: Any = None
    audios: Any = None
    video: Any = None
    videos: Any = None
    forks: Any = None
    spawns: Any = None
    parent_chat_id: Any = None


_ENTRY = msgspec.json.Decoder(_Entry, strict=False)


def decode(text: Any, decoder: msgspec.json.Decoder[Any], place: str) -> Any:
    try:
        return decoder.decode(text)
    except msgspec.DecodeError as error:
        raise InputError(f"{place} is not a request in JSON: {error}.") from error
    except RecursionError:
        raise InputError(f"{place} is nested past Python's limit, of about 1,000 levels.") from None


def read_entry(text: Any, place: str) -> Row:
    """The first turn, with the later ones."""
    first, *later = _turns(decode(text, _ENTRY, place), place) or [Row()]
    first.later = tuple(later)
    return first


def _turns(entry: _Entry, place: str) -> list[Row]:
    for name, what in _CANNOT_SEND.items():
        if getattr(entry, name):
            raise InputError(f"{place} has {name}: {what} cannot be sent.")
    row = _row(entry, place)
    said = entry.messages if entry.conversations is None else entry.conversations
    if said is None and isinstance(row.prompt, str) and (entry.system or row.options):
        said = [{"role": "user", "content": row.prompt}]
    if said is not None:
        system = [{"role": "system", "content": entry.system}] if entry.system else []
        messages = [_message(each, place) for each in (*system, *said)]
        rows = _chat(messages, row, is_recorded=entry.conversations is not None)
    elif any(value is not None for value in (row.prompt, entry.prompt, entry.input_ids, entry.input_length)):
        return [row]
    elif entry.body is not None:
        return _turns(_convert(entry.body, _Entry, place), place)
    elif entry.requests is not None:
        rows = [_traced(each, entry, place) for each in _convert(entry.requests, list[_Traced], place)]
    elif entry.turns is not None:
        rows = _listed_turns(_convert(entry.turns, list[_Entry | str], place), place)
    else:
        raise InputError(f"{place} has no {_KINDS}.")
    for first in rows[:1]:
        first.session, first.options = row.session, first.options or row.options
        first.offset_s = first.offset_s if row.offset_s is None else row.offset_s
    return rows


def _convert(value: Any, kind: Any, place: str) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{place} is not a request in JSON: {error}.") from error


def _row(entry: _Entry, place: str) -> Row:
    lengths = (entry.output_tokens, entry.output_length, entry.max_completion_tokens, entry.max_tokens)
    stamp = entry.timestamp
    if isinstance(stamp, str):
        stamp = parse_time_s(stamp, place) * (1 if SECONDS.fullmatch(stamp) else 1e3)
    if isinstance(entry.tools, str):  # ShareGPT's are JSON within JSON, and may be bare functions
        listed = decode(entry.tools or "[]", msgspec.json.Decoder(list[dict[str, Any]]), f"{place}'s tools")
        entry.tools = [x if "function" in x else {"type": "function", "function": x} for x in listed]
    return Row(
        prompt=entry.input_ids or entry.logits or entry.prompt or entry.text,
        input_tokens=entry.input_length,
        output_tokens=next((length for length in lengths if length is not None), None),
        offset_s=None if stamp is None else stamp / 1e3,
        blocks=entry.hash_ids,
        block_tokens=entry.block_size or MOONCAKE_BLOCK_TOKENS,
        options={name: x for name in _OPTIONS if (x := getattr(entry, name)) not in (None, [])} or None,
        think_s=None if entry.delay is None else entry.delay / 1e3,
        session=None if entry.session_id in (None, "") else str(entry.session_id),
    )


def _traced(request: _Traced, entry: _Entry, place: str) -> Row:
    if request.requests is not None:
        raise InputError(f"{place} has a sub-agent: conversations that branch cannot be sent.")
    if request.input_tokens is None:
        raise InputError(f'{place} has a request with no "in".')
    return Row(
        input_tokens=request.input_tokens,
        output_tokens=request.output_tokens,
        offset_s=request.t,
        blocks=request.hash_ids,
        block_tokens=entry.block_size or 64,
        has_own_blocks=entry.hash_id_scope != "global",
        think_s=request.think_time and max(0.0, request.think_time),
    )


def _listed_turns(turns: list[_Entry | str], place: str) -> list[Row]:
    """Each adds to the conversation. A system's message goes with the next, and an assistant's is a reply."""
    rows, ahead = list[Row](), tuple[Message, ...]()
    for turn in (_Entry(text=each) if isinstance(each, str) else each for each in turns):
        for row in _turns(turn, place):
            if isinstance(row.prompt, str):
                message = _message({"role": turn.role or "user", "content": row.prompt}, place)
                row.messages, row.prompt = (message,), None
            elif not row.blocks:
                row.new_tokens, row.input_tokens = row.input_tokens, None
            role = row.messages[-1].role if row.messages else "user"
            if role == "assistant" and rows:
                rows[-1].reply = row.messages[-1].text
            elif role in ("user", "tool"):
                row.messages, ahead = (*ahead, *row.messages), ()
                rows.append(row)
            else:
                ahead += row.messages
    return rows


def _message(values: dict[str, Any], place: str) -> Message:
    said: _Said = _convert(values, _Said, place)
    if not (role := _ROLES.get(name := (said.speaker or said.role or "").strip().lower())):
        raise InputError(f"{place} has a message from {name[:40]!r}, which is no role that a server knows.")
    parts = said.content if isinstance(said.content, list) else [_Part(text=said.value or said.content or "")]
    calls = [msgspec.json.encode(x).decode() for x in (said.tool_calls, said.function_call) if x]
    text, has_media = _lines([*(part.text for part in parts), *calls]), any(x.type != "text" for x in parts)
    if role == "tool" and not (said.tool_call_id or (name == "function" and said.name)):
        return Message("user", text)  # servers refuse a result that names no call
    is_more = has_media or calls or said.name or said.tool_call_id
    whole = values | {"role": name if name == "function" else role} if is_more and said.role else None
    return Message(role, text, whole, has_media)


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def _chat(messages: Sequence[Message], row: Row, *, is_recorded: bool) -> list[Row]:
    """One that ends with a reply is a record, whose replies are each asked for. Others are one request."""
    if not any(message.role == "user" and (message.text or message.has_media) for message in messages):
        return []
    if not (is_recorded or messages[-1].role == "assistant"):
        row.prompt, row.messages = None, tuple(messages)
        return [row]
    rows, new = list[Row](), list[Message]()
    for message in messages:
        if message.role == "assistant" and any(each.role in ("user", "tool") for each in new):
            calls = {
                x: call for x in ("tool_calls", "function_call") if (call := (message.whole or {}).get(x))
            }
            rows.append(Row(messages=tuple(new), reply=message.text, calls=calls or None))
            new = []
        else:
            new.append(message)
    rows += [Row(messages=tuple(new))] * any(each.role in ("user", "tool") for each in new)
    for each in rows:
        each.output_tokens = row.output_tokens
    return rows
