"""A log that is too long to read line by line gives what the whole of it would."""

import pytest

from batchscope.analysis.evidence.input_file import read_input_file
from batchscope.analysis.formats import blocks, collector, gpus
from batchscope.analysis.formats.metrics import text
from batchscope.records.server_log import EventKind
from batchscope.workflows.analyze import analyze
from benchmarks.reader_speed import LOGS, write_log
from tests.support import lines


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr(collector, "MOST_SAMPLES", 1500)
    monkeypatch.setattr(text, "_LEAST_SCRAPES_READ", 20)
    monkeypatch.setattr(gpus, "_LEAST_LINES_READ", 1000)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 18)


@pytest.mark.parametrize("kind", LOGS)
def test_each_reader_still_names_the_cause(short_limits, tmp_path, kind):
    write_log(tmp_path / "log", kind, 3e6)
    finding = analyze([tmp_path / "log"]).findings[0]
    assert finding.cause == ("device_throttled" if kind == "nvidia-smi" else "batch_size_cap")


def test_what_is_rare_is_never_skipped(short_limits, tmp_path):
    def decodes(running, count):
        return [lines.sglang_decode(running, 30, 0.2, at=n % 3600, rank="") for n in range(count)]

    warning = "KV cache pool is full. Retract requests. #retracted_reqs: 7, #new_token_ratio: 0.1 -> 0.5"
    start = "max_total_num_tokens=90000, chunked_prefill_size=8192, max_running_requests=64"
    text = [*decodes(8, 20_300), warning, start, *decodes(5, 50), start, *decodes(9, 10_000), *decodes(3, 1)]
    (tmp_path / "log").write_text("\n".join(text) + "\n")
    file = read_input_file(tmp_path / "log")
    first, brief, last = file.logs
    assert [(event.kind, event.count) for event in first.events] == [(EventKind.EVICTED, 7)]
    assert [sample.scheduled for sample in brief.samples] == [5] * 50
    assert last.recent[-1].scheduled == 3
    assert (file.lines_read, file.lines_skipped) == (len(text), 0)
    assert len(first.samples) * first.thinning == pytest.approx(20_300, rel=0.25)
    assert first.thinning >= 8
