import gzip
import itertools
import json
import random
import statistics

import pytest

from batchscope.errors import InputError
from batchscope.loadgen.target import Target
from batchscope.loadgen.workloads.datasets import read_dataset
from batchscope.loadgen.workloads.lengths import Lengths
from batchscope.loadgen.workloads.prompts import WORDS
from batchscope.loadgen.workloads.tokenizer import Tokenizer
from batchscope.loadgen.workloads.workload import Workload
from batchscope.records.choices import Arrivals, WireProtocol
from batchscope.records.load import Plan
from batchscope.records.settings import LoadSettings

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE += "2023-11-16 18:17:04.5000000,1200,8\n2023-11-16 18:17:03.0000000,40,10\n"


def workload(seed=0, lane=0, lanes=1, protocol=WireProtocol.OPENAI_COMPLETIONS, **settings):
    return Workload(
        LoadSettings(**settings), Target(base_url="", protocol=protocol, model="m"), seed, lane, lanes
    )


def jobs(source, count, level=0):
    return list(itertools.islice(source.jobs(Plan(level=level)), count))


def arrivals(source, plan):
    return list(zip(source.arrivals_s(plan), source.jobs(plan), strict=False))


def saved(tmp_path, *entries):
    (tmp_path / "data").write_text("\n".join(map(json.dumps, entries)))
    return str(tmp_path / "data")


def test_prompts_are_exact_and_distinct_from_their_start_across_levels_and_workers():
    sources = [workload(isl=9, lane=lane, lanes=2) for lane in (0, 1)]
    prompts = [
        job.prompt.split() for source in sources for level in (0, 1) for job in jobs(source, 2000, level)
    ]
    assert {len(prompt) for prompt in prompts} == {9}
    assert len({tuple(prompt[:5]) for prompt in prompts}) == 8000


def test_the_prompts_seed_changes_the_text_and_not_the_lengths():
    first, again, other = (jobs(workload(seed, isl="8-99"), 20) for seed in (1, 1, 2))
    assert first == again
    assert [job.input_tokens for job in first] == [job.input_tokens for job in other]
    assert not {job.prompt for job in first} & {job.prompt for job in other}


def test_shared_prefixes_are_the_same_for_every_worker():
    sources = [workload(isl=40, prefix_tokens=30, prefixes=3, lane=lane, lanes=2) for lane in (0, 1)]
    prompts = [job.prompt.split() for source in sources for job in jobs(source, 50)]
    assert (len({tuple(p[:30]) for p in prompts}), len({tuple(p[30:]) for p in prompts})) == (3, 100)
    assert {len(prompt) for prompt in prompts} == {40}


@pytest.mark.parametrize(
    ("spec", "mean", "deviation"),
    [
        (7, 7, 0),
        ("100-200", 150, 29),
        ("normal:500,50", 500, 50),
        ("lognormal:500, 300", 500, 300),
        ("10:3,50:1", 20, 17.3),
    ],
)
def test_distributions_have_their_mean_and_deviation(spec, mean, deviation):
    lengths, rng = Lengths.parse(spec, "--isl"), random.Random(0)
    draws = [lengths.draw(rng) for _ in range(20_000)]
    assert (lengths.mean, statistics.mean(draws), statistics.pstdev(draws)) == pytest.approx(
        (mean, mean, deviation), rel=0.03
    )


@pytest.mark.parametrize("spec", ["many", "0-5", "normal:5", "1:0,2:0", "1,000"])
def test_a_bad_length_shows_the_forms(spec):
    with pytest.raises(InputError, match=r"Bad value for --osl.*64-256"):
        Lengths.parse(spec, "--osl")


@pytest.mark.parametrize(("kind", "variation"), [("constant", 0), ("poisson", 1), ("bursty", 15**0.5)])
def test_arrivals_have_the_rate_and_workers_share_one_schedule(kind, variation):
    def offsets(**part):
        source = workload(isl=1, arrivals=Arrivals(kind))
        return [offset for offset, _ in arrivals(source, Plan(level=0, rate=50, requests=20_000, **part))]

    gaps = [later - earlier for earlier, later in itertools.pairwise(offsets())]
    assert statistics.mean(gaps) == pytest.approx(0.02, rel=0.06)
    assert statistics.pstdev(gaps) / 0.02 == pytest.approx(variation, rel=0.1, abs=1e-6)
    assert sorted(offsets(part=0, parts=2) + offsets(part=1, parts=2)) == offsets()


@pytest.mark.parametrize(
    ("entry", "prompt", "max_tokens"),
    [
        ({"task_id": 0, "input_ids": [101, 7], "prompt": "x", "output_tokens": 9}, [101, 7], 9),
        ({"task_id": 0, "logits": [101, 7], "output_tokens": 9}, [101, 7], 9),
        ({"prompt": "Some text", "timestamp": "2025-01-20T10:00:00Z"}, "Some text", 128),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, "Hi", 128),
        (
            {
                "messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "Hi"}],
                "max_tokens": 3,
            },
            "s\nHi",
            3,
        ),
        (
            [
                {
                    "conversations": [
                        {"from": "gpt", "value": "x"},
                        {"from": "human", "value": "Hi"},
                        {"from": "gpt", "value": "a" * 40},
                    ]
                },
                {"conversations": []},
            ],
            "x\nHi",
            10,
        ),
    ],
)
def test_each_kind_of_dataset(tmp_path, entry, prompt, max_tokens):
    (first,) = jobs(workload(dataset=saved(tmp_path, entry), reuse_prompts=True), 1)
    assert (first.prompt, first.max_tokens) == (prompt, max_tokens)
    sweeps = (
        jobs(workload(seed, dataset=saved(tmp_path, entry)), 2, level)
        for seed, level in ((0, 0), (0, 1), (1, 0))
    )
    assert len({str(job.prompt) for some in sweeps for job in (first, *some)}) == 7
    assert jobs(workload(dataset=saved(tmp_path, entry), osl=5), 1)[0].max_tokens == 5


@pytest.mark.parametrize("kind", list(Arrivals))
def test_a_short_level_has_its_rate_too(kind):
    due = [offset for offset, _ in arrivals(workload(arrivals=kind), Plan(level=0, rate=2, duration_s=10))]
    assert len(due) >= 16
    assert len(set(due)) >= 4
    assert due[-1] > 5


def test_workers_and_levels_take_their_own_rows(tmp_path):
    dataset = saved(tmp_path, *({"prompt": str(n)} for n in range(8)))
    sources = [workload(dataset=dataset, lane=lane, lanes=2) for lane in (0, 1)]
    sent = (
        job
        for part, source in enumerate(sources)
        for level in (0, 1)
        for job in itertools.islice(
            source.jobs(Plan(level=level, first_row=4 * level, part=part, parts=2)), 2
        )
    )
    assert sorted(job.prompt.split()[-1] for job in sent) == list("01234567")


def test_token_ids_become_words_where_the_protocol_takes_none(tmp_path):
    source = workload(dataset=saved(tmp_path, {"input_ids": [1] * 12}), protocol=WireProtocol.OPENAI_CHAT)
    assert len(jobs(source, 1)[0].prompt.split()) == 12


@pytest.mark.parametrize(
    "data",
    [
        AZURE.encode(),
        gzip.compress(AZURE.encode()),
        AZURE.replace("\n", "\r\n").encode("utf-16"),
        ("Our trace;;\n" + AZURE.replace(",", ";").replace("1200", "1.200") + ";;\n").encode("utf-8-sig"),
        b"timestamp,input_tokens,output_tokens\n100,40,10\n101.5,1200,8",
        b'{"timestamp":0,"input_length":40,"output_length":10}\n{"timestamp":1500,"input_length":1200,"output_length":8}',
    ],
)
def test_a_trace_is_replayed_in_order_at_its_speed(tmp_path, data):
    (tmp_path / "trace").write_bytes(data)
    due = arrivals(workload(dataset=str(tmp_path / "trace")), Plan(level=0, speedup=3))
    assert [(offset, len(job.prompt.split()), job.max_tokens) for offset, job in due] == [
        (0, 40, 10),
        (0.5, 1200, 8),
    ]


def test_mooncakes_blocks_are_shared_within_a_level_only(tmp_path):
    rows = [{"timestamp": 0, "input_length": 900, "output_length": 4, "hash_ids": [0, n]} for n in (1, 2)]
    source = workload(dataset=saved(tmp_path, *rows))
    one, two, later, _ = (
        job.prompt.split() for n in (0, 1) for _, job in arrivals(source, Plan(level=n, speedup=1))
    )
    assert (one[:512] == two[:512], one[512:518] == two[512:518], one[:6] == later[:6]) == (
        True,
        False,
        False,
    )
    assert len(one) == 900


def test_the_real_azure_traces(samples):
    rows, empty = read_dataset(samples / "traces" / "azure-code-2023.csv")
    assert (len(rows) + empty, rows[0].input_tokens, round(rows[1].offset_s, 3)) == (8819, 4808, 0.052)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "neither JSON"),
        ('{"prompt":"a"}\n{"prompt":', "data:2 is not a request in JSON"),
        ('{"question":"a"}', "data:1 has no prompt"),
        ('{"prompt":""}', "holds no request"),
        (AZURE.replace("1200", "n/a"), "data:2: 'n/a' is not a count"),
        (AZURE.replace("1200", "1,200"), "data:2 has 4 cells"),
        (AZURE.replace("2023-11-16", "Nov 16"), "data:2: .* is neither seconds nor a time"),
    ],
)
def test_a_bad_dataset_names_the_line(tmp_path, text, words):
    (tmp_path / "data").write_text(text)
    with pytest.raises(InputError, match=words):
        read_dataset(tmp_path / "data")


def test_each_word_is_one_token(smol):
    tokenizer = Tokenizer(str(smol.folder))
    assert len(set(WORDS)) == len(WORDS)
    assert [word for word in WORDS if tokenizer.count(f"{word} {word}") != 2] == []
    assert tokenizer.count(jobs(workload(isl=300, tokenizer=str(smol.folder)), 1)[0].prompt) == 300
