"""Conversations as they are read, and as they go out. A scripted server answers at once."""

import itertools
import json

import pytest

from batchscope.errors import InputError
from batchscope.loadgen.workloads.datasets import read_dataset
from batchscope.loadgen.workloads.lengths import Pauses
from batchscope.records.choices import WireProtocol
from batchscope.records.load import Failure, Plan, RequestRecord
from tests.loadgen.test_workloads import saved, workload
from tests.support.mutations import mutate, rngs

CHAT = {"protocol": WireProtocol.OPENAI_CHAT, "reuse_prompts": True}
TOOLS = [{"type": "function", "function": {"name": "ls"}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
AGENT = [
    {"role": "system", "content": "rules"},
    {"role": "user", "content": "list"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "a.py"},
]


def words_of(job):
    return (
        " ".join(x["content"] or "" for x in job.chat["messages"]).split() if job.chat else job.prompt.split()
    )


def talk(source, count, client=0, fails_at=None, added=0):
    """Each job with its record. Reply n is the word rn, as often as it was asked for."""
    crowd = source.clients(Plan(level=0, concurrency=1, added_tokens=added))
    crowd.under_way = None
    talker, said = crowd.numbered(client), []
    for number in range(count):
        job = talker.job()
        record = RequestRecord(
            level=0,
            client=client,
            start_s=0,
            end_s=1,
            chunks_ms=[],
            input_tokens=len(words_of(job)) + added,
            asked_input_tokens=job.input_tokens,
            output_tokens=job.max_tokens,
            reusable_tokens=job.reusable_tokens,
            failure=Failure.TIMEOUT if number == fails_at else None,
        )
        talker.hear(f" r{number}" * job.max_tokens, record)
        said.append((job, record))
    return said


def shared(one, other):
    return sum(1 for _ in itertools.takewhile(lambda x: x[0] == x[1], zip(one, other, strict=False)))


def test_each_turn_adds_its_tokens_to_the_last_prompt_and_its_real_reply():
    said = talk(workload(turns=3, isl=10, osl=2, prefix_tokens=30, think_time="1.5"), 4)
    first, second, third, again = (words_of(job) for job, _ in said)
    assert (len(first), second[:42], third[:54]) == (40, [*first, "r0", "r0"], [*second, "r1", "r1"])
    assert (len(third), len(again), shared(first, again)) == (64, 40, 30)
    assert [(job.conversation, job.turn, x.reusable_tokens, x.think_s) for job, x in said] == [
        (0, 1, 0, 1.5),
        (0, 2, 42, 1.5),
        (0, 3, 54, 1.5),
        (1, 1, 30, 1.5),
    ]


def test_a_chat_has_a_message_for_each_part():
    (_, (job, _)) = talk(workload(turns=2, isl=5, osl=1, prefix_tokens=3, **CHAT), 2)
    told = [(x["role"], len(x["content"].split())) for x in job.chat["messages"]]
    assert told == [("system", 3), ("user", 5), ("assistant", 1), ("user", 5)]


def test_clients_begin_at_every_depth_alike():
    crowd = workload(turns=10, isl=4, osl=3).clients(Plan(level=0, concurrency=200))
    jobs = [crowd.numbered(number).job() for number in range(200)]
    assert all(18 <= [job.turn for job in jobs].count(turn) <= 22 for turn in range(1, 11))
    assert {len(job.prompt.split()) - 7 * job.turn for job in jobs} == {-3}
    assert ({job.reusable_tokens for job in jobs}, len({job.prompt for job in jobs})) == ({0}, 200)


def test_clients_begin_as_a_long_level_would_find_them():
    def mean_turn(clients):
        return sum(client.job().turn for client in clients) / len(clients)

    crowd = workload(turns="1:9,41:1", isl=1, osl=1).clients(Plan(level=0, concurrency=200))
    assert mean_turn(list(map(crowd.numbered, range(200)))) == pytest.approx((9 + 41 * 21) / 50, rel=0.05)


@pytest.mark.parametrize("clients", [8, 13, 40])
def test_any_number_of_clients_begin_with_a_files_usual_lengths_and_share_no_history(tmp_path, clients):
    sizes = [100] * 10 + [1000] * 10
    rows = [{"turns": [{"text": f"w{n} " * size}, {"text": "more"}]} for n, size in enumerate(sizes)]
    crowd = workload(dataset=saved(tmp_path, *rows)).clients(Plan(level=0, concurrency=clients))
    jobs = [crowd.numbered(number).job() for number in range(clients)]
    assert sum(len(words_of(job)) > 1000 for job in jobs) == pytest.approx(clients / 2, abs=1)
    later = itertools.islice(crowd.conversations, 20)
    assert len({tuple(words_of(job)[:10]) for job in (*jobs, *(x.job() for x in later))}) == clients + 20


def test_a_failure_ends_its_conversation():
    assert [job.turn for job, _ in talk(workload(turns=5), 4, fails_at=1)] == [1, 2, 1, 2]


@pytest.mark.parametrize("wrap", [dict, lambda body: {"custom_id": "a", "body": body}], ids=["chat", "batch"])
def test_a_chat_request_goes_whole(tmp_path, wrap):
    file = saved(tmp_path, wrap({"messages": AGENT, "tools": TOOLS, "max_completion_tokens": 7}))
    ((job, _),) = talk(workload(dataset=file, **CHAT), 1)
    assert (job.chat, job.max_tokens) == ({"messages": AGENT, "tools": TOOLS}, 7)
    ((job, _),) = talk(workload(dataset=file), 1)
    assert [job.prompt.count(part) for part in ("rules", "list", '"ls"', "a.py")] == [1, 1, 2, 1]


def test_a_recorded_agent_keeps_the_calls_that_its_results_answer(tmp_path):
    messages = [*AGENT, {"role": "assistant", "content": "done" * 3}]
    file = saved(tmp_path, {"messages": messages, "tools": TOOLS})
    (first, _), (second, _) = talk(workload(dataset=file, osl=1, **CHAT), 2)
    assert first.chat == {"messages": AGENT[:2], "tools": TOOLS}
    assert second.chat == {"messages": [*AGENT[:2], AGENT[2] | {"content": " r0"}, AGENT[3]], "tools": TOOLS}


def test_sharegpt_asks_for_each_reply_at_its_length(tmp_path):
    said = [("system", "s"), ("human", "a"), ("gpt", "x" * 8), ("human", "b"), ("gpt", "y" * 12)]
    file = saved(tmp_path, [{"conversations": [{"from": who, "value": text} for who, text in said]}])
    told = [(words_of(job), job.max_tokens) for job, _ in talk(workload(dataset=file, **CHAT), 2)]
    assert told == [(["s", "a"], 2), (["s", "a", "r0", "r0", "b"], 3)]
    assert [job.turn for job, _ in talk(workload(dataset=file, turns=1), 2)] == [1, 1]


def lines(*entries):
    return "\n".join(map(json.dumps, entries))


WEKA = [
    {"t": 0, "in": 130, "out": 20, "hash_ids": [1, 2], "think_time": 0},
    {"t": 6, "in": 200, "out": 35, "hash_ids": [1, 2, 3], "think_time": 4.5},
]
SESSION = {"session_id": "a", "output_length": 20}
TABLE = "session,turn,input_tokens,output_tokens,reusable_prefix_tokens,think_s\n"
# Each has two turns: their lengths, what the second shares with the first, and the pause.
TRACES = {
    "weka": (lines({"block_size": 64, "requests": WEKA}), (130, 200, 128, 4.5)),
    "mooncake": (
        lines(
            SESSION | {"timestamp": 0, "input_length": 900, "hash_ids": [1, 2]},
            SESSION | {"delay": 3000, "input_length": 1400, "hash_ids": [1, 3, 4]},
        ),
        (900, 1400, 512, 3),
    ),
    "growing": (
        lines(
            SESSION | {"timestamp": 0, "input_length": 50}, SESSION | {"timestamp": 4000, "input_length": 99}
        ),
        (50, 99, 70, 3),
    ),
    "adding": (lines(SESSION | {"input_length": 50}, SESSION | {"input_length": 9}), (50, 79, 70, 0)),
    "aiperf": (
        lines({"turns": [{"input_length": 50, "output_length": 20}, {"input_length": 60, "delay": 250}]}),
        (50, 130, 70, 0.25),
    ),
    "table": (TABLE + "7,0,300,20,0,0\n7,1,400,9,256,12.5", (300, 400, 256, 12.5)),
    "shrinking": ("session,input_tokens,output_tokens\n7,300,20\n7,100,9", (300, 100, 0, 0)),
    "saved": (
        "Agents\n" + TABLE.replace(",", ";").upper() + "7;1;400;9;256;12,5\n;;;;;\n7;0;300;20;0;0",
        (300, 400, 256, 12.5),
    ),
}


@pytest.mark.parametrize("options", [{}, CHAT], ids=["completions", "chat"])
@pytest.mark.parametrize("name", TRACES)
def test_a_traces_turns_have_its_lengths_and_share_what_it_says(tmp_path, name, options):
    text, expected = TRACES[name]
    (tmp_path / "data").write_text(text)
    (first, heard), (second, record) = talk(workload(dataset=str(tmp_path / "data"), **options), 2)
    before, after = words_of(first), words_of(second)
    reused = shared([*before, *["r0"] * first.max_tokens], after)
    assert (len(before), len(after), reused, heard.think_s) == expected
    assert record.reusable_tokens == reused


@pytest.mark.parametrize("name", TRACES)
def test_what_the_server_adds_is_part_of_a_stated_length(tmp_path, name):
    (tmp_path / "data").write_text(TRACES[name][0])
    lengths = [x.input_tokens for _, x in talk(workload(dataset=str(tmp_path / "data")), 2, added=3)]
    assert lengths == pytest.approx(TRACES[name][1][:2], abs=3 * (name == "aiperf" or name == "adding"))


SYSTEM, ASKS = AGENT[:2]
OLD_CALL = {"role": "assistant", "function_call": CALL["function"]}


@pytest.mark.parametrize(
    ("entries", "last"),
    [
        ([{"session_id": 1, "messages": [SYSTEM, ASKS]}] * 2, [SYSTEM, ASKS]),
        ([{"session_id": "", "messages": [ASKS]}] * 2, [ASKS]),
        ([{"system": "rules", "prompt": "list", "body": "a post", "turns": 1}] * 2, [SYSTEM, ASKS]),
        (
            [
                {
                    "turns": [
                        {"role": "system", "text": "rules"},
                        "list",
                        {"role": "assistant", "text": "a"},
                        "list",
                    ]
                }
            ],
            [SYSTEM, ASKS, {"role": "assistant", "content": " r0"}, ASKS],
        ),
        (
            [{"messages": [ASKS, OLD_CALL, ASKS, OLD_CALL]}],
            [ASKS, OLD_CALL | {"content": " r0"}, ASKS],
        ),
    ],
)
def test_each_message_goes_once_in_its_own_role(tmp_path, entries, last):
    assert talk(workload(dataset=saved(tmp_path, *entries), osl=1, **CHAT), 2)[1][0].chat["messages"] == last


def test_local_blocks_are_not_shared_between_conversations(tmp_path):
    file = saved(tmp_path, *[{"block_size": 64, "hash_id_scope": "local", "requests": WEKA}] * 2)
    (first, _), _, (other, _) = talk(workload(dataset=file), 3)
    assert (shared(words_of(first), words_of(other)) < 5, other.reusable_tokens) == (True, 0)


def test_the_real_agents_keep_their_ceiling(samples):
    source = workload(dataset=str(samples / "conversations" / "coding-agents.csv"))
    assert (len(source.rows), source.dataset.num_requests, source.is_trace) == (38, 1980, False)
    turns = [turn for row in source.rows[:3] for turn in row.turns]
    records = [record for _, record in talk(source, len(turns))]
    assert [x.input_tokens for x in records] == [x.input_tokens for x in turns]
    stated = sum(turn.kept_tokens for turn in turns)
    assert sum(x.reusable_tokens for x in records) == pytest.approx(stated, rel=0.01)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"turns": [{"text": "a", "image": "cat.png"}]}, "data:1 has image"),
        ({"turns": [{"messages": AGENT[:2], "forks": ["x"]}]}, "branch"),
        ({"chat_id": 1, "parent_chat_id": -1, "input_length": 9}, "branch"),
        ({"requests": [{"type": "subagent", "requests": []}]}, "sub-agent"),
        ({"messages": [{"role": "critic", "content": "a"}]}, "'critic'"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "only --protocol openai-chat"),
    ],
)
def test_what_cannot_be_sent_is_refused(tmp_path, entry, words):
    with pytest.raises(InputError, match=words):
        workload(dataset=saved(tmp_path, entry))


def test_an_image_goes_as_it_is_to_a_chat_route(tmp_path):
    file = saved(tmp_path, {"messages": [{"role": "user", "content": [IMAGE]}]})
    job = next(workload(dataset=file, protocol=WireProtocol.OPENAI_CHAT).jobs(Plan(level=0)))
    assert job.chat["messages"][0]["content"][1:] == [IMAGE]


@pytest.mark.parametrize("name", TRACES)
def test_a_damaged_trace_is_held_or_refused(tmp_path, name):
    held = 0
    for rng in rngs(150):
        (tmp_path / "data").write_bytes(mutate(TRACES[name][0].encode(), rng))
        try:
            rows = read_dataset(tmp_path / "data").rows
        except InputError:
            continue
        if max(x.input_tokens or x.new_tokens or 0 for row in rows for x in row.turns) < 100_000:
            said = talk(workload(dataset=str(tmp_path / "data"), osl=3), 4, client=1)
            assert all(0 <= record.reusable_tokens < record.input_tokens for _, record in said)
            held += 1
    assert held


@pytest.mark.parametrize(
    ("spec", "mean_s"),
    [
        (0, 0),
        (2.5, 2.5),
        ("500ms", 0.5),
        ("1-5", 3),
        ("exponential:2m", 120),
        ("0:9,60:1", 6),
        ("lognormal:5,4", 5),
    ],
)
def test_pauses_have_their_mean(spec, mean_s):
    pauses, rng = Pauses.parse(spec, "--think-time"), next(iter(rngs(1)))
    assert sum(pauses.draw_s(rng) for _ in range(20_000)) / 20_000 == pytest.approx(mean_s, rel=0.06)
