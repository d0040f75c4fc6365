"""Where a log shows requests present and nothing advancing."""

import itertools

from batchscope.records.server_log import Sample

_CRAWL_TOKENS_PER_S = 0.05  # for each request
_LEAST_FINAL_S = 8  # at the log's end: one of vLLM's intervals, allowing for its jitter
_LEAST_PASSING_S = 30  # where the engine went on afterwards
_LEAST_PASSING_SAMPLES = 3


def advances(sample: Sample, before: Sample | None) -> bool:
    if sample.tokens is not None and sample.output_tokens_per_s is None:
        return sample.scheduled > 0 and not (
            sample.context_tokens == 0 and (sample.step_ms or 0) > 1e3 * _LEAST_PASSING_S
        )
    if sample.output_tokens_per_s is None:
        return sample.scheduled > 0 or (sample.prompt_tokens_per_s is None and not sample.waiting)
    # A long prompt may be counted only when it is done, but its blocks show at once.
    writes = (
        before is not None and before.active > 0 and (sample.kv_usage or 0) > (before.kv_usage or 0) + 0.002
    )
    moves = sample.output_tokens_per_s > _CRAWL_TOKENS_PER_S * sample.scheduled
    return moves or bool(sample.prompt_tokens_per_s) or writes


def find_stalls(samples: list[Sample]) -> list[Sample]:
    """The samples of each stall that lasts to the log's end, or long enough to be no hiccup."""
    stalls: list[Sample] = []
    pairs = zip([None, *samples], samples, strict=False)
    for is_stuck, group in itertools.groupby(
        pairs, lambda pair: pair[1].active > 0 and not advances(pair[1], pair[0])
    ):
        if not is_stuck:
            continue
        run = list(group)
        start, end = run[0][0] or run[0][1], run[-1][1]
        seconds = end.time_s - start.time_s if end.time_s and start.time_s and run[0][0] else None
        if end is samples[-1]:
            lasts = (
                seconds is None
                or seconds >= _LEAST_FINAL_S
                or (len(run) >= _LEAST_PASSING_SAMPLES and end.tokens is not None)
            )
        else:
            lasts = len(run) >= _LEAST_PASSING_SAMPLES if seconds is None else seconds >= _LEAST_PASSING_S
        stalls += [sample for _, sample in run] if lasts else []
    return stalls
