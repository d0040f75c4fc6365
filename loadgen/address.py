"""Where a server is, and the credentials to reach it with. Nothing is ever sent to another address."""

import http.client
import os
import re
import ssl
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import SplitResult, quote, urlsplit

from batchscope.errors import InputError, ServerError
from batchscope.records.settings import LoadSettings

_KEY_VARIABLES = ("BATCHSCOPE_API_KEY", "OPENAI_API_KEY")
_HEADER = re.compile(r"\s*([\w!#%&'*+.^`|~-]+)\s*:\s*([^\r\n\0]*?)\s*", re.ASCII)
_PROBE_TIMEOUT_S = 15
_LARGEST_PROBE_BYTES = 1 << 26
_SHORTEST_SECRET = 6


def parse_url(url: str, flag: str = "--url") -> SplitResult:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https", "grpc", "grpcs") and parts.hostname and parts.port != 0
        usable = usable and not re.search(rb"[\s\0-\x1f]", parts.netloc.encode("idna"))
    except ValueError:
        usable = False
    if not usable:
        raise InputError(f"{flag} must be an address such as http://127.0.0.1:8000.")
    if parts.username or parts.password or parts.query:
        raise InputError(
            f"{flag} must not hold credentials or a query: it is stored in the run folder. Use --header."
        )
    return parts._replace(path=quote(parts.path.rstrip("/"), safe="/%:@"), fragment="")


def key_variable(load: LoadSettings) -> str | None:
    """The environment variable whose key is sent."""
    if load.api_key_env is None:
        return next((name for name in _KEY_VARIABLES if os.environ.get(name)), None) if load.url else None
    return load.api_key_env or None


def hide_headers(headers: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{header.partition(':')[0]}: (hidden)" for header in headers)


@dataclass
class Address:
    parts: SplitResult
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    ca_file: str | None = None

    def __post_init__(self) -> None:
        self.tls: ssl.SSLContext | None = None
        if self.parts.scheme in ("https", "grpcs"):
            try:
                self.tls = ssl.create_default_context(cafile=self.ca_file)
            except OSError as error:
                raise InputError(f"Cannot read the CA file {self.ca_file}: {error.strerror}.") from error

    @classmethod
    def of(cls, url: str, load: LoadSettings) -> Self:
        headers = {}
        if name := key_variable(load):
            headers["Authorization"] = f"Bearer {_variable(name)}"
        for position, text in enumerate(load.header, 1):
            filled = re.sub(r"\$\{(\w+)\}", lambda found: _variable(found[1]), text)
            if (header := _HEADER.fullmatch(filled)) is None:
                raise InputError(f"Header {position} is not one line of the form 'Name: value'.")
            headers = {k: v for k, v in headers.items() if k.lower() != header[1].lower()} | {
                header[1]: header[2]
            }
        return cls(parse_url(url), headers, load.ca_file)

    @property
    def url(self) -> str:
        return self.parts.geturl()

    @property
    def host(self) -> str:
        return self.parts.hostname or ""

    @property
    def port(self) -> int:
        return self.parts.port or (443 if self.tls else 80)

    def get(self, path: str = "", timeout_s: float = _PROBE_TIMEOUT_S) -> tuple[int, bytes]:
        """Blocks. It follows no redirect and uses no proxy."""
        if self.tls:
            connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                self.host, self.port, timeout=timeout_s, context=self.tls
            )
        else:
            connection = http.client.HTTPConnection(self.host, self.port, timeout=timeout_s)
        try:
            headers = {name: value.encode() for name, value in self.headers.items()}
            connection.request("GET", self.parts.path + path or "/", headers=headers)
            response = connection.getresponse()
            return response.status, response.read(_LARGEST_PROBE_BYTES)
        except ssl.SSLCertVerificationError as error:
            raise InputError(
                f"The certificate of {self.url} is not trusted: {error.verify_message}. Give --ca-file."
            ) from error
        except (OSError, http.client.HTTPException) as error:
            reason = self.redact(str(error)[:200]) or "no answer in time"
            raise ServerError(f"Cannot reach {self.url}{path}: {reason}.") from error
        finally:
            connection.close()

    def redact(self, text: str) -> str:
        """Some servers repeat a wrong key in their error."""
        for value in self.headers.values():
            if len(secret := value.rpartition(" ")[2]) >= _SHORTEST_SECRET:
                text = text.replace(secret, "(hidden)")
        return text


def _variable(name: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value or re.search(r"[\r\n]", value):
        # What was given as a name may be the key itself.
        shown = name if re.fullmatch(r"[A-Z][A-Z0-9_]*", name) else "that was named"
        raise InputError(f"The environment variable {shown} must be set, to one line.")
    return value
