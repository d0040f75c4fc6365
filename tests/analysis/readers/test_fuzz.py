"""Seeded properties of what `analyze` reads. FUZZ_ROUNDS=100 runs a hundred times as many."""

import json
import shlex

import pytest

from batchscope.analysis.formats.documents.shell import Shell
from batchscope.cli import output
from batchscope.errors import InputError
from batchscope.records.safe_yaml import ExpansionBudget
from batchscope.workflows.analyze import analyze
from tests.support import lines
from tests.support.mutations import mutate, mutate_value, renumber, rngs
from tests.support.reading import findings_of, read, settings_of
from tests.support.records import triton_line
from tests.support.results import AIPERF_16, DATA, trtllm_report, vllm_run

TEXTS = {
    "vllm": [
        "GPU KV cache size: 12,800 tokens",
        *lines.vllm_run(*[(8, 30, 97.0)] * 4),
        lines.vllm_v0(5, 1, 9, 99),
    ],
    "sglang": [
        lines.sglang_prefill(2, 900, 6, 9),
        lines.sglang_decode(8, 9, 0.98),
        lines.sglang_retraction(2),
    ],
    "trtllm": [lines.trtllm(5, 64), json.dumps(lines.trtllm_statistics())],
    "triton": [triton_line(iteration=number) for number in range(3)],
    "tgi": [lines.tgi_request(at, 4.0, 2.0) for at in range(4)],
    "metrics": [
        lines.vllm_metrics(8, 30, 0.9),
        lines.vllm_metrics(8, 31, 0.9, tokens=2000),
        lines.llamacpp_metrics(4, 9),
    ],
    "ours": (DATA.parent / "run-v1" / "iterations.jsonl").read_text().split("\n")[:6],
    "shell": [
        "export N=$((4*2))",
        'for c in 1 50; do hey -c "$c" http://h; done',
        "vllm serve m --max-num-seqs ${N:-4}",
    ],
    "yaml": ["x: &e {LLAMA_ARG_N_PARALLEL: 2}", "s:", "  command: llama-server -c 4096", "  environment: *e"],
    "pbtxt": [
        'name: "bls"',
        "instance_group [{ count: 1 }]",
        'name: "m"',
        'parameters { key: "max_tokens_in_paged_kv_cache" value { string_value: "2560" } }',
    ],
    "table": ["users,tokens/s,TTFT (ms)", "1,73.5,41", "50,193,950", "100,194,2400"],
}
RESULTS = {
    "vllm": vllm_run(16),
    "trtllm": trtllm_report(),
    "aiperf": json.loads(AIPERF_16.read_text()),
    "bench": json.loads((DATA / "bench.json").read_text()),
}


@pytest.fixture
def is_diagnosed(tmp_path, capsys):
    def check(data):
        """Either it is refused, or it has a finding that prints as text and as strict JSON."""
        (tmp_path / "input").write_bytes(data)
        try:
            analysis = analyze([tmp_path / "input"])
        except InputError:
            return False
        output.print_text(analysis)
        assert analysis.findings[0].cause in capsys.readouterr().out
        output.print_json(analysis)
        assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["findings"]
        (file,) = analysis.files
        assert file.lines_read > 0 <= file.lines_skipped
        for sample in (sample for log in file.logs for sample in log.samples):
            assert sample.scheduled >= 0 <= (sample.kv_usage or 0) <= 1
        return True

    return check


@pytest.mark.parametrize("name", TEXTS)
def test_a_damaged_file_is_diagnosed_or_refused(is_diagnosed, name):
    data = "\n".join(TEXTS[name]).encode()
    outcomes = [is_diagnosed(rng.choice([mutate, renumber])(data, rng)) for rng in rngs(25)]
    assert sum(outcomes) > len(outcomes) / 3


@pytest.mark.parametrize("name", RESULTS)
def test_a_damaged_result_is_diagnosed_or_refused(is_diagnosed, name):
    outcomes = [is_diagnosed(json.dumps(mutate_value(RESULTS[name], rng)).encode()) for rng in rngs(25)]
    assert sum(outcomes) > len(outcomes) / 5


def test_a_cut_log_gives_true_counts_or_none():
    for rng in rngs(60):
        running, waiting = rng.randint(10, 999), rng.randint(10, 999)
        statistics = lines.trtllm_statistics(active=running, queued=waiting, scheduled=running)
        line = rng.choice([lines.vllm(running, waiting, 50), json.dumps(statistics)])
        file = read(line[: rng.randrange(len(line) // 2, len(line))])
        for sample in (sample for log in file.logs for sample in log.samples):
            assert sample.scheduled == running
            assert sample.waiting == waiting or not file.logs[0].counts_queue


def test_words_are_split_as_a_shell_would():
    for rng in rngs(300):
        words = [
            "".join(rng.choices('ab1 ;|&#()*=-/"', k=rng.randint(1, 8))) for _ in range(rng.randint(1, 5))
        ]
        quoted = [rng.choice([shlex.quote, json.dumps])(f"-{word}") for word in words]
        script = "run " + rng.choice([" ", " \\\n  "]).join(quoted) + " # it's done"
        (command,) = Shell(ExpansionBudget()).commands(script, 1)
        assert [word.text for word in command.words] == ["run", *(f"-{word}" for word in words)]


def test_the_layout_of_a_pbtxt_changes_nothing():
    tokens = 'parameters : { key : "max_tokens_in_paged_kv_cache" value : { string_value : "%d" } }'
    for rng in rngs(40):
        cap, gaps = rng.randint(1, 10**6), ["", " ", "\t", "\n", ' # value: { string_value: "7" }\n']
        config = "".join(token + rng.choice(gaps) for token in (tokens % cap).split())
        assert settings_of(config).kv_token_cap == cap


def test_a_step_of_no_request_and_a_budget_of_one_token_are_judged():
    steps = [lines.trtllm_statistics(n, queued=0, scheduled=count) for n, count in enumerate([0, 5, 5, 5])]
    for step in steps:
        step["inflightBatchingStats"]["numContextRequests"] = 0
    graphs = "cuda_graph_config: {max_batch_size: 2}"
    assert findings_of(graphs, *map(json.dumps, steps))[0].server == "trtllm"
    step = json.loads(TEXTS["ours"][1]) | {"max_num_tokens": 1, "tokens_per_block": 0, "context_tokens": 2}
    assert findings_of(json.dumps(step | {"waiting_requests": 5}))[0].cause == "token_budget_cap"
