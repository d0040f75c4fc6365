"""Dynamo's front end. Its workers are other servers, and are read as those."""

from batchscope.analysis.formats.metrics.scrape import Metrics, Reading
from batchscope.analysis.servers.base import ServerDefinition
from batchscope.records.server_log import Role, ServerKind, Stage


def _stages(reading: Reading) -> list[Stage]:
    """Before a request is sent to a worker, it is tokenized and encoded on the front end's threads."""
    values = reading.values
    return [
        Stage(
            name=f"the front end's {name}",
            role=Role.FRONTEND,
            line=reading.lines[concept],
            queue_s=values[concept] * unit_s,
            requests=reading.count(f"{name}_requests"),
        )
        for name, concept, unit_s in (("encoder", "encoder_s", 1), ("tokenizer", "tokenizer_ms", 1e-3))
        if concept in values
    ]


SERVER = ServerDefinition(
    kind=ServerKind.DYNAMO,
    title="Dynamo",
    collect="analyze its workers' logs or metrics too, after a minute of load",
    metrics=Metrics(
        "dynamo_",
        {
            "encoder_s": "request_plane_queue_seconds_sum",
            "encoder_requests": "request_plane_queue_seconds_count",
            "tokenizer_ms": "frontend_tokenizer_latency_ms_sum/tokenize",
            "tokenizer_requests": "frontend_tokenizer_latency_ms_count/tokenize",
        },
        stages=_stages,
    ),
)
