"""Read options into settings. Flags, variables, YAML keys and start-up dumps share the names."""

import functools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from batchscope.perf.models import nearest_name
from batchscope.records.choices import Policy, Precision

Parse = Callable[[str], Any]  # gives None for a value that sets nothing
Row = tuple[str, str, Parse]  # an option's spellings, its setting, and how its text is read
_COUNT = re.compile(r"(\d{1,15}(?:_\d{3}){0,4})(?:\.(\d{1,6}))?([kKmM]?)", re.ASCII)
_SUFFIXES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
TRUE, _FALSE = ("", "true", "1", "on", "yes", "enable"), ("false", "0", "off", "no", "disable")
UNSET = ("none", "null", "~")


def count(text: str) -> int | None:
    """0 and -1 mean "automatic" or "no limit" wherever they are allowed."""
    if (found := _COUNT.fullmatch(text)) is None:
        return None
    return int(float(f"{found[1]}.{found[2] or 0}") * _SUFFIXES[found[3]]) or None


def fraction(text: str) -> float | None:
    return float(text) if re.fullmatch(r"0?\.\d{1,20}|1(\.0{1,20})?", text, re.ASCII) else None


def is_on(text: str) -> bool | None:
    return True if text.lower() in TRUE else False if text.lower() in _FALSE else None


def is_off(text: str) -> bool | None:
    return None if (value := is_on(text)) is None else not value


def is_given(text: str) -> bool | None:
    return text.lower() not in UNSET or None


def sizes(text: str) -> tuple[int, ...] | None:
    return tuple(map(int, re.findall(r"\d{1,9}", text, re.ASCII))) or None


def largest(text: str) -> int | None:
    return max(sizes(text) or [0]) or None


def gib(text: str) -> float | None:
    return float(text) or None if re.fullmatch(r"\d{1,6}(\.\d{0,20})?", text, re.ASCII) else None


def listed(text: str) -> int | None:
    """How many items: of a command's, or of a list of objects as Python prints it."""
    items = re.findall(r"\w\(", text) or re.findall(r"[^\s,\[\]]+", text)
    return len(items) or None if is_given(text) else None


def set_by(option: str) -> Parse:
    """For the name of whichever option turned something on."""
    return lambda text: option if text.lower() not in (*UNSET, *_FALSE, "0.0", "-1") else None


def when(values: tuple[str, ...], result: object) -> Parse:
    return lambda text: result if text.lower() in values else None


def matching(words: str, result: object, unless: str | None = None) -> Parse:
    return lambda text: result if text != unless and re.search(words, text, re.IGNORECASE) else None


def policy(text: str) -> Policy | None:
    return next((policy for policy in Policy if policy.value in text.lower()), None)


def precision(text: str) -> Precision | None:
    named = {"awq": Precision.INT4, "gptq": Precision.INT4, "mxfp4": Precision.MXFP4, "fp4": Precision.NVFP4}
    return next(
        (each for word, each in (named | {"fp8": Precision.FP8}).items() if word in text.lower()), None
    )


DEPLOYMENT: list[Row] = [
    ("model model_path", "model", nearest_name),
    (
        "model model_path",
        "model_digest",
        lambda name: zlib.crc32(name.rstrip("/").rpartition("/")[2].encode()),
    ),
    ("port", "port", count),
    ("tensor_parallel_size tp_size tp", "tp", count),
    ("quantization", "precision", precision),
    ("kv_cache_dtype", "kv_precision", precision),
    ("nnodes", "nodes", count),
    ("nccl_p2p_disable", "slow_link", when(("1",), "NCCL_P2P_DISABLE sends their traffic through the host")),
]
OFFLOADING: list[Row] = [
    ("cpu_offload_gb", "offloaded_gib", gib),
    ("cpu_offload_gb", "offloaded_by", set_by("--cpu-offload-gb")),
    ("offload_group_size", "offloaded_by", set_by("--offload-group-size")),
]
ENGINE_LIMITS: list[Row] = [
    ("max_batch_size", "max_batch_size", count),
    ("max_num_tokens", "max_num_tokens", count),
    ("max_seq_len", "max_seq_len", count),
    ("tokens_per_block", "tokens_per_block", count),
]


class Options:
    def __init__(self, rows: Sequence[Row] = ()) -> None:
        self._spellings = [names.split() for names, _, _ in rows]
        self._rows = [(name, setting, parse) for names, setting, parse in rows for name in names.split()]
        self.names = frozenset(name for name, _, _ in self._rows)

    @functools.cached_property
    def _in_dump(self) -> re.Pattern[str]:
        names = "|".join(sorted(map(re.escape, self.names), key=len, reverse=True))
        # As Python, Rust and JSON print a value.
        return re.compile(
            rf"(?<![\w.])({names})[=:](?:Some\()?(\[[^\]]{{0,2000}}\]|<[^>]{{0,99}}>|[\w./-]{{0,128}})(.?)"
        )

    def read(self, given: dict[str, str]) -> Iterator[tuple[str, str, object]]:
        """Each option that sets something, with the setting and its value. A later row overrides."""
        for name, setting, parse in self._rows:
            if name in given and (value := parse(given[name])) is not None:
                yield name, setting, value

    def settings_of(self, name: str) -> list[str]:
        return [setting for spelling, setting, _ in self._rows if spelling == name]

    def spellings_of(self, name: str) -> set[str]:
        return {name, *(spelling for row in self._spellings if name in row for spelling in row)}

    def read_dump(self, text: str) -> tuple[dict[str, object], int]:
        """The settings in a normalized dump of arguments, and the offset at which the last one ends."""
        given: dict[str, str] = {}
        end = 0
        for found in self._in_dump.finditer(text):
            name, value, after = found.groups()
            is_whole = after in (",", "}", ")") or value.endswith(("]", ">"))
            if not is_whole:  # cut short, or the line's last
                value = word[0] if (word := re.match("True|False|true|false", value)) else ""
            if value and name not in given:
                given[name], end = value, found.end()
        return {setting: value for _, setting, value in self.read(given)}, end


def normal_name(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_").lower()


CLIENT_OPTIONS = Options(
    [
        (
            "concurrency max_concurrency max_concurrent_requests num_concurrent_requests num_concurrent "
            "concurrency_range concurrent_requests concurrent num_clients clients num_users users "
            "vus max_vus "
            "parallel num_threads threads num_workers workers",
            "clients",
            largest,
        ),
        (
            "random_input_len random_input input_len isl synthetic_input_tokens_mean mean_input_tokens "
            "max_input_length sonnet_input_len input_mean input_tokens prompt_tokens",
            "prompt_tokens",
            count,
        ),
        (
            "random_output_len random_output output_len osl output_tokens_mean mean_output_tokens "
            "max_output_length sonnet_output_len output_mean output_tokens max_tokens "
            "max_new_tokens n_predict "
            "max_completion_tokens request_output_len",
            "output_tokens",
            count,
        ),
        (
            "random_prefix_len prefix_repetition_prefix_len gsp_system_prompt_len prefix_prompt_length "
            "shared_system_prompt_length prefix_tokens",
            "shared_tokens",
            count,
        ),
        ("dataset_name", "shares_prefixes", when(("random", "random-ids"), False)),
        ("dataset_name", "shares_prefixes", matching("prefix|multi.?turn", True)),
    ]
)
