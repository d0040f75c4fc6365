"""Triton's streaming RPC, with the tensors that TensorRT-LLM's client sends. It needs the triton extra."""

import struct
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from batchscope.errors import InputError
from batchscope.loadgen.protocols import triton
from batchscope.loadgen.protocols.base import Job, Reply, error_text, failed, merged
from batchscope.loadgen.protocols.bounds import Listener, endless, most_bytes, most_events
from batchscope.records.load import Failure
from batchscope.runtime import now_s

_FORMATS = {"BOOL": "?", "INT32": "i", "UINT32": "I", "INT64": "q", "UINT64": "Q", "FP32": "f"}
_COUNTS = ("INT32", "UINT32", "INT64", "UINT64")
_REFUSALS = ("INVALID_ARGUMENT", "NOT_FOUND", "UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED")


class GrpcProtocol:
    def __init__(
        self, model: str, datatypes: dict[str, str], *, stream: bool, extra_body: dict[str, Any]
    ) -> None:
        """`datatypes` has the model's inputs. Any other would be an error here, unlike over HTTP."""
        self._model, self._datatypes, self._stream, self._extra_body = model, datatypes, stream, extra_body
        needed = {
            "text_input",
            "max_tokens",
            *(name for name, value in extra_body.items() if value is not None),
        }
        if lacking := sorted(needed - datatypes.keys()):
            raise InputError(f"The model {model} has no input {lacking[0]}. It has {', '.join(datatypes)}.")
        self._request(Job("", 1, 0))  # a value of the wrong type is found before the load

    def stream(self, job: Job, max_tokens: int, listener: Listener) -> "GrpcStream":
        return GrpcStream(self._request(job), max_tokens, listener)

    def _request(self, job: Job) -> Any:
        request = service_pb2.ModelInferRequest(model_name=self._model)
        for name, value in merged(triton.inputs(job, stream=self._stream), self._extra_body).items():
            if datatype := self._datatypes.get(name):
                values = value if isinstance(value, list) else [value]
                request.inputs.add(name=name, datatype=datatype, shape=[1, len(values)])
                try:
                    request.raw_input_contents.append(b"".join(_pack(each, datatype) for each in values))
                except (struct.error, KeyError, AttributeError, OverflowError) as error:
                    raise InputError(
                        f"The value of {name} does not fit that input, of type {datatype}."
                    ) from error
        return request


class GrpcStream:
    """One request's responses. They are decoded at the end, so that none delays the next's timestamp."""

    def __init__(self, request: Any, max_tokens: int, listener: Listener) -> None:
        self.request, self._max_tokens, self._listener = request, max_tokens, listener
        self._most_events = most_events(max_tokens)
        self._left_bytes = most_bytes(max_tokens, request.ByteSize())
        self._responses: list[tuple[float, Any]] = []

    def feed(self, response: Any) -> bool:
        """Whether no more is wanted."""
        time_s = now_s()
        self._responses.append((time_s, response))
        if response.infer_response.outputs or response.error_message:
            self._listener.heard_s = time_s
        self._left_bytes -= response.ByteSize()
        return self._is_endless

    @property
    def _is_endless(self) -> bool:
        return self._left_bytes < 0 or len(self._responses) > self._most_events

    def decode(self) -> Reply:
        if self._is_endless:
            return failed(Failure.STREAM_ERROR, endless(self._max_tokens))
        reply = Reply()
        for time_s, response in self._responses:
            if response.error_message:
                return failed(Failure.STREAM_ERROR, error_text(response.error_message.encode()))
            tensors, values = response.infer_response, {}
            for tensor, data in zip(tensors.outputs, tensors.raw_output_contents, strict=False):
                if data and tensor.name in triton.Output.__struct_fields__:
                    if tensor.datatype not in (("BYTES",) if tensor.name == "text_output" else _COUNTS):
                        problem = f"malformed event: {tensor.name} is {tensor.datatype[:20]}"
                        return failed(Failure.STREAM_ERROR, problem)
                    values[tensor.name] = _unpack(data, tensor.datatype)
            triton.read_output(triton.Output(**values), time_s, reply)
        return reply if reply.finished else failed(Failure.CUT_STREAM, "the stream held no output")

    def failure_of(self, error: grpc.RpcError) -> Reply:
        code = error.code().name
        if code == "DEADLINE_EXCEEDED":
            kind = Failure.TIMEOUT
        elif self._responses:
            kind = Failure.CUT_STREAM
        else:
            kind = Failure.REFUSED if code in _REFUSALS else Failure.HTTP_ERROR
            kind = Failure.CONNECTION if code == "UNAVAILABLE" else kind
        return failed(kind, f"gRPC {code}: {error_text((error.details() or '').encode())}")


def _pack(value: Any, datatype: str) -> bytes:
    if datatype == "BYTES":
        data: bytes = value.encode()
        return struct.pack("<I", len(data)) + data
    return struct.pack("<" + _FORMATS[datatype], value)


def _unpack(data: bytes, datatype: str) -> Any:
    """The tensor's first element."""
    if datatype == "BYTES":
        return data[4 : 4 + int.from_bytes(data[:4], "little")].decode(errors="replace")
    return int.from_bytes(data[:4], "little")
