"""Steps replayed from CUDA graphs: one graph for each bucket of sizes, with and without prompts."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from batchscope.engine.executors.attention_work import EXTRA_SPANS
from batchscope.engine.executors.cuda_inputs import HostInputs, Inputs, Layout
from batchscope.engine.executors.graph_sizes import decode_rows, mixed_rows, most_prompt_items

_MOST_INPUTS = 1 << 22  # requests that share a prefix can list more block ids than the pool has blocks


def graph_layouts(max_requests: int, max_tokens: int, group: int) -> list[Layout]:
    return [Layout(rows, rows + EXTRA_SPANS, 0) for rows in decode_rows(max_requests)] + [
        Layout(rows, min(rows, max_requests) + EXTRA_SPANS, most_prompt_items(rows, group))
        for rows in mixed_rows(max_tokens)
    ]


class Graph(NamedTuple):
    layout: Layout
    inputs: Inputs
    graph: torch.cuda.CUDAGraph


class Graphs:
    """A graph replays fixed addresses, so all graphs read one static buffer and write another."""

    def __init__(self, layouts: list[Layout], forward: Callable[[Inputs], Tensor], row: Tensor) -> None:
        """`row` is like one row of what `forward` gives."""
        self._buffer = torch.zeros(_MOST_INPUTS, dtype=torch.int32, device="cuda")
        self._hidden = row.new_empty(max(layout.rows for layout in layouts), len(row))
        self._by_kind: dict[bool, list[Graph]] = {False: [], True: []}
        # One graph runs at a time, so they share a memory pool. The largest is captured first, so that the
        # others fit in what it allocated.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # cuBLAS must take this stream's workspace outside a graph.
            functional.linear(self._hidden[:16], self._hidden[:16])
            for layout in sorted(layouts, reverse=True):
                graph = Graph(layout, layout.views(self._buffer), torch.cuda.CUDAGraph())
                graph.graph.capture_begin(pool=pool)
                try:
                    self._hidden[: layout.rows] = forward(graph.inputs)
                finally:
                    graph.graph.capture_end()
                self._by_kind[layout.prompt_items > 0].insert(0, graph)
                graph.graph.replay()  # the first replay uploads it, which takes milliseconds
        torch.cuda.synchronize()

    def find(self, inputs: HostInputs) -> Graph | None:
        needed = inputs.layout
        graphs = self._by_kind[needed.prompt_items > 0]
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
