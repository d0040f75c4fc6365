import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.engine.text.chat import Chat
from batchscope.engine.text.detokenizer import Detokenizer
from batchscope.engine.text.tokenizer import CheckpointTokenizer, WordTokenizer

TEXT = "Héllo 世界 🙂🙂🙂 naïve 𝔘𝔫𝔦 12345\n\tend"  # noqa: RUF001


@pytest.fixture(scope="module")
def tokenizer(smol):
    return CheckpointTokenizer(smol.folder)


def pieces(tokenizer, tokens, stop=(), preceding=()):
    detokenizer = Detokenizer(tokenizer, list(preceding), list(stop), skip_special=True)
    sent = []
    for token in tokens:
        sent.append(detokenizer.push(token))
        if detokenizer.stopped:
            break
    return [*sent, detokenizer.flush()]


def sentencepiece_like(folder, **config):
    tokenizer = Tokenizer(models.WordLevel({"▁Hello": 0, "▁world": 1, "?": 2}, "?"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return CheckpointTokenizer(folder)


def test_text_and_chat_encode_as_in_transformers(smol, tokenizer):
    reference = AutoTokenizer.from_pretrained(smol.folder)
    messages = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "{{ 7 * 7 }}"}]
    assert tokenizer.encode("Héllo 世界, twice.") == reference.encode("Héllo 世界, twice.")
    rendered = reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(tokenizer.encode_chat(Chat(messages)), skip_special=False) == rendered


def test_no_piece_holds_half_a_character(tokenizer):
    assert "".join(pieces(tokenizer, tokenizer.encode(TEXT))) == TEXT


def test_streamed_text_equals_the_whole_decoded_at_once(tokenizer):
    rng = random.Random(0)
    for _ in range(300):  # the low ids are special tokens and lone bytes
        tokens = [rng.randrange(rng.choice([260, 260, 49152])) for _ in range(40)]
        assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens, skip_special=True)


def test_invalid_bytes_are_not_held_back_for_ever(tokenizer):
    lone_byte = tokenizer.encode("🙂")[-1]
    assert len("".join(pieces(tokenizer, [lone_byte] * 100)[:-1])) > 90


def test_a_word_keeps_its_leading_space_after_a_prompt_or_a_special_token(tmp_path):
    tokenizer = sentencepiece_like(tmp_path)
    assert "".join(pieces(tokenizer, [1], preceding=[0])) == " world"
    assert "".join(pieces(tokenizer, [0, 3, 1])) == "Hello world"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (["2 t3"], [" t1", " t", "", ""]),
        (["2 t9"], [" t1", " t", "2 t3", " t4", ""]),
        (["t4 t5"], [" t1", " t2", " t3", " ", "t4"]),
        (["3", " t3"], [" t1", " t2", "", ""]),
    ],
)
def test_text_that_may_begin_a_stop_string_is_held_back(stop, expected):
    assert pieces(WordTokenizer(100), [1, 2, 3, 4], stop) == expected


def test_the_presets_tokenizer_counts_words_and_reads_its_own_output():
    tokenizer = WordTokenizer(1000)
    assert len(tokenizer.encode(" one two\nthree t² t99999999999 ")) == 5
    assert tokenizer.encode(tokenizer.decode([0, 17, 999], skip_special=True)) == [0, 17, 999]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_refused(tmp_path, template, message):
    with pytest.raises(RequestRefused, match=message):
        sentencepiece_like(tmp_path, chat_template=template).encode_chat(
            Chat([{"role": "user", "content": "hi"}])
        )


def test_a_template_gets_the_special_tokens(tmp_path):
    templates = [{"name": "tools", "template": "?"}, {"name": "default", "template": "{{ bos_token }}"}]
    tokenizer = sentencepiece_like(tmp_path, chat_template=templates, bos_token={"content": "<s>"})
    assert tokenizer.encode_chat(Chat([])) == [3]


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages }}{% if tools %}{{ tools }}{% endif %}{# tool_calls #}",
        "{% for m in messages %}{{ m.content }}{% endfor %}",
    ],
    ids=["knows-tools", "does-not"],
)
def test_tools_and_their_calls_reach_the_prompt_whatever_the_template(tmp_path, template):
    tokenizer, seen = sentencepiece_like(tmp_path, chat_template=template), []
    tokenizer._encode = lambda text, **_: seen.append(text)
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "called"}}]}
    tokenizer.encode_chat(Chat([call, {"role": "tool", "content": "result"}], [{"name": "offered"}]))
    assert [seen[0].count(word) for word in ("offered", "called", "result")] == [1, 1, 1]
