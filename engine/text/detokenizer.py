"""Turn tokens into text as they arrive, and end it at a stop string."""

from batchscope.engine.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4
_LONGEST_CHARACTER_TOKENS = 4  # UTF-8 has at most four bytes a character


class Detokenizer:
    """Holds back half a character, and text that may turn out to begin a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, preceding: list[int], stop: list[str], *, skip_special: bool
    ) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._stop = stop
        # A token's text depends on the one before: SentencePiece drops the space that starts a text.
        self._context = preceding[-_CONTEXT_TOKENS:]
        self._undecoded: list[int] = []
        self._held = ""

    def push(self, token: int) -> str:
        """The text that is now safe to send."""
        self._undecoded.append(token)
        return self._release(self._decode(final=False), final=False)

    def flush(self) -> str:
        return "" if self.stopped else self._release(self._decode(final=True), final=True)

    def _decode(self, *, final: bool) -> str:
        text = self._text_of(self._undecoded)
        ready = len(self._undecoded)
        if text.endswith(_REPLACEMENT) and not final:
            # Bytes that stay invalid for ever must not make the backlog, and so each call, grow.
            ready -= _LONGEST_CHARACTER_TOKENS
            if ready < _LONGEST_CHARACTER_TOKENS:
                return ""
            whole, text = text, self._text_of(self._undecoded[:ready])
            if not whole.startswith(text):  # this cut would split a character
                return ""
        if text:  # a skipped special token gives no context
            self._context = self._undecoded[:ready]
        del self._undecoded[:ready]
        return text

    def _text_of(self, tokens: list[int]) -> str:
        decode, skip = self._tokenizer.decode, self._skip_special
        before = decode(self._context, skip_special=skip)
        joined = decode(self._context + tokens, skip_special=skip)
        return joined[len(before) :] if joined.startswith(before) else decode(tokens, skip_special=skip)

    def _release(self, text: str, *, final: bool) -> str:
        if not self._stop:
            return text
        text = self._held + text
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        maybe_stop = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop))
        cut = len(text) if final else next(maybe_stop, len(text))
        self._held = text[cut:]
        return text[:cut]
