"""Where a server is, and the credentials to reach it with. Nothing is ever sent to another address."""

import contextlib
import http.client
import ipaddress
import os
import re
import socket
import ssl
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import SplitResult, quote, urlsplit

from batchscope.errors import InputError, ServerError
from batchscope.loadgen import secrecy
from batchscope.records.settings import LoadSettings

HOW_TO_PASS_A_KEY = "Put the key in a variable, and name that with --api-key-env NAME. Or give --header."
_OPENAI = ("https", "api.openai.com"), "OPENAI_API_KEY"
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_HEADER = re.compile(r"([\w!#%&'*+.^`|~-]+)\s*:([^\r\n\0]*)", re.ASCII)
_PROBE_TIMEOUT_S = 15
LARGEST_REPLY_BYTES = 1 << 26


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


def shown_name(name: str) -> str:
    """A path or a URL as it may be printed: without credentials or a query."""
    if os.path.lexists(name):
        return name
    # A password may hold a ? and a query an @, so all that could be of either goes.
    rest = re.sub(r"^\w+://", "", name)
    before_query = re.split("[?#]", rest)[0]
    is_unclear = "@" in rest[len(before_query) :] and "/" not in before_query
    return name.removesuffix(rest) + ("..." if is_unclear else before_query.rpartition("@")[2])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def key_variable(load: LoadSettings) -> str | None:
    """The environment variable whose key is sent: the one that was named, or OpenAI's own to OpenAI."""
    if load.api_key_env is not None or not load.url:
        return load.api_key_env or None
    parts, (origin, name) = parse_url(load.url), _OPENAI
    return name if (parts.scheme, parts.hostname) == origin and os.environ.get(name) else None


def variables_of(load: LoadSettings) -> list[str]:
    """All the variables whose values are sent, as they may be printed."""
    names = [key_variable(load), *(name for header in load.header for name in _VARIABLE.findall(header))]
    return [_shown_variable(name) for name in dict.fromkeys(names) if name]


def reason_of(error: Exception) -> str:
    """asyncio words a refused connection as "Connect call failed"."""
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error)[:200] or type(error).__name__


@dataclass
class Address:
    parts: SplitResult
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    ca_file: str | None = None
    query: str = field(default="", repr=False)  # it may hold a key, so it is no part of `url`
    body_secrets: tuple[str, ...] = field(default=(), repr=False)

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
            filled = _VARIABLE.sub(lambda found: _variable(found[1]), text)
            if (header := _HEADER.fullmatch(filled.strip())) is None:
                raise InputError(f"Header {position} is not one line of the form 'Name: value'.")
            headers = {k: v for k, v in headers.items() if k.lower() != header[1].lower()} | {
                header[1]: header[2].strip()
            }
        body_secrets = tuple(secrecy.values_in(load.extra_body))
        return cls(parse_url(url), headers, load.ca_file, body_secrets=body_secrets)

    @property
    def url(self) -> str:
        return self.parts.geturl()

    @property
    def host(self) -> str:
        return self.parts.hostname or ""

    @property
    def port(self) -> int:
        return self.parts.port or (443 if self.tls else 80)

    def get(self, path: str = "", timeout_s: float = _PROBE_TIMEOUT_S, query: str = "") -> tuple[int, bytes]:
        """Blocks, for `timeout_s` in all. It follows no redirect and uses no proxy."""
        if self.tls:
            connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                self.host, self.port, timeout=timeout_s, context=self.tls
            )
        else:
            connection = http.client.HTTPConnection(self.host, self.port, timeout=timeout_s)
        query = "&".join(filter(None, [self.query, query]))
        target = (self.parts.path + path or "/") + f"?{query}" * bool(query)
        try:
            connection.connect()
            with _cut_after(connection.sock, timeout_s):
                headers = {name: value.encode() for name, value in self.headers.items()}
                connection.request("GET", target, headers=headers)
                response = connection.getresponse()
                return response.status, response.read(LARGEST_REPLY_BYTES)
        except ssl.SSLCertVerificationError as error:
            raise InputError(
                f"The certificate of {self.url} is not trusted: {error.verify_message}. Give --ca-file."
            ) from error
        except TimeoutError as error:
            raise ServerError(f"{self.url}{path} gave no complete answer in {timeout_s:g} s.") from error
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(f"Cannot reach {self.url}{path}: {self.redact(reason_of(error))}.") from error
        finally:
            connection.close()

    @property
    def secrets(self) -> list[str]:
        # What stands before a key, such as Bearer, helps to read an error.
        values = (
            value.rpartition(" ")[2] if name.lower().endswith("authorization") else value
            for name, value in self.headers.items()
        )
        return [*secrecy.with_parts([*values, self.query]), *self.body_secrets]

    def redact(self, text: str, prompt: str = "") -> str:
        """For a server's own words, which may repeat what it was sent."""
        text = secrecy.Secrets(self.secrets).hide_pieces(text, secrecy.KEY_PIECE)
        return secrecy.Secrets([prompt]).hide_pieces(text, secrecy.PROMPT_PIECE)


@contextlib.contextmanager
def _cut_after(stream: socket.socket, timeout_s: float) -> Iterator[None]:
    """A socket's own timeout begins again with each byte, so a reply that drips would never meet it.

    aiohttp has a total timeout, but needs an asyncio loop, and Locust calls this under gevent.
    """
    was_cut = threading.Event()

    def cut() -> None:
        was_cut.set()
        with contextlib.suppress(OSError):
            stream.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(timeout_s, cut)
    timer.daemon = True
    timer.start()
    try:
        yield
    except Exception:
        if not was_cut.is_set():
            raise
    finally:
        timer.cancel()
    if was_cut.is_set():
        raise TimeoutError


def _shown_variable(name: str) -> str:
    """What was given as a name may be the key itself."""
    return name if name in os.environ or re.fullmatch(r"[A-Z_]+", name) else "that was named"


def _variable(name: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value or re.search(r"[\r\n]", value):
        raise InputError(f"The environment variable {_shown_variable(name)} must be set, to one line.")
    return value
