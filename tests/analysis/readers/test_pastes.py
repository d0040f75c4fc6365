"""However a log was pasted or saved, it gives the clean file's samples."""

import bz2
import gzip
import json
import lzma
import random
import textwrap

import msgspec
import pytest

from batchscope.analysis.diagnosis.findings import diagnose
from batchscope.analysis.evidence.gather import Evidence
from batchscope.analysis.evidence.input_file import read_input_file
from batchscope.errors import InputError
from tests.support import lines
from tests.support.reading import read
from tests.support.records import triton_line

LOGS = {
    "triton": [triton_line(iteration=n, active=40 + n) for n in (8, 9, 10)],
    "trtllm": [lines.trtllm(n, 10 + n) for n in (8, 9, 10)],
    "trtllm-bench": [str(lines.trtllm_statistics(n)) for n in (8, 9, 10)],
    "vllm": lines.vllm_run((14, 150, 98.2), (15, 149, 99.1), (13, 151, 97.0)),
    "vllm-v0": [lines.vllm_v0(14 + n, 3, 50, 98.2, at=5 * n) for n in range(3)],
    "sglang": [lines.sglang_prefill(2, 900, 12, 130), lines.sglang_decode(14, 130, 0.91, at=1, rank="")],
    "tgi": [lines.tgi_request(at, at - 10, 10) for at in (10, 20, 30)],
    "metrics": lines.vllm_metrics(14, 150, 0.982).splitlines(),
}
PASTES = {
    "docker": lambda line: f"2025-01-20T10:00:00.123456789Z {line}",
    "compose": lambda line: f"llm-server-1  | {line}",
    "kubernetes": lambda line: f"[pod/llm-7d9f-x2/server] {line}",
    "cri": lambda line: f"2025-01-20T10:00:00.123456789Z stderr F {line}",
    "journald": lambda line: f"Jan 20 10:00:00 gpu1 python[812]: {line}",
    "ray": lambda line: f"\x1b[36m(ServeReplica:app:LLM pid=4412, ip=10.0.0.7)\x1b[0m {line}",
    "json": lambda line: json.dumps({"log": line + "\n", "stream": "stderr"}),
    "colours": lambda line: "\x1b[32m" + line.replace(", ", ",\x1b[0m \x1b[1m") + "\x1b[0m",
    "quoted": lambda line: f"> {line}",
    "quoted-and-wrapped": lambda line: "\n".join(f"> > {part}" for part in textwrap.wrap(line, 72)),
    "word-wrapped": lambda line: "\n".join(textwrap.wrap(line, 72)),
    "progress-bar": lambda line: f"\rPrompts:  45%|████▌     | 45/100 [00:12<00:15,  3.6it/s]{line}",
    "bar-within": lambda line: line.replace(", ", ", \r 45%|██  | 45/100 [00:12<00:15,  3.6it/s]\r", 1),
    "prose": lambda line: f"It's {{slow}}, see:\n```text\n{line}\n```\nAny idea?",
}
SAVES = {
    "crlf-bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16le": lambda text: text.encode("utf-16-le"),
    "utf16be": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "after-a-hole": lambda text: bytes(3001) + text.encode(),
    "gzip-utf16": lambda text: gzip.compress(text.encode("utf-16")),
    "stray-bytes": lambda text: b"caf\xe9 \x00\xff\n" + text.encode(),
}


def counts(file):
    """What the samples say, wherever and whenever they stand."""
    return [[msgspec.structs.replace(s, line=0, time_s=None) for s in log.samples] for log in file.logs]


@pytest.mark.parametrize("paste", PASTES)
@pytest.mark.parametrize("name", LOGS)
def test_pasted(name, paste):
    clean = counts(read(*LOGS[name]))
    assert clean[0]
    assert counts(read(*map(PASTES[paste], LOGS[name]))) == clean


@pytest.mark.parametrize("save", SAVES)
def test_saved(tmp_path, save):
    for log in LOGS.values():
        (tmp_path / "log").write_bytes(SAVES[save]("\n".join(log)))
        assert counts(read_input_file(tmp_path / "log")) == counts(read(*log))


@pytest.mark.parametrize("name", LOGS)
def test_wrapped_at_any_column(name):
    clean = counts(read(*LOGS[name]))
    for width in range(40, 200):
        wrapped = [line[at : at + width] for line in LOGS[name] for at in range(0, len(line), width)]
        assert counts(read(*wrapped)) == clean, width


@pytest.mark.parametrize("name", ["triton", "trtllm", "vllm", "vllm-v0"])
def test_a_line_cut_anywhere_gives_no_wrong_number(name):
    first, second = LOGS[name][:2]
    ((expected, last),) = counts(read(first, second))
    for length in range(len(first)):
        *cut, whole = (sample for log in counts(read(first[:length], second)) for sample in log)
        assert whole == last, length
        for sample in cut:
            given = {key: value for key, value in msgspec.structs.asdict(sample).items() if value is not None}
            assert given.items() <= msgspec.structs.asdict(expected).items(), length


def test_a_damaged_archive_is_named(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(triton_line().encode())[:-20])
    with pytest.raises(InputError, match=r"Cannot read .*log\.gz"):
        read_input_file(tmp_path / "log.gz")


def test_weights_are_not_read_as_text(tmp_path):
    (tmp_path / "rank0.engine").write_bytes(random.Random(0).randbytes(100_000))
    assert read_input_file(tmp_path / "rank0.engine").problems == ["it is not text"]


def test_lines_are_counted():
    line = triton_line()
    file = read("starting", line[:99], line[99:], '{"other": 1}', "")
    assert (file.lines_read, file.lines_skipped) == (2, 3)


def test_damaged_text_gives_findings_or_a_clear_error():
    rng = random.Random(0)
    others = ["vllm serve m --max-num-seqs 4", "clients,tok/s\n1,70\n8,90", "max_num_tokens: 64"]
    pieces = [line for log in LOGS.values() for line in log] + others
    with_findings = 0
    for _ in range(600):
        text = list("\n".join(rng.sample(pieces, rng.randint(1, 6))))
        for _ in range(rng.randint(1, 8)):
            at = rng.randrange(len(text))
            text[at : at + rng.randint(0, 3)] = rng.choice(
                ["0", "9" * 30, "-", ".", ",", "{", "\n", "1e99", "٣"]
            )
        try:
            file = read("".join(text))
        except InputError:
            continue
        with_findings += bool(diagnose(Evidence(file.logs, tables=file.series)))
    assert with_findings > 400
