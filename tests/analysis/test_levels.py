import pytest

from batchscope.analysis.levels import summarize_level
from batchscope.records.load import Failure, RequestRecord, Stats


def record(client, start_s, chunks_ms, tokens=None, **more):
    return RequestRecord(
        level=0,
        client=client,
        start_s=start_s,
        end_s=start_s + chunks_ms[-1] / 1e3,
        chunks_ms=chunks_ms,
        input_tokens=10,
        output_tokens=tokens or len(chunks_ms),
        **more,
    )


def test_the_figures_of_a_level_worked_by_hand():
    records = [
        record(0, 100, [200, 600, 1000]),
        record(0, 101, [200, 600, 1000]),
        record(1, 100, [1500, 2500, 4000]),
    ]
    level = summarize_level(records, 2, simulated=False)
    assert (level.completed, level.output_tokens, level.output_tokens_per_s) == (3, 9, 2.25)
    # Both clients have work for 2 s; one generates for 0.8 + 0.8 s of them, and the other for 0.5.
    assert level.effective_batch == pytest.approx(2.1 / 2)
    assert (level.ttft_ms.p50, level.itl_ms.p50, level.latency_ms.mean) == (200, 400, 2000)


def test_a_chunk_of_several_tokens_gives_the_time_per_token():
    assert summarize_level([record(0, 0, [50, 90, 130], tokens=9)], 1, simulated=False).itl_ms.mean == 10


def test_failures_stay_out_of_the_figures():
    records = [record(0, 0, [100]), record(1, 0, [5, 1000], failure=Failure.STREAM_ERROR)]
    level = summarize_level(records, 2, simulated=False)
    assert (level.failed, level.failures, level.output_tokens) == (1, {"stream_error": 1}, 1)
    assert (level.ttft_ms.mean, level.itl_ms) == (100, Stats())
