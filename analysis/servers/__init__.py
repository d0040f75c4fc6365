"""Private: a definition for each server. One with a long reader of its log has that beside it."""

from batchscope.analysis.servers import (
    builtin,
    dynamo,
    llamacpp,
    ollama,
    sglang,
    sglang_router,
    tgi,
    triton,
    trtllm,
    vllm,
)
from batchscope.analysis.servers.base import ServerDefinition
from batchscope.records.server_log import ServerKind

__all__: list[str] = []

KNOWN = [
    module.SERVER
    for module in (vllm, sglang, tgi, llamacpp, ollama, trtllm, triton, dynamo, sglang_router, builtin)
]
_UNKNOWN = ServerDefinition(
    kind=ServerKind.ANY,
    title="an unknown server",
    collect="analyze the server's log, metrics and launch command too, or sweep with "
    "--metrics-url URL or --server-log FILE",
    runs_on_cpus=True,
)
SERVERS = {server.kind: server for server in (*KNOWN, _UNKNOWN)}
METRICS = {server.kind: server.metrics for server in KNOWN if server.metrics}
HOW_TO_LOG = "\n".join(f"For {server.title}, {server.collect}." for server in KNOWN)
