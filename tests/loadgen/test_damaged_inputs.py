"""Datasets, traces and streams that are damaged, hostile, or saved by other programs."""

import gzip
import itertools
import json
from pathlib import Path

import pytest

from batchscope.errors import InputError
from batchscope.loadgen.protocols import triton
from batchscope.loadgen.protocols.base import LARGEST_COUNT, Reply, error_text
from batchscope.loadgen.workloads import datasets
from batchscope.loadgen.workloads.tokenizer import Tokenizer
from batchscope.records import text as text_files
from tests.loadgen.test_protocols import CHAT, STREAM, TGI, TGI_LAST, TGI_TOKEN, TRITON
from tests.support.mutations import mutate, rngs

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
TURNS = [{"from": "Human ", "value": "Caf\u00e9 \U0001f600"}, {"from": "gpt", "value": "Yes"}]
FILES = {
    "trace": (HEADER + "2023-11-16 18:17:03,40,10\n2023-11-16 18:17:04.5,1200,8\n", [(40, 0), (1200, 1.5)]),
    "jsonl": (
        '{"prompt": "\u00e9\u2028a"}\n\n{"input_ids": [1, 2]}\n',
        [("\u00e9\u2028a", None), ([1, 2], None)],
    ),
    "sharegpt": (
        json.dumps([{"conversations": TURNS}], indent=1, ensure_ascii=False),
        [(TURNS[0]["value"], None)],
    ),
}
STREAMS = [
    (CHAT, b"".join(STREAM), b'"completion_tokens":3'),
    (TGI, TGI_TOKEN + TGI_LAST, b'"generated_tokens":2'),
    (TRITON, b'data: {"text_output":"a","num_output_tokens":2}\n\n', b'"num_output_tokens":2'),
]


@pytest.fixture
def rows(tmp_path):
    def read(data):
        (tmp_path / "data").write_bytes(data.encode() if isinstance(data, str) else data)
        found = datasets.read_dataset(tmp_path / "data").rows
        return [(row.prompt or row.input_tokens or row.messages[-1].text, row.offset_s) for row in found]

    return read


@pytest.mark.parametrize("name", FILES)
def test_encodings_line_ends_and_block_edges_change_nothing(rows, monkeypatch, name):
    text, expected = FILES[name]
    for rng in rngs(40):
        monkeypatch.setattr(text_files, "_BLOCK_BYTES", rng.randint(2, 40))
        saved = "\n" * rng.choice([0, 3]) + text
        data = saved.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(
            rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        )
        assert rows(rng.choice([data, gzip.compress(data)])) == expected


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_dataset_gives_usable_rows_or_is_refused_by_name(rows, name):
    for rng in rngs(150):
        try:
            found = rows(mutate(FILES[name][0].encode(), rng))
        except InputError as error:
            found = []
            assert "data" in str(error)
        offsets_s = [offset_s or 0 for _, offset_s in found]
        assert offsets_s == sorted(offsets_s)
        assert all(prompt and (not isinstance(prompt, int) or prompt <= 10**7) for prompt, _ in found)


@pytest.mark.parametrize(
    "times",
    [
        ("16/11/2023 23:59:59", "17/11/2023 0:00:00.5"),
        ("11/16/2023 11:59:59 PM", "11/17/2023 12:00:00.5 AM"),
        ("05.11.2023 18:17:03", "05.11.2023 18:17:04,5"),
        ("12/11/2023 23:59:59", "13/11/2023 00:00:00.5"),
        ("2023/11/16 18:17:03", "2023/11/16 18:17:04.5"),
    ],
)
def test_a_spreadsheets_dates_give_the_same_gaps(rows, times):
    assert rows(HEADER + "".join(f'"{time}",5,5\n' for time in times)) == [(5, 0), (5, 1.5)]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (HEADER + "05/11/2023 23:59:59,5,5\n06/11/2023 00:00:01,5,5", "data:3: which is the day"),
        (HEADER + "11/16/2023 18:17,5,5", "data:2: .* is neither seconds nor a time"),
        (HEADER + "45246.76184,5,5\n45246.76185,5,5", "45246.76184 may be seconds, or a spreadsheet's"),
        (HEADER + "1701010112345,5,5", "data:2: 1701010112345 is too late for a time in seconds"),
        (HEADER + '0,"999,999,999",5', "data:2: .* is not a count of tokens, up to 10,000,000"),
        ('{"input_ids": [4294967296]}', "data:1 is not a request"),
        ('{"prompt": "a", "b": ' + "[" * 100_000, "data:1 is nested past"),
        ("[" * 100_000, "data is nested past"),
        (b'{"prompt": "caf\xe9"}', r"not UTF-8 text \(at byte 15\)"),
        (gzip.compress(b'{"prompt":"a"}\n' * 70_000) * 40, "data expands to over 200 times"),
    ],
    ids=itertools.count(),
)
def test_what_is_unclear_or_past_a_limit_is_refused(rows, data, words):
    with pytest.raises(InputError, match=words):
        rows(data)


def test_endless_and_huge_files_are_refused(rows, monkeypatch):
    with pytest.raises(InputError, match="/dev/zero:1 is over 64 MiB, the limit for a line"):
        datasets.read_dataset(Path("/dev/zero"))
    monkeypatch.setattr("batchscope.loadgen.workloads.tokenizer._LARGEST_BYTES", 1024)
    with pytest.raises(InputError, match="/dev/zero is over 1 KiB, the limit for a tokenizer"):
        Tokenizer("/dev/zero")
    monkeypatch.setattr(datasets, "LARGEST_JSON_BYTES", 50)
    with pytest.raises(InputError, match="data is over 50 bytes, the limit for a JSON array"):
        rows(FILES["sharegpt"][0])
    monkeypatch.setattr(datasets, "read_entry", lambda *_: bytearray(1 << 62))
    with pytest.raises(InputError, match="data does not fit in memory"):
        rows(FILES["jsonl"][0])


@pytest.mark.parametrize(("protocol", "stream", "_"), STREAMS, ids=["openai", "tgi", "triton"])
def test_a_damaged_stream_decodes_alike_however_it_is_cut_into_reads(protocol, stream, _):
    for rng in rngs(200):
        data = mutate(stream, rng)
        edges = sorted([0, len(data), *(rng.randint(0, len(data)) for _ in range(rng.randint(1, 20)))])
        reply = protocol.decode([(0.0, data[start:end]) for start, end in itertools.pairwise(edges)])
        assert reply == protocol.decode([(0.0, data)])
        assert reply.finished or (reply.failure and len(reply.error) < 600)
        assert 0 <= (reply.output_tokens or 0) <= LARGEST_COUNT


@pytest.mark.parametrize("count", [b"-1", b"2.5", b'"3"', b"true", b"1e99", b"4000000000", b"9" * 30])
@pytest.mark.parametrize(("protocol", "stream", "field"), STREAMS, ids=["openai", "tgi", "triton"])
def test_an_impossible_count_of_tokens_is_a_malformed_event(protocol, stream, field, count):
    reply = protocol.decode([(0.0, stream.replace(field, field[:-1] + count))])
    assert (reply.failure, reply.output_tokens) == ("stream_error", None)
    assert reply.error.startswith("malformed event")


def test_a_negative_count_over_grpc_is_a_malformed_event():
    reply = Reply()
    triton.read_output(triton.Output(text_output="a", num_output_tokens=2**32 - 1), 0.0, reply)
    assert (reply.failure, reply.output_tokens) == ("stream_error", None)


def test_a_deeply_nested_error_body_is_quoted_briefly():
    assert error_text(b"[" * 100_000) == "[" * 500
