"""Reach Triton over gRPC. It needs the triton extra."""

from pathlib import Path
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from batchscope.errors import InputError, ServerError
from batchscope.loadgen.address import HOW_TO_PASS_A_KEY, Address
from batchscope.loadgen.protocols.bounds import LARGEST_REPLY_BYTES

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", LARGEST_REPLY_BYTES),
]
_PROBE_TIMEOUT_S = 15


def open_channel(address: Address, api: Any = grpc) -> tuple[Any, Any]:
    """The channel and its stub. `api` is grpc or grpc.aio."""
    if address.tls:
        roots = Path(address.ca_file).read_bytes() if address.ca_file else None
        channel = api.secure_channel(address.parts.netloc, grpc.ssl_channel_credentials(roots), _OPTIONS)
    else:
        channel = api.insecure_channel(address.parts.netloc, _OPTIONS)
    return channel, service_pb2_grpc.GRPCInferenceServiceStub(channel)


def metadata_of(address: Address) -> tuple[tuple[str, str], ...]:
    return tuple((name.lower(), value) for name, value in address.headers.items())


def describe_model(address: Address, names: list[str]) -> tuple[str, dict[str, str], bool]:
    """The first of the models that is there, its inputs' types, and whether the server is a simulator."""
    channel, stub = open_channel(address)
    options = {"timeout": _PROBE_TIMEOUT_S, "metadata": metadata_of(address)}
    with channel:
        try:
            server = stub.ServerMetadata(service_pb2.ServerMetadataRequest(), **options)
        except grpc.RpcError as error:
            details = address.redact(error.details()).rstrip(".")
            if error.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                raise ServerError(f"Cannot reach {address.url}: {details}.") from error
            hint = f" {HOW_TO_PASS_A_KEY}" * (error.code().name in ("UNAUTHENTICATED", "PERMISSION_DENIED"))
            raise InputError(f"{address.url} answered {error.code().name}: {details}.{hint}") from error
        reason = ""
        for name in names:
            try:
                model = stub.ModelMetadata(service_pb2.ModelMetadataRequest(name=name), **options)
            except grpc.RpcError as error:
                reason = reason or address.redact(error.details())
                continue
            return name, {x.name: x.datatype for x in model.inputs}, "simulated" in server.extensions
    raise InputError(f"{address.url} has no model {' or '.join(names)} ({reason}). Give --model.")
