"""The ensemble's inputs and outputs as the tensors of Triton's gRPC messages."""

import struct
from typing import Any

from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.engine.server.ensemble import INPUT_TYPES, LIST_INPUTS, NAME, OUTPUT_TYPES, Outputs

_NUMBERS = {
    "BOOL": struct.Struct("<?"),
    "INT32": struct.Struct("<i"),
    "UINT64": struct.Struct("<Q"),
    "FP32": struct.Struct("<f"),
}
_TYPED_FIELDS = {
    "BOOL": "bool_contents",
    "INT32": "int_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "BYTES": "bytes_contents",
}
_LENGTH = struct.Struct("<I")  # before each element of a raw BYTES tensor


def read_inputs(request: Any) -> dict[str, Any]:
    """The values in a ModelInferRequest, by name."""
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise RequestRefused(
            f"The request has {len(request.inputs)} inputs and {len(raw)} raw_input_contents."
        )
    values: dict[str, Any] = {}
    for index, tensor in enumerate(request.inputs):
        if tensor.name in values:
            raise RequestRefused(f"Input {tensor.name!r} is given twice.")
        _check_header(tensor)
        elements = _read_elements(tensor, raw[index] if raw else None)
        values[tensor.name] = elements if tensor.name in LIST_INPUTS else elements[0]
    return values


def wanted_outputs(request: Any) -> set[str]:
    """A request that names none wants all."""
    names = {output.name for output in request.outputs}
    if unknown := names - OUTPUT_TYPES.keys():
        raise RequestRefused(f"{NAME} has no output {min(unknown)!r}. It has {', '.join(OUTPUT_TYPES)}.")
    return names or set(OUTPUT_TYPES)


def write_outputs(response: Any, outputs: Outputs, wanted: set[str]) -> None:
    """Into a ModelInferResponse; raw, because tritonclient reads numbers in no other form."""
    for name, value in outputs.items():
        if name not in wanted:
            continue
        response.outputs.add(name=name, datatype=OUTPUT_TYPES[name], shape=[1])
        if isinstance(value, str):
            text = value.encode()
            response.raw_output_contents.append(_LENGTH.pack(len(text)) + text)
        else:
            response.raw_output_contents.append(_NUMBERS[OUTPUT_TYPES[name]].pack(value))


def _check_header(tensor: Any) -> None:
    name, shape = tensor.name, list(tensor.shape)
    if name not in INPUT_TYPES:
        raise RequestRefused(f"{NAME} has no input {name!r}. It has {', '.join(INPUT_TYPES)}.")
    if tensor.datatype != INPUT_TYPES[name]:
        raise RequestRefused(f"Input {name!r} must be {INPUT_TYPES[name]}, not {tensor.datatype!r}.")
    is_list = name in LIST_INPUTS
    if len(shape) != 2 or shape[0] != 1 or not (is_list or shape[1] == 1):
        raise RequestRefused(f"Input {name!r} must have the shape [1, {'n' if is_list else 1}], not {shape}.")


def _read_elements(tensor: Any, raw: bytes | None) -> list[Any]:
    name, datatype, count = tensor.name, tensor.datatype, tensor.shape[1]
    misfit = f"The contents of input {name!r} do not match its shape, {list(tensor.shape)}."
    try:
        if raw is None:
            elements = list(getattr(tensor.contents, _TYPED_FIELDS[datatype]))
        elif datatype == "BYTES":
            elements = _split_strings(raw)
        else:
            elements = list(_NUMBERS[datatype].unpack(raw))
        if len(elements) != count:
            raise RequestRefused(misfit)
        return [element.decode() for element in elements] if datatype == "BYTES" else elements
    except struct.error as error:
        raise RequestRefused(misfit) from error
    except UnicodeDecodeError as error:
        raise RequestRefused(f"Input {name!r} is not UTF-8.") from error


def _split_strings(raw: bytes) -> list[bytes]:
    strings: list[bytes] = []
    position = 0
    while position < len(raw):
        (size,) = _LENGTH.unpack_from(raw, position)
        strings += struct.unpack_from(f"{size}s", raw, position + _LENGTH.size)
        position += _LENGTH.size + size
    return strings
