"""The tokenizer that the user named, for exact lengths and for counts that a server does not give."""

import codecs
from pathlib import Path

from batchscope.errors import InputError
from batchscope.records.text import read_whole

_LARGEST_BYTES = 256 << 20


class Tokenizer:
    def __init__(self, name: str) -> None:
        import tokenizers

        path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
        try:
            if not path.exists() and not Path(name).exists():
                from huggingface_hub import hf_hub_download

                path = Path(hf_hub_download(name, "tokenizer.json"))
            self._tokenizer = tokenizers.Tokenizer.from_buffer(
                read_whole(path, _LARGEST_BYTES, "a tokenizer").removeprefix(codecs.BOM_UTF8)
            )
        except Exception as error:  # tokenizers raises nothing narrower
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"--tokenizer {name} is not a tokenizer.json, a folder with one, or a hub model: {reason}"
            ) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def count(self, text: str) -> int:
        try:
            return len(self._tokenizer.encode(text, add_special_tokens=False))
        except Exception as error:  # as where it has no token for an unknown word
            raise InputError(f"--tokenizer cannot encode a prompt or a reply: {error}") from error

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids))
