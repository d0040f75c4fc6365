"""Complete one prompt in this process."""

from collections.abc import Iterator

from msgspec import structs

from batchscope.engine.build import LoadedModel
from batchscope.engine.scheduling.limits import Limits, RequestRefused
from batchscope.engine.scheduling.request import Request, Sampling
from batchscope.engine.text.chat import Chat
from batchscope.engine.text.detokenizer import Detokenizer
from batchscope.engine.text.tokenizer import tokenizer_for
from batchscope.errors import InputError
from batchscope.records.settings import EngineSettings
from batchscope.terminal import notify

_USUAL_TOKENS = 64


class Generation:
    def __init__(
        self,
        settings: EngineSettings,
        prompt: str,
        max_tokens: int | None,
        sampling: Sampling,
        *,
        is_chat: bool,
    ) -> None:
        model = LoadedModel(settings, notify)
        checkpoint = model.checkpoint
        if checkpoint.folder is None:
            notify("No trained weights run here, so the text means nothing.")
        self._tokenizer = tokenizer = tokenizer_for(checkpoint.folder, checkpoint.config.vocab_size)
        try:
            tokens = (
                tokenizer.encode_chat(Chat([{"role": "user", "content": prompt}]))
                if is_chat
                else tokenizer.encode(prompt)
            )
        except RequestRefused as error:
            raise InputError(str(error).replace("Use /v1/completions", "Leave out --chat")) from error
        max_tokens = max_tokens or max(1, min(_USUAL_TOKENS, checkpoint.config.max_seq_len - len(tokens)))
        # One request needs no more, and starts much sooner.
        self._core = model.build(
            structs.replace(settings, max_batch_size=1, max_kv_tokens=len(tokens) + max_tokens)
        )
        self.info, self.prompt_tokens = self._core.info, len(tokens)
        self.token_ids: list[int] = []
        try:
            Limits.of(self.info).check(len(tokens), max_tokens)
        except RequestRefused as error:
            raise InputError(str(error)) from error
        self._request = Request(0, tokens, max_tokens, sampling, checkpoint.eos_token_ids)

    def pieces(self) -> Iterator[str]:
        text = Detokenizer(self._tokenizer, self._request.prompt, [], skip_special=True)
        self._core.scheduler.add(self._request)
        while self._core.busy:
            for output in self._core.step().outputs:
                self.token_ids.append(output.token)
                yield text.push(output.token)
        yield text.flush()
