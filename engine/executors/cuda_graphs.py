"""Steps replayed from CUDA graphs: one graph for each bucket of sizes, with and without prompts."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from batchscope.engine.executors.cuda_inputs import HostInputs, Inputs, Layout
from batchscope.engine.executors.graph_sizes import (
    MOST_THIN_TOKENS,
    decode_rows,
    mixed_rows,
    most_prompt_items,
)
from batchscope.engine.kernels.attention_work import Heads

_MOST_INPUTS = 1 << 22  # requests that share a prefix can list more block ids than the pool has blocks


def graph_layouts(max_requests: int, max_tokens: int, heads: Heads) -> list[Layout]:
    group, extra = heads.group, heads.extra_spans
    return [Layout(rows, rows + extra, 0) for rows in decode_rows(max_requests)] + [
        Layout(rows, min(rows, max_requests + MOST_THIN_TOKENS) + extra, most_prompt_items(rows, group))
        for rows in mixed_rows(max_tokens)
    ]


def capture(
    forward: Callable[..., Tensor],
    input_sets: Sequence[Sequence[Tensor]],
    out: Tensor,
    *,
    rehearses: bool = False,
) -> list[torch.cuda.CUDAGraph]:
    """A graph for each set of any number of static inputs. It writes its result to the first rows of `out`.

    One graph runs at a time, so they share a memory pool. Give the largest first, so that the others fit in
    what it allocated. `rehearses` runs each once before, for code that compiles itself.
    """
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    graphs = []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        functional.linear(out[:16], out[:16])  # cuBLAS must take this stream's workspace outside a graph
        for inputs in input_sets:
            if rehearses:
                forward(*inputs)
            graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(pool=pool)
            try:
                result = forward(*inputs)
                out[: len(result)] = result
                del result  # for the next graph to reuse
            finally:
                graph.capture_end()
            graph.replay()  # the first replay uploads it, which takes milliseconds
    torch.cuda.synchronize()
    return graphs


class Graph(NamedTuple):
    layout: Layout
    inputs: Inputs
    graph: torch.cuda.CUDAGraph


class Graphs:
    """A graph replays fixed addresses, so all graphs read one static buffer and write another."""

    def __init__(
        self, layouts: list[Layout], forward: Callable[[Inputs], Tensor], row: Tensor, *, rehearses: bool
    ) -> None:
        """`row` is like one row of what `forward` gives."""
        self._buffer = torch.zeros(_MOST_INPUTS, dtype=torch.int32, device="cuda")
        self._hidden = row.new_empty(max(layout.rows for layout in layouts), len(row))
        self._by_kind: dict[bool, list[Graph]] = {False: [], True: []}
        layouts = sorted(layouts, reverse=True)
        views = [layout.views(self._buffer) for layout in layouts]
        graphs = capture(lambda *inputs: forward(Inputs(*inputs)), views, self._hidden, rehearses=rehearses)
        for graph in map(Graph, layouts, views, graphs):
            self._by_kind[graph.layout.prompt_items > 0].insert(0, graph)

    def find(self, inputs: HostInputs) -> Graph | None:
        needed = inputs.layout
        graphs = self._by_kind[
            needed.prompt_items > 0 or inputs.batch.num_decodes < inputs.batch.num_requests
        ]
        index = bisect.bisect_left(graphs, needed.rows, key=lambda graph: graph.layout.rows)
        if index == len(graphs):
            return None
        graph = graphs[index]
        has_room = len(inputs.batch.block_ids) <= len(graph.inputs.block_ids)
        return graph if has_room and needed.prompt_items <= graph.layout.prompt_items else None

    def replay(self, graph: Graph, inputs: HostInputs) -> Tensor:
        """The yielding rows, valid until the next replay."""
        packed, num_yielding = inputs.pack(graph.layout), len(inputs.batch.yield_rows)
        self._buffer[: len(packed)].copy_(packed, non_blocking=True)
        graph.graph.replay()
        if num_yielding == len(inputs.batch.token_ids):
            return self._hidden[:num_yielding]
        return self._hidden.index_select(0, graph.inputs.yield_rows[:num_yielding])
