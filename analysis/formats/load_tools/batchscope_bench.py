"""What `diagnose bench` writes with --report-json: levels already, with the engine's settings."""

from collections.abc import Iterator
from typing import Any

from msgspec import to_builtins

from batchscope.analysis.formats.load_tools.result import Result, known
from batchscope.analysis.formats.load_tools.summary import Unusable
from batchscope.records.choices import Device
from batchscope.records.iteration import EngineInfo
from batchscope.records.load import Level
from batchscope.records.server_log import ServerKind

TOOL = "diagnose bench"
SIGNS = (rb'"output_tokens_estimated"\s*:', rb'"performance"\s*:\s*\{')


class _Run(Level, frozen=True, kw_only=True):
    settings: EngineInfo
    unfinished: Any = False  # a report has the labels of its unfinished runs under this key

    def result(self, source: str) -> Result:
        if self.concurrency < 1 or self.completed < 1 or self.output_tokens < 1:
            raise Unusable("a run has no request")
        # A level's own types take any number, since we write it.
        if bad := next(_out_of_range(to_builtins(self), ""), None):
            raise Unusable(f"{bad} is negative, out of range or not a number")
        info = self.settings
        server = known(
            device=info.device_name,
            dtype=info.dtype.value,
            quant=info.quant.value,
            max_seq_len=info.max_seq_len,
            max_num_tokens=info.max_num_tokens,
            max_batch_size=info.max_batch_size,
            tokens_per_block=info.tokens_per_block,
            kv_blocks=info.memory.kv_blocks,
            kv_blocks_uncapped=info.memory.kv_blocks_uncapped,
            kv_fraction=info.memory.kv_fraction,
            policy=info.policy.value,
            chunked_prefill=info.chunked_prefill,
            cuda_graphs=info.max_graph_batch_size > 0 if info.device is Device.CUDA else None,
            overlap=None if info.device is Device.CPU else info.overlap,
            prefix_cache=info.prefix_cache,
        )
        level = Level(
            **{name: getattr(self, name) for name in Level.__struct_fields__ if name != "unfinished"}
        )
        kind = ServerKind.BATCHSCOPE
        return Result(
            source=source, tool=TOOL, model=info.model, figures=level, server=server, server_kind=kind
        )


def _out_of_range(value: object, name: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _out_of_range(member, key)
    elif isinstance(value, int | float) and value and not 1e-15 <= value <= 1e15:
        yield name


class Report(_Run, frozen=True, kw_only=True):
    compared: tuple[_Run, ...] = ()

    def results(self, source: str) -> list[Result]:
        return [run.result(source) for run in (self, *self.compared)]
