"""Levels summed up from requests whose times are worked out, not measured."""

import heapq

from batchscope.analysis.stats.levels import summarize_level
from batchscope.analysis.stats.tally import Tally
from batchscope.records.load import Audit, Plan, RequestRecord
from batchscope.records.slo import Slo


def record(client, start_s, chunks_ms, tokens=None, *, stream=True, **more):
    return RequestRecord(
        level=0,
        client=client,
        start_s=start_s,
        end_s=start_s + chunks_ms[-1] / 1e3,
        chunks_ms=chunks_ms if stream else [],
        input_tokens=10,
        output_tokens=tokens or len(chunks_ms),
        **more,
    )


def summarize(records, audit=None, slo=None, **plan):
    tally = Tally()
    for each in records:
        tally.add(each)
    slo = slo and Slo.parse(slo)
    return summarize_level(Plan(level=0, **plan), tally, records, audit or Audit(), slo, simulated=False)


def closed_loop(clients, *, slots=10**6, itl_ms=10, ttft_ms=50, tokens=50, rounds=4, stream=True, slo=None):
    """Against a server that runs `slots` requests at once, first come first served."""
    due, free = [(client * 0.001, client) for client in range(clients)], [0.0] * min(slots, clients)
    records = []
    for _ in range(clients * rounds):
        start_s, client = heapq.heappop(due)
        first_ms = (max(start_s, heapq.heappop(free)) - start_s) * 1e3 + ttft_ms
        records.append(record(client, start_s, [first_ms + n * itl_ms for n in range(tokens)], stream=stream))
        heapq.heappush(free, records[-1].end_s)
        heapq.heappush(due, (records[-1].end_s, client))
    return summarize(records, slo=slo, concurrency=clients)
