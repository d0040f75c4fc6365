"""How each server is started on loopback, with its telemetry off."""

import json
import shlex
import shutil
import string
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from batchscope.records.finding import Change
from tests.servers.install import STANDINS, installed
from tests.servers.shapes import write_model

Settings = Mapping[str, str | None]  # a switch has no value
_QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "OLLAMA_NO_CLOUD": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
}
_LISTEN = '--host 127.0.0.1 --port "$PORT"'
_VLLM_LOG_INTERVAL_S = "2"  # so that seconds of load leave as many lines as a minute would
SCRAPE_INTERVAL_S = 2


class UnknownSetting(Exception):
    """The server has no place for it."""


@dataclass(frozen=True)
class Setup:
    server: str
    settings: Settings = field(default_factory=dict)  # flags, VARIABLES and config keys, as it spells them
    machine: Mapping[str, str] = field(default_factory=dict)  # the stand-in's speed, which no fix changes
    model: str | None = None  # one of the shapes, for a server on a GPU
    targets: tuple[str, ...] = ()  # of a router or a Prometheus, as HOST:PORT

    def changed(self, change: Change) -> Self:
        kept = {name: value for name, value in self.settings.items() if name not in change.remove}
        return replace(self, settings=kept | change.set)


@dataclass(frozen=True)
class Launch:
    command: str  # for a shell, in the folder that was prepared
    variables: dict[str, str]
    programs: Path
    health: str = "/health"
    metrics_port: int | None = None
    grpc_port: int | None = None
    when_healthy: Callable[[dict[str, str]], object] = lambda environment: None


def prepare(setup: Setup, folder: Path, ports: list[int]) -> Launch:
    """The first port is for HTTP."""
    launch = _RECIPES[setup.server](setup, folder, ports)
    return replace(launch, variables={**_QUIET, **launch.variables, **setup.machine, "PORT": str(ports[0])})


def _command(usual: str, settings: Settings) -> str:
    variables = [f"{name}={shlex.quote(value or '')}" for name, value in settings.items() if name.isupper()]
    flags = [
        word for pair in settings.items() if pair[0].startswith("-") for word in pair if word is not None
    ]
    if unknown := [name for name in settings if not (name.isupper() or name.startswith("-"))]:
        raise UnknownSetting(f"{unknown[0]} is neither a flag nor a variable")
    return " ".join([*variables, usual, shlex.join(flags)]).strip()


def _link(folder: Path, source: Path) -> str:
    """So that commands and logs hold no path of this machine."""
    (folder / source.name).symlink_to(source)
    return source.name


def _vllm(setup: Setup, folder: Path, ports: list[int]) -> Launch:
    model = _link(folder, installed("configs") / "smol")
    return Launch(
        _command(f"vllm serve {model} {_LISTEN}", setup.settings),
        {"OMP_NUM_THREADS": "1", "VLLM_LOG_STATS_INTERVAL": _VLLM_LOG_INTERVAL_S},
        installed("vllm") / "bin",
    )


def _vllm_on_a_gpu(setup: Setup, folder: Path, ports: list[int]) -> Launch:
    """The vLLM that this Python can import, with random weights."""
    assert setup.model
    write_model(setup.model, installed("configs") / "smol", folder / setup.model)
    program = folder / "bin" / "vllm"
    program.parent.mkdir()
    program.write_text(f"#!{sys.executable}\n{(STANDINS / 'vllm_on_loopback.py').read_text()}")
    program.chmod(0o755)
    return Launch(
        _command(f"vllm serve {setup.model} --load-format dummy {_LISTEN}", setup.settings),
        {
            "VLLM_LOG_STATS_INTERVAL": _VLLM_LOG_INTERVAL_S,
            "VLLM_USE_FLASHINFER_SAMPLER": "0",
            "VLLM_USE_DEEP_GEMM": "0",
        },
        program.parent,
    )


def _sglang(setup: Setup, folder: Path, ports: list[int]) -> Launch:
    usual = (
        f"sglang serve --model-path {_link(folder, installed('configs') / 'tiny')} --load-format dummy "
        "--device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none "
        f"--enable-metrics {_LISTEN}"
    )
    variables = {"OMP_NUM_THREADS": "1", "SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    return Launch(_command(usual, setup.settings), variables, installed("sglang") / "bin")


def _triton(setup: Setup, folder: Path, ports: list[int]) -> Launch:
    """Its settings fill the configs' templates, under the names that TensorRT-LLM's have."""
    counts: Settings = {"preprocessing_instance_count": "1", "postprocessing_instance_count": "1"}
    if unknown := setup.settings.keys() - counts:
        raise UnknownSetting(f"the models have no {min(unknown)}")
    models = shutil.copytree(STANDINS / "triton", folder / "models")
    for config in models.glob("*/config.pbtxt"):
        config.write_text(string.Template(config.read_text()).substitute({**counts, **setup.settings}))
    http, grpc, metrics = ports
    backends = _link(folder, installed("triton") / "backends")
    return Launch(
        f"tritonserver --model-repository models --backend-directory {backends} "
        f"--allow-gpu-metrics false --http-address 127.0.0.1 --http-port {http} --grpc-address 127.0.0.1 "
        f"--grpc-port {grpc} --metrics-address 127.0.0.1 --metrics-port {metrics}",
        {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"), "OMP_NUM_THREADS": "1"},
        installed("triton") / "bin",
        health="/v2/health/ready",
        metrics_port=metrics,
        grpc_port=grpc,
    )


def _llamacpp(setup: Setup, folder: Path, ports: list[int]) -> Launch:
    model = _link(folder, installed("gguf") / "smol.gguf")
    usual = f"llama-server -m {model} {_LISTEN} --threads 1 --metrics --offline --no-ui"
    return Launch(_command(usual, setup.settings), {}, installed("llamacpp") / "bin")


def _ollama(setup: Setup, folder: Path, ports: list[int]) -> Launch:
    model = _link(folder, installed("gguf") / "smol.gguf")
    variables = {name: value for name, value in setup.settings.items() if not name.islower()}
    parameters = {"num_thread": "1", "num_ctx": "1024", **setup.settings}
    lines = [f"PARAMETER {name} {value}\n" for name, value in parameters.items() if name.islower()]
    (folder / "Modelfile").write_text("".join([f"FROM ./{model}\n", *lines]))

    def create(environment: dict[str, str]) -> None:
        subprocess.run(
            ["ollama", "create", "smol"], cwd=folder, env=environment, check=True, capture_output=True
        )

    return Launch(
        _command("ollama serve", variables),
        {"OLLAMA_HOST": f"127.0.0.1:{ports[0]}", "HOME": str(folder / "home")},
        installed("ollama") / "bin",
        health="/api/version",
        when_healthy=create,
    )


def _router(setup: Setup, folder: Path, ports: list[int]) -> Launch:
    usual = (
        f"python -m sglang_router.launch_router {_LISTEN} --prometheus-host 127.0.0.1 "
        f"--prometheus-port {ports[1]} --worker-startup-check-interval 1 "
        f"--worker-urls {' '.join(f'http://{each}' for each in setup.targets)}"
    )
    return Launch(_command(usual, setup.settings), {}, installed("router") / "bin", metrics_port=ports[1])


def _prometheus(setup: Setup, folder: Path, ports: list[int]) -> Launch:
    job = {"job_name": "serving", "static_configs": [{"targets": setup.targets}]}
    config = {"global": {"scrape_interval": f"{SCRAPE_INTERVAL_S}s"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    usual = 'prometheus --config.file prometheus.yml --web.listen-address "127.0.0.1:$PORT"'
    return Launch(_command(usual, setup.settings), {}, installed("prometheus") / "bin", health="/-/ready")


_RECIPES = {
    "router": _router,
    "prometheus": _prometheus,
    "vllm": _vllm,
    "vllm-gpu": _vllm_on_a_gpu,
    "sglang": _sglang,
    "triton": _triton,
    "llamacpp": _llamacpp,
    "ollama": _ollama,
}
