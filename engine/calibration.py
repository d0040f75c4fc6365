"""Measure a loaded model's steps and memory into a profile."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from batchscope.engine.build import LoadedModel
from batchscope.engine.core import EngineCore
from batchscope.engine.executors import graph_sizes
from batchscope.engine.models.checkpoint import PRESETS
from batchscope.engine.probe import LEAST_STEPS, Probe, Shape
from batchscope.engine.scheduling.memory import GIB
from batchscope.engine.simulator.profile import PROFILE_VERSION, MeasuredStep, Profile, StepMemory
from batchscope.errors import DoesNotFit, InputError
from batchscope.records.iteration import EngineInfo
from batchscope.records.settings import EngineSettings

_BUDGETS = (16_384, 4096, 1024)  # the largest that fits is measured
_MOST_REQUESTS = 2048
# Tokens and requests.
_MEMORY_POINTS = ((512, 256), (4096, 256), (4096, 2048), (16_384, 256), (32_768, 256))
_SHORT_TOKENS = 128
# Decodes, their context, the prefixes that they share, and the tokens of a prompt beside them.
_SHARED_PREFIXES = (
    *((12, 2048, 1, 0), (24, 4096, 2, 0), (48, 1024, 3, 0), (72, 2560, 2, 0), (100, 2048, 4, 0)),
    *((200, 1536, 12, 0), (56, 3072, 2, 256), (88, 2048, 3, 384), (140, 1536, 1, 512)),
)
_OWN_TOKENS = 384  # after a shared prefix
_UNGRAPHED_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_LARGE_SIZES = (1280, 1536, 1792, 2048, 2560, 3072, 4096, 6144, 8192, 12_288, 16_384)
_SPARE_SHARE = 0.45  # of a family's time: for setting shapes up, and for its largest ones
_CHEAP_SHARE = 0.01  # of the time: such a shape is worth running over for
_IDLE_EVERY = 4


class Family(NamedTuple):
    name: str
    share: float  # of the time
    shapes: list[Shape]  # the cheapest first, since a slow device gets through only some
    least_shapes: int = 2  # that are measured however long they take


def calibrate(
    model: LoadedModel, settings: EngineSettings, seconds: float, on_family: Callable[[str], None]
) -> Profile:
    """The profile lacks its ceilings, which need the device's memory to themselves."""
    settings = structs.replace(settings, max_batch_size=_MOST_REQUESTS, prefix_cache=True)
    core = _largest_engine(model, settings)
    info, families = core.info, _families(core.info)
    steps = _measure(core, families, seconds, on_family)
    del core

    on_family("memory")
    step_memory: list[StepMemory] = []
    for tokens, requests in _MEMORY_POINTS:
        eager = structs.replace(settings, max_num_tokens=tokens, max_batch_size=requests, cuda_graphs=False)
        with contextlib.suppress(DoesNotFit):
            core = model.build(eager)
            gib = max(1e-6, round(core.info.memory.step_bytes / GIB, 6))
            step_memory.append(StepMemory(tokens, requests, gib))
            if info.max_graph_batch_size and len(step_memory) == 2:
                steps += _measure(core, [_WITHOUT_GRAPHS], _WITHOUT_GRAPHS.share * seconds, on_family)
            del core
    if sum(not step.waits_for_host for step in steps) < 2:
        raise InputError(
            f"Too few steps fit on {info.device_name} to make a profile. Choose a smaller --model."
        )
    return Profile(
        format_version=PROFILE_VERSION,
        device=info.device_name,
        kind="cpu" if model.is_cpu else "cuda",
        model=info.model,
        shape=None if info.model in PRESETS else model.checkpoint.config,
        dtype=info.dtype,
        quant=info.quant,
        memory_gib=round(info.memory.total_bytes / GIB, 3),
        runtime_gib=round(info.memory.other_bytes / GIB, 3),
        step_memory=step_memory,
        steps=steps,
    )


def _largest_engine(model: LoadedModel, settings: EngineSettings) -> EngineCore:
    for tokens in _BUDGETS[:-1]:
        with contextlib.suppress(DoesNotFit):
            return model.build(structs.replace(settings, max_num_tokens=tokens))
    return model.build(structs.replace(settings, max_num_tokens=_BUDGETS[-1]))


def _measure(
    core: EngineCore, families: list[Family], seconds: float, on_family: Callable[[str], None]
) -> list[MeasuredStep]:
    probe, clock, steps, last_s = Probe(core), core.clock, [], 0.0
    end_s = clock.now_s() + seconds
    for index, family in enumerate(families):
        on_family(family.name)
        share = family.share / sum(later.share for later in families[index:])
        deadline_s = clock.now_s() + share * (end_s - clock.now_s())
        shapes = list(filter(probe.fits, family.shapes))
        for number, shape in enumerate(shapes):
            left_s = deadline_s - clock.now_s()
            is_late = LEAST_STEPS * last_s > max(left_s, _CHEAP_SHARE * seconds)
            if is_late and number >= family.least_shapes:
                break
            slice_s = (1 - _SPARE_SHARE) * left_s / (len(shapes) - number)
            steps.append(probe.measure(shape, slice_s, with_idle=not number % _IDLE_EVERY))
            last_s = steps[-1].ms / 1e3
    return steps


def _families(info: EngineInfo) -> list[Family]:
    has_graphs, block = info.max_graph_batch_size > 0, info.tokens_per_block
    batches = graph_sizes.decode_rows(_MOST_REQUESTS) if has_graphs else _UNGRAPHED_SIZES
    small = graph_sizes.mixed_rows(info.max_num_tokens) if has_graphs else _UNGRAPHED_SIZES[5:]
    prompts = [Shape(prompts=1, new_tokens=size) for size in small]
    prompts += [Shape(prompts=size // _SHORT_TOKENS, new_tokens=_SHORT_TOKENS) for size in _LARGE_SIZES]
    long = [Shape(prompts=1, new_tokens=size) for size in (1536, 2048, 3072, 6144, 8192, 12_288)]
    long += [Shape(prompts=count, new_tokens=size) for count in (2, 4) for size in (512, 1024, 2048)]
    long += [
        Shape(prompts=1, new_tokens=size, seen_tokens=seen // block * block)
        for size in (64, 256, 1024, 4096)
        for seen in (512, 2048, 8192, 32_768)
    ]
    contexts = [
        Shape(batch, context)
        for batch in (1, 4, 16, 32, 64, 128, 256, 512)
        for context in (32, 512, 2048, 8192, 32_768)
    ]
    long_chunk = Shape(prompts=1, new_tokens=1024, seen_tokens=2048 // block * block)

    def sharing(batch: int, context: int, prefixes: int, beside: Shape) -> Shape:
        shared_tokens = max(0, context - _OWN_TOKENS) // block * block
        return beside._replace(
            decodes=batch, decode_context=context, prefixes=prefixes, prefix_tokens=shared_tokens
        )

    shared = [
        sharing(batch, context, count, Shape(prompts=min(1, new), new_tokens=new))
        for batch, context, count, new in _SHARED_PREFIXES
    ]
    shared += [sharing(batch, 3072, 2, long_chunk) for batch in (40, 110)]
    mixed = [
        Shape(batch, context, count, size)
        for batch, context in ((4, 128), (16, 512), (64, 256), (64, 2048), (128, 1024), (512, 256))
        for count, size in ((1, 32), (1, 128), (3, 128), (1, 960), (1, 1984), (2, 2048))
    ]
    mixed += [
        long_chunk._replace(decodes=batch, decode_context=context)
        for batch, context in ((8, 2048), (24, 4096), (96, 2048), (40, 8192))
    ]
    return [
        Family("prompts", 0.21, prompts),
        Family("long and chunked prompts", 0.21, sorted(long, key=_work)),
        Family("decodes by batch", 0.2, [Shape(batch, _SHORT_TOKENS) for batch in batches]),
        Family("decodes by context", 0.11, sorted(contexts, key=_work)),
        Family("mixed steps", 0.18, sorted(mixed, key=_work)),
        Family("shared prefixes", 0.09, [shape for shape in shared if shape.prefix_tokens], least_shapes=0),
    ]


def _work(shape: Shape) -> float:
    """Only to order shapes: about what they cost in tokens."""
    read = shape.decodes * shape.decode_context
    pairs = shape.prompts * shape.new_tokens * (shape.seen_tokens + shape.new_tokens / 2)
    return shape.tokens + read / 100 + pairs / 2000


_WITHOUT_GRAPHS = Family(
    "steps without CUDA graphs",
    0.06,
    [Shape(batch, _SHORT_TOKENS) for batch in (1, 8, 32, 64, 96, 192, 256)]
    + [Shape(batch, _SHORT_TOKENS, 1, _SHORT_TOKENS) for batch in (0, 8, 128, 256)]
    + [Shape(batch, _SHORT_TOKENS, 1, 32) for batch in (0, 16, 64)],
)
