"""Drive the engine in this process, with no HTTP and no text."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from msgspec import structs

from batchscope.analysis.stats.bench import summarize_run
from batchscope.engine.build import LoadedModel, release_device_memory
from batchscope.engine.core import EngineCore
from batchscope.engine.models.checkpoint import Checkpoint
from batchscope.engine.peak_rates import measure_peak_rates
from batchscope.engine.scheduling.limits import RequestRefused, check_token_ids
from batchscope.engine.scheduling.memory import describe_memory
from batchscope.engine.scheduling.request import Request
from batchscope.engine.text.tokenizer import tokenizer_for
from batchscope.errors import InputError
from batchscope.loadgen.target import Target
from batchscope.loadgen.workloads.datasets import read_dataset
from batchscope.loadgen.workloads.lengths import check_distributions
from batchscope.loadgen.workloads.rows import Dataset
from batchscope.loadgen.workloads.workload import WARMUP_OUTPUT_TOKENS, Workload
from batchscope.perf.cards import find_card
from batchscope.perf.deployment import Deployment
from batchscope.perf.limit import limit_of
from batchscope.perf.shape import ModelShape
from batchscope.records.bench import BenchRun, PeakRates, Served
from batchscope.records.choices import Dtype, Precision, Quant, WireProtocol
from batchscope.records.iteration import EngineInfo, Iteration
from batchscope.records.load import Plan
from batchscope.records.settings import EngineSettings, LoadSettings
from batchscope.runtime import old_objects_frozen
from batchscope.terminal import notify
from batchscope.workflows.in_process import InProcessLoad, InProcessTalks

_USUAL_REQUESTS = 100
_USUAL_ROUNDS = 5  # of requests for each client
_KnownRates = dict[tuple[str, ...], PeakRates | None]  # so that runs on one device share a limit


@dataclass(frozen=True, kw_only=True)
class BenchLoad:
    lengths: LoadSettings  # its isl, osl, prefixes, dataset and seed
    requests: int = 0  # 0 is the whole dataset
    clients: int = 0  # 0 is all requests at once
    warmup: int = 2
    eos_id: int | None = None
    max_seq_len: int | None = None

    @property
    def usual_requests(self) -> int:
        return self.requests or _USUAL_ROUNDS * self.clients or _USUAL_REQUESTS

    @property
    def stop_token_ids(self) -> frozenset[int]:
        return frozenset([] if self.eos_id is None else [self.eos_id])


@dataclass(frozen=True)
class Measured:
    run: BenchRun
    served: list[Served]
    steps: list[Iteration]


def bench(variants: list[tuple[str, EngineSettings]], load: BenchLoad) -> Iterator[Measured]:
    """Each variant gets an engine of its own, and the same requests."""
    dataset = _read_load(load)
    for _, settings in variants:
        if settings.stall_after or settings.frontend_limit:
            raise InputError("--stall-after and --frontend-limit are a server's faults: use diagnose sweep.")
    ceilings: _KnownRates = {}
    for number, (label, settings) in enumerate(variants):
        try:
            yield _measure(label, settings, load, dataset, ceilings)
        except InputError as error:
            raise InputError(f"In --compare {label}: " * (number > 0) + str(error)) from error


def _read_load(load: BenchLoad) -> Dataset | None:
    """Refuses what it can before a model loads."""
    lengths = load.lengths
    check_distributions(lengths)
    if not lengths.dataset:
        return None
    if lengths.isl or lengths.prefix_tokens:
        raise InputError("--dataset gives the prompts: leave out --isl and --prefix-tokens.")
    dataset = read_dataset(Path(lengths.dataset))
    for notice in dataset.notices(lengths.dataset, has_osl=lengths.osl is not None):
        notify(notice)
    if load.requests > dataset.num_requests:
        notify(f"{lengths.dataset} ends after request {dataset.num_requests:,}, and none is sent twice.")
    return dataset


def _measure(
    label: str, settings: EngineSettings, load: BenchLoad, dataset: Dataset | None, known: _KnownRates
) -> Measured:
    model = LoadedModel(settings, notify)
    core, checkpoint, simulated = model.build(settings), model.checkpoint, model.simulated
    info = core.info
    notify(describe_memory(info))
    workload = _workload(info, checkpoint, load, dataset)
    requests = _first_turns(core, workload, load, dataset)
    warm_up(core, requests, load.warmup)
    run = _talks(core, workload, load, dataset) or InProcessLoad(
        core, iter(requests), min(load.clients or len(requests), len(requests)), keeps_tokens=True
    )
    clients, count = run.clients, run.most_requests if isinstance(run, InProcessTalks) else len(requests)
    notify(f"Running the requests: {count:,} in all, {clients:,} at once.")
    with old_objects_frozen():
        steps = list(run.steps())
    if refused := next((each for each in run.sent if each.refusal), None):
        raise InputError(
            f"Turn {refused.job and refused.job.turn} of a conversation cannot run. {refused.refusal}"
        )
    served = [Served(each.input_tokens, each.start_s, each.tokens, each.times_s) for each in run.sent]
    del core, model, run
    release_device_memory(info.device)
    matmuls = Quant.FP8 if checkpoint.config.is_fp8 else info.quant
    kind = info.device_name, info.dtype, matmuls
    if kind not in known:
        known[kind] = (
            simulated.ceilings if simulated else measure_peak_rates(info.device, info.dtype, matmuls)
        )
        release_device_memory(info.device)
    ceilings = known[kind]
    # With evictions, hits may be requests finding their own blocks again, which spares no needed work.
    spared = 0 if any(step.paused_requests for step in steps) else sum(step.cached_tokens for step in steps)
    shape = checkpoint.config.shape(info.model)
    deployment = simulated.time.deployment if simulated else deployment_of(shape, info.dtype, info.quant)
    lengths = [(each.input_tokens, len(each.tokens)) for each in served]
    limit = limit_of(deployment, ceilings, lengths, clients, spared) if ceilings else None
    return Measured(summarize_run(label, info, clients, served, steps, limit), served, steps)


def deployment_of(shape: ModelShape, dtype: Dtype, quant: Quant) -> Deployment:
    """The measured ceilings will stand for its card."""
    is_fp8 = quant is Quant.FP8
    return Deployment(
        shape=shape,
        card=find_card("h100"),
        precision=Precision.FP8 if is_fp8 else shape.precision,
        kv_precision=Precision.FP8 if is_fp8 else Precision.BF16,
        value_bytes=4 if dtype is Dtype.FLOAT32 else 2,
    )


def _workload(info: EngineInfo, checkpoint: Checkpoint, load: BenchLoad, dataset: Dataset | None) -> Workload:
    target = Target(base_url="", protocol=WireProtocol.OPENAI_COMPLETIONS, model=info.model, engine_info=info)
    encode = tokenizer_for(checkpoint.folder, info.vocab_size).encode
    return Workload(load.lengths, target, load.lengths.seed or 0, dataset=dataset, encode=encode)


def _talks(
    core: EngineCore, workload: Workload, load: BenchLoad, dataset: Dataset | None
) -> InProcessTalks | None:
    """Each conversation is held from its first turn, and no more are begun than make up the requests."""
    if not (workload.has_turns or workload.usual_pause_s):
        return None
    workload.refuse_longer_than(min(load.max_seq_len or core.info.max_seq_len, core.info.max_seq_len))
    crowd, conversations, turns = workload.clients(Plan(level=0)), [], 0
    wanted = load.requests or (dataset.num_requests if dataset else load.usual_requests)
    for conversation in itertools.islice(crowd.conversations, len(dataset.rows) if dataset else None):
        conversations.append(conversation)
        if (turns := turns + len(conversation.rows)) >= wanted and len(conversations) >= load.clients:
            break
    crowd.conversations, crowd.under_way = iter(conversations), None
    return InProcessTalks(
        core,
        clients=min(load.clients or len(conversations), len(conversations), wanted),
        crowd=crowd,
        most_requests=min(load.requests or turns, turns),
        stop_token_ids=load.stop_token_ids,
        checks_token_ids=True,
        keeps_replies=True,
    )


def _first_turns(
    core: EngineCore, workload: Workload, load: BenchLoad, dataset: Dataset | None
) -> list[Request]:
    info = core.info
    if load.eos_id is not None and load.eos_id >= info.vocab_size:
        raise InputError(f"--eos-id {load.eos_id} is outside the vocabulary of {info.vocab_size}.")
    count = len(dataset.rows[: load.requests or None]) if dataset else load.usual_requests
    jobs = workload.jobs(Plan(level=0))
    requests = []
    for number, job in enumerate(itertools.islice(jobs, count)):
        prompt = cast(list[int], job.prompt)
        try:
            core.scheduler.limits.check(len(prompt), job.max_tokens)
            check_token_ids(prompt, info.vocab_size)
            if load.max_seq_len and len(prompt) + job.max_tokens > load.max_seq_len:
                raise RequestRefused(f"It needs {len(prompt) + job.max_tokens} tokens, above --max-seq-len.")
        except RequestRefused as error:
            which = (
                f"Entry {dataset.rows[number].entry} of {load.lengths.dataset}"
                if dataset
                else f"Request {number + 1}"
            )
            raise InputError(f"{which} cannot run. {error}") from error
        requests.append(Request(number, prompt, job.max_tokens, stop_token_ids=load.stop_token_ids))
    return requests


def warm_up(core: EngineCore, requests: list[Request], count: int) -> None:
    """The run must find nothing in the prefix cache that it did not put there."""
    short = (
        structs.replace(request, max_tokens=min(request.max_tokens, WARMUP_OUTPUT_TOKENS))
        for request in itertools.islice(itertools.cycle(requests), count)
    )
    list(InProcessLoad(core, short, count).steps())
    core.scheduler.pool.forget()
