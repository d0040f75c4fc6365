"""Start a real server, hold it to loopback, and end it with all its processes."""

import contextlib
import http.client
import ipaddress
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from batchscope.workflows.tuning import process_group
from tests.servers.recipes import Launch, Setup, prepare

_START_S = 400
_POLL_S = 0.25
_QUOTED_LINES = 40


class DidNotStart(Exception):
    pass


class NotOnLoopback(Exception):
    pass


@dataclass(frozen=True)
class Running:
    folder: Path
    port: int
    launch: Launch

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def grpc_url(self) -> str:
        return f"grpc://127.0.0.1:{self.launch.grpc_port}"

    @property
    def metrics_port(self) -> int:
        return self.launch.metrics_port or self.port

    @property
    def metrics_url(self) -> str:
        return f"http://127.0.0.1:{self.metrics_port}"

    @property
    def script(self) -> Path:
        return self.folder / "launch.sh"

    @property
    def log(self) -> Path:
        return self.folder / "server.log"

    @property
    def environment(self) -> dict[str, str]:
        path = os.pathsep.join([str(self.launch.programs), os.environ["PATH"]])
        return {**os.environ, **self.launch.variables, "PATH": path, "PYTHONUNBUFFERED": "1"}


def prepared(setup: Setup, folder: Path) -> Running:
    folder.mkdir(parents=True)
    ports = _free_ports(3)
    server = Running(folder, ports[0], prepare(setup, folder, ports))
    server.script.write_text(server.launch.command + "\n")
    return server


@contextlib.contextmanager
def running(server: Running, *beside: Running) -> Iterator[Running]:
    """Runs their scripts as those stand now, all at once."""
    with contextlib.ExitStack() as stack:
        processes = []
        for each in (server, *beside):
            words, log = ["bash", each.script.name], stack.enter_context(each.log.open("wb"))
            group = process_group.running(words, log.fileno(), cwd=each.folder, env=each.environment)
            processes.append(stack.enter_context(group))
        for each, process in zip((server, *beside), processes, strict=True):
            _wait(process, each)
            each.launch.when_healthy(each.environment)
        yield server
        for process in processes:
            require_loopback(process.pid)  # Ollama starts its runner at the first request


def get(port: int, path: str) -> tuple[int | None, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        try:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, reply.read()
        except (OSError, http.client.HTTPException):
            return None, b""


def require_loopback(group: int) -> None:
    members = list(process_group.members(group))
    with contextlib.suppress(psutil.NoSuchProcess):  # a child may have left the group
        members += psutil.Process(group).children(recursive=True)
    for process in set(members):
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                is_open = each.status == psutil.CONN_LISTEN or (
                    each.type == socket.SOCK_DGRAM and not each.raddr
                )
                if is_open and each.laddr and not _is_loopback(each.laddr.ip):
                    raise NotOnLoopback(
                        f"{process.name()} listens on {each.laddr.ip}, port {each.laddr.port}"
                    )


def _is_loopback(text: str) -> bool:
    address = ipaddress.ip_address(text)
    return bool((getattr(address, "ipv4_mapped", None) or address).is_loopback)


def _wait(process: "subprocess.Popen[bytes]", server: Running) -> None:
    deadline_s = time.monotonic() + _START_S
    while True:
        is_up = get(server.port, server.launch.health)[0] == 200
        require_loopback(process.pid)
        if is_up:
            return
        if process.poll() is not None or time.monotonic() > deadline_s:
            lines = server.log.read_text(errors="replace").splitlines()
            raise DidNotStart("\n".join([server.script.read_text(), *lines[-_QUOTED_LINES:]]))
        time.sleep(_POLL_S)


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]
