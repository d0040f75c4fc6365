"""The server's own settings. Standard library only: --help imports this."""

import hmac
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Access:
    """Where the server listens, and whom it serves."""

    host: str = "127.0.0.1"
    port: int = 0  # 0 takes a free one
    grpc_port: int | None = None
    api_key: str | None = None
    max_open_requests: int = 50_000
    client_timeout_s: float = 60

    def admits(self, authorization: str) -> bool:
        if self.api_key is None:
            return True
        scheme, _, key = authorization.partition(" ")
        keys = (text.strip().encode(errors="surrogateescape") for text in (key, self.api_key))
        return hmac.compare_digest(*keys) and scheme.lower() == "bearer"
