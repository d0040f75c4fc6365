"""Triton's streaming RPC, with the tensors that TensorRT-LLM's client sends. It needs the triton extra."""

import struct
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from batchscope.errors import InputError
from batchscope.loadgen.protocols import triton
from batchscope.loadgen.protocols.base import Job, Reply, failed, merged
from batchscope.records.load import Failure

_FORMATS = {"BOOL": "?", "INT32": "i", "UINT32": "I", "INT64": "q", "UINT64": "Q", "FP32": "f"}
_REFUSALS = ("INVALID_ARGUMENT", "NOT_FOUND", "UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED")


class GrpcWire:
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
        self.request(Job("", 1, 0))  # a value of the wrong type is found before the load

    def request(self, job: Job) -> Any:
        request = service_pb2.ModelInferRequest(model_name=self._model)
        for name, value in merged(triton.inputs(job, stream=self._stream), self._extra_body).items():
            if datatype := self._datatypes.get(name):
                values = value if isinstance(value, list) else [value]
                request.inputs.add(name=name, datatype=datatype, shape=[1, len(values)])
                try:
                    request.raw_input_contents.append(b"".join(_pack(each, datatype) for each in values))
                except (struct.error, KeyError, AttributeError, OverflowError) as error:
                    raise InputError(
                        f"{value!r} does not fit the input {name}, of type {datatype}."
                    ) from error
        return request

    def decode(self, responses: list[tuple[float, Any]]) -> Reply:
        reply = Reply()
        for time_s, response in responses:
            if response.error_message:
                return failed(Failure.STREAM_ERROR, response.error_message)
            tensors = response.infer_response
            values = {
                tensor.name: _unpack(data, tensor.datatype)
                for tensor, data in zip(tensors.outputs, tensors.raw_output_contents, strict=False)
                if data and tensor.name in triton.Output.__struct_fields__
            }
            triton.read_output(triton.Output(**values), time_s, reply)
        return reply if reply.finished else failed(Failure.CUT_STREAM, "the stream held no output")


def failure_of(error: grpc.RpcError, *, had_begun: bool) -> Reply:
    code = error.code().name
    if code == "DEADLINE_EXCEEDED":
        kind = Failure.TIMEOUT
    elif had_begun:
        kind = Failure.CUT_STREAM
    else:
        kind = Failure.REFUSED if code in _REFUSALS else Failure.HTTP_ERROR
        kind = Failure.CONNECTION if code == "UNAVAILABLE" else kind
    return failed(kind, f"gRPC {code}: {error.details()}")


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
