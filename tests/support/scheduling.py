"""Build a scheduler with no model, and step it by hand."""

from batchscope.engine.scheduling.limits import Limits
from batchscope.engine.scheduling.request import Request
from batchscope.engine.scheduling.scheduler import Scheduler
from batchscope.records.choices import Policy


def make_scheduler(**limits):
    defaults = {
        "kv_blocks": 1000,
        "tokens_per_block": 64,
        "max_batch_size": 256,
        "max_num_tokens": 8192,
        "max_seq_len": 8192,
        "policy": Policy.GUARANTEED_NO_EVICT,
        "chunked_prefill": True,
        "prefix_cache": False,
    }
    return Scheduler(Limits(**defaults | limits))


def add(scheduler, request_id, prompt_tokens, max_tokens, **more):
    return scheduler.add(Request(request_id, [1] * prompt_tokens, max_tokens, **more))


def step(scheduler, token=7):
    plan = scheduler.schedule()
    scheduler.complete(plan, [token] * len(plan.yielding))
    return plan


def sizes(chunks):
    return {chunk.sequence.request.id: chunk.end - chunk.start for chunk in chunks}
