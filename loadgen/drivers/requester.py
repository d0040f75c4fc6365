"""What every driver does before and after its I/O: build a request, and turn its answer into a record."""

import re
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from batchscope.loadgen.address import Address, reason_of
from batchscope.loadgen.drivers.deadlines import Deadlines
from batchscope.loadgen.protocols.base import Job, JsonProtocol, Reply, error_text, failed
from batchscope.loadgen.protocols.bounds import most_events
from batchscope.loadgen.protocols.http import Response, post_head
from batchscope.loadgen.protocols.openai import OpenAiProtocol
from batchscope.loadgen.protocols.tgi import TgiProtocol
from batchscope.loadgen.protocols.triton import TritonProtocol
from batchscope.loadgen.target import Target
from batchscope.loadgen.workloads.clients import Client
from batchscope.loadgen.workloads.rows import Dataset
from batchscope.loadgen.workloads.workload import Workload
from batchscope.records.choices import Device, WireProtocol
from batchscope.records.load import Failure, Plan, RequestRecord
from batchscope.records.settings import LoadSettings
from batchscope.runtime import now_s

if TYPE_CHECKING:
    from batchscope.loadgen.protocols.triton_grpc import GrpcProtocol, GrpcStream

IDLE_S = 2  # a connection is dropped after this, before a server can close it just as it is reused
_OVERLOAD_STATUSES = (408, 429)
_CLOSING_S = 0.04
_MOST_KEPT_ERRORS = 1000


class Setup(Struct, frozen=True):
    """All that a worker needs. It holds no key: each process reads those from its own environment."""

    load: LoadSettings
    target: Target
    prompt_seed: int


class Requester:
    def __init__(self, setup: Setup, lane: int = 0, lanes: int = 1, dataset: Dataset | None = None) -> None:
        self.load, target = setup.load, setup.target
        self.address = Address.of(target.base_url, setup.load)
        self.workload = Workload(setup.load, target, setup.prompt_seed, lane, lanes, dataset)
        on_cpu = target.engine_info is not None and target.engine_info.device is Device.CPU
        self.deadlines = Deadlines(self.load, is_slow=on_cpu)
        self._extra_tokens = _most_tokens_in(self.load.extra_body)
        self._choices = n if isinstance(n := self.load.extra_body.get("n"), int) and n > 1 else 1
        self.reuses_connections = True
        self._redacted: dict[str, str] = {}
        self.grpc_protocol: GrpcProtocol | None = None
        if target.protocol is WireProtocol.TRITON_GRPC:
            from batchscope.loadgen.protocols import triton_grpc

            self.grpc_protocol = triton_grpc.GrpcProtocol(
                target.model, target.datatypes, stream=self.load.stream, extra_body=self.load.extra_body
            )
        else:
            self.protocol, parts = _json_protocol(target, self.load), self.address.parts
            self._head = post_head(parts.path + self.protocol.path, parts.netloc, self.address.headers)
            # Ids differ between sweeps, so that a router does not remember them.
            name, sweep = self.load.session_header, zlib.crc32(b"%d" % setup.prompt_seed)
            self._session = f"\r\n{name}: {sweep:08x}-".encode() if name else b""

    def http_request(self, job: Job) -> bytes:
        body = self.protocol.body(job)
        session = b"%b%d" % (self._session, job.conversation or 0) if self._session else b""
        return b"%b%d%b\r\n\r\n%b" % (self._head, len(body), session, body)

    def response_to(self, job: Job, request: bytes) -> Response:
        return Response(self._most_tokens(job), len(request), self.deadlines, self.protocol.advances)

    def grpc_stream(self, job: Job) -> "GrpcStream":
        assert self.grpc_protocol
        return self.grpc_protocol.stream(job, self._most_tokens(job), self.deadlines)

    def was_closing(self, response: Response, written_s: float, connect_s: float) -> bool:
        """Whether a kept connection was already being closed, so that the server never saw the request.

        llama.cpp closes each after a stream, without saying so.
        """
        if response.size:
            return False
        self.reuses_connections = False
        return now_s() - written_s < _CLOSING_S + 3 * connect_s

    def read(self, response: Response, *, resent: bool) -> Reply:
        reply = self._decode(response)
        reply.resent = resent
        return reply

    def _decode(self, response: Response) -> Reply:
        if response.error:
            return failed(Failure.STREAM_ERROR, response.error)
        if status := response.status if response.status != 200 else 0:
            refused = 300 <= status < 500 and status not in _OVERLOAD_STATUSES
            text = f"HTTP {status}: {error_text(b''.join(data for _, data in response.reads))}"
            return failed(Failure.REFUSED if refused else Failure.HTTP_ERROR, text)
        if not response.status:
            return failed(Failure.CONNECTION, "the server closed the connection without an answer")
        if not response.is_whole:
            return failed(Failure.CUT_STREAM, "the connection closed in mid-reply")
        return self.protocol.decode(response.reads)

    def unanswered(self, error: OSError, sent_s: float) -> Reply:
        if isinstance(error, TimeoutError) and error.errno is None:
            return failed(Failure.TIMEOUT, str(error) or self.deadlines.describe(sent_s))
        return failed(Failure.CONNECTION, reason_of(error))

    def record(
        self, plan: Plan, client: Client, job: Job, times_s: tuple[float, float, float], reply: Reply
    ) -> RequestRecord:
        """The times are when it was due, when it left and when it ended. The client hears the reply."""
        start_s, sent_s, end_s = times_s
        reply = self._with_credible_counts(job, reply)
        chunks_s = reply.chunk_times_s if self.load.stream else []
        succeeded = reply.failure is None
        record = RequestRecord(
            level=plan.level,
            client=client.number,
            start_s=round(start_s, 6),
            end_s=round(end_s, 6),
            chunks_ms=[round((time_s - start_s) * 1e5) / 100 for time_s in chunks_s],
            input_tokens=job.input_tokens if reply.input_tokens is None and succeeded else reply.input_tokens,
            output_tokens=self._estimate(job, reply) if reply.output_tokens is None else reply.output_tokens,
            output_tokens_estimated=succeeded and reply.output_tokens is None,
            failure=reply.failure,
            error=reply.error and self._redact(reply.error, job, reply.failure),
            send_delay_ms=round((sent_s - start_s) * 1e3, 2),
            input_tokens_estimated=succeeded and reply.input_tokens is None,
            asked_input_tokens=job.input_tokens,
            asked_output_tokens=job.max_tokens,
            resent=reply.resent,
            cached_tokens=reply.cached_tokens,
            unstreamed_tokens=reply.unstreamed_tokens if chunks_s else 0,
            reasoning_chunks=reply.reasoning_chunks if chunks_s else 0,
            conversation=job.conversation,
            turn=job.turn,
            reusable_tokens=job.reusable_tokens,
            shared_tokens=job.shared_tokens,
            shared_key=job.shared_key,
        )
        client.hear(reply.answer if job.turn else "", record)
        return record

    def _redact(self, error: str, job: Job, failure: Failure | None) -> str:
        """Searching a long prompt takes time, and a server that sheds load gives one error to many."""
        if error not in self._redacted:
            if len(self._redacted) >= _MOST_KEPT_ERRORS:
                self._redacted.clear()
            may_echo = self.workload.rows and failure not in (Failure.TIMEOUT, Failure.CONNECTION)
            self._redacted[error] = self.address.redact(
                error, " ".join(_texts_in(job.chat or job.prompt)) if may_echo else ""
            )
        return self._redacted[error]

    def _most_tokens(self, job: Job) -> int:
        return max(job.max_tokens, self._extra_tokens) * self._choices

    def _with_credible_counts(self, job: Job, reply: Reply) -> Reply:
        if (reply.output_tokens or 0) > most_events(asked := self._most_tokens(job)):
            problem = f"the server counts {reply.output_tokens:,} tokens, where {asked:,} were asked for"
            return failed(Failure.STREAM_ERROR, problem)
        # A gateway that cannot count may fill its usage with zeros.
        if reply.output_tokens == 0 and any(reply.texts):
            reply.input_tokens, reply.output_tokens = reply.input_tokens or None, None
        return reply

    def _estimate(self, job: Job, reply: Reply) -> int:
        if not reply.texts:
            return 0
        if self.workload.tokenizer:
            return min(job.max_tokens, self.workload.count_tokens("".join(reply.texts)))
        return len(reply.texts) if self.load.stream else job.max_tokens


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list) and not all(isinstance(each, int) for each in value):
        yield from (text for each in value for text in _texts_in(each))
    else:
        yield str(value)


def _most_tokens_in(fields: dict[str, Any]) -> int:
    """--extra-body may ask for longer replies than the job does, under any server's name for that."""
    nested = (_most_tokens_in(value) for value in fields.values() if isinstance(value, dict))
    own = (
        value
        for name, value in fields.items()
        if isinstance(value, int) and re.search("tokens|predict", str(name))
    )
    return max((0, *own, *nested))


def _json_protocol(target: Target, load: LoadSettings) -> JsonProtocol[Any]:
    if target.protocol is WireProtocol.TGI:
        return TgiProtocol(stream=load.stream, extra_body=load.extra_body)
    if target.protocol is WireProtocol.TRITON_GENERATE:
        return TritonProtocol(target.model, stream=load.stream, extra_body=load.extra_body)
    # Past EOS a model writes special tokens, whose arrival could not be timed if they were hidden.
    extra = ({"skip_special_tokens": False} if target.engine_info else {}) | load.extra_body
    chat = target.protocol is WireProtocol.OPENAI_CHAT
    return OpenAiProtocol(target.model, chat=chat, stream=load.stream, extra_body=extra)
