"""Find out what a URL serves, and how to speak to it."""

import re
from importlib.util import find_spec
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from batchscope.errors import InputError, ServerError
from batchscope.extras import install_command
from batchscope.loadgen.address import HOW_TO_PASS_A_KEY, Address, parse_url
from batchscope.loadgen.protocols.base import error_text
from batchscope.records.choices import WireProtocol
from batchscope.records.iteration import EngineInfo
from batchscope.records.server_log import ServerKind
from batchscope.records.settings import LoadSettings

NO_REDIRECTS = "Redirects are not followed, so that a key goes nowhere else. Give the final address as --url."
_DOWN_STATUSES, _TOO_MANY = (502, 503, 504), 429
_TRITON_MODELS = ["ensemble", "tensorrt_llm_bls"]
_OWNERS = {
    "batchscope": ServerKind.BATCHSCOPE,
    "llamacpp": ServerKind.LLAMACPP,
    "sglang": ServerKind.SGLANG,
    "tensorrt_llm": ServerKind.TRTLLM,
    "vllm": ServerKind.VLLM,
}
_ENDPOINTS = {
    r"/v1/chat/completions": WireProtocol.OPENAI_CHAT,
    r"/v1/completions": WireProtocol.OPENAI_COMPLETIONS,
    r"/v2/models/(?P<model>[^/]+)(/versions/\d+)?(/generate|/generate_stream)?": WireProtocol.TRITON_GENERATE,
    r"/generate(_stream)?": WireProtocol.TGI,
    r"/v1(/models)?": None,
}


class Target(msgspec.Struct, frozen=True, kw_only=True):
    base_url: str
    protocol: WireProtocol
    model: str
    server: ServerKind | None = None
    simulated: bool = False
    engine_info: EngineInfo | None = None  # when the server is a batchscope engine
    is_locked: bool = False  # it would not list its models for our key, so its kind is unknown
    listing: dict[str, Any] = {}  # what it says of the model that it serves
    datatypes: dict[str, str] = {}  # of the model's inputs, over gRPC

    @property
    def takes_token_ids(self) -> bool:
        return self.protocol is WireProtocol.OPENAI_COMPLETIONS


def split_url(url: str) -> tuple[str, WireProtocol | None, str | None]:
    """The server's base URL, and the protocol and model that the path names, if it does."""
    parts = parse_url(url)
    if parts.scheme.startswith("grpc"):
        return parts._replace(path="").geturl(), WireProtocol.TRITON_GRPC, unquote(parts.path[1:]) or None
    for pattern, protocol in _ENDPOINTS.items():
        if found := re.search(pattern + "$", parts.path):
            model = found.groupdict().get("model")
            return (
                parts._replace(path=parts.path[: found.start()]).geturl(),
                protocol,
                model and unquote(model),
            )
    return parts.geturl(), None, None


def discover(url: str, load: LoadSettings) -> Target:
    base, path_protocol, path_model = split_url(url)
    protocol, model = load.protocol or path_protocol, load.model or path_model
    address = Address.of(base, load)
    if protocol is WireProtocol.TRITON_GRPC:
        return _over_grpc(address, model)
    if path_protocol is WireProtocol.TRITON_GRPC:
        raise InputError(f"{base} is a gRPC address, and --protocol {protocol} needs an HTTP one.")
    status, body = address.get("/v1/models")
    answer = f"{base}/v1/models answered {status} ({address.redact(error_text(body))})"
    if status in _DOWN_STATUSES:
        raise ServerError(f"The server is not ready: {answer}.")
    if 300 <= status < 400 and not (protocol and model):
        raise InputError(f"{base}/v1/models answered {status}. {NO_REDIRECTS}")
    if status == _TOO_MANY and not (protocol and model):
        raise ServerError(f"The server is turning requests away: {answer}.")
    if status in (401, 403) and not (protocol and model):
        raise InputError(f"{answer}. {HOW_TO_PASS_A_KEY}")
    listed = _listed_model(_object(status, body), model)
    server = _OWNERS.get(str(listed.get("owned_by")))
    if server is None and "max_concurrent_requests" in (tgi := _object(*address.get("/info"))):
        server, protocol, model = ServerKind.TGI, protocol or WireProtocol.TGI, model or tgi.get("model_id")
    is_locked = status in (
        401,
        403,
    )  # and its health route, which many servers have, says nothing of its kind
    if server is None and not is_locked and _is_ollama(address):
        server = ServerKind.OLLAMA
    if server is None and not (listed or is_locked) and address.get("/v2/health/ready")[0] == 200:
        server, protocol = ServerKind.TRITON, protocol or WireProtocol.TRITON_GENERATE
    if protocol is None and not listed:
        raise InputError(f"Cannot tell what this server is: {answer}. Give --protocol and --model.")
    if protocol is WireProtocol.TRITON_GENERATE and model is None:
        there = (name for name in _TRITON_MODELS if address.get(f"/v2/models/{quote(name)}")[0] == 200)
        model = next(there, _TRITON_MODELS[0])
    model = model or listed.get("id") or ("tgi" if protocol is WireProtocol.TGI else None)
    if not isinstance(model, str):
        raise InputError(f"{answer} and named no model. Give --model.")
    try:
        info = msgspec.convert(listed.get("batchscope_engine"), EngineInfo | None)
    except msgspec.ValidationError as error:
        raise InputError(f"{base} is a batchscope engine that this version cannot read: {error}.") from error
    return Target(
        base_url=base,
        protocol=protocol or WireProtocol.OPENAI_COMPLETIONS,
        model=model,
        server=server,
        simulated=bool(info and info.simulated),
        engine_info=info,
        is_locked=is_locked,
        listing={key: listed[key] for key in ("id", "root", "max_model_len") if key in listed},
    )


def _is_ollama(address: Address) -> bool:
    """Its models are owned by whoever published them. Front ends for it copy its /api routes."""
    return address.get("/") == (200, b"Ollama is running")


def _over_grpc(address: Address, model: str | None) -> Target:
    if not (find_spec("tritonclient") and find_spec("grpc")):
        raise InputError(f"triton-grpc needs the triton extra. Run: {install_command('triton')}")
    from batchscope.loadgen.grpc_channel import describe_model

    model, datatypes, simulated = describe_model(address, [model] if model else _TRITON_MODELS)
    return Target(
        base_url=address.url,
        protocol=WireProtocol.TRITON_GRPC,
        model=model,
        server=ServerKind.BATCHSCOPE if simulated else ServerKind.TRITON,
        simulated=simulated,
        datatypes=datatypes,
    )


def _object(status: int, body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any]) if status == 200 else {}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return {}


def _listed_model(listing: dict[str, Any], name: str | None) -> dict[str, Any]:
    data = listing.get("data")
    models = [model for model in data if isinstance(model, dict)] if isinstance(data, list) else []
    return next((model for model in models if model.get("id") == name), models[0] if models else {})
