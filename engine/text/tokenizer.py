"""A model's tokenizer and chat template, without importing torch or transformers."""

import json
import zlib
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Protocol

import jinja2
import jinja2.sandbox
import tokenizers

from batchscope.engine.scheduling.limits import RequestRefused
from batchscope.engine.text.chat import Chat
from batchscope.errors import InputError
from batchscope.records.model_files import read_json


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, chat: Chat) -> list[int]: ...

    def decode(self, token_ids: list[int], *, skip_special: bool) -> str: ...


def tokenizer_for(folder: Path | str | None, vocab_size: int) -> Tokenizer:
    return CheckpointTokenizer(Path(folder)) if folder else WordTokenizer(vocab_size)


class WordTokenizer:
    """For presets, which have no vocabulary: a word is a token, and token 17 reads " t17"."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def encode(self, text: str) -> list[int]:
        return [self._token(word) % self._vocab_size for word in text.split()]

    def encode_chat(self, chat: Chat) -> list[int]:
        return self.encode(" ".join(message["content"] for message in chat.as_text))

    def decode(self, token_ids: list[int], *, skip_special: bool) -> str:
        return "".join([f" t{token}" for token in token_ids])

    @staticmethod
    def _token(word: str) -> int:
        if word[0] == "t" and word[1:].isdecimal() and len(word) < 10:
            return int(word[1:])
        return zlib.crc32(word.encode())


class CheckpointTokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise InputError(f"Cannot read {folder / 'tokenizer.json'}: {error}.") from error
        # Some files carry training-time settings that would silently cut or pad a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = read_json(folder / "tokenizer_config.json", optional=True)
        source = _template_source(folder, config)
        self._template, self._knows_tools = (
            _compiled(source, folder) if source else None,
            "tool_calls" in source,
        )
        self._special_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }

    def encode(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, chat: Chat) -> list[int]:
        if self._template is None:
            raise RequestRefused("This model has no chat template. Use /v1/completions.")
        messages, tools = (chat.messages, chat.tools or None) if self._knows_tools else (chat.as_text, None)
        try:
            text = self._template.render(
                messages=messages, tools=tools, add_generation_prompt=True, **self._special_tokens
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise RequestRefused(f"The model's chat template refused these messages: {error}") from error
        return self._encode(text, add_special_tokens=False)  # the template adds them

    def decode(self, token_ids: list[int], *, skip_special: bool) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=skip_special))

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike encode, the batch call releases the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _template_source(folder: Path, config: dict[str, Any]) -> str:
    path = folder / "chat_template.jinja"
    source = path.read_text("utf-8") if path.is_file() else config.get("chat_template")
    if isinstance(source, list):
        source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
    return str(source or "")


def _compiled(source: str, folder: Path) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    # A template is code from a model's repository, so it runs in a sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False, **how})
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise InputError(f"The chat template in {folder} does not compile: {error}") from error
