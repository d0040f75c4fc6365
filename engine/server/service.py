"""Text generation as the routes see it, whatever the wire format."""

import asyncio
import contextlib
import itertools
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from batchscope.engine.scheduling.limits import Limits, RequestRefused, check_token_ids
from batchscope.engine.scheduling.request import FinishReason, Request, Sampling
from batchscope.engine.server.core_link import CoreLink, Mailbox
from batchscope.engine.server.guards import MOST_OPEN_BODY_BYTES, MOST_OPEN_PROMPT_TOKENS, Budget
from batchscope.engine.server.idle import IdleConnections
from batchscope.engine.server.messages import Ready
from batchscope.engine.server.metrics import Metrics
from batchscope.engine.text.chat import Chat
from batchscope.engine.text.detokenizer import Detokenizer
from batchscope.engine.text.tokenizer import Tokenizer, tokenizer_for
from batchscope.errors import ServerError
from batchscope.records.access import Access

_INLINE_CHARACTERS = 8192  # tokenizing more would hold up every stream for milliseconds
_MOST_CHARACTERS_PER_TOKEN = 32  # real text averages about 4

MaxTokens = Annotated[int, Meta(ge=-(2**62), le=2**62)]  # Limits.check words the real bounds
Temperature = Annotated[float, Meta(ge=0, le=1000)]
TopP = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31)]  # servers differ on whether 0 or -1 means no limit
_StopString = Annotated[str, Meta(max_length=1024)]
StopStrings = _StopString | Annotated[list[_StopString], Meta(max_length=64)]


@dataclass(frozen=True, kw_only=True)
class Job:
    prompt: list[int]
    max_tokens: int
    min_tokens: int = 0
    sampling: Sampling
    stop_token_ids: frozenset[int]
    stop_strings: list[str]
    continues_prompt: bool  # a chat reply is a text of its own
    skip_special_tokens: bool = True


class Generation:
    """One running request. Iterating gives each token's text, which may be empty."""

    def __init__(self, job: Job, mailbox: Mailbox, tokenizer: Tokenizer) -> None:
        self.num_tokens = 0
        self.cached_tokens: int | None = None  # known once the engine has ended it
        self.finish_reason: FinishReason | None = None
        self._mailbox = mailbox
        self._detokenizer = Detokenizer(
            tokenizer,
            job.prompt if job.continues_prompt else [],
            [stop for stop in job.stop_strings if stop],
            skip_special=job.skip_special_tokens,
        )

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> str:
        if self.finish_reason:
            raise StopAsyncIteration
        output = await self._mailbox.get()
        if isinstance(output, ServerError):
            raise ServerError(str(output))
        self.num_tokens += 1
        is_stop_token = output.finish_reason is FinishReason.STOP
        text = "" if is_stop_token else self._detokenizer.push(output.token)
        if output.finish_reason:
            text += self._detokenizer.flush()
            self.cached_tokens = output.cached_tokens
        self.finish_reason = FinishReason.STOP if self._detokenizer.stopped else output.finish_reason
        return text

    async def whole_text(self) -> str:
        return "".join([text async for text in self])


class Service:
    def __init__(self, link: CoreLink, ready: Ready) -> None:
        self.info = ready.info
        self.limits = Limits.of(ready.info)
        self.eos_token_ids = ready.eos_token_ids
        self.metrics = Metrics(ready.info)
        self.tokenizer = tokenizer_for(ready.tokenizer_folder, ready.info.vocab_size)
        # Goes into every body that the engine sends.
        self.marks: dict[str, object] = {"simulated": True} if ready.info.simulated else {}
        self.link = link
        self._request_ids = itertools.count()
        self._prompt_tokens = Budget(MOST_OPEN_PROMPT_TOKENS, "tokens of prompts")
        self._slots = asyncio.Semaphore(ready.info.frontend_limit or sys.maxsize)

    async def tokenize(self, prompt: str | Chat) -> list[int]:
        def encode() -> list[int]:
            return (
                self.tokenizer.encode(prompt)
                if isinstance(prompt, str)
                else self.tokenizer.encode_chat(prompt)
            )

        characters = len(prompt) if isinstance(prompt, str) else prompt.characters
        # Tokenizing megabytes only to refuse them would take seconds and gigabytes.
        if characters > _MOST_CHARACTERS_PER_TOKEN * self.info.max_seq_len:
            raise RequestRefused(
                f"The prompt has {characters} characters, and the model's context holds "
                f"{self.info.max_seq_len} tokens. Shorten it."
            )
        return encode() if characters <= _INLINE_CHARACTERS else await asyncio.to_thread(encode)

    @contextlib.asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[Generation]:
        """Leaving early, as a disconnect or a stop string does, frees the request's blocks."""
        self.limits.check(len(job.prompt), job.max_tokens)
        check_token_ids(job.prompt, self.info.vocab_size)
        if not 0 <= job.min_tokens <= job.max_tokens:
            raise RequestRefused(f"min_tokens must be from 0 to max_tokens, {job.max_tokens}.")
        if job.min_tokens > 0 and (job.stop_token_ids or any(job.stop_strings)):
            raise RequestRefused(
                "This engine supports min_tokens (min_length) only where nothing can end a reply early: "
                "ignore EOS, and give no stop."
            )
        async with self._slot(len(job.prompt)):
            request = Request(
                next(self._request_ids), job.prompt, job.max_tokens, job.sampling, job.stop_token_ids
            )
            generation = Generation(job, self.link.submit(request), self.tokenizer)
            try:
                yield generation
            finally:
                self.link.abort(request.id)
                self.metrics.count_request(generation.finish_reason or "abort")

    @contextlib.asynccontextmanager
    async def _slot(self, prompt_tokens: int) -> AsyncIterator[None]:
        """Wait, in arrival order, until frontend_limit lets another request into the engine."""
        with self._prompt_tokens.holding(prompt_tokens):
            self.metrics.frontend_queued_requests += 1
            try:
                await self._slots.acquire()
            except asyncio.CancelledError:
                self.metrics.count_request("abort")
                raise
            finally:
                self.metrics.frontend_queued_requests -= 1
            try:
                yield
            finally:
                self._slots.release()


class State:
    """The ports open before the model has loaded, so that one in use is reported at once."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.service: Service | None = None  # None while the model loads
        self.requests = Budget(access.max_open_requests, "open requests (--max-open-requests)")
        self.body_bytes = Budget(MOST_OPEN_BODY_BYTES, "bytes of requests")
        self.idle = IdleConnections(access.client_timeout_s)

    @property
    def is_ready(self) -> bool:
        return self.service is not None and not self.service.link.failure

    def ready_service(self) -> Service:
        if self.service is None:
            raise ServerError("The engine is still loading.")
        if self.service.link.failure:
            raise ServerError(str(self.service.link.failure))
        return self.service


def make_sampling(temperature: float, top_p: float | None, top_k: int | None, seed: int | None) -> Sampling:
    return Sampling(
        temperature=temperature,
        top_p=1.0 if top_p is None else top_p,
        top_k=max(0, top_k or 0),
        seed=None if seed is None else seed % 2**64,  # msgpack carries no more
    )
