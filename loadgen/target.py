"""Find out what a URL serves, and how to speak to it."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import aiohttp
import msgspec

from batchscope.errors import InputError, ServerError
from batchscope.loadgen.protocols.base import Wire, error_text
from batchscope.loadgen.protocols.openai import OpenAiWire
from batchscope.loadgen.protocols.triton import TritonWire
from batchscope.records.choices import WireProtocol
from batchscope.records.iteration import EngineInfo

_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=15)
_DOWN_STATUSES = (502, 503, 504)
_TRITON_MODEL = "ensemble"
_ENDPOINT = re.compile(
    r"(?P<chat>/v1/chat/completions)$|(?P<completions>/v1/completions)$|/v1$"
    r"|/v2/models/(?P<triton_model>[^/]+)(/generate|/generate_stream)?$"
)


@dataclass(frozen=True)
class Target:
    base_url: str
    protocol: WireProtocol
    model: str
    engine_info: EngineInfo | None = None  # when the server is a batchscope engine

    @property
    def wire(self) -> Wire:
        if self.protocol is WireProtocol.TRITON_GENERATE:
            return TritonWire(self.model)
        # Past EOS a model writes special tokens, whose arrival could not be timed if they were hidden.
        extras: dict[str, object] = {"skip_special_tokens": False} if self.engine_info else {}
        return OpenAiWire(self.model, chat=self.protocol is WireProtocol.OPENAI_CHAT, extras=extras)

    @property
    def prompt_vocab_size(self) -> int | None:
        """Set where prompts can go as token ids, which makes their length exact."""
        takes_ids = self.protocol is WireProtocol.OPENAI_COMPLETIONS
        return self.engine_info.vocab_size if self.engine_info and takes_ids else None


def split_url(url: str) -> tuple[str, WireProtocol | None, str | None]:
    """The server's base URL, and the protocol and model that the path names, if it does."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError("--url must be an http or https address, such as http://127.0.0.1:8000.")
    if parts.username or parts.password or parts.query:
        raise InputError("--url must not hold credentials or a query: it is stored in the run folder.")
    base = f"{parts.scheme}://{parts.netloc}"
    path = parts.path.rstrip("/")
    endpoint = _ENDPOINT.search(path)
    if not endpoint:
        return base + path, None, None
    base += path[: endpoint.start()]
    if model := endpoint["triton_model"]:
        return base, WireProtocol.TRITON_GENERATE, unquote(model)
    if endpoint["chat"]:
        return base, WireProtocol.OPENAI_CHAT, None
    return base, WireProtocol.OPENAI_COMPLETIONS if endpoint["completions"] else None, None


async def discover(
    session: aiohttp.ClientSession, url: str, protocol: WireProtocol | None, model: str | None
) -> Target:
    base, path_protocol, path_model = split_url(url)
    protocol, model = protocol or path_protocol, model or path_model
    status, body = await _get(session, f"{base}/v1/models")
    answer = f"{base}/v1/models answered {status} ({error_text(body)})"
    if status in _DOWN_STATUSES:
        raise ServerError(f"The server is not ready: {answer}.")
    listed = _first_model(body) if status == 200 else {}
    if protocol is None and not listed:
        if (await _get(session, f"{base}/v2/health/ready"))[0] != 200:
            raise InputError(f"Cannot tell what this server is: {answer}. Give --protocol and --model.")
        protocol = WireProtocol.TRITON_GENERATE
    protocol = protocol or WireProtocol.OPENAI_COMPLETIONS
    model = model or (_TRITON_MODEL if protocol is WireProtocol.TRITON_GENERATE else listed.get("id"))
    if not isinstance(model, str):
        raise InputError(f"{base}/v1/models answered {status} and named no model. Give --model.")
    try:
        info = msgspec.convert(listed.get("batchscope_engine"), EngineInfo | None)
    except msgspec.ValidationError as error:
        raise InputError(f"{base} is a batchscope engine that this version cannot read: {error}.") from error
    return Target(base, protocol, model, info)


async def _get(session: aiohttp.ClientSession, url: str) -> tuple[int, bytes]:
    try:
        async with session.get(url, timeout=_PROBE_TIMEOUT, allow_redirects=False) as response:
            return response.status, await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ServerError(f"Cannot reach {url}: {str(error) or 'no answer in time'}.") from error


def _first_model(body: bytes) -> dict[str, Any]:
    try:
        return dict(msgspec.json.decode(body)["data"][0])
    except (msgspec.DecodeError, ValueError, LookupError, TypeError):
        return {}
