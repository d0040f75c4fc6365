"""How deep and how full a JSON text is, in linear time and before any of it becomes objects."""

from typing import NamedTuple

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_PART_BYTES = 1 << 20


class JsonShape(NamedTuple):
    depth: int
    values: int  # an upper bound


def json_shape(data: bytes | bytearray) -> JsonShape:
    import numpy as np

    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    depth = deepest = 0
    values, in_string = 1, False
    for start in range(0, len(marks), _PART_BYTES):
        part = np.frombuffer(marks[start : start + _PART_BYTES], np.uint8)
        is_text = np.logical_xor.accumulate(part == ord('"')) ^ in_string
        in_string, part = bool(is_text[-1]), part[~is_text]
        opens, closes = (np.isin(part, list(pair)) for pair in (b"[{", b"]}"))
        if len(part):
            depths = depth + np.cumsum(opens.astype(np.int64) - closes)
            depth, deepest = int(depths[-1]), max(deepest, int(depths.max()))
        values += int(opens.sum() + (part == ord(",")).sum())
    return JsonShape(deepest, values)
