"""What a snapshot's rates say of the steps behind it: each running request gains a token a step."""

from batchscope.records.server_log import Sample


def step_ms(sample: Sample) -> float | None:
    if sample.step_ms is not None:
        return sample.step_ms
    return 1e3 * sample.scheduled / sample.output_tokens_per_s if sample.output_tokens_per_s else None


def tokens_per_step(samples: list[Sample]) -> float | None:
    """Over all of them, since a server may count a prompt only when its last chunk is done."""
    tokens_per_s = steps_per_s = 0.0
    for sample in samples:
        if (
            sample.prompt_tokens_per_s is not None
            and sample.output_tokens_per_s is not None
            and sample.scheduled
        ):
            tokens_per_s += sample.prompt_tokens_per_s + sample.output_tokens_per_s
            steps_per_s += sample.output_tokens_per_s / sample.scheduled
    if not tokens_per_s:
        return None
    return tokens_per_s / steps_per_s if steps_per_s else float("inf")
